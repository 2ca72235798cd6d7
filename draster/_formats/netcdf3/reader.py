"""NetCDF 3: the classic, 64-bit offset and 64-bit data formats.

The header is read here because no library tells where a variable lies, and because the NetCDF
library reads the lost end of a truncated file as zeros.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from draster._formats.netcdf3.reference import library_source
from draster._formats.text_numbers import with_numbers
from draster._limits import MAX_HEADER_BYTES
from draster._regions.box import ceil_div
from draster._storage.marks import fitting_fill
from draster._storage.metadata import Metadata
from draster._storage.planes import PlanesSource
from draster._storage.source import Contents
from draster._storage.stored_file import StoredFile

T = TypeVar("T")

_DTYPES = dict(
    enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], start=1)
)


class _Variable(NamedTuple):
    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]  # starts with 0 along the record dimension
    attrs: dict[str, Any]
    dtype: np.dtype[Any]
    offset: int

    @property
    def in_records(self) -> bool:
        return self.shape[:1] == (0,)

    @property
    def record_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def open_netcdf3(file: StoredFile) -> Contents:
    with file.naming_errors(ValueError, LookupError), file.stream() as stream:
        header = _Header(stream, file.size_bytes)

    in_records = [variable for variable in header.variables if variable.in_records]
    stride = sum(_padded(variable.record_bytes) for variable in in_records)
    if len(in_records) == 1:  # the format's one exception to padding
        stride = in_records[0].record_bytes
    records = header.records
    if records is None:
        records = (file.size_bytes - in_records[0].offset) // stride if stride else 0

    arrays = {}
    for variable in header.variables:
        name, dims, shape, attrs, dtype, offset = variable
        attrs = with_numbers(attrs, dtype)
        fill_value = fitting_fill(attrs.get("_FillValue"), dtype)
        metadata = Metadata(dims=dims, attrs=attrs, fill_value=fill_value)
        if variable.in_records:
            offsets = range(offset, offset + records * stride, stride or 1)
            arrays[name] = PlanesSource(file, name, offsets, (records,), shape[1:], dtype, metadata)
        else:
            arrays[name] = PlanesSource(file, name, [offset], (), shape, dtype, metadata)
        source = arrays[name]
        source.library = functools.partial(library_source, copy.copy(source))
    return Contents("NetCDF 3", arrays, {"": header.attrs}, encoding={"netcdf": True})


def _padded(nbytes: int) -> int:
    return 4 * ceil_div(nbytes, 4)


class _Header:
    def __init__(self, stream: BinaryIO, file_bytes: int) -> None:
        self._stream, self._bytes_left = stream, min(file_bytes, MAX_HEADER_BYTES)
        magic = self._take(4)
        if magic not in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            raise ValueError("it is not a NetCDF 3 file")
        self._count_bytes = 8 if magic[3] == 5 else 4
        self._offset_bytes = 4 if magic[3] == 1 else 8
        records = self._count()
        # A writer that streams leaves all bits set, and the count follows from the file's size.
        self.records = None if records == 256**self._count_bytes - 1 else records
        self._dims = self._list(lambda: (self._name(), self._count()))
        self.attrs = dict(self._list(self._attribute))
        self.variables = self._list(self._variable)

    def _take(self, nbytes: int) -> bytes:
        self._bytes_left -= (padded := nbytes + -nbytes % 4)
        if self._bytes_left < 0:
            raise ValueError(f"its header is cut short, or is over {MAX_HEADER_BYTES >> 20} MiB")
        return self._stream.read(padded)[:nbytes]

    def _count(self) -> int:
        return int.from_bytes(self._take(self._count_bytes))

    def _name(self) -> str:
        """A name that was shortened in place is padded with NULs."""
        return self._take(self._count()).partition(b"\0")[0].decode(errors="surrogateescape")

    def _dtype(self) -> np.dtype[Any]:
        code = int.from_bytes(self._take(4))
        if code not in _DTYPES:
            raise ValueError(f"its header names the unknown type {code}")
        return np.dtype(_DTYPES[code])

    def _list(self, item: Callable[[], T]) -> list[T]:
        self._take(4)  # a tag that says what the list holds
        return [item() for _ in range(self._count())]

    def _attribute(self) -> tuple[str, Any]:
        name, dtype = self._name(), self._dtype()
        data = self._take(self._count() * dtype.itemsize)
        if dtype.kind == "S":
            text = data.replace(b"\0", b"")
            return name, text if name == "_FillValue" else text.decode(errors="surrogateescape")
        values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
        return name, values[0] if len(values) == 1 else values

    def _variable(self) -> _Variable:
        name = self._name()
        dims = [self._dims[self._count()] for _ in range(self._count())]
        attrs = dict(self._list(self._attribute))
        dtype = self._dtype()
        self._count()  # its size, which overflows for large variables
        offset = int.from_bytes(self._take(self._offset_bytes))
        names, shape = tuple(name for name, _ in dims), tuple(length for _, length in dims)
        return _Variable(name, names, shape, attrs, dtype, offset)
