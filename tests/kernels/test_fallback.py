"""Where compiled code cannot be used, draster warns once and gives the same results by NumPy."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import draster as dr
from draster._kernels import reference, reference_kernels
from tests.support import ROOT

# Eager calls, `compute` and `store` on several threads, with strided reads and many small files.
WORK = """
import warnings
import numpy as np
import draster as dr
import draster.mnn

dr._kernels.LOADING_BYTES, dr._kernels.COMPILING_BYTES = 2**20, 2**22

x = np.arange(40 * 30 * 2000, dtype="int32").reshape(40, 30, 2000)
picks = [1999, 0, 7, 7, 1200]
np.save("x.npy", x)
for number in range(20):
    np.save(f"plane{number}.npy", x[number, :, :50])
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    dr.store(dr.open("x.npy").T, "out.npy", memory="8MiB")
    assert np.array_equal(np.load("out.npy"), x.T)
    assert np.array_equal(dr.open("x.npy")[:, :, :3].compute(), x[:, :, :3])
    assert np.array_equal(dr.take(dr.open("x.npy"), picks, axis=2).compute(), x[:, :, picks])
    assert np.array_equal(dr.open("plane*.npy").T.compute(), x[:20, :, :50].T)
    assert np.array_equal(dr.permute_dims(x, (2, 0, 1)), x.transpose(2, 0, 1))
    assert np.array_equal(dr.concat([x, x[::-1]], axis=1), np.concat([x, x[::-1]], axis=1))
    assert np.array_equal(dr.pad(x, 2, mode="reflect"), np.pad(x, 2, mode="reflect"))
    blocks = np.pad(x, ((0, 0), (0, 2), (0, 0))).reshape(40, 8, 4, 2000).transpose(1, 0, 3, 2)
    assert np.array_equal(dr.mnn.pack(x).ravel(), blocks.ravel())
for warning in caught:
    print(warning.category.__name__, warning.message)
"""

BROKEN_PACKAGE = """
os.mkdir("{0}")
open("{0}/__init__.py", "w").write("raise {1}")
"""
KILL_THE_COMPILER = """
import psutil, threading, time

def kill():
    while len(children := psutil.Process().children(recursive=True)) < 2:  # until it has forked
        time.sleep(0.01)
    children[0].kill()

threading.Thread(target=kill, daemon=True).start()
"""
FORBID_EXECUTABLE_MEMORY = """
import ctypes
if sys.platform != "linux" or ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE
    sys.exit(77)
"""
FAILURES = {
    "no llvmlite": ("sys.modules['llvmlite'] = None", "llvmlite"),
    "broken llvmlite": (BROKEN_PACKAGE.format("llvmlite", "OSError('no library')"), "no library"),
    "broken Numba": (BROKEN_PACKAGE.format("numba", "ImportError('old NumPy')"), "old NumPy"),
    "no executable": ("sys.executable = None", "no Python to start"),
    "missing executable": ("sys.executable = os.path.abspath('gone')", "No such file"),
    "another program": ("sys.executable = '/bin/echo'", "status 0 and no result"),
    "killed compiler": (KILL_THE_COMPILER, "could not compile"),
    "no executable memory": (FORBID_EXECUTABLE_MEMORY, "executable memory"),
    "other structs": (
        "from draster._kernels.cpu import layout; layout.ARRAY_DTYPE -= 1",
        "lays out its objects",
    ),
}


def warnings_of_work(folder, setup):
    settings = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", f"import os, sys\n{setup}\n{WORK}"]
    child = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)
    if child.returncode == 77:
        pytest.skip("this system cannot cause that failure")
    assert child.returncode == 0, child.stderr
    return child.stdout.splitlines()


@pytest.mark.parametrize("name", FAILURES)
def test_it_warns_once_and_gives_the_right_values(tmp_path, name):
    setup, cause = FAILURES[name]
    (warning,) = warnings_of_work(tmp_path, setup)
    assert warning.startswith("RuntimeWarning draster cannot use its compiled code")
    assert cause in warning
    assert not list(tmp_path.glob("cache/draster/*.code"))  # nothing is left to mislead a later run


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_cache_folder_costs_only_time(tmp_path):
    setup = """
from draster._kernels.cpu import native
path = native._cache_path(native.host())
path.parent.mkdir(parents=True)
compile_for = native.compile_for
native.compile_for = lambda target: path.symlink_to("/dev/full") or compile_for(target)
assert native.available()
"""
    assert warnings_of_work(tmp_path, setup) == []


@pytest.mark.parametrize("size", [(), (3,), (2, 5), (700,)])
def test_numpy_gathers_like_indexing(size):
    rng = np.random.default_rng(0)
    src = np.arange(5000 * np.prod(size, dtype=int), dtype="int16").reshape(5000, *size)
    dst, picks, places = np.zeros_like(src), rng.integers(5000, size=5000), rng.permutation(5000)
    flipped = np.flip(src)
    sources = reference.address(flipped) + picks * flipped.strides[0]
    targets = reference.address(dst) + places * dst.strides[0]
    reference.gather(size, flipped.strides[1:], dst.strides[1:], sources, targets, 2)
    np.testing.assert_array_equal(dst[places], flipped[picks])


def test_numpy_stays_inside_the_budget(tmp_path):
    x = np.arange(2**21, dtype="int32").reshape(2**8, 2**13)
    np.save(tmp_path / "x.npy", x)
    picks = np.random.default_rng(0).permutation(2**13)
    y = dr.take(dr.open(tmp_path / "x.npy"), picks, axis=1).T
    with reference_kernels():
        dr.store(y[:9], tmp_path / "imports.npy", scheduler="synchronous")
        plan = dr.plan(y, tmp_path / "out.npy", memory="4MiB", scheduler="synchronous")
        tracemalloc.start()
        try:
            plan.run()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 2**20  # slabs and blocks are mapped pages, so this is what the kernels add
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), x[:, picks].T)
