"""Read NetCDF 3 variables through netCDF4 or SciPy, to check our own reader."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from draster._regions.box import Box
from draster._storage.reference import LibrarySource
from draster._storage.source import Source
from draster._storage.stored_file import FileSource

_lock = threading.Lock()  # the NetCDF library is not safe for threads

# Takes the path, the variable's name, and what to do with the variable while its file is open.
_Visit = Callable[[str, str, Callable[[Any], Any]], Any]


def library_source(ours: FileSource) -> Source:
    """Return `ours` as the first library reads it that is installed and opens the file.

    Neither reads a part of a URL, and a name that is not UTF-8 stops netCDF4.
    """
    for visit in () if ours.remote else (_with_netcdf4, _with_scipy):
        with contextlib.suppress(ImportError, OSError, LookupError, TypeError, ValueError):
            if visit(ours.label, ours.name, lambda variable: variable.shape) == ours.shape:
                read = functools.partial(_read, visit, ours.label, ours.name)
                return LibrarySource(ours, read, whole_boxes=True, copies=2)
    return ours


def _with_netcdf4(path: str, name: str, use: Callable[[Any], Any]) -> Any:
    import netCDF4

    with _lock, netCDF4.Dataset(path) as dataset:
        variable = dataset.variables[name]
        variable.set_auto_maskandscale(False)
        variable.set_auto_chartostring(False)
        return use(variable)


def _with_scipy(path: str, name: str, use: Callable[[Any], Any]) -> Any:
    from scipy.io import netcdf_file

    with open(path, "rb") as stream:
        if stream.read(4) == b"CDF\x05":
            raise ValueError("SciPy does not read the 64-bit data format")
    with netcdf_file(path, mmap=True) as dataset:
        return use(dataset.variables[name.encode(errors="surrogateescape").decode("latin1")].data)


def _read(visit: _Visit, path: str, name: str, box: Box, out: np.ndarray) -> None:
    visit(path, name, lambda variable: np.copyto(out, variable[box.slices or ...]))
