"""Add a file format from another package. See "Adding a format" in docs/contributing.md."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np

from draster._formats.protocol import Format
from draster._io.folder import Folder
from draster._storage.memory import check_dtype
from draster._storage.metadata import Metadata
from draster._storage.raw_writer import RawWriter
from draster._storage.sink import WriteRequest
from draster._storage.source import Contents, digest
from draster._storage.stored_file import StoredFile

__all__ = ["file_format", "raw_array"]


def __dir__() -> list[str]:
    return __all__


def file_format(
    name: str,
    suffixes: Iterable[str],
    *,
    recognises: Callable[[bytes], bool],
    open: Callable[[BinaryIO], Mapping[str, Any]],
    create: Callable[[Mapping[str, Any]], tuple[bytes, Mapping[str, int]]] | None = None,
    one_array: bool = False,
) -> object:
    """Return a format, for an entry point in the group "draster.formats" to name.

    `recognises` is given at least the first 4 KiB of a file. `open` is given the file, seekable,
    and returns a `raw_array` for each name; a lone array has the name "". `create` is given, by
    name, objects with `shape`, `dtype`, `dims` and `attrs`, and returns the file's header and the
    offset of each array. With `one_array` it is never given a group.
    """
    suffixes = tuple(suffix.lower() for suffix in suffixes)
    if not suffixes or not all(suffix[1:] and suffix[0] == "." for suffix in suffixes):
        raise ValueError(f"the suffixes of {name} must be a list such as ['.abc']")

    def recognises_head(folder: Folder, key: str, head: bytes) -> bool:
        try:
            return recognises(head)
        except Exception as error:  # it is shown other formats' files too
            warnings.warn(f"the format plug-in {name!r} failed: {error!r}", stacklevel=2)
            return False

    def open_file(file: StoredFile) -> Contents:
        with file.naming_errors(Exception), file.stream() as stream:
            return Contents(name, {key: source(file) for key, source in open(stream).items()})

    def create_file(request: WriteRequest) -> RawWriter:
        assert create
        arrays = {
            key: SimpleNamespace(
                shape=spec.shape,
                dtype=spec.dtype,
                dims=spec.metadata.dims,
                attrs=dict(spec.metadata.attrs),
            )
            for key, spec in request.arrays.items()
        }
        header, offsets = create(arrays)
        end = len(header)
        sizes = {key: math.prod(x.shape) * x.dtype.itemsize for key, x in arrays.items()}
        offsets = {key: operator.index(offsets.get(key, -1)) for key in arrays}
        for start, size_bytes in sorted(zip(offsets.values(), sizes.values(), strict=True)):
            if start < end:
                raise ValueError(f"the format {name} leaves an array no room of its own: {offsets}")
            end = start + size_bytes
        files = {request.name: (header, offsets, end)}
        return RawWriter(request, files, {"format": name, "files": digest(files)})

    writes = create_file if create else None
    return Format(name, suffixes, recognises_head, open_file, writes, one_array=one_array)


def raw_array(
    offset: int,
    shape: Sequence[int],
    dtype: Any,
    *,
    dims: Sequence[str | None] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> object:
    """Describe an array that lies uncompressed, in row-major order, at `offset` in its file."""
    check_dtype(dtype := np.dtype(dtype))
    if dims is not None and len(dims) != len(shape):
        raise ValueError(f"the dimensions {dims} do not fit the shape {shape}")
    metadata = Metadata(dims=None if dims is None else tuple(dims), attrs=dict(attrs or {}))
    return lambda file: file.raw(offset, tuple(shape), dtype, metadata)
