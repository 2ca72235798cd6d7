"""Writing safetensors: one file, or numbered shards and their index."""

from __future__ import annotations

import bisect
import itertools
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._formats.json_values import is_utf8, json_attrs
from draster._formats.safetensors import INDEX_SUFFIX, LENGTH_BYTES, METADATA
from draster._formats.safetensors.dtypes import DTYPES
from draster._regions.box import Shape
from draster._sizes import parse_size
from draster._storage.raw_writer import RawWriter, little_endian
from draster._storage.sink import LONE_NAME, ArraySpec, WriteRequest
from draster._storage.source import digest

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_DEFAULT_SHARD_BYTES = 5 * 10**9


class _File(NamedTuple):
    """The journal hashes its `repr`, so its name and fields must stay."""

    header: bytes
    offsets: dict[str, int]
    size_bytes: int


def create(request: WriteRequest) -> RawWriter:
    """Lay out one file, or shards and an index, which is sealed and published after them."""
    name, arrays = request.name, request.arrays
    sharded = name.lower().endswith(INDEX_SUFFIX)
    _check_request(request, sharded)
    attrs = _texts(request.group_attrs.get("", {}), "the group")
    if list(arrays) == [""]:
        attrs |= _texts(arrays[""].metadata.attrs, "the array")
    if nested := [path for path, found in request.group_attrs.items() if path and found]:
        warnings.warn(
            f"safetensors has no groups, so the attributes of {nested[0]!r}"
            f"{f' and {len(nested) - 1} more' * (len(nested) > 1)} are left out",
            stacklevel=2,
        )
    # transformers refuses a file whose metadata does not say whose layout its tensors have.
    if (
        framework := next(iter(arrays.values())).metadata.encoding.get("framework")
        if arrays
        else None
    ):
        attrs.setdefault("format", framework)

    members = {name: list(arrays)}
    if sharded:
        parts = _shards({key: _nbytes(spec) for key, spec in arrays.items()}, request.shard_files)
        stem = name[: -len(INDEX_SUFFIX)]
        members = {
            f"{stem}-{number:05d}-of-{len(parts):05d}.safetensors": part
            for number, part in enumerate(parts, 1)
        }
    files = {key: _lay_out({n: arrays[n] for n in members[key]}, attrs) for key in members}
    signature = {"format": "safetensors", "files": digest(files)}
    if sharded:
        index = {
            "metadata": {"total_size": sum(map(_nbytes, arrays.values()))},
            "weight_map": {n or LONE_NAME: key for key in members for n in members[key]},
        }
        text = json.dumps(index, indent=2).encode() + b"\n"
        files[name] = _File(text, {}, len(text))
    return RawWriter(request, files, signature, swap=True)


def _check_request(request: WriteRequest, sharded: bool) -> None:
    arrays = request.arrays
    if request.shards_given or (request.shard_files is not None and not sharded):
        raise ValueError(
            f"to shard a checkpoint, name the target *{INDEX_SUFFIX}, and give as shards "
            "a number of files or the size of each, such as 2 or '5GB'"
        )
    if METADATA in arrays:
        raise ValueError(f"safetensors keeps the name {METADATA!r} for itself")
    for key, spec in arrays.items():
        if not is_utf8(key):
            raise ValueError(
                f"the name {key!r} is not UTF-8, as safetensors needs it to be: rename it"
            )
        if little_endian(spec.dtype) not in _CODES:
            raise TypeError(
                f"safetensors has no type for {spec.dtype}, the dtype of {key or 'the array'!r}"
            )


def _nbytes(spec: ArraySpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


def _texts(attrs: Mapping[str, Any], owner: str) -> dict[str, str]:
    """Spell attributes for the header's metadata, which holds only strings."""
    bare = str | bytes | float | np.floating
    quoted = {str(key) for key, value in attrs.items() if not isinstance(value, bare)}
    return {
        key: value if isinstance(value, str) and key not in quoted else json.dumps(value)
        for key, value in json_attrs(attrs, owner).items()
    }


def _lay_out(arrays: Mapping[str, ArraySpec], attrs: Mapping[str, str]) -> _File:
    # Widest items first, so that every tensor is aligned although the format allows no gaps.
    places, end = {}, 0
    for name in sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize):
        start, end = end, end + _nbytes(arrays[name])
        places[name] = start, end
    header: dict[str, Any] = {METADATA: attrs} if attrs else {}
    for name, spec in arrays.items():
        header[name or LONE_NAME] = {
            "dtype": _CODES[little_endian(spec.dtype)],
            "shape": spec.shape,
            "data_offsets": places[name],
        }
    text = json.dumps(header, separators=(",", ":"), check_circular=False).encode()
    text += b" " * (-len(text) % 8)
    data_offset = LENGTH_BYTES + len(text)
    return _File(
        len(text).to_bytes(LENGTH_BYTES, "little") + text,
        {name: data_offset + places[name][0] for name in arrays},
        data_offset + end,
    )


def _shards(sizes: Mapping[str, int], asked: int | str | None) -> list[list[str]]:
    """Cut the tensors, in order, into `asked` even files or into files of up to that size."""
    names, ends = list(sizes), list(itertools.accumulate(sizes.values(), initial=0))
    if isinstance(asked, int):
        if not 1 <= asked <= max(1, len(names)):
            raise ValueError(
                f"cannot make {asked} shards of {len(names)} tensors; write a size like '5GB'"
            )
        limit = bisect.bisect_left(
            range(ends[-1]), True, key=lambda n: len(_cuts(ends, n)) <= asked + 1
        )
        cuts = set(_cuts(ends, limit))
        spare = (cut for cut in range(1, len(names)) if cut not in cuts)
        edges: Shape = tuple(sorted([*cuts, *itertools.islice(spare, asked + 1 - len(cuts))]))
    else:
        edges = _cuts(ends, _DEFAULT_SHARD_BYTES if asked is None else parse_size(asked, "shards"))
    return [names[start:stop] for start, stop in itertools.pairwise(edges)]


def _cuts(ends: Sequence[int], limit_bytes: int) -> Shape:
    """Where files of up to `limit_bytes` start and end. A larger tensor has a file to itself."""
    cuts = [0]
    while cuts[-1] < len(ends) - 1:
        fitting = bisect.bisect_right(ends, ends[cuts[-1]] + limit_bytes) - 1
        cuts.append(max(fitting, cuts[-1] + 1))
    return tuple(cuts)
