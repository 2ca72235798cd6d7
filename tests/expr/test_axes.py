"""Scales, offsets and labels follow the data, or are dropped with a warning."""

import warnings

import numpy as np
import pytest
import zarr

import draster as dr

SHAPE = (3, 6, 8, 12)
SCALES, OFFSETS = {"z": 2.0, "y": 0.5, "x": 0.25}, {"z": 10.0, "x": -1.0}


def image(path, **changes):
    attrs = {
        "pixel_size": SCALES,
        "pixel_unit": dict.fromkeys("zyx", "µm"),
        "pixel_offset": OFFSETS,
        "axis_labels": {"c": ["a", "b", "c"]},
        "note": 1,
    }
    values = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    zarr.create_array(path, data=values, dimension_names=list("czyx"), attributes=attrs | changes)
    return dr.open(path)


@pytest.fixture
def x(tmp_path):
    return image(tmp_path / "in.zarr")


def axis(x, name):
    return next(axis for axis in x.axes if axis.name == name)


def test_what_the_axes_say_is_true_after_any_chain(x):
    rng = np.random.default_rng(0)
    for _ in range(60):
        y = x
        for _ in range(4):
            a, n = (a := int(rng.integers(4))), y.shape[a]
            cut, before = int(rng.integers(n)), (slice(None),) * a
            y = [
                lambda: y[*before, cut :: int(rng.choice([-2, -1, 1, 2, 3]))],  # noqa: B023
                lambda: y.transpose(rng.permutation(4).tolist()),  # noqa: B023
                lambda: dr.concat([y[*before, :cut], y[*before, cut:]], axis=a),  # noqa: B023
                lambda: dr.flip(y, axis=a),  # noqa: B023
            ][rng.integers(4)]()
        index = dict(zip("czyx", np.unravel_index(np.asarray(y), SHAPE), strict=True))
        for number, one in enumerate(y.axes):
            held = np.moveaxis(index[one.name], number, 0)[:, 0, 0, 0]
            if one.name == "c":
                assert one.labels == tuple("abc"[i] for i in held)
            else:
                said = (one.offset or 0) + np.arange(len(held)) * one.scale
                assert np.allclose(said, OFFSETS.get(one.name, 0) + held * SCALES[one.name])


def test_labels_follow_picks_rolls_pads_and_repeats(x):
    assert x[[2, 0, 1, 1]].axes[0].labels == ("c", "a", "b", "b")
    assert dr.roll(x, 1, axis=0).axes[0].labels == ("c", "a", "b")
    assert dr.pad(x, 1).axes[0].labels == (None, "a", "b", "c", None)
    assert dr.repeat(x, 2, axis=0).axes[0].labels == tuple("aabbcc")
    assert dr.tile(x, (2, 1, 1, 1)).axes[0].labels == tuple("abcabc")


def test_a_shuffle_moves_labels_and_drops_a_scale(x):
    shuffled = dr.shuffle(x, seed=1)
    held = np.asarray(shuffled)[:, 0, 0, 0] // np.prod(SHAPE[1:])
    assert shuffled.axes[0].labels == tuple("abc"[i] for i in held)
    assert axis(dr.shuffle(x, seed=1, axis=3), "x").scale is None


def test_positions_follow_pads_repeats_and_joined_planes(x):
    assert axis(dr.pad(x, 2), "z").offset == 6
    finer = axis(dr.repeat(x, 2, axis=1), "z")
    assert (finer.scale, finer.offset) == (1, 9.5)
    planes = axis(dr.concat([x[:, i : i + 1] for i in (1, 3, 5)], axis=1), "z")
    assert (planes.scale, planes.offset) == (4, 12)


@pytest.mark.parametrize(
    ("change", "lost", "attribute"),
    [
        (lambda x: x[:, [0, 1, 4]], "scale of axis 'z'", "pixel_size"),
        (lambda x: dr.roll(x, 1, axis=1), "offset of axis 'z'", "pixel_offset"),
        (lambda x: dr.concat([x, x[:, ::2]], axis=1), "scale of axis 'z'", "pixel_size"),
        (lambda x: dr.stack([x[:, :2], x[:, 2:4]]), "offset of axis 'z'", "pixel_offset"),
        (lambda x: dr.rearrange(x, "c z y x -> c (y z) x"), "scale of axis 'z'", "pixel_size"),
    ],
)
def test_what_is_no_longer_true_is_dropped_with_a_warning(x, tmp_path, change, lost, attribute):
    with pytest.warns(UserWarning, match=lost):
        dr.store(change(x), tmp_path / "out.zarr")
    assert set(zarr.open_array(tmp_path / "out.zarr").attrs[attribute]) <= {"y", "x"}


def test_attributes_are_true_in_python_and_in_the_target(x, tmp_path):
    y = x[1:2, 3, :, 4::2]
    assert y.attrs == {
        "pixel_size": {"y": 0.5, "x": 0.5},
        "pixel_unit": {"y": "µm", "x": "µm"},
        "axis_labels": {"c": ["b"]},
        "note": 1,
    }
    with warnings.catch_warnings(action="error"):
        dr.store(y, tmp_path / "out.zarr")
    assert dict(zarr.open_array(tmp_path / "out.zarr").attrs) == y.attrs


def test_axes_stay_true_by_way_of_other_formats(x, tmp_path):
    dr.store(x, tmp_path / "a.h5")
    assert axis(dr.open(tmp_path / "a.h5")[..., ::2], "x").scale == 0.5

    dr.store(dr.stack([x, x]), tmp_path / "unnamed.zarr", zarr_format=2)
    with pytest.warns(UserWarning, match="the attribute pixel_size"):
        dr.store(dr.open(tmp_path / "unnamed.zarr")[..., ::2], tmp_path / "out.zarr")
    assert zarr.open_array(tmp_path / "out.zarr").attrs == {"note": 1}


def test_each_joined_file_keeps_its_own_place(x, tmp_path):
    image(tmp_path / "next.zarr", pixel_offset={"z": 22.0, "x": -1.0})
    paths = [tmp_path / "in.zarr", tmp_path / "next.zarr"]
    assert axis(dr.open(paths, concat="z"), "z").offset == 10
    assert axis(dr.open(paths), "z").offset is None
