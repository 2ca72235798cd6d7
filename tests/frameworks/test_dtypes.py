"""bfloat16 and float8: naming them, and storing arithmetic on them."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import draster as dr
from tests.array_api.tiny_chunks import stored
from tests.support import ROOT, arange, assert_same

NARROW = ["bfloat16", "float8_e4m3fn"]


def test_a_name_needs_no_import():
    program = "import draster as dr; assert dr.arange(3).astype('bfloat16').itemsize == 2"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", [*NARROW, "float16"])
@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_a_frameworks_dtype_is_understood(library, name):
    dtype, expected = getattr(pytest.importorskip(library), name), np.dtype(name)
    x = arange(3, dtype="float32")
    for result in (
        dr.astype(x, dtype),
        stored(x).astype(dtype),
        dr.asarray([1, 2], dtype=dtype),
        dr.zeros(2, dtype=dtype),
        dr.ones_like(x, dtype=dtype),
        dr.sum(x, dtype=dtype),
        dr.finfo(dtype),
    ):
        assert result.dtype == expected
    assert dr.result_type(dtype) == expected and dr.can_cast(dtype, "float32")


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize(
    "formula",
    [
        lambda xp, w, a: w + a @ a,
        lambda xp, w, a: w + xp.linalg.outer(a[0], a[1]),
        lambda xp, w, a: xp.clip(w + a, 0, 2),
    ],
)
def test_arithmetic_stores(tmp_path, name, formula):
    w, a = (arange(4, 4) % n for n in (3, 2))
    dtype, path = getattr(ml_dtypes, name), tmp_path / "merged.safetensors"
    result = formula(dr, stored(w.astype(dtype)), stored(a.astype(dtype)))
    dr.store({"w": result}, path, sync=False)
    assert_same(dr.open(path, "w"), formula(np, w, a).astype(dtype))
    assert formula(dr, w.astype(dtype), a.astype(dtype)).tolist() == formula(np, w, a).tolist()
