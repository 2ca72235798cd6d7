"""Small work is done by NumPy, and large work by compiled code."""

import os
import subprocess
import sys

import numpy as np
import pytest

import draster as dr
from draster import _kernels
from draster._kernels import cpu, deferred, kernels_for, reference
from tests.support import ROOT, arange, assert_same

SMALL_WORK = """
import sys
import numpy as np
import draster as dr
from draster._cli import commands

x = np.arange(60000, dtype="f4").reshape(20, 30, 100)
np.save("x.npy", x)
for source, target in ("x.npy", "x.zarr"), ("x.zarr", "x.h5"), ("x.h5", "y.npy"):
    commands(["copy", source, target, "--pattern", "t y x -> y x t"], standalone_mode=False)
assert np.array_equal(np.load("y.npy"), x)
assert np.array_equal(dr.permute_dims(x, (2, 0, 1)), x.transpose(2, 0, 1))
assert np.array_equal(dr.stack([x, x], axis=-1), np.stack([x, x], axis=-1))
assert np.array_equal(dr.pad(x, 2, mode="reflect"), np.pad(x, 2, mode="reflect"))
for _ in range(10):
    assert np.array_equal(dr.mnn.unpack(dr.mnn.pack(x), 30), x)
assert "draster._kernels.deferred" in sys.modules
"""


def test_small_work_compiles_nothing(tmp_path):
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", SMALL_WORK], cwd=tmp_path, env=settings, check=True)
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def fresh(monkeypatch):
    """A process that has copied nothing yet, with low thresholds."""
    monkeypatch.setattr(_kernels, "_host", "deferred")
    monkeypatch.setattr(_kernels, "_asked_bytes", 0)
    monkeypatch.setattr(_kernels, "LOADING_BYTES", 2**18)
    monkeypatch.setattr(_kernels, "COMPILING_BYTES", 2**20)


CALLS = {
    "copy": lambda x: dr.copyto(out := np.empty_like(x), x) or out,
    "contiguous": lambda x: dr.permute_dims(x.T, (1, 0)),
    "join": lambda x: dr.concat(np.split(x, 32)),
    "run_table": lambda x: dr.asarray(x.T.copy()).T.compute(),
    "gather": lambda x: dr.take(dr.asarray(x[ORDER]), np.argsort(ORDER), axis=0).compute(),
}
ORDER = np.random.default_rng(0).permutation(512)


@pytest.mark.parametrize("name", CALLS)
def test_one_large_call_goes_to_compiled_code(fresh, monkeypatch, name):
    monkeypatch.setattr(cpu, "is_built", lambda: False)
    small, large = arange(512, 3), arange(512, 600)
    assert_same(CALLS[name](small), small)
    assert kernels_for("cpu") is deferred
    monkeypatch.delattr(reference, name)
    assert_same(CALLS[name](large), large)
    assert kernels_for("cpu") is cpu


@pytest.mark.parametrize(("built", "calls"), [(True, 32), (False, 128)])
def test_small_calls_add_up_sooner_if_the_kernels_are_built(fresh, monkeypatch, built, calls):
    monkeypatch.setattr(cpu, "is_built", lambda: built)
    for _ in range(calls):
        assert kernels_for("cpu") is deferred
        dr.permute_dims(arange(2, 3), (1, 0))
    assert kernels_for("cpu") is cpu


def test_the_suite_runs_on_compiled_code():
    assert kernels_for("cpu") is cpu
