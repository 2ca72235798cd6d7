"""Files of bare items, whose dtype and shape the user knows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from draster._formats.protocol import Format
from draster._regions.box import Shape
from draster._storage.memory import check_dtype
from draster._storage.metadata import Metadata
from draster._storage.raw_writer import RawWriter
from draster._storage.sink import WriteRequest
from draster._storage.source import Contents
from draster._storage.stored_file import StoredFile


def open_binary(file: StoredFile, dtype: Any, shape: Shape, offset: int) -> Contents:
    """The items must fill the file from `offset` on: a wrong guess rarely does.

    One extent of `shape` may be -1, for as many as the file holds.
    """
    import ml_dtypes  # noqa: F401  (teaches NumPy the names "bfloat16" and "float8_...")

    try:
        dtype = np.dtype(dtype)
    except (TypeError, SyntaxError):  # NumPy parses parts of a comma-separated dtype as Python
        raise TypeError(
            f"data type {dtype!r} not understood: give a NumPy name such as uint16 or float32, "
            "or a code that counts bytes, such as '>u2' for big-endian uint16"
        ) from None
    check_dtype(dtype)
    if dtype.itemsize == 0 or dtype.subdtype:
        raise TypeError(f"dtype {dtype} is not the type of one item of a fixed size")
    if min(shape, default=0) < -1 or shape.count(-1) > 1:
        raise ValueError(f"the shape {shape} can have one -1 and no other negative extent")
    if not 0 <= offset <= file.size_bytes:
        raise ValueError(
            f"offset {offset} is outside the {file.size_bytes:,} bytes of {file.location}"
        )

    data_bytes = file.size_bytes - offset
    known_bytes = math.prod(extent for extent in shape if extent != -1) * dtype.itemsize
    if -1 in shape and known_bytes and data_bytes % known_bytes == 0:
        shape = tuple(data_bytes // known_bytes if extent == -1 else extent for extent in shape)
    elif -1 in shape or data_bytes != known_bytes:
        raise ValueError(
            f"{file.location} has {data_bytes:,} bytes{f' after offset {offset}' * bool(offset)}, "
            f"but {dtype} of shape {shape} takes {'a multiple of ' * (-1 in shape)}"
            f"{known_bytes:,}; check the dtype and shape, or give the header's length as offset"
        )
    return Contents("raw binary", {"": file.raw(offset, shape, dtype, Metadata())})


def _create(request: WriteRequest) -> RawWriter:
    ((name, spec),) = request.arrays.items()
    if spec.dtype.hasobject:
        raise TypeError(f"a raw binary file holds items of a fixed size, not {spec.dtype}")
    files = {request.name: (b"", {name: 0}, math.prod(spec.shape) * spec.dtype.itemsize)}
    return RawWriter(request, files, {"format": "raw binary"})


# With no header it is never recognised: `open_binary` is for the user to ask for.
FORMAT = Format(
    "raw binary", (".bin",), lambda *_: False, lambda _: None, _create, one_array=True, precedence=3
)
