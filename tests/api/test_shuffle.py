"""`shuffle` in memory, and `draster copy --shuffle`."""

import warnings

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import draster as dr
from draster._cli import commands
from tests.support import arange, assert_same


def order(length, seed=3):
    return dr.shuffle(np.arange(length), seed=seed)


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (2, 0), (7, 5), (70000, 2)])
@pytest.mark.parametrize("axis", [0, -1])
def test_eager_and_lazy_take_one_order(shape, axis):
    data = arange(*shape)
    expected = data.take(order(shape[axis]), axis)
    eager = dr.shuffle(data, seed=np.int8(3), axis=axis)
    assert_same(eager, expected)
    assert not np.shares_memory(eager, data)
    assert_same(dr.shuffle(dr.asarray(data), seed=3, axis=axis)[::3], expected[::3])


@pytest.mark.parametrize("chunks", [(-1, 2), (10, -1)])
def test_a_dask_array_gives_a_dask_array(chunks):
    y = dr.shuffle(da.from_array(arange(50, 4), chunks), seed=3)
    assert isinstance(y, da.Array)
    assert_same(y.compute(), arange(50, 4)[order(50)])


def test_a_tensor_keeps_its_gradient():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    x = torch.arange(9.0, requires_grad=True)
    (y := dr.shuffle(x, seed=3)).backward(torch.arange(9.0))
    assert y.tolist() == order(9).tolist()
    assert x.grad.tolist() == np.argsort(order(9)).tolist()


def test_rows_of_an_array_that_no_machine_holds():
    y = dr.shuffle(dr.broadcast_to(dr.asarray(arange(4)), (2**50, 4)), seed=0)
    assert_same(y[2**49 : 2**49 + 3], np.tile(arange(4), (3, 1)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"seed": 1.0}, TypeError, "seed must be an integer"),
        ({"seed": -1}, ValueError, "seed must not be negative"),
        ({"seed": 0, "axis": 2}, np.exceptions.AxisError, "out of bounds"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        dr.shuffle(arange(3, 2), **options)


def test_features_and_labels_are_not_taken_for_two_rows():
    with pytest.raises(TypeError, match="call it on each with the same seed"):
        dr.shuffle((arange(5), arange(5)), seed=0)
    assert_same(dr.shuffle([0, 1, 2, 3, 4], seed=3), order(5))


def copy(*words):
    return CliRunner().invoke(commands, ["copy", "--no-sync", "--shuffle", "3", *map(str, words)])


def test_a_token_file_is_cut_into_rows_and_then_shuffled(tmp_path):
    arange(800, dtype="u2").tofile(source := tmp_path / "tokens.bin")
    rows = "--pattern", "(n t) -> n t", "--size", "t=8"
    assert (
        copy(source, tmp_path / "out.npy", "--dtype", "u2", "--shape", "-1", *rows).exit_code == 0
    )
    assert_same(np.load(tmp_path / "out.npy"), arange(100, 8, dtype="u2")[order(100)])


def test_coordinates_and_other_variables_follow(tmp_path):
    variables = {
        "image": (("sample", "y", "x"), arange(9, 9, 4)),
        "profile": (("y", "sample"), arange(9, 9)),
        "label": ("sample", arange(9)),
        "mask": (("y", "x"), arange(9, 4)),
    }
    data = xr.Dataset(variables, {"sample": arange(9) * 10, "y": arange(9)})
    data.to_netcdf(tmp_path / "in.nc")
    assert copy(tmp_path / "in.nc", tmp_path / "out.nc").exit_code == 0
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "out.nc"), data.isel(sample=order(9)))
    refused = copy(tmp_path / "in.nc", tmp_path / "no.nc", "--apply-to", "image")
    assert "they share a dimension" in refused.output


def test_arrays_without_names_for_their_axes_must_agree(tmp_path):
    arrays = {"x": arange(9, 4), "y": arange(9), "classes": arange(5)}
    np.savez(source := tmp_path / "in.npz", **arrays)
    target = tmp_path / "out.zarr"
    assert "have 9 and 5 rows" in copy(source, target).output
    assert not target.exists()
    assert copy(source, target, "--apply-to", "[xy]").exit_code == 0
    for name, values in dr.open_group(target).items():
        assert_same(values, arrays[name][slice(None) if name == "classes" else order(9)])


def test_labels_follow_images_that_alone_are_rearranged(tmp_path):
    np.savez(source := tmp_path / "in.npz", x=arange(9, 4, 2), y=arange(9), classes=arange(5))
    pattern = "--pattern", "n w c -> n c w"
    assert copy(source, tmp_path / "out.zarr", "--apply-to", "x", *pattern).exit_code == 0
    group = dr.open_group(tmp_path / "out.zarr")
    assert_same(group["x"], arange(9, 4, 2)[order(9)].mT)
    assert_same(group["y"], arange(9)[order(9)])
    assert_same(group["classes"], arange(5))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert (
            "moves 'x' and not 'y'" in copy(source, tmp_path / "x.zarr", "--apply-to", "x").output
        )


def test_labels_along_another_dimension_are_not_left_behind(tmp_path):
    data = xr.Dataset({"x": (("a", "b"), arange(9, 4)), "y": ("c", arange(9))})
    data.to_netcdf(source := tmp_path / "in.nc")
    target = tmp_path / "out.nc"
    assert "could mean the dimension" in copy(source, target).output
    assert copy(source, target, "--apply-to", "*").exit_code == 0
    xr.testing.assert_equal(xr.load_dataset(target), data.isel(a=order(9), c=order(9)))


@pytest.mark.filterwarnings("always")
def test_a_shuffle_that_leaves_rows_in_place_says_so(tmp_path):
    for number, part in enumerate(np.split(arange(12, 4), 3)):
        np.save(tmp_path / f"part{number}.npy", part)
    parts = tmp_path / "part*.npy"
    assert "add --concat 0" in copy(parts, tmp_path / "files.npy").output
    assert "Warning" not in copy(parts, tmp_path / "rows.npy", "--concat", 0).output
    assert_same(np.load(tmp_path / "rows.npy"), arange(12, 4)[order(12)])
    np.savez(source := tmp_path / "in.npz", x=arange(9, 4), y=arange(9))
    some = copy(source, tmp_path / "out.zarr", "--apply-to", "x", "--select", ":5")
    assert "moves 'x' and not 'y'" in some.output
