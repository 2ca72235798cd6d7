"""Compiling the CPU kernels: for other processors, and once for each machine."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from draster._kernels import cgroups, cores
from draster._kernels.cpu import native

PACKAGE = Path(native.__file__).parents[2]
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    "AVX2": (
        (X86, "haswell", "+ssse3,+avx,+f16c"),
        [
            rf"{name}.*ymm"
            for name in ("vpunpcklbw", "vpunpcklwd", "vmovnt", "vcvtps2ph", "vcvtdq2ps")
        ]
        + ["vpshufb", "prefetcht1"],
    ),
    "AVX-512": (
        (X86, "skylake-avx512", "+ssse3"),
        [r"vpunpcklbw.*ymm", r"vpshufb", r"vmovnt.*zmm", r"%zmm\d+ \{%k\d\}", "prefetcht1"],
    ),
    "NEON": (
        (ARM, "generic", "+neon"),
        [rf"zip1\s+v\d+\.{kind}" for kind in ("16b", "8h", "4s", "2d")]
        + ["tbl", r"stnp\s+q", "prfm", r"fcvtn2?\s+v\d+\.\dh", r"[su]cvtf\s+v\d+\.4s"],
    ),
}

# Counts the compilations, and has each return the code of the file named in the arguments.
USER = """
import os, sys, time
import numpy as np
from draster._kernels import cpu

def compile_for(target):
    print("compiled")
    time.sleep(0.3)
    return open(sys.argv[1], "rb").read()

if len(sys.argv) > 1:
    cpu.native.compile_for = compile_for
for rows in (5, 1500):
    x = np.arange(rows * 1001, dtype=np.int32).reshape(rows, -1)
    assert (cpu.contiguous(x[:, ::-1].T) == x[:, ::-1].T).all()
assert "numba" not in sys.modules
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "kernels"
    path.write_bytes(native._object_code(native.host()))
    return path


def start(cache, *arguments, root=PACKAGE.parent):
    settings = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", USER, *arguments]
    return subprocess.Popen(command, cwd=root, env=settings, stdout=subprocess.PIPE, text=True)


def compilations(*processes):
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes)
    return "".join(outputs).count("compiled")


def test_processes_that_start_together_compile_once(tmp_path, compiled):
    assert compilations(*[start(tmp_path, compiled) for _ in range(3)]) == 1


def test_a_read_only_install_with_no_writable_cache(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "draster", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "file").touch()  # no folder can be made below it, even by root
    before = sorted(tmp_path.rglob("*"))
    for path in before:
        path.chmod(0o555)
    try:
        compilations(start(tmp_path / "file" / "cache", root=tmp_path))
    finally:
        for path in before:
            path.chmod(0o755)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_damaged_cache_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    builds = iter([b"first", b"second", b"third"])
    monkeypatch.setattr(native, "compile_for", lambda target: next(builds))
    assert native._object_code(native.host()) == native._object_code(native.host()) == b"first"
    (path,) = tmp_path.glob("draster/*.code")
    path.write_bytes(path.read_bytes()[:-1])
    assert native._object_code(native.host()) == native._object_code(native.host()) == b"second"


def test_the_cache_follows_the_source_and_the_processor(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(native.__file__).parent, tmp_path / "cpu")
    monkeypatch.setattr(native, "__file__", str(folder / "native.py"))
    paths = [native._cache_path(native.host()), native._cache_path((X86, "other", ""))]
    for source in folder.glob("*.py"):
        source.write_text(source.read_text() + "\n")
        paths.append(native._cache_path(native.host()))
    assert len(set(paths)) == len(paths)


def test_a_failed_build_says_why(monkeypatch):
    monkeypatch.setattr(native, "_BUILD", "raise SystemExit('no Numba here')")
    with pytest.raises(RuntimeError, match="could not compile the CPU kernels: no Numba here"):
        native.compile_for(native.host())


@pytest.fixture(scope="module")
def assembly():
    """The tiled kernel for each target. In a child, as Numba's settings are global."""
    code = """
import json, sys
sys.modules["scipy"] = None
from draster._kernels.cpu import build
modules, texts = build.lower(0), []
for triple, cpu, features in json.loads(sys.argv[1]):
    machine = build.target_machine(triple, cpu, features)
    texts.append(machine.emit_assembly(build.link(modules, machine, features)))
print(json.dumps(texts))
"""
    command = [sys.executable, "-c", code, json.dumps([target for target, _ in TARGETS.values()])]
    output = subprocess.check_output(
        command, cwd=PACKAGE.parent, env=os.environ | {"NUMBA_OPT": "0"}
    )
    return dict(zip(TARGETS, json.loads(output), strict=True))


@pytest.mark.parametrize("name", TARGETS)
def test_it_compiles_to_vector_instructions(assembly, name):
    for pattern in TARGETS[name][1]:
        assert re.search(pattern, assembly[name]), pattern
    assert not re.search(r"pinsrb|pextrb|mov\s+v\d+\.b\[", assembly[name])  # no byte-wise shuffles
    assert not re.search(r"__(trunc|extend|gnu_)\w+", assembly[name])  # which a system may lack


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({"self": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        ({"self": "0::/outside/the/container", "cpu.max": "50000 100000\n"}, [1]),
        (
            {
                "self": "4:memory:/a\n3:cpu,cpuacct:/a",
                "cpu/a/cpu.cfs_quota_us": "400000\n",
                "cpu/a/cpu.cfs_period_us": "100000\n",
                "cpu/cpu.cfs_quota_us": "-1\n",
                "cpu/cpu.cfs_period_us": "100000\n",
            },
            [4],
        ),
        ({}, []),
    ],
)
def test_cgroup_quotas(tmp_path, files, quotas):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroups.cgroup_quotas(tmp_path / "self", tmp_path)) == quotas


@pytest.mark.skipif(platform.system() != "Linux", reason="affinity masks are Linux's")
def test_usable_cores_follow_the_affinity_mask():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert cores.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
