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
_SIGNED_BYTES, _STANDARD_ORIGIN = 1, 4  # among those
_MRC_2014 = 20140  # the first version that says which way the origin points


def open_mrc(file: StoredFile) -> Contents:
    with file.naming_errors(ValueError, ZeroDivisionError), file.stream() as stream:
        header = MrcInterpreter(stream, header_only=True).header
        dtype, shape = utils.data_dtype_from_header(header), utils.data_shape_from_header(header)
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, _IMOD_OFFSET)
    lacking = ~flags if stamp == _IMOD_STAMP else 0  # where IMOD keeps to its own ways
    if dtype == "i1" and lacking & _SIGNED_BYTES:
        dtype = np.dtype("u1")
    negated = lacking & _STANDARD_ORIGIN and header.nversion < _MRC_2014
    axes = _axes(header, origin_sign=-1 if negated else 1)
    # A stack of separate images. Many programs leave a volume's space group at 0 too.
    if header.ispg == 0 and (header.mz <= 1 or file.location.lower().endswith(".mrcs")):
        axes[0] = Axis()
    labels = [bytes(text).decode(errors="replace").strip() for text in header.label[: header.nlabl]]
    attrs: dict[str, Any] = {"labels": labels} if labels else {}
    if not {*(angles := header.cellb.item())} <= {0, 90}:  # a crystal's axes may be oblique
        attrs["cell_angles"] = list(map(_decimal, angles))
    metadata = Metadata(attrs=attrs).with_axes([Axis(), *axes][-len(shape) :])
    offset = header.nbytes + int(header.nsymbt)
    source = PlanesSource(file, "", [offset], (), tuple(map(int, shape)), dtype, metadata)
    if not source.remote:
        source.library = partial(LibrarySource, source, partial(_read_mapped, file.location))
    return Contents("MRC", {"": source})


def _axes(header: Any, origin_sign: int) -> list[Axis]:
    """Return the axes of sections, rows and columns, each of which may be any of x, y and z."""
    order = [int(header.maps), int(header.mapr), int(header.mapc)]
    names = ["xyz"[n - 1] for n in order] if sorted(order) == [1, 2, 3] else list("zyx")
    has_origin = any(header.origin.item())
    axes = []
    for name, start in zip(names, (header.nzstart, header.nystart, header.nxstart), strict=True):
        count, length = int(header[f"m{name}"]), float(header.cella[name])
        size = _decimal(length / count) if count > 0 and 0 < length < np.inf else None
        offset = _decimal(origin_sign * header.origin[name] if has_origin else start * (size or 0))
        axes.append(Axis(name, "Å", size, offset or None) if size else Axis(name))
    return axes


def _decimal(value: float) -> float:
    """Return the number that was meant by a float32."""
    return float(f"{value:.7g}")


def _read_mapped(path: str, box: Box, out: np.ndarray) -> None:
    with mrcfile.mmap(path) as mrc:
        out[...] = box.of(mrc.data)
