"""The project as it is built and installed."""

import graphlib
import shutil
import subprocess
import sys
import zipfile

import grimp
import importlinter.cli
import pytest

from tests.support import ROOT

SHIPPED = {".py", ".pyi", ".cu", ".cuh", ".typed"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy without the `draster/scheduling` link, as some checkouts are."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in ("draster", "scheduling"):
        ignored = shutil.ignore_patterns("scheduling", "__pycache__")
        shutil.copytree(ROOT / name, copy / name, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--quiet"]
    subprocess.run(command, cwd=copy, check=True)
    (built,) = (copy / "dist").iterdir()
    return built


def test_the_wheel_is_pure_and_holds_every_module(wheel):
    assert wheel.name.endswith("py3-none-any.whl")
    expected = {
        prefix + path.relative_to(ROOT).as_posix()
        for folder, prefix in (("draster", ""), ("scheduling", "draster/"))
        for path in (ROOT / folder).rglob("*")
        if path.suffix in SHIPPED
    }
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name
    } == expected


def test_imports_go_one_way(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert importlinter.cli.lint_imports(no_cache=True) == 0


def test_importing_loads_no_heavy_library():
    program = "import sys, draster; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    heavy = {"numba", "llvmlite", "dask", "distributed", "zarr", "cupy", "h5py", "xarray", "torch"}
    assert not {*heavy, "jax"}.intersection(loaded)


def test_no_modules_import_each_other_in_a_circle(monkeypatch):
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    monkeypatch.chdir(ROOT)
    graph = grimp.build_graph("draster", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 200
