"""Let zarr-python run the Zarr 3 codecs that we do not, on an array of one chunk in memory."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from draster._formats.zarr.extensions import named, numcodecs_config
from draster._formats.zarr.quiet import quietly
from draster._regions.box import Shape
from draster._storage.codecs import SLACK_BYTES, LibraryCodecs, most_encoded_bytes
from draster._storage.decompress import COMPRESSORS


def zarr_python_codecs(
    document: Mapping[str, Any], chunks: Shape, codecs: Any, dtype: np.dtype[Any]
) -> LibraryCodecs:
    """Wrap the `codecs` of an array's chunks. Raises `ValueError` if one is unknown."""
    one_chunk = {
        **{key: document[key] for key in ("zarr_format", "node_type", "data_type", "fill_value")},
        "shape": chunks,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": codecs,
    }
    with quietly():  # that the codecs are not in the specification
        try:
            _open(one_chunk, {})
        except KeyError as error:
            raise ValueError(f"the codec {error} is unknown") from None
    bounded, limit_bytes, items = codecs, None, math.prod(chunks)
    if not dtype.hasobject:
        bounded, nbytes = _bounded(codecs, items, items * dtype.itemsize)
        limit_bytes = nbytes + SLACK_BYTES
    return LibraryCodecs(
        ({"id": "zarr-python", "codecs": codecs},),
        decoder=functools.partial(_decode, {**one_chunk, "codecs": bounded}),
        encoder=functools.partial(_encode, one_chunk),
        limit_bytes=limit_bytes,
    )


def _open(document: Mapping[str, Any], files: dict[str, Any]) -> Any:
    import zarr
    from zarr.buffer.cpu import Buffer

    import draster._formats.zarr.bounded  # noqa: F401  (registers its codec)

    files["zarr.json"] = json.dumps(document).encode()
    files.update({key: Buffer.from_bytes(data) for key, data in files.items()})
    config: Any = {"write_empty_chunks": True}
    return zarr.open_array(zarr.storage.MemoryStore(files), zarr_format=3, config=config)


def _encode(document: Mapping[str, Any], chunk: np.ndarray) -> memoryview | None:
    """Return None for a chunk that zarr-python leaves out, as it holds only the fill value."""
    files: dict[str, Any] = {}
    _open(document, files)[...] = chunk
    stored = files.get("c" + "/0" * chunk.ndim)
    return None if stored is None else memoryview(stored.to_bytes())


def _decode(document: Mapping[str, Any], data: Any, out: np.ndarray) -> np.ndarray:
    out[...] = _open(document, {"c" + "/0" * out.ndim: bytes(data)})[...]
    return out


def _bounded(codecs: Any, items: int, nbytes: int) -> tuple[list[Any], int]:
    """Return the codecs with a limit on each compressor, and the most that they make of a chunk."""
    bounded = []
    for entry in codecs:
        name, settings = named(entry)
        if name == "sharding_indexed":
            inner_items = math.prod(settings["chunk_shape"])
            count = items // inner_items
            inner, inner_bytes = _bounded(settings["codecs"], inner_items, nbytes // count)
            entry = {"name": name, "configuration": {**settings, "codecs": inner}}
            nbytes = count * (inner_bytes + 16) + 4 * len(settings["index_codecs"])
        else:
            config = numcodecs_config(name, settings)
            if config["id"] in COMPRESSORS:
                limit = {"config": config, "limit_bytes": nbytes + SLACK_BYTES}
                entry = {"name": "draster.bounded", "configuration": limit}
            nbytes = most_encoded_bytes(config, nbytes)
        bounded.append(entry)
    return bounded, nbytes
