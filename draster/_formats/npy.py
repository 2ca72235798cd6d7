"""NumPy's `.npy` files."""

from __future__ import annotations

import ast
import contextlib
import copy
import math
import re
import struct
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from draster._formats.protocol import Format, starts_with
from draster._limits import MAX_NPY_HEADER_BYTES
from draster._regions.box import Box, Shape
from draster._storage.metadata import Metadata
from draster._storage.raw import checked_shape
from draster._storage.raw_writer import RawWriter
from draster._storage.reference import LibrarySource
from draster._storage.sink import WriteRequest, made_of
from draster._storage.source import Contents, Source
from draster._storage.stored_file import StoredFile

# For each major version: how the header's length is stored, and the header's encoding.
_VERSIONS = {1: ("<H", "latin1"), 2: ("<I", "latin1"), 3: ("<I", "utf8")}
_MAGIC_BYTES = npy_format.MAGIC_LEN
_FIRST_READ_BYTES = 4096
_NUMPY_HEADER_LENGTH = 10_000  # the longest that `np.load` takes unless told otherwise


def read_layout(
    label: str, read: Callable[[int], bytes | None], size_bytes: int
) -> tuple[int, Shape, np.dtype[Any], Shape | None]:
    """Return the data's offset, stored shape, dtype and `axes`. `read` gives the first bytes."""
    text, offset = _read_header(label, read, size_bytes)
    fields, shape_key, rest = text.rpartition("'shape'")
    text = fields + shape_key + re.sub(r"(?<=\d)L\b", "", rest)  # Python 2 wrote (3L, 4L)
    try:
        header = ast.literal_eval(text)
        dtype = npy_format.descr_to_dtype(header["descr"])
        shape, fortran = header["shape"], header["fortran_order"]
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError):
        raise ValueError(f"{label} is corrupt: its .npy header cannot be read") from None
    if dtype.hasobject:
        raise TypeError(f"{label} holds Python objects; only fixed-size dtypes can be rearranged")
    shape, axes = checked_shape(shape, label), None
    if fortran and len(shape) > 1:
        shape, axes = shape[::-1], tuple(reversed(range(len(shape))))
    return offset, shape, dtype, axes


def open_npy(file: StoredFile) -> Contents:
    read = partial(file.folder.read, file.key, 0)
    offset, shape, dtype, axes = read_layout(file.location, read, file.size_bytes)
    source = file.raw(offset, shape, dtype, Metadata())
    source.axes = axes
    if not source.remote:  # NumPy reads parts only of a file that it can map
        ours = copy.copy(source)
        source.library = partial(LibrarySource, ours, partial(_read_mapped, ours))
    return Contents("npy", {"": source})


def _read_mapped(ours: Source, box: Box, out: np.ndarray) -> None:
    mapped = npy_format.open_memmap(ours.label, "r", max_header_size=MAX_NPY_HEADER_BYTES)
    values = box.of(mapped.T if ours.axes else mapped)
    if values.dtype != out.dtype:
        raise ValueError(f"NumPy finds the dtype {values.dtype}, not {out.dtype}")
    item = np.dtype((np.void, out.itemsize))  # NumPy would skip the padding of records
    out.view(item)[...] = values.view(item)


def _read_header(
    label: str, read: Callable[[int], bytes | None], size_bytes: int
) -> tuple[str, int]:
    """Return the header's text and the data's offset. NumPy has no public reader for version 3."""
    head = read(_FIRST_READ_BYTES) or b""
    if len(head) < _MAGIC_BYTES + 4:
        raise ValueError(f"{label} is truncated: it ends inside its header")
    version = head[_MAGIC_BYTES - 2]
    if version not in _VERSIONS:
        raise ValueError(f"{label} is corrupt, or in the unknown .npy version {version}")
    length_format, encoding = _VERSIONS[version]
    (header_bytes,) = struct.unpack_from(length_format, head, _MAGIC_BYTES)
    if header_bytes > MAX_NPY_HEADER_BYTES:
        raise ValueError(
            f"{label} states a header of {header_bytes:,} bytes; "
            f"the limit is {MAX_NPY_HEADER_BYTES:,}"
        )
    start = _MAGIC_BYTES + struct.calcsize(length_format)
    stop = start + header_bytes
    if stop > size_bytes:
        raise ValueError(f"{label} is truncated: it ends inside its header")
    if stop > len(head):
        head = read(stop) or b""
    return head[start:stop].decode(encoding, "replace"), stop


def _describable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the same bytes as a header can state them: no metadata, and fields in file order."""
    if dtype.subdtype:
        return np.dtype((_describable(dtype.subdtype[0]), dtype.shape))
    if dtype.names is None:
        return np.dtype(dtype.str)
    fields: Any = dtype.fields
    names = sorted(dtype.names, key=lambda name: fields[name][1])
    if tuple(names) != dtype.names:
        warnings.warn(f"a .npy file lists fields as they lie in memory: {names}", stacklevel=2)
    titles = [fields[name][2] if len(fields[name]) > 2 else None for name in names]
    layout: Any = {
        "names": list(map(str, names)),
        "formats": [_describable(fields[name][0]) for name in names],
        "offsets": [fields[name][1] for name in names],
        "titles": [str(title) if isinstance(title, str) else title for title in titles],
        "itemsize": dtype.itemsize,
    }
    return np.dtype(layout)


def _descr(dtype: np.dtype[Any]) -> Any:
    plain = _describable(dtype)
    with contextlib.suppress(ValueError, TypeError, SyntaxError):
        descr = npy_format.dtype_to_descr(plain)
        if npy_format.descr_to_dtype(ast.literal_eval(repr(descr))) == plain:
            return descr
    raise TypeError(
        f"a .npy header cannot describe {dtype}: its fields overlap, or have odd titles"
    )


def _header(shape: Shape, dtype: np.dtype[Any]) -> bytes:
    descr = _descr(dtype)
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape!r}, }}"
    version = 3 if not text.isascii() else 1 if len(text) < 65_000 else 2
    length_format, encoding = _VERSIONS[version]
    body = text.encode(encoding)
    start = _MAGIC_BYTES + struct.calcsize(length_format)
    body += b" " * (-(start + len(body) + 1) % npy_format.ARRAY_ALIGN) + b"\n"
    if len(body) > MAX_NPY_HEADER_BYTES:
        raise ValueError(
            f"these records need a .npy header of {len(body):,} bytes; "
            f"the limit is {MAX_NPY_HEADER_BYTES:,}"
        )
    if len(body.decode(encoding)) > _NUMPY_HEADER_LENGTH:
        warnings.warn(
            f"these records need a long .npy header: give np.load max_header_size={len(body)}",
            stacklevel=2,
        )
    return npy_format.magic(version, 0) + struct.pack(length_format, len(body)) + body


def _create(request: WriteRequest) -> RawWriter:
    ((name, spec),) = request.arrays.items()
    if not made_of(spec.dtype, "biufcmMSUV"):
        raise TypeError(
            f"the .npy format has no {spec.dtype} type: store it as .zarr or .safetensors"
        )
    header = _header(tuple(map(int, spec.shape)), spec.dtype)
    size_bytes = len(header) + math.prod(spec.shape) * spec.dtype.itemsize
    files = {request.name: (header, {name: len(header)}, size_bytes)}
    return RawWriter(request, files, {"format": "npy", "header": header.decode("latin1")})


FORMAT = Format(".npy", (".npy",), starts_with(rb"\x93NUMPY"), open_npy, _create, one_array=True)
