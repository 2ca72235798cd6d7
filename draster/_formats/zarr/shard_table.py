"""List the chunks of many local shards at once, for the GPU, whose batches span many.

Threads that read one index after another spend their time waiting for the GIL.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import os

import numpy as np

from draster._formats.zarr.layout import ZarrLayout
from draster._io import syscalls
from draster._io.folder import Folder
from draster._regions.box import Box, Grid, c_strides
from draster._storage.chunk_tables import ChunkTable, positions_in

_LEAST_SHARDS = 2
_MOST_INDEX_BYTES = 2**20  # of all the shards together


def shard_table(folder: Folder, layout: ZarrLayout, box: Box) -> ChunkTable | None:
    """Return the chunks that `box` touches, or None if their indexes must be read one by one.

    That is so if any is absent or damaged, and it is where errors are raised.
    """
    if (sharding := layout.sharding) is None or folder.remote:
        return None
    shards, size = Grid(layout.shape, layout.file_shape).spans(box), sharding.index_bytes
    counts = tuple(map(len, shards))
    if not _LEAST_SHARDS <= (count := math.prod(counts)) <= _MOST_INDEX_BYTES // size:
        return None
    keys = list(map(layout.key, itertools.product(*shards)))
    names = [ctypes.create_string_buffer(os.fsencode(folder.locate(key))) for key in keys]
    paths = np.array(list(map(ctypes.addressof, names)), np.int64)
    data, index = np.empty((count, size), np.uint8), np.empty((*sharding.counts, 2), "<u8")
    memory = data.ctypes.data + np.arange(count) * size
    try:
        if sharding.index_first:
            got = syscalls.read_runs(paths, np.zeros_like(paths), size, memory)
        else:
            got = syscalls.read_ends(paths, size, memory)
        if (got != size).any():
            return None
        for row in data:
            sharding.index_codecs.decode(row.data, index)  # checks the sums that follow the entries
    except Exception:  # each codec has errors of its own
        return None

    spans = layout.grid.spans(box)
    positions = positions_in(Box(tuple([s.start for s in spans]), tuple([s.stop for s in spans])))
    outer, inner = positions // sharding.counts, positions % sharding.counts
    files: np.ndarray = (outer - outer[0]) @ c_strides(counts, 1)
    # As a signed number, NO_CHUNK is the table's mark for a chunk that is not stored.
    entries = np.ndarray((count, index.size // 2, 2), "<i8", data, strides=(size, 16, 8))
    starts, lengths = entries[files, inner @ c_strides(sharding.counts, 1)].T
    return ChunkTable(positions, keys, files, starts, lengths, layout.fill)
