"""A fused function fails only on values that the result holds."""

import numpy as np
import pytest
import zarr

import draster as dr
from tests.support import assert_same

DATA = np.arange(48).reshape(6, 8) % 5
DATA[1::2, 1::3] = -1
KEYS = [np.s_[::2], np.s_[::-1, ::3], [4, 0, 0, 2], DATA >= 0, (1, 2)]


@pytest.fixture(params=["memory", "zarr", "files"])
def x(request, tmp_path):
    if request.param == "memory":
        return dr.asarray(DATA)
    if request.param == "zarr":
        return dr.asarray(zarr.create_array(tmp_path / "a.zarr", data=DATA, chunks=(4, 5)))
    for i in range(3):
        np.save(tmp_path / f"{i}.npy", DATA[2 * i : 2 * i + 2])
    return dr.open(tmp_path / "*.npy", concat=0)


@pytest.mark.parametrize("key", KEYS)
def test_values_that_are_left_out_do_not_raise(x, key, tmp_path):
    assert_same(2 ** x[key], 2 ** DATA[key])
    dr.store((2 ** x[key]).astype("f4"), tmp_path / "out.zarr", verify=True)
    assert_same(dr.open(tmp_path / "out.zarr"), (2 ** DATA[key]).astype("f4"))


def test_values_that_are_held_still_raise(x):
    with pytest.raises(ValueError, match="negative integer powers"):
        (2 ** x[1::2]).compute()


@pytest.mark.parametrize("join", ["stack", "concat"])
def test_casts_inside_a_join_of_files(tmp_path, join):
    text = np.array(["1", "n/a", "3", "n/a"])
    for i in range(2):
        np.save(tmp_path / f"{i}.npy", text)
    joined = getattr(dr, join)([dr.open(tmp_path / f"{i}.npy").astype(float) for i in range(2)])
    assert_same(joined[..., ::2], getattr(np, join)([text, text])[..., ::2].astype(float))
