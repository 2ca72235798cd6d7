"""Store small arrays in the working folder, and see how other libraries find them encoded."""

import shlex

import h5py
import numpy as np
import tensorstore
import xarray as xr
import zarr

import draster as dr
from tests.fixtures.job import command_line

X = (280 + np.sin(np.arange(24 * 40).reshape(24, 40) / 50)).astype("f4")


def store(x, target="o.zarr", **options):
    return dr.store(x, target, sync=False, overwrite=True, **options)


def copy(line):
    return command_line(["draster", "copy", *shlex.split(line), "--no-sync"])


def chain(path="o.zarr"):
    """Return the codecs' names and settings, as zarr-python sees them."""
    array = zarr.open_array(path)
    every = [*array.filters, *array.compressors]
    if array.metadata.zarr_format == 2:
        return {codec.codec_id: codec.get_config() for codec in every}
    return {(d := codec.to_dict())["name"]: d.get("configuration", {}) for codec in every}


def values(path="o.zarr"):
    return zarr.open_array(path)[...]


def by_tensorstore(path):
    return tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": path}})


def filters(path="o.h5", name="data"):
    with h5py.File(path) as file:
        d = file[name]
        return d.shuffle, d.compression_opts, d.fletcher32, d[...].tolist()


def stored_codecs(*source):
    return dr.open(*source)._expr.source.codecs


def dataset():
    coords = {"time": np.arange(24) / 7, "height": ("time", np.arange(24) / 3)}
    return xr.Dataset(
        {"t": (("time", "x"), X), "u": (("time", "x"), -X), "n": ("x", np.arange(40))}, coords
    )
