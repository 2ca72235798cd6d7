"""xarray on lazy arrays, against xarray on NumPy."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import draster as dr
from draster._expr.tree import sources
from tests.array_api.tiny_chunks import stored
from tests.support import arange

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def labelled(data):
    coords = {
        "time": pd.date_range("2000-01-28", periods=6),
        "y": np.arange(4.0),
        "x": list("abcde"),
    }
    return xr.DataArray(data, coords, ("time", "y", "x"), name="v")


def points(*positions):
    return xr.DataArray(list(positions), dims="point")


MOVES = {
    "transpose": lambda a: a.transpose("x", "time", "y"),
    "T": lambda a: a.T,
    "stack": lambda a: a.stack(cell=("x", "y")),
    "unstack": lambda a: a.stack(cell=("x", "y")).unstack(),
    "concat": lambda a: xr.concat([a, a.isel(time=slice(2))], "time"),
    "concat new": lambda a: xr.concat([a, a], "member"),
    "roll": lambda a: a.roll(time=2, x=-1),
    "shift": lambda a: a.shift(time=2),
    "pad": lambda a: a.pad(y=(1, 2)),
    "pad wrap": lambda a: a.pad(y=(1, 9), mode="wrap"),
    "isel": lambda a: a.isel(time=slice(None, None, -2), y=1),
    "isel outer": lambda a: a.isel(time=[4, 0, 0], x=[1, 3]),
    "isel pointwise": lambda a: a.isel(y=points(3, 0, 1), x=points(1, 1, 4)),
    "sel": lambda a: a.sel(x=["e", "a"], time=slice("2000-02", None)),
    "sortby": lambda a: a.sortby("y", ascending=False),
    "coarsen": lambda a: a.coarsen(time=4, boundary="pad").construct(time=("a", "b")),
    "rolling": lambda a: a.rolling(time=3, center=True).construct("window", stride=2),
    "expand_dims": lambda a: a.expand_dims(member=2).squeeze(),
    "astype": lambda a: a.astype("float32").copy(deep=True),
    "chunk": lambda a: a.chunk(time=-1, x=2),
    "scale": lambda a: (a * 2 + 1).fillna(0).clip(3, 90).round(),
}
SUMS = {
    "mean": lambda a: a.mean("time"),
    "std": lambda a: a.std(("x", "y"), ddof=1),
    "sum": lambda a: a.sum(),
    "max": lambda a: a.max("x", skipna=False),
    "median": lambda a: a.median("x"),
    "quantile": lambda a: a.chunk(x=-1).quantile(0.3, "x") if a.chunks else a.quantile(0.3, "x"),
    "cumsum": lambda a: a.cumsum("y"),
    "argmax": lambda a: a.argmax("y"),
    "anomaly": lambda a: a - a.mean("time"),
    "reflected": lambda a: a.y.values[:, None] * a,
    "where": lambda a: a.where(a.y > 1),
    "reindex": lambda a: a.reindex(y=[2.0, 7.0]),
    "unstack with holes": lambda a: a.stack(cell=("x", "y")).isel(cell=slice(3, None)).unstack(),
    "groupby": lambda a: a.groupby("time.month").mean(),
    "rolling mean": lambda a: a.rolling(time=2).mean(),
    "coarsen mean": lambda a: a.coarsen(y=2).mean(),
    "dot": lambda a: a.dot(a.y),
    "differentiate": lambda a: a.chunk(y=-1).differentiate("y"),
    "zeros_like": lambda a: xr.zeros_like(a),
    "apply_ufunc": lambda a: xr.apply_ufunc(np.hypot, a, a.y, dask="parallelized"),
    "numpy mean": lambda a: np.mean(a),
    "numpy std": lambda a: np.std(a, axis=1),
    "numpy any": lambda a: np.any(a > 3),
    "round": lambda a: (a / 7).round(1).conj(),
    "ufunc": lambda a: np.sqrt(a),
}


@pytest.mark.parametrize("dtype", ["int32", "float64"])
@pytest.mark.parametrize("name", [*MOVES, *SUMS])
def test_operations_are_lazy_and_right(name, dtype):
    operation, array = (MOVES | SUMS)[name], arange(6, 4, 5, dtype=dtype)
    x = stored(array)
    result, expected = operation(labelled(x)), operation(labelled(array)).compute()
    assert isinstance(result.data, dr.Array)
    assert x._expr.source.boxes_read == []
    if name in MOVES:
        assert not any("dask" in source.label for source in sources(result.data._expr))
    loaded = result.compute()
    assert isinstance(loaded.data, np.ndarray)
    assert loaded.dtype == expected.dtype
    xr.testing.assert_allclose(loaded, expected)


def test_showing_reads_nothing():
    x = stored(arange(6, 4, 5))
    dataset = labelled(x).to_dataset()
    assert dr.asarray(dataset.v) is x
    assert "draster.Array" in repr(dataset)
    assert "draster.Array" in repr(dataset.v)
    assert "draster.Array" in dataset._repr_html_()
    assert x._expr.source.boxes_read == []


@pytest.fixture
def dataset():
    kelvin = 250 + arange(6, 4, 5, dtype="float64") / 4
    kelvin[1, 2] = np.nan
    dataset = labelled(kelvin.astype("float32")).to_dataset()
    dataset["packed"] = labelled(kelvin)
    dataset["wet"] = labelled(kelvin > 260)
    dataset["seen"] = dataset.time.variable.to_base_variable() + np.timedelta64(3, "h")
    dataset["note"] = "y", np.array(["a", "bb", "", "é"], object)
    dataset["height"] = 2.0
    dataset["x"] = np.arange(5)
    dataset.packed.encoding = {
        "dtype": "int16",
        "scale_factor": 0.25,
        "add_offset": 250.0,
        "_FillValue": -999,
    }
    return dataset


@pytest.fixture
def jobs(monkeypatch):
    """The arrays that are given to the planner."""
    given, store = [], dr.store
    monkeypatch.setattr(dr, "store", lambda x, *a, **k: (given.append(x), store(x, *a, **k)))
    return given


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ordinary_code_runs_through_the_planner(dataset, jobs, tmp_path, zarr_format):
    if zarr_format == 2:
        del dataset["note"]  # xarray cannot write these strings again, whatever holds them
    dataset.v.encoding["chunks"] = dataset.packed.encoding["chunks"] = (1, 4, 5)
    dataset.to_zarr(tmp_path / "in.zarr", zarr_format=zarr_format)
    opened = xr.open_zarr(tmp_path / "in.zarr", chunked_array_type="draster")
    for variable in opened.variables.values():
        variable.encoding.pop("chunks", None)
    opened.transpose("y", "x", "time").chunk(time=-1, y=2, x=3).to_zarr(
        tmp_path / "out.zarr",
        zarr_format=zarr_format,
        chunkmanager_store_kwargs={"memory": "8MiB", "sync": False},
    )
    xr.testing.assert_identical(
        xr.open_zarr(tmp_path / "out.zarr"), dataset.transpose("y", "x", ...)
    )
    written = zarr.open_group(tmp_path / "out.zarr")
    assert (written["packed"].chunks, written["packed"].dtype) == ((2, 3, 6), "int16")
    assert {path.name for path in (tmp_path / "out.zarr").iterdir() if path.is_dir()} == {
        *dataset.variables
    }
    # Decoding and encoding included, each of the three is one fused pass from the file.
    labels = [source.label for x in jobs if x.ndim == 3 for source in sources(x._expr)]
    assert len(labels) == 3
    assert all("in.zarr" in label for label in labels)


def test_store_takes_the_same_dataset(dataset, tmp_path):
    dataset.to_zarr(tmp_path / "in.zarr")
    opened = xr.open_zarr(tmp_path / "in.zarr", chunked_array_type="draster")
    dr.store(opened.transpose("y", "x", "time").chunk(y=2, x=3), tmp_path / "out.zarr", sync=False)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out.zarr"), dataset.transpose("y", "x", ...))
    assert zarr.open_group(tmp_path / "out.zarr")["packed"].dtype == "int16"


def test_chunk_keeps_the_other_axes_and_dask_can_still_be_asked_for():
    lazy = labelled(stored(arange(6, 4, 5), (1, 3, 5)))
    assert lazy.chunk(time=4).chunks == ((4, 2), (3, 1), (5,))
    assert isinstance(lazy.variable.chunk({"x": 2}).data, dr.Array)
    through_dask = lazy.chunk(time=4, chunked_array_type="dask")
    assert type(through_dask.data).__module__.startswith("dask")
    assert isinstance(through_dask.data.compute(), np.ndarray)
    xr.testing.assert_equal(through_dask, labelled(arange(6, 4, 5)))


def test_appending_regions_and_delayed_writes(tmp_path):
    array, path = arange(6, 4, 5), tmp_path / "out.zarr"
    lazy = labelled(stored(array, (2, 4, 5))).drop_vars("x")
    delayed = lazy[:4].to_zarr(path, compute=False)
    assert not zarr.open_group(path)["v"][:].any()
    delayed.compute()
    lazy[4:].to_zarr(path, append_dim="time")
    (-lazy[2:4]).drop_vars("y").to_zarr(path, region="auto")
    array[2:4] *= -1
    xr.testing.assert_equal(xr.open_zarr(path).v, labelled(array).drop_vars("x"))


def test_other_files_and_stores(dataset, tmp_path):
    dataset.to_netcdf(tmp_path / "in.nc")
    with xr.open_dataset(tmp_path / "in.nc", chunks={}, chunked_array_type="draster") as opened:
        assert isinstance(opened.packed.data, dr.Array)
        turned = opened.transpose("x", ...).chunk(x=2)
        turned.to_netcdf(tmp_path / "out.nc")
        turned.to_zarr(memory := zarr.storage.MemoryStore())
        turned.to_zarr(tmp_path / "out.zarr")
    expected = dataset.transpose("x", ...)
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "out.nc"), expected)
    xr.testing.assert_equal(xr.open_zarr(memory, chunked_array_type="draster"), expected)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out.zarr"), expected)


def test_a_selection_made_before_chunking(dataset, tmp_path):
    dataset.to_zarr(tmp_path / "in.zarr")
    for selection in ({"time": [4, 1], "y": 2}, {"x": slice(None, None, -2)}, {"y": points(0, 3)}):
        part = xr.open_zarr(tmp_path / "in.zarr", chunks=None).isel(selection).transpose()
        xr.testing.assert_equal(
            part.chunk(chunked_array_type="draster"), dataset.isel(selection).transpose()
        )


def test_loading_more_than_the_machine_has_is_refused():
    huge = xr.DataArray(dr.zeros((10**7, 10**7)))
    for load in (huge.load, huge.to_numpy, lambda: huge.values):
        with pytest.raises(dr.MemoryBudgetError, match="store"):
            load()


def test_nothing_changes_for_those_who_do_not_ask():
    script = """
import sys, xarray as xr
chunk = xr.Dataset.chunk
data = xr.DataArray([1, 2]).chunk(1).data
assert type(data).__module__.startswith("dask"), type(data)
assert "draster" in xr.namedarray.parallelcompat.list_chunkmanagers()
assert xr.Dataset.chunk is chunk and not {"numba", "llvmlite"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_map_blocks_goes_chunk_by_chunk():
    data = xr.DataArray(np.arange(40.0).reshape(20, 2), dims=("time", "x"))
    lazy, seen = data.chunk(time=5, chunked_array_type="draster"), []

    def scaled(block, other):
        seen.append(block.shape)
        return block * other

    result = lazy.map_blocks(scaled, [lazy], template=lazy)
    assert isinstance(result.data, dr.Array) and not seen
    xr.testing.assert_equal(result.compute(), data * data)
    assert seen == [(5, 2)] * 4
    whole = xr.map_blocks(lambda block: block + block.sizes["time"], lazy.to_dataset(name="v"))
    xr.testing.assert_equal(whole.v.compute(), data + 5)


def test_interp_of_float32(tmp_path):
    data = xr.DataArray(np.arange(12, dtype="f4").reshape(4, 3), {"y": np.arange(4.0)}, ("y", "x"))
    expected = data.interp(y=[0.3, 2.5]).astype("f4")
    lazy = data.chunk(y=2, chunked_array_type="draster").interp(y=[0.3, 2.5])
    xr.testing.assert_equal(lazy.compute(), expected)
    dr.store(data.chunk(y=2).interp(y=[0.3, 2.5]).to_dataset(name="v"), tmp_path / "a.zarr")
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "a.zarr").v, expected)


def test_a_cast_of_what_dask_computed_can_be_stored(tmp_path):
    plain = xr.DataArray(np.arange(24.0).reshape(6, 4), dims=("time", "x"), name="v")
    lazy = plain.chunk(time=2, chunked_array_type="draster")
    dr.store(lazy.rolling(time=3).mean(), tmp_path / "a.zarr", sync=False)
    xr.testing.assert_allclose(xr.open_zarr(tmp_path / "a.zarr").v, plain.rolling(time=3).mean())
