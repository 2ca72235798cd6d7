"""Parse a Zarr array's metadata into where its chunks lie and how they are encoded."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from draster._formats.zarr import dtypes
from draster._formats.zarr.extensions import check_node, named, numcodecs_config
from draster._formats.zarr.library_codecs import zarr_python_codecs
from draster._regions.box import Grid, Shape
from draster._storage.chains import DEFAULT_SETTINGS
from draster._storage.codecs import Codecs
from draster._storage.decompress import COMPRESSORS, Config
from draster._storage.raw import checked_shape
from draster._storage.sink import Encoding

Document = Mapping[str, Any]

NO_CHUNK = 2**64 - 1  # in a shard's index
_BYTE_CODECS = (*COMPRESSORS, "crc32c", "crc32", "adler32", "fletcher32")


@dataclass(frozen=True)
class Sharding:
    counts: Shape  # of chunks in a shard
    index_codecs: Codecs
    index_first: bool

    @property
    def index_bytes(self) -> int:
        return 16 * math.prod(self.counts) + 4 * len(self.index_codecs.configs)


@dataclass(frozen=True)
class ZarrLayout:
    zarr_format: int
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    order: Shape  # a chunk is transposed by these axes before it is coded
    codecs: Codecs
    sharding: Sharding | None
    key_prefix: tuple[str, ...]
    separator: str
    fill_value: Any
    compressor: Codecs  # as the metadata states them, less those that only lay out the items
    text: bool  # its strings vary in length, whatever `dtype` they are seen as

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def encoding(self) -> Encoding:
        shards = self.file_shape if self.sharding else None
        return Encoding(self.chunks, shards, self.compressor.configs)

    @functools.cached_property
    def file_shape(self) -> Shape:
        """Return the shape that one file holds: a shard, or else a chunk."""
        if self.sharding is None:
            return self.chunks
        return tuple(map(int.__mul__, self.chunks, self.sharding.counts))

    @functools.cached_property
    def grid(self) -> Grid:
        return Grid(self.shape, self.chunks)

    @functools.cached_property
    def fill(self) -> np.ndarray:
        """Return what a missing chunk holds, at rank 0."""
        fill = np.zeros((), self.dtype)
        fill[...] = dtypes.unstated_fill(self.dtype) if self.fill_value is None else self.fill_value
        return fill

    def key(self, position: Shape) -> str:
        """Return the name of the file at a position in the grid of files."""
        return self.separator.join([*self.key_prefix, *map(str, position)]) or "0"

    def seen_as(self, dtype: np.dtype[Any]) -> ZarrLayout:
        """Describe the same files with their items converted from and to `dtype`."""
        if dtype == self.dtype:
            return self
        return replace(self, dtype=dtype, codecs=replace(self.codecs, stored=self.dtype))

    def still_reads(self, document: Document) -> bool:
        """Tell whether this still describes the array of `document`, which may have grown."""
        try:
            now = parse_layout(document, "")
        except (ValueError, TypeError):
            return False
        if now.text and self.text:
            now = now.seen_as(self.dtype)
        return self._coding() == now._coding() and all(map(int.__le__, self.shape, now.shape))

    def _coding(self) -> tuple[Any, ...]:
        fill = self.fill_value if self.text else self.fill.tobytes()
        files = self.sharding, self.key_prefix, self.separator
        return self.dtype, self.chunks, self.order, self.codecs.configs, fill, files


def parse_layout(document: Document, label: str) -> ZarrLayout:
    try:
        if document["zarr_format"] != 2:
            check_node(document)
        shape = checked_shape(document["shape"], label)
        parse = _parse_version_2 if document["zarr_format"] == 2 else _parse_version_3
        return parse(document, shape, label)
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        ImportError,
    ) as error:
        if str(error).startswith(label):  # it names the array already
            raise
        cause = f"{error} is missing" if type(error) is KeyError else error
        raise ValueError(f"cannot read the Zarr metadata of {label}: {cause}") from None


def _unsupported(label: str, items: str) -> TypeError:
    return TypeError(f"{label} holds {items}; only fixed-size dtypes can be rearranged")


def _chunk_shape(chunks: Any, shape: Shape, label: str) -> Shape:
    chunks = checked_shape(chunks, label)
    if len(chunks) != len(shape) or (0 in chunks and 0 not in shape):
        raise ValueError(f"the chunks {chunks} do not fit the shape {shape}")
    return tuple([max(n, 1) for n in chunks])


def _separator(value: Any) -> str:
    if value not in (".", "/"):
        raise ValueError(f"{value!r:.40} is not a separator for chunk names")
    return str(value)


def _stated_configs(codecs: Any) -> Iterator[Config]:
    """Yield the codecs of version 3 that change bytes, those inside shards included."""
    for name, settings in map(named, codecs):
        if name == "sharding_indexed":
            yield from _stated_configs(settings["codecs"])
        elif name not in ("transpose", "bytes", "vlen-utf8"):
            yield numcodecs_config(name, settings)


def _comparable(config: Config, itemsize: int | None) -> Config:
    """Spell a codec so that its defaults, stated or not, compare equal in both versions."""
    config = {key: value for key, value in config.items() if (key, value) != ("typesize", None)}
    if config["id"] == "zstd":
        return {**DEFAULT_SETTINGS["zstd"], **config}
    if config["id"] == "blosc" and itemsize:
        if config.get("typesize") == itemsize:
            del config["typesize"]
        if config.get("shuffle") == -1:
            config["shuffle"] = 2 if itemsize == 1 else 1
    return config


def _checked_codecs(configs: Sequence[Config], dtype: np.dtype[Any]) -> Codecs:
    # Only the first codec is given whole items.
    sizes = [None if step else dtype.itemsize for step in range(len(configs))]
    codecs = Codecs(
        tuple(map(_comparable, configs, sizes)), dtypes.TEXT if dtype.hasobject else None
    )
    codecs.check()
    return codecs


def _runs_here(config: Config) -> bool:
    """Tell whether we run a codec of bytes ourselves. zarr-python supplies a missing item size."""
    return config["id"] in _BYTE_CODECS or (config["id"] == "shuffle" and "elementsize" in config)


def _parse_version_2(document: Document, shape: Shape, label: str) -> ZarrLayout:
    dtype = dtypes.parse_dtype(document["dtype"], 2)
    configs = list(document.get("filters") or [])
    if document.get("compressor"):
        configs.append(document["compressor"])
    if dtype.hasobject and not (configs and configs[0]["id"] == "vlen-utf8"):
        raise _unsupported(label, "Python objects")
    axes = tuple(range(len(shape)))
    return ZarrLayout(
        zarr_format=2,
        shape=shape,
        dtype=dtype,
        chunks=_chunk_shape(document["chunks"], shape, label),
        order={"C": axes, "F": axes[::-1]}[document["order"]],
        codecs=_checked_codecs(configs, dtype),
        sharding=None,
        key_prefix=(),
        separator=_separator(document.get("dimension_separator") or "."),
        fill_value=dtypes.parse_fill(document.get("fill_value"), dtype, 2),
        compressor=Codecs(tuple(configs[dtype.hasobject :])),
        text=dtype == dtypes.TEXT,
    )


def _parse_version_3(document: Document, shape: Shape, label: str) -> ZarrLayout:
    if document.get("storage_transformers"):
        raise ValueError("storage transformers are not supported")
    grid_name, grid = named(document["chunk_grid"])
    if grid_name != "regular":
        raise ValueError(f"{grid_name} chunk grids are not supported")
    dtype = dtypes.parse_dtype(document["data_type"], 3)
    if dtype.hasobject and document["data_type"] != "string":
        raise _unsupported(label, "items of varying length")
    fill_value = dtypes.parse_fill(document["fill_value"], dtype, 3)
    chunks, codecs, sharding = _parse_sharding(
        _chunk_shape(grid["chunk_shape"], shape, label), document["codecs"], label
    )

    order = axes = tuple(range(len(shape)))
    entries = [named(entry) for entry in codecs]
    while entries[0][0] == "transpose":
        order = tuple([order[axis] for axis in entries.pop(0)[1]["order"]])
    if tuple(sorted(order)) != axes:
        raise ValueError(f"{order} is not an order of {len(shape)} axes")
    (serializer, settings), *rest = entries
    configs = [numcodecs_config(*entry) for entry in rest]
    chain: Codecs
    if serializer not in ("bytes", "vlen-utf8") or not all(map(_runs_here, configs)):
        order, chain = axes, zarr_python_codecs(document, chunks, codecs, dtype)
    elif (serializer == "vlen-utf8") != (dtype == dtypes.TEXT):
        raise ValueError(f"the codec {serializer} does not suit the data type")
    elif dtype == dtypes.TEXT:
        chain = _checked_codecs([{"id": "vlen-utf8"}, *configs], dtype)
    elif settings.get("endian") == "big" and dtype.isbuiltin == 2 and dtype.itemsize > 1:
        raise ValueError(f"big-endian {dtype} is not supported")
    else:
        chain = _checked_codecs(configs, dtype)
        if settings.get("endian") == "big" and dtype.isbuiltin != 2:
            dtype = dtype.newbyteorder(">")

    key_style, key_settings = named(document["chunk_key_encoding"])
    if key_style not in ("default", "v2"):
        raise ValueError(f"the chunk key encoding {key_style!r:.40} is unknown")
    key_prefix, separator = {"default": (("c",), "/"), "v2": ((), ".")}[key_style]
    return ZarrLayout(
        zarr_format=3,
        shape=shape,
        dtype=dtype,
        chunks=chunks,
        order=order,
        codecs=chain,
        sharding=sharding,
        key_prefix=key_prefix,
        separator=_separator(key_settings.get("separator", separator)),
        fill_value=fill_value,
        compressor=Codecs(tuple(_stated_configs(codecs))),
        text=dtype == dtypes.TEXT,
    )


def _parse_sharding(outer: Shape, codecs: Any, label: str) -> tuple[Shape, Any, Sharding | None]:
    """Return the chunks, their codecs and their shards. An unusual shard counts as one chunk."""
    name, settings = named(codecs[0])
    if name != "sharding_indexed" or len(codecs) > 1:
        return outer, codecs, None
    (first, bytes_settings), *checks = map(named, settings["index_codecs"])
    little = first == "bytes" and bytes_settings.get("endian") == "little"
    if not little or any(name != "crc32c" for name, _ in checks):
        return outer, codecs, None
    chunks = _chunk_shape(settings["chunk_shape"], outer, label)
    if any(map(int.__mod__, outer, chunks)):
        raise ValueError(f"the chunks {chunks} do not divide the shards {outer}")
    sharding = Sharding(
        counts=tuple(map(int.__floordiv__, outer, chunks)),
        index_codecs=Codecs(({"id": "crc32c"},) * len(checks)),
        index_first=settings.get("index_location") == "start",
    )
    return chunks, settings["codecs"], sharding
