"""Find the files behind another library's lazy array, such as the store that a dask graph reads."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from draster._extras import is_instance
from draster._formats.registry import formats
from draster._io.folder import is_url, local_path, public_location
from draster._io.opening import open_folder, open_parent
from draster._io.store_identity import roots_of
from draster._io.stores import StoreLocation, as_location
from draster._storage.memory import MemorySource
from draster._storage.metadata import Metadata
from draster._storage.source import Source, digest

_CONTAINERS = (dict, list, tuple, set, frozenset, functools.partial, types.CellType)
_SKIPPED = (type, types.ModuleType, int, float, bytes, slice, type(None), np.generic, np.dtype)
# Their objects hold arrays. Another library's, such as a client or a logger, may lead anywhere.
_LIBRARIES = ("dask", "xarray", "draster", "h5netcdf", "tifffile", "rioxarray", "toolz", "cytoolz")
_OTHER_DEPTH = 2
_SUFFIXES = (".npz", ".grib", ".grib2", ".bin", ".raw")


class _Mention(str):
    """A path in a user's own settings, which may as well name the result as an input."""

    __slots__ = ()


@functools.cache
def _suffixes() -> tuple[str, ...]:
    return *_SUFFIXES, *(suffix for one in formats() for suffix in one.suffixes)


def files_behind(root: Any) -> tuple[str, ...]:
    """Return the paths and URLs of the arrays that `root` refers to, open or by name."""
    found: set[str] = set()
    mentioned: set[str] = set()
    seen, pending = {}, [(root, _OTHER_DEPTH, False)]
    while pending:
        obj, depth, settings = pending.pop()
        if isinstance(obj, _SKIPPED) or (id(obj), settings) in seen:
            continue
        if isinstance(obj, str) and not obj.lower().rstrip("/").endswith(_suffixes()):
            continue
        seen[id(obj), settings] = obj
        if (locations := _locations(obj)) is not None:
            named = isinstance(obj, str | os.PathLike)
            (mentioned if settings and named else found).update(locations)
            continue
        if isinstance(obj, types.FunctionType):
            held = [obj.__closure__, obj.__defaults__, obj.__kwdefaults__]
        elif isinstance(obj, _CONTAINERS) or type(obj).__module__.split(".")[0] in _LIBRARIES:
            held = gc.get_referents(obj)
            settings |= isinstance(obj, types.CellType) and any(type(x) is dict for x in held)
        else:
            settings |= not hasattr(type(obj), "__getitem__")  # an array's own path is read
            held, depth = gc.get_referents(obj) if depth else [], depth - 1
        pending += [(item, depth, settings) for item in held]
    return tuple(sorted([*found, *map(_Mention, mentioned - found)]))


def protected(source: Source, replaced: str | None) -> list[str]:
    """Return the files of a source. The target to be `replaced` is none if it is only mentioned."""
    reached = (p for p in source.reached() if p != replaced or not isinstance(p, _Mention))
    return [*source.locations, *reached]


def stamp(location: str) -> str:
    """Return a digest of the sizes and modification times of a local file, or a folder's files."""
    if is_url(location):  # only the library that reads it has the credentials
        return ""
    parent, name = open_parent(location)
    return digest(parent.stat(name), sorted(open_folder(location).scan()))


def _locations(obj: Any) -> Iterable[str] | None:
    """Return what `obj` itself names, or None if it is only to be looked into."""
    if isinstance(obj, str | os.PathLike):
        return _existing(
            [obj] if os.fsdecode(obj).lower().rstrip("/").endswith(_suffixes()) else []
        )
    if isinstance(obj, Source):
        return *obj.locations, *obj.reached()
    if isinstance(obj, Metadata):
        return obj.opened_files
    if isinstance(obj, np.ndarray):
        return () if obj.dtype.hasobject else MemorySource(obj).locations
    if is_instance(obj, "zarr", "Array"):
        roots = [f"{root}/{obj.path}".rstrip("/") for root in roots_of(obj.store)]
        return roots or [StoreLocation(as_location(obj))]  # the name alone, which pickles
    if is_instance(obj, "zarr", "Group"):
        return ()  # only its arrays are read
    if is_instance(obj, "h5py", "Dataset"):
        return _hdf5_files(obj) if obj else ()
    if is_instance(obj, "netCDF4", "Variable"):
        return _existing([obj.group().filepath()])
    if is_instance(obj, "xarray.backends", "CachingFileManager"):
        # The field is private. Without it, the file is found among all that the object holds.
        return _existing(obj._args[:1]) if hasattr(obj, "_args") else None
    if is_instance(obj, "tensorstore", "TensorStore"):
        with contextlib.suppress(ValueError):  # one with no spec is in memory
            return list(_kvstore_paths(obj.spec().to_json()))
    return None


def _existing(names: Iterable[Any]) -> list[str]:
    texts = [os.fsdecode(name) for name in names if isinstance(name, str | os.PathLike)]
    return [public_location(text) for text in texts if is_url(text) or os.path.exists(text)]


def _hdf5_files(dataset: Any) -> list[str]:
    """Return a dataset's files. Raise `OSError` if one is lost, which h5py would read as fill."""
    files = _existing([dataset.file.filename])
    if dataset.is_virtual or dataset.external:
        from draster._formats.hdf5.reach import Reach

        (reach := Reach(remote=False)).check_storage(dataset)
        files += reach.found.values()
    return files


def _kvstore_paths(spec: Any) -> Iterator[str]:
    """Yield the files and buckets in a TensorStore spec, which may stack several arrays."""
    if isinstance(spec, dict):
        driver, path = spec.get("driver"), spec.get("path")
        if driver == "file" and path:
            yield local_path(path)
        elif driver in ("s3", "gcs"):
            yield f"{driver}://{spec.get('bucket')}/{path or ''}".rstrip("/")
    if isinstance(spec, dict | list):
        for item in spec.values() if isinstance(spec, dict) else spec:
            yield from _kvstore_paths(item)
