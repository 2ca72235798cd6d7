"""Casts of dask-backed text raise only on the values that the result holds."""

import dask.array as da
import numpy as np
import pytest

import draster as dr

TEXT = np.array(["1.5", "x", "2", "y", "-3", "z"])


@pytest.mark.parametrize("key", [slice(None, None, 2), [4, 0, 2, 2, 0, 4], 2])
@pytest.mark.parametrize("kind", ["U", "S"])
def test_values_that_are_left_out_are_not_parsed(tmp_path, key, kind):
    x = dr.asarray(da.from_array(TEXT.astype(kind), chunks=4))[key]
    expected = TEXT[key].astype(float)
    dr.store(x.astype(float), tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)
    np.testing.assert_array_equal(x.astype(float).compute(), expected)
    np.testing.assert_array_equal(x.astype(float).to_dask().compute(), expected)
    np.testing.assert_array_equal(np.asarray(x, float), expected)


def test_values_that_are_kept_are_parsed():
    with pytest.raises(ValueError, match="could not convert"):
        dr.asarray(da.from_array(TEXT, chunks=4))[1::2].astype(float).compute()
