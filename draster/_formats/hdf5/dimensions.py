"""The names and lengths of datasets' axes: HDF5's labels and scales, and NetCDF 4's dimensions."""

from __future__ import annotations

import contextlib
import functools
import posixpath
import warnings
from typing import Any

import h5py
import numpy as np

from draster._formats.hdf5.attributes import read_attr
from draster._formats.hdf5.handles import LIBRARY_ERRORS
from draster._formats.hdf5.text import decoded
from draster._regions.box import Shape

# NetCDF 4 keeps a dimension with no coordinate as an empty dataset with this NAME, and prefixes
# a variable that has a dimension's name but is not its coordinate.
BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
NOT_A_COORDINATE = "_nc4_non_coord_"


class Dimensions:
    """Which dimension scale, by its path, lies along each axis of each dataset."""

    def __init__(self, datasets: dict[str, h5py.Dataset]) -> None:
        self._datasets = datasets
        scales = {p: d for p, d in datasets.items() if _text(d, "CLASS") == "DIMENSION_SCALE"}
        self.scale_paths = scales.keys()
        self._by_id = {d.id: path for path, d in scales.items()}
        self.bare = {p for p, d in scales.items() if _text(d, "NAME").startswith(BARE_DIMENSION)}
        self._scales: dict[str, tuple[str | None, ...]] = {}
        self._names: dict[str, tuple[str | None, ...]] = {}
        self._lengths: dict[str | None, int] = {}
        for path, dataset in datasets.items():
            try:
                along = self._scales_of(path, dataset)
                self._scales[path], self._names[path] = along, _names(dataset, along)
            except LIBRARY_ERRORS as error:
                warnings.warn(f"dropped the dimension names of {path!r}: {error}", stacklevel=2)
                self._scales[path] = self._names[path] = (None,) * dataset.ndim
            for scale, length in zip(self._scales[path], dataset.shape or (), strict=True):
                self._lengths[scale] = max(length, self._lengths.get(scale, 0))

    @property
    def netcdf(self) -> bool:
        """Tell whether the scales are marked as NetCDF marks its dimensions."""
        return bool(self.bare or self._by_number)

    @functools.cached_property
    def _by_number(self) -> dict[int, str]:
        numbers = {p: _item(self._datasets[p], "_Netcdf4Dimid") for p in self.scale_paths}
        return {int(n): p for p, n in numbers.items() if isinstance(n, np.integer)}

    def _scales_of(self, path: str, dataset: h5py.Dataset) -> tuple[str | None, ...]:
        attrs, is_scale = dataset.attrs, dataset.id in self._by_id
        if is_scale and dataset.ndim == 1:
            return (path,)
        if is_scale and "_Netcdf4Coordinates" in attrs:
            return tuple(self._by_number.get(int(n)) for n in attrs["_Netcdf4Coordinates"])
        if "DIMENSION_LIST" not in attrs:
            return (None,) * dataset.ndim
        scales = (
            h5py.h5r.dereference(references[-1], dataset.id) if len(references) else None
            for references in attrs["DIMENSION_LIST"]
        )
        return tuple(
            s and (self._by_id.get(s) or decoded(h5py.h5i.get_name(s) or b"") or None)
            for s in scales
        )

    def names(self, path: str) -> tuple[str | None, ...] | None:
        names = self._names[path]
        return names if any(names) or self._datasets[path].shape == () else None

    def shape(self, path: str) -> Shape | None:
        """A NetCDF variable is as long as the longest along its unlimited dimensions."""
        dataset = self._datasets[path]
        if dataset.shape is None:
            return None
        axes = zip(self._scales[path], dataset.shape, dataset.maxshape, strict=True)
        return tuple(
            self._lengths[scale] if scale and most is None else length
            for scale, length, most in axes
        )


def _names(dataset: h5py.Dataset, scales: tuple[str | None, ...]) -> tuple[str | None, ...]:
    labelled = h5py.h5a.exists(dataset.id, b"DIMENSION_LABELS")  # a failed read is slow
    labels = list(dataset.attrs["DIMENSION_LABELS"]) if labelled else [""] * dataset.ndim
    if not len(labels) == len(scales) == dataset.ndim:
        raise ValueError("there is not one for each axis")
    if not all(isinstance(label, str | bytes) for label in labels):
        raise TypeError("they are not text")
    pairs = zip(labels, scales, strict=True)
    return tuple(decoded(label) or (scale and posixpath.basename(scale)) for label, scale in pairs)


def _item(dataset: h5py.Dataset, name: str) -> Any:
    """Read an attribute here, since the library's own calls assume that it has the right type."""
    with contextlib.suppress(*LIBRARY_ERRORS):
        if h5py.h5a.exists(dataset.id, name.encode()):
            return np.ravel(read_attr(dataset, name.encode()))[0]
    return None


def _text(dataset: h5py.Dataset, name: str) -> str:
    item = _item(dataset, name)
    return decoded(item) if isinstance(item, str | bytes) else ""
