"""Stored numbers never come under attributes that give them another meaning."""

import numpy as np
import pytest
import zarr

import draster as dr
from tests.support import arange, assert_same

DATA = arange(2, 3, dtype="i2")
DAYS = "days since 2000-01-01"


@pytest.fixture
def stored(tmp_path):
    def make(name, attrs):
        zarr.create_array(tmp_path / name, data=DATA, attributes=attrs)
        return dr.open(tmp_path / name)

    return make


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"scale_factor": 0.5}, {"scale_factor": 0.25}, "scale_factor"),
        ({"units": "K"}, {"add_offset": 273}, "add_offset"),
        ({"missing_value": -1}, {"missing_value": -9}, "missing_value"),
        ({"units": DAYS}, {"units": "days since 2001-01-01"}, "units"),
        ({"units": DAYS}, {"units": DAYS, "calendar": "360_day"}, "calendar"),
    ],
)
def test_unlike_encodings_are_refused(stored, tmp_path, first, second, cause):
    a, b = stored("a.zarr", first), stored("b.zarr", second)
    for join in (dr.concat, dr.stack, dr.block, np.concatenate, np.vstack):
        with pytest.raises(ValueError, match=f"array 1 and array 0 differ in {cause}"):
            join([a, b])
    with pytest.raises(ValueError, match=cause):
        a[:1] = b[1:]
    with pytest.raises(ValueError, match=cause):
        dr.store(b[::-1], tmp_path / "a.zarr", region=(slice(None),))
    assert_same(zarr.open_array(tmp_path / "a.zarr")[...], DATA)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"units": "K"}, {"units": "degC"}, "units"),
        ({"units": DAYS}, {"units": "days"}, "units"),
        ({"flag_meanings": "land sea"}, {"flag_meanings": "sea land"}, "flag_meanings"),
    ],
)
@pytest.mark.parametrize("join", [dr.stack, dr.concat])
def test_unlike_quantities_are_joined_with_a_warning(stored, first, second, cause, join):
    arrays = [stored("a.zarr", first), stored("b.zarr", second)]
    with pytest.warns(UserWarning, match=f"differ in {cause}"):
        joined = join(arrays)
    assert_same(joined, getattr(np, join.__name__)([DATA, DATA]))


@pytest.mark.filterwarnings("error:array . and array . differ")
def test_unlike_units_name_the_files_and_a_way_out_that_works(stored, tmp_path):
    a, b = stored("a.zarr", {"units": "K"}), stored("b.zarr", {"units": "degC"})
    with pytest.warns(UserWarning, match=r"degC in \S+b\.zarr, and K in \S+a\.zarr.*arithmetic"):
        dr.stack([a, b.astype("i2")[::-1]])
    for concat in (None, 0):
        with pytest.raises(ValueError, match=r"'K' in \S+a\.zarr, but 'degC' in \S+b\.zarr"):
            dr.open(tmp_path / "?.zarr", concat=concat)
    assert_same(dr.stack([a, b + 273]), np.stack([DATA, DATA + 273]))
    assert_same(dr.stack([a, stored("c.zarr", {"units": "K "})]), np.stack([DATA, DATA]))


def test_plain_numbers_do_not_come_under_a_packing(stored):
    packed, plain = stored("a.zarr", {"scale_factor": 0.5}), stored("b.zarr", {})
    for arrays in ([packed, packed * 0.5], [plain, packed]):
        with pytest.raises(ValueError, match="scale_factor"):
            dr.concat(arrays)


def test_like_encodings_and_converted_values_join(stored):
    a = stored("a.zarr", {"scale_factor": 0.5, "history": "one"})
    b = stored("b.zarr", {"scale_factor": 0.5, "history": "another"})
    c = stored("c.zarr", {"scale_factor": 0.25})
    assert_same(dr.concat([DATA, a, b]), np.concatenate([DATA] * 3))
    assert_same(dr.stack([a * 0.5, c * 0.25]), np.stack([DATA * 0.5, DATA * 0.25]))


def test_assigning_through_a_mask_keeps_the_packing(stored, tmp_path):
    x = stored("a.zarr", {"scale_factor": 0.5})
    x[x > 3] = 3
    dr.store(x, tmp_path / "out.zarr")
    out = zarr.open_array(tmp_path / "out.zarr")
    assert_same(out[...], np.minimum(DATA, 3))
    assert out.attrs["scale_factor"] == 0.5
