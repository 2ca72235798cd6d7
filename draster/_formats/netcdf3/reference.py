"""NetCDF 3 variables as netCDF4 or SciPy reads them, to check our own reader against."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from draster._regions.box import Box
from draster._storage.source import Source, Traffic
from draster._storage.stored_file import FileSource

_LIBRARY_BYTES = 8 * 2**20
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
                return _LibrarySource(ours, visit)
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


class _LibrarySource(FileSource):
    ranged = True

    def __init__(self, ours: FileSource, visit: _Visit) -> None:
        super().__init__(ours.file, ours.name, ours.shape, ours.dtype, ours.metadata)
        self.visit = visit

    def read(self, box: Box, out: np.ndarray) -> None:
        with self.file.naming_errors(OSError, RuntimeError, LookupError):
            self.visit(self.label, self.name, lambda v: np.copyto(out, v[box.slices or ...]))

    def overhead_bytes(self, box_bytes: int) -> int:
        return _LIBRARY_BYTES + 2 * box_bytes

    def traffic(self, box: Box) -> Traffic:
        return Traffic(box.size * self.dtype.itemsize, math.prod(box.shape[:-1]))
