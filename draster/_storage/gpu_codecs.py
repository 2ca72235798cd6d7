"""Choose between the GPU's codecs and the CPU's. Nothing here needs a GPU."""

from __future__ import annotations

import functools
import importlib.util
import math
from typing import Any, NamedTuple

import numpy as np

from draster._kernels.cuda_plans import conversions
from draster._limits import STAGING_BYTES
from draster._regions.box import Box, Grid, ceil_div
from draster._storage.chunked import ChunkedSource
from draster._storage.codecs import Codecs
from draster._storage.converted import ConvertedSource, is_cast
from draster._storage.sink import ChunkEncoding, Sink
from draster._storage.source import Source

MiB = 2**20
_USUAL_BATCH_BYTES, _MOST_BATCH_BYTES = 128 * MiB, 256 * MiB
_MOST_CHUNKS = 2**13  # in a batch, which bounds its tables
_SHARES, _BUFFERS = 16, 7  # a task's buffers take up to 7 batches, and nvCOMP the rest
_ZSTD_SCRATCH_BYTES = 1200 * MiB  # for encoding, on an H100
_TASKS_TO_A_SCRATCH = 8  # more would wait for it for longer than the CPU takes
_SHORT = "device_memory is short"


class _Range(NamedTuple):
    """Where the GPU is faster. It takes as long for one chunk as for hundreds."""

    least_chunks: int
    least_bytes: int  # of a batch
    most_chunk_bytes: int


_DECODED = {"zstd": _Range(32, 2 * MiB, MiB), "lz4": _Range(32, 2 * MiB, MiB // 2)}
_ENCODED = {
    "zstd": _Range(1, 4 * MiB, 8 * MiB),
    "lz4": _Range(64, 4 * MiB, MiB // 2),
    "gzip": _Range(1, 2 * MiB, 8 * MiB),
}
_HIGHEST_LEVELS = {"zstd": 3, "lz4": 0, "gzip": 1}  # whose output is about as small as nvCOMP's

Step = tuple[conversions.Conversion, np.dtype[Any]]  # with the dtype that it makes


class Spare(NamedTuple):
    """The GPU memory that each of a process's `tasks` has for codecs and conversions."""

    nbytes: int
    tasks: int = 1

    @property
    def batch_bytes(self) -> int:
        """Return a share, which outgrows the usual size only where an encoder keeps its room."""
        roomy_bytes = max(_USUAL_BATCH_BYTES, (self.nbytes - _ZSTD_SCRATCH_BYTES) // _BUFFERS)
        return min(self.nbytes // _SHARES, roomy_bytes, _MOST_BATCH_BYTES)

    @property
    def scratch_bytes(self) -> int:
        """Return what the tasks share for nvCOMP."""
        return self.tasks * (self.nbytes - _BUFFERS * self.batch_bytes)


class GpuCodecs(NamedTuple):
    """A compressor, after a byte shuffle if `shuffled`, for up to `count` chunks at once."""

    name: str
    shuffled: bool
    chunk_bytes: int
    count: int  # type: ignore[assignment]


def conversions_of(source: Source) -> tuple[Source, list[Step], int]:
    """Return what lies under the conversions that the GPU can do, them, and the widest item."""
    steps: list[Step] = []
    widest = max(source.dtype.itemsize, 1)
    while type(source) is ConvertedSource:
        inner = source.inner
        kernel = conversions.cast(inner.dtype, source.dtype) if is_cast(source) else source.kernel
        if kernel is None:
            break
        steps.insert(0, (kernel, source.dtype))
        source, widest = inner, max(widest, inner.dtype.itemsize)
    return source, steps, widest


def for_decoding(source: Source, box: Box, spare: Spare, block_bytes: int) -> GpuCodecs | str:
    """Return the GPU's codecs for a box of a source, or why the CPU decodes it."""
    source, _, widest = conversions_of(source)
    if not (isinstance(source, ChunkedSource) and source.has_tables):
        return "the GPU does not read this layout"
    if source.remote:
        return "the network is slower than either"
    batch_bytes = spare.batch_bytes * source.dtype.itemsize // widest
    encoding = ChunkEncoding(source.chunks, source.dtype, source.codecs, None)
    found = _choose(encoding, source.parts(box), batch_bytes, _DECODED)
    return found if isinstance(found, str) or block_bytes >= STAGING_BYTES else "memory is short"


def for_encoding(sink: Sink, box: Box, spare: Spare) -> GpuCodecs | str:
    """Return the GPU's codecs for a box of a sink, or why the CPU encodes it."""
    if (encoding := sink.encoding) is None:
        return "the GPU does not write this layout"
    found = _choose(encoding, Grid(box.shape, encoding.chunks).size, spare.batch_bytes, _ENCODED)
    if isinstance(found, str):
        return found
    level = encoding.codecs.configs[-1].get("level", 0)
    if level > _HIGHEST_LEVELS[found.name] or (found.name == "gzip" and level < 1):
        return f"the GPU has no level {level}"
    wanted_bytes = _ZSTD_SCRATCH_BYTES * ceil_div(spare.tasks, _TASKS_TO_A_SCRATCH)
    return _SHORT if found.name == "zstd" and spare.scratch_bytes < wanted_bytes else found


def _choose(
    encoding: ChunkEncoding, count: int, batch_bytes: int, ranges: dict[str, _Range]
) -> GpuCodecs | str:
    chunks, dtype, codecs, _ = encoding
    configs = codecs.configs
    if type(codecs) is not Codecs or codecs.stored is not None or not configs or not chunks:
        return "the GPU does not have these codecs"
    shuffled = configs[0]["id"] == "shuffle" and configs[0].get("elementsize") == dtype.itemsize
    name = " with ".join([config["id"] for config in configs[shuffled:]])
    if name not in ranges:
        return f"the GPU does not have {name or 'a shuffle alone'}"
    if configs[-1].get("checksum"):
        return "the GPU does not have zstd's checksum"
    if not has_nvcomp():
        return "nvCOMP is not installed"
    least_chunks, least_bytes, most_chunk_bytes = ranges[name]
    nbytes, count = max(math.prod(chunks) * dtype.itemsize, 1), min(count, _MOST_CHUNKS)
    least, fitting = (
        max(least_chunks, least_bytes // nbytes),
        batch_bytes // ceil_div(nbytes, 16) // 16,
    )
    if nbytes > most_chunk_bytes:
        return "the chunks are large"
    if count < least:
        return "a task has few chunks"
    return _SHORT if fitting < least else GpuCodecs(name, shuffled, nbytes, min(count, fitting))


@functools.cache
def has_nvcomp() -> bool:
    return all(map(importlib.util.find_spec, ["nvidia", "nvidia.libnvcomp"]))
