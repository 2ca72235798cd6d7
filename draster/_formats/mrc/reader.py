"""Open an MRC file as mrcfile shapes it, with its voxel size and origin."""

from __future__ import annotations

from functools import partial
from typing import Any

import mrcfile
import numpy as np
from mrcfile import utils
from mrcfile.mrcinterpreter import MrcInterpreter

from draster._regions.box import Box
from draster._storage.axes import Axis
from draster._storage.metadata import Metadata
from draster._storage.planes import PlanesSource
from draster._storage.reference import LibrarySource
from draster._storage.source import Contents
from draster._storage.stored_file import StoredFile

_IMOD_STAMP = 1146047817
_IMOD_OFFSET = 152  # of its stamp, which its flags follow


def open_mrc(file: StoredFile) -> Contents:
    with file.naming_errors(ValueError, ZeroDivisionError), file.stream() as stream:
        header = MrcInterpreter(stream, header_only=True).header
        dtype, shape = utils.data_dtype_from_header(header), utils.data_shape_from_header(header)
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, _IMOD_OFFSET)
    if dtype == "i1" and stamp == _IMOD_STAMP and not flags & 1:  # IMOD's bytes may be unsigned
        dtype = np.dtype("u1")
    labels = [bytes(text).decode(errors="replace").strip() for text in header.label[: header.nlabl]]
    metadata = Metadata(attrs={"labels": labels} if labels else {})
    metadata = metadata.with_axes([*[Axis()] * (len(shape) - 3), *_axes(header)[-len(shape) :]])
    offset = header.nbytes + int(header.nsymbt)
    source = PlanesSource(file, "", [offset], (), tuple(map(int, shape)), dtype, metadata)
    if not source.remote:
        source.library = partial(LibrarySource, source, partial(_read_mapped, file.location))
    return Contents("MRC", {"": source})


def _axes(header: Any) -> list[Axis]:
    """Return the axes of sections, rows and columns, each of which may be any of x, y and z."""
    order = [int(header.maps), int(header.mapr), int(header.mapc)]
    names = ["xyz"[n - 1] for n in order] if sorted(order) == [1, 2, 3] else list("zyx")
    has_origin = any(header.origin.item())
    axes = []
    for name, start in zip(names, (header.nzstart, header.nystart, header.nxstart), strict=True):
        count, length = int(header[f"m{name}"]), float(header.cella[name])
        size = float(f"{length / count:.7g}") if count > 0 and 0 < length < np.inf else None
        offset = float(header.origin[name]) if has_origin else int(start) * (size or 0)
        axes.append(Axis(name, "Å", size, offset or None) if size else Axis(name))
    if header.ispg == 0:  # a stack of separate images
        axes[0] = Axis()
    return axes


def _read_mapped(path: str, box: Box, out: np.ndarray) -> None:
    with mrcfile.mmap(path) as mrc:
        out[...] = box.of(mrc.data)
