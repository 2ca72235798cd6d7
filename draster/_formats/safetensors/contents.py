"""The tensors of one safetensors file, or of the shards that an index lists."""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import math
import os
import re
from collections.abc import Callable
from typing import Any

from draster._collector import collector_paused
from draster._formats.safetensors import INDEX_SUFFIX, LENGTH_BYTES, METADATA
from draster._formats.safetensors.dtypes import DTYPES
from draster._formats.safetensors.reference import through_safetensors
from draster._io.folder import checked_key
from draster._limits import MAX_HEADER_BYTES
from draster._storage.metadata import Metadata
from draster._storage.parallel_checks import overlapped
from draster._storage.raw import RawSource, checked_shape
from draster._storage.source import Contents, Source
from draster._storage.stored_file import StoredFile

_NO_METADATA = Metadata()


def open_safetensors(file: StoredFile) -> Contents:
    (length,) = file.read_ranges([(0, LENGTH_BYTES)])
    header_bytes = int.from_bytes(length, "little")
    header = _json_object(file, LENGTH_BYTES, header_bytes)
    attrs = header.pop(METADATA, None) or {}
    with file.naming_errors(ValueError, TypeError), collector_paused():
        start = LENGTH_BYTES + header_bytes
        arrays, unreadable = {}, {}
        alike: dict[str, tuple[RawSource, int]] = {}
        for name, entry in header.items():
            code = entry.get("dtype") if isinstance(entry, dict) else None
            if not isinstance(code, str):
                raise _corrupt(name)
            if code in DTYPES:
                arrays[name] = _tensor(file, name, entry, start, alike)
            else:
                unreadable[name] = (
                    f"{file.location} holds {name!r} in the type {code:.20}, "
                    "which draster cannot move"
                )
        return Contents("safetensors", arrays, {"": dict(attrs)}, unreadable, may_be_shard=True)


def _weight_map(file: StoredFile) -> dict[str, str]:
    weight_map = _json_object(file, 0, file.size_bytes).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(k, str) for k in weight_map.values()):
        raise ValueError(f"{file.location} is no checkpoint's index: it has no weight_map")
    return weight_map


def _listed(index_path: str) -> set[str]:
    with contextlib.suppress(OSError, ValueError):
        return set(_weight_map(StoredFile.at(index_path)).values())
    return set()


def find_shards(index_path: str, folder: str) -> tuple[set[str], set[str]]:
    """Return the files that an index lists and that are named after it, and other indexes'."""
    name = os.path.basename(index_path)
    own = re.compile(
        re.escape(name[: -len(INDEX_SUFFIX)]) + r"(\.safetensors)?-\d+-of-\d+\.safetensors"
    )
    others = set(glob.glob("*.index.json", root_dir=folder)) - {name}
    shared = {file for other in others for file in _listed(os.path.join(folder, other))}
    return set(filter(own.fullmatch, _listed(index_path))), shared


def open_index(file: StoredFile) -> Contents:
    return open_shards(file, open_safetensors, "sharded safetensors")


def open_shards(
    file: StoredFile, open_one: Callable[[StoredFile], Contents], kind: str
) -> Contents:
    """Open the files that an index lists. PyTorch's sharded checkpoints have the same index."""
    weight_map = _weight_map(file)
    with file.naming_errors(ValueError):
        keys = [checked_key(key) for key in dict.fromkeys(weight_map.values())]

    def open_shard(key: str) -> Contents:
        return open_one(StoredFile.of(file.folder, key))

    shards = dict(zip(keys, overlapped(open_shard, keys, remote=file.folder.remote), strict=True))

    arrays: dict[str, Source] = {}
    unreadable: dict[str, str] = {}
    for name, key in weight_map.items():
        if name in shards[key].arrays:
            arrays[name] = shards[key].arrays[name]
        elif name in shards[key].unreadable:
            unreadable[name] = shards[key].unreadable[name]
        else:
            raise ValueError(f"{file.location} lists {name!r} in {key}, which does not hold it")
    attrs: dict[str, Any] = {}
    for shard in shards.values():
        attrs = {**shard.group_attrs.get("", {}), **attrs}
        taken = arrays.keys() | unreadable.keys()
        arrays |= {name: source for name, source in shard.arrays.items() if name not in taken}
        unreadable |= {name: why for name, why in shard.unreadable.items() if name not in taken}
    for source in arrays.values():
        source.locations += (file.location,)
    linked = tuple(map(file.folder.locate, keys))
    return Contents(kind, arrays, {"": attrs}, unreadable, linked, may_be_shard=True)


def _json_object(file: StoredFile, offset: int, nbytes: int) -> dict[str, Any]:
    if nbytes > MAX_HEADER_BYTES:
        raise ValueError(
            f"{file.location} has a header of {nbytes:,} bytes; "
            f"the limit is {MAX_HEADER_BYTES >> 20} MiB"
        )
    (text,) = file.read_ranges([(offset, nbytes)])
    try:
        with collector_paused():
            value = json.loads(bytes(text))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.location} is corrupt: its JSON does not parse ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file.location} is corrupt: its JSON is not an object")
    return value


def _corrupt(name: str) -> ValueError:
    return ValueError(f"its header is corrupt at {name!r}")


def _through_library(file: StoredFile, name: str, like: RawSource, offset: int) -> Source:
    return through_safetensors(like.at(offset, file.size_bytes), name)


def _tensor(
    file: StoredFile,
    name: str,
    entry: dict[str, Any],
    data_offset: int,
    alike: dict[str, tuple[RawSource, int]],
) -> Source:
    """`alike` gains a tensor of each dtype and shape, with its size: a checkpoint has few kinds."""
    ends = entry.get("data_offsets")
    start, stop = ends if isinstance(ends, list) and len(ends) == 2 else (None, None)
    if not (isinstance(start, int) and isinstance(stop, int) and start >= 0 and "shape" in entry):
        raise _corrupt(name)
    offset, kind = data_offset + start, f"{entry['dtype']} {entry['shape']!r}"
    if kind not in alike:
        shape, dtype = checked_shape(entry["shape"], file.location), DTYPES[entry["dtype"]]
        if stop - start != math.prod(shape) * dtype.itemsize:
            raise _corrupt(name)
        alike[kind] = file.raw(offset, shape, dtype, _NO_METADATA), stop - start
    like, nbytes = alike[kind]
    if stop - start != nbytes:
        raise _corrupt(name)
    source = like.at(offset, file.size_bytes)
    if not source.remote:
        source.library = functools.partial(_through_library, file, name, like, offset)
    return source
