"""Gather and encode the chunks of a box, a batch at a time, with no Python for each chunk."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from draster._kernels import Int64s, kernels_for
from draster._regions.box import Box, Shape
from draster._storage import chunk_tables
from draster._storage.batch_codecs import BatchCodecs, Encode, call, slots
from draster._storage.blosc_gathering import Shuffling, shuffling
from draster._storage.chunk_tables import copy_regions


def encode(
    data: np.ndarray,
    chunks: Shape,
    codecs: BatchCodecs,
    fill: np.ndarray,
    order: Shape | None,
    sparse: bool,
) -> Iterator[tuple[Int64s, memoryview]]:
    """Yield the lengths and bytes of batches of chunks, as `chunked.encode_batches` describes."""
    box, itemsize, nbytes = Box.whole(data.shape), data.itemsize, codecs.nbytes
    strides = chunk_tables.chunk_strides(chunks, order, itemsize)
    count = chunk_tables.batch_count(nbytes, data.nbytes)
    (_memory, scratch), (encoded, targets) = slots(count, nbytes), slots(count, codecs.slot_bytes)
    fill = fill.astype(data.dtype, copy=False)
    fill_address = kernels_for("cpu").address(fill)

    def gather(parts: chunk_tables.Regions) -> Int64s:
        """Return the address of each chunk, once it is whole and contiguous."""
        src, apart = parts.addresses, ~parts.in_place
        dst = np.where(apart, scratch[: len(src)], src)
        if len(edges := dst[~parts.whole]):
            sizes = np.full((len(edges), 1), nbytes // itemsize)
            copy_regions(fill_address, edges, sizes, (0, itemsize), itemsize)
        copy_regions(src[apart], dst[apart], parts.sizes[apart], data.strides + strides, itemsize)
        return dst

    def differs(src: Int64s) -> np.ndarray:
        """Tell which chunks hold anything but `fill`: a first item, or one unlike the last."""
        other = call("memcmp", src, src + itemsize, nbytes - itemsize).astype(np.int32) != 0
        if not other.all():
            other |= call("memcmp", src, fill_address, itemsize).astype(np.int32) != 0
        return other

    def encoded_by(encode_batch: Encode, src: Int64s) -> Int64s:
        """Fill the first slots with the chunks that are kept. Return each chunk's length."""
        kept = differs(src) if sparse else np.ones(len(src), bool)
        lengths = np.zeros_like(src)
        lengths[kept] = encode_batch(src[kept], targets[: np.count_nonzero(kept)])
        return lengths

    def encoded_shuffled(how: Shuffling, src: Int64s) -> Int64s | None:
        how.gather(src, scratch[: len(src)])
        with how.codecs.encoder(count) as encode_batch:
            lengths = encoded_by(encode_batch, scratch[: len(src)])
        return lengths if how.mark(encoded[: np.count_nonzero(lengths)]) else None

    # Once they are shuffled, chunks still show that they hold only a fill of equal bytes.
    plain = (not order or list(order) == sorted(order)) and len({*fill.tobytes()}) <= 1
    how = shuffling(codecs, chunks, data.strides) if plain else None
    with codecs.encoder(count) as encode_batch:
        for part in chunk_tables.grid_parts(box, chunks, chunk_tables.table_rows(data.nbytes)):
            table = chunk_tables.regions(
                chunk_tables.positions_in(part), chunks, strides, box, data
            )
            for start in range(0, part.size, count):
                parts = chunk_tables.Regions(*[each[start : start + count] for each in table])
                lengths = None
                if how and parts.whole.all() and not parts.in_place.any():
                    lengths = encoded_shuffled(how, parts.addresses)
                    how = None if lengths is None else how  # the others would fail too
                if lengths is None:
                    lengths = encoded_by(encode_batch, gather(parts))
                stored = lengths[lengths > 0]
                if len(dst := targets[: len(stored)]) > 1:
                    call("memmove", dst[0] + stored.cumsum()[:-1], dst[1:], stored[1:])
                yield lengths, encoded.reshape(-1)[: stored.sum()].data
