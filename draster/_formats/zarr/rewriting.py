"""Encode a small array anew, so that its old metadata can never misread its new values."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from draster._formats.zarr.chain import named
from draster._formats.zarr.documents import array_node
from draster._formats.zarr.layout import ZarrLayout, parse_layout
from draster._formats.zarr.nodes import Node
from draster._regions.box import Box
from draster._storage.chunked import encode_chunks
from draster._storage.metadata import Metadata
from draster._storage.sink import ArraySpec

# Each rewrite takes the next way to name chunks, and so leaves the old chunks to the old metadata.
_NEXT_KEYS: dict[Any, tuple[str, str]] = {
    (("c",), "/"): ("default", "."),
    (("c",), "."): ("v2", "."),
}
_LEAST_STEPS = 4096  # in a chunk, which leaves room for later appends


def rewritten(
    path: str, old: ZarrLayout, axis: int, values: np.ndarray, metadata: Metadata, *, rename: bool
) -> tuple[Node, dict[str, bytes]]:
    """Return the metadata of `values` in place of `old`, and its one chunk by key."""
    chunks = [max(extent, 1) for extent in values.shape]
    step_items = math.prod(chunks) // chunks[axis]
    chunks[axis] = max(chunks[axis], _LEAST_STEPS // step_items)
    # Zarr 2 has one name for the first chunk. With another size, it fails to decode by the old.
    if math.prod(chunks) * values.itemsize == old.chunk_bytes:
        chunks[axis] += 1
    metadata = dataclasses.replace(metadata, compressor=None)  # filters may be for the old dtype
    spec = ArraySpec(values.shape, values.dtype, metadata, tuple(chunks), None)
    node = array_node(path, spec, old.zarr_format)
    if old.zarr_format == 3 and rename:
        style, separator = _NEXT_KEYS.get((old.key_prefix, old.separator), ("default", "/"))
        keys = {"chunk_key_encoding": named(style, separator=separator)}
        node = node._replace(document={**node.document, **keys})
    layout = parse_layout(node.document, path).seen_as(values.dtype)
    coded = encode_chunks(Box.whole(values.shape), values, spec.chunks, layout.codecs, layout.fill)
    return node, {layout.key(c.position): b"".join(map(bytes, parts or ())) for c, parts in coded}
