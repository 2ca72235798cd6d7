"""Open N5's datasets with their axes reversed, so that x is last, as it lies in the blocks."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import re
import warnings
from typing import Any

from draster._extras import require
from draster._formats.foreign import ForeignSource
from draster._formats.n5 import MARKER
from draster._io.folder import Folder
from draster._io.opening import open_folder
from draster._storage.axes import Axis, downsampled
from draster._storage.codecs import Codecs
from draster._storage.metadata import Metadata
from draster._storage.source import Contents, Source
from draster._storage.stored_file import StoredFile

_LAYOUT = ("n5", "dimensions", "blockSize", "dataType", "compression", "compressionType")
_SIZES, _FACTORS = ("resolution", "pixelResolution"), "downsamplingFactors"
_INHERITED = ("axes", "units", "offset", *_SIZES)  # a dataset may leave these to its group
_OF_AXES = (*_INHERITED, _FACTORS, "transform", "scales", "multiscales")


class _Dataset(ForeignSource):
    def __init__(self, folder: Folder, attrs: dict[str, Any]) -> None:
        tensorstore = require("tensorstore", "n5", f"reading the N5 dataset {folder.location}")
        self.file = StoredFile.of(folder, MARKER)
        spec = {"driver": "n5", "kvstore": {"driver": "file", "path": f"{folder.location}/"}}
        with self.file.naming_errors(ValueError):
            array = tensorstore.open(spec, read=True).result().T
        codec = attrs.get("compression", {}).get("type", "raw")
        home, name = os.path.split(folder.location)
        level = int(name[1:]) if re.fullmatch(r"s[0-9]+", name) else 0
        metadata = Metadata(
            chunks=tuple(attrs["blockSize"][::-1]),
            attrs=_others(attrs),
            compressor=None if codec == "raw" else Codecs(({"id": _nearest(codec)},)),
            encoding={"full_resolution": os.path.join(home, "s0")} if level else {},
        )
        try:
            stated = _completed(attrs, open_folder(home), level)
            metadata = metadata.with_axes(_axes(stated, array.rank))
        except (ValueError, TypeError, LookupError) as error:
            what = f"{folder.location}: leaving out its axes and voxel size"
            warnings.warn(f"{what}: {error!r:.100}", stacklevel=2)
        super().__init__(array, folder.location, array.dtype.numpy_dtype, metadata)
        self.locations = (folder.location,)

    def __dask_tokenize__(self) -> Any:
        """Leave out the TensorStore, which pickles the time at which it was opened."""
        from dask.tokenize import normalize_token

        return normalize_token((self.file, self.metadata))

    def reached(self) -> tuple[str, ...]:
        return ()

    def check_current(self) -> None:
        self.file.check_unchanged()

    def fingerprint(self) -> str:
        self.check_current()
        return super().fingerprint()


def open_n5(root: Folder) -> Contents | None:
    if root.remote:
        raise ValueError(f"{root.location} is N5, which is read only from a disk")
    arrays: dict[str, Source] = {}
    groups, unreadable, seen = {}, {}, set()
    waiting = [""]
    for path in waiting:  # it grows as groups are found
        attrs = _attrs(folder := root.child(path))
        if "dimensions" in attrs and "dataType" in attrs:
            try:
                arrays[path] = _Dataset(folder, attrs)
            except ValueError as error:
                unreadable[path] = str(error)
        elif (real := os.path.realpath(folder.location)) not in seen:
            seen.add(real)
            groups[path] = _others(attrs)
            waiting += [posixpath.join(path, name) for name in sorted(folder.subfolders())]
    return Contents("N5", arrays, groups, unreadable) if arrays or unreadable else None


def _attrs(folder: Folder) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(attrs := json.loads(folder.read(MARKER) or b"{}"), dict):
            return attrs
    raise ValueError(f"{folder.locate(MARKER)} is corrupt: it holds no JSON object")


def _others(attrs: dict[str, Any]) -> dict[str, Any]:
    # `units` as text is that of the values.
    return {
        key: value
        for key, value in attrs.items()
        if key not in (*_LAYOUT, *_OF_AXES) or (key == "units" and isinstance(value, str))
    }


def _nearest(codec: str) -> str:
    return codec if codec in ("gzip", "zstd") else f"N5 compression {codec}"


def _completed(own: dict[str, Any], home: Folder, level: int) -> dict[str, Any]:
    """Add what the group states. The factors that remain are those that the size lacks."""
    group, full = {}, own
    with contextlib.suppress(ValueError, OSError):
        group = _attrs(home)
        full = _attrs(home.child("s0")) if level else own
    attrs = {key: group[key] for key in _INHERITED if key in group} | own
    if "transform" in own or attrs.keys().isdisjoint(_SIZES):
        return attrs
    # Some tools repeat the full resolution's size in each level, and others state the level's own.
    key = next(key for key in _SIZES if key in attrs)
    repeated = (group | full).get(key) if level else None
    if key in own and (own[key] != repeated if repeated else key == "resolution"):
        return attrs | {_FACTORS: None}
    if level and _FACTORS not in own:
        if not (listed := group.get(_FACTORS, group.get("scales"))):
            raise ValueError("nothing says how much coarser than s0 it is")
        attrs[_FACTORS] = listed[level]
    return attrs


def _axes(attrs: dict[str, Any], rank: int) -> list[Axis]:
    """Read the conventions of COSEM, of Neuroglancer and of N5 Viewer."""
    nothing: list[Any] = [None] * rank
    if isinstance(cosem := attrs.get("transform"), dict):  # it lists x last
        step = -1 if cosem.get("ordering") == "F" else 1
        fields = (cosem[key][::step] for key in ("axes", "units", "scale", "translate"))
        found = zip(*fields, nothing, strict=True)
        return [Axis(n, unit, float(size), float(at) or None) for n, unit, size, at, _ in found]
    sizes, units = attrs.get("resolution", attrs.get("pixelResolution")), attrs.get("units")
    if isinstance(sizes, dict):
        sizes, units = sizes["dimensions"], [sizes.get("unit")] * rank
    names = attrs.get("axes") or (list("xyz"[:rank]) if sizes and rank <= 3 else nothing)
    factors = (sizes and attrs.get(_FACTORS)) or [1] * rank
    stated = names, units if isinstance(units, list) else nothing, sizes or nothing
    found = zip(*stated, attrs.get("offset", nothing), factors, nothing, strict=True)
    axes = []
    for name, unit, size, at, factor, _ in found:
        axis = Axis(name or None, unit or None, size and float(size), (size and at) or None)
        axes.append(downsampled(axis, factor))
    return axes[::-1]
