"""Evaluate on the GPU. Importing this raises `ImportError` unless there is one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np

from draster._expr.blocks import Limits, blocks, largest_block_bytes
from draster._expr.evaluate import Evaluator
from draster._expr.nodes import Expr
from draster._expr.tree import lower
from draster._io.buffers import as_bytes
from draster._io.runs import byte_offset
from draster._kernels import Device
from draster._kernels.cuda import cupy, memory, values
from draster._kernels.cuda.coding import Coder
from draster._limits import STAGING_BYTES
from draster._regions.box import Box, Shape, c_strides
from draster._regions.piece import Piece, bounds
from draster._storage import gpu_codecs
from draster._storage.chunked import ChunkedSource
from draster._storage.gpu_codecs import GpuCodecs, Spare
from draster._storage.gpu_runs import Uploader, packed
from draster._storage.memory import MemorySource
from draster._storage.sink import Sink
from draster._storage.source import Source

# CuPy uploads a block this small, such as a fill value, without making anyone wait.
_TINY_BYTES = 4096
_SPARE = Spare(2**30)  # where there is no budget

_SHORT_RUN_BYTES = 2**16  # below this on average, the host puts runs together faster


class _Streamed(NamedTuple):
    """A box of a source that lies in runs of files, with the pieces that go from it to `out`."""

    source: Source
    box: Box
    runs: list[tuple[str, int, Box]]
    pieces: list[Piece]
    out: Any


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 256


class CudaEvaluator(Evaluator):
    """Works on the current stream. A block is read while the one before is placed.

    Chunks are decoded and values converted on the GPU, if what is `spare` there suffices.
    """

    device: Device = "cuda"

    def __init__(
        self, limits: Limits, spare: Spare = _SPARE, scratch: memory.SharedScratch | None = None
    ) -> None:
        """A job that has a budget gives `scratch`. Otherwise, buffers come from CuPy's pools."""
        super().__init__(limits._replace(cached_bytes=limits.block_bytes))
        self.spare, self._scratch, self._pooled = spare, scratch, scratch is None
        self._uploader: Uploader | None = None
        self._reading: tuple[memory.PinnedBuffer, memory.DeviceBuffer] | None = None
        self._coder: Coder | None = None

    @property
    def reading(self) -> tuple[memory.PinnedBuffer, memory.DeviceBuffer]:
        """Return the buffer that blocks are read into, and its twin. Eager calls need neither."""
        pooled = self._pooled
        if self._reading is None:
            self._reading = memory.PinnedBuffer(pooled=pooled), memory.DeviceBuffer(pooled=pooled)
        return self._reading

    @property
    def coder(self) -> Coder:
        if self._coder is None:
            scratch = self._scratch or memory.SharedScratch(self.spare.scratch_bytes, pooled=True)
            self._coder = Coder(scratch, self.spare.batch_bytes, pooled=self._pooled)
        return self._coder

    @property
    def uploader(self) -> Uploader:
        self._uploader = self._uploader or Uploader(self.reading[0])
        return self._uploader

    def fill_each(self, parts: Sequence[tuple[Expr, Box, Any]]) -> None:
        """Do as `fill` for several arrays. Those that are runs of files are read in one go."""
        batches: list[dict[int, _Streamed]] = []
        left, room = dict(enumerate(parts)), 0
        for number, part in left.items():
            if item := self._as_runs(*part):
                nbytes = _aligned(item.box.size * gpu_codecs.conversions_of(item.source)[2])
                if nbytes > room:
                    batches.append({})
                    room = self.spare.batch_bytes
                batches[-1][number] = item
                room -= nbytes
        for batch in batches:
            for number in batch if self._stream(list(batch.values())) else ():
                del left[number]
        for part in left.values():
            self.fill(*part)

    def _as_runs(self, expr: Expr, box: Box, out: Any) -> _Streamed | None:
        """Return how to stream a box, if it is one piece that uses all of some runs of files."""
        lowered = lower(expr, Piece.covering(box, out.strides), self.limits.max_rows)
        first, second = next(lowered, None), next(lowered, self)
        if first is None or second is not self:
            return None
        source, piece = first
        read = bounds([piece])
        runs = self._runs(source, read, 0) if piece.volume >= read.size else None
        return _Streamed(source, read, runs, [piece], out) if runs else None

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return memory.empty(shape, dtype)

    def blocks(self, source: Source, pieces: list[Piece]) -> Iterator[tuple[Box, list[Piece]]]:
        """Yield larger blocks where they need not lie whole on the host."""
        whole = bounds(pieces)
        if sum([piece.volume for piece in pieces]) >= whole.size and self._runs(source, whole):
            yield whole, pieces
            return
        if (codecs := self._decoding(source, whole)) is None:
            yield from blocks(source, pieces, self.limits)
            return
        if (count := source.parts(whole)) <= codecs.count:
            nbytes = whole.size * source.dtype.itemsize
        else:
            nbytes = whole.size * source.dtype.itemsize * codecs.count // count
        limits = self.limits._replace(block_bytes=nbytes, cached_bytes=nbytes)
        for box, inside in blocks(source, pieces, limits):
            if source.parts(box) <= codecs.count or box == whole:
                yield box, inside
            else:
                yield from self.blocks(source, inside)

    def copy_block(self, source: Source, box: Box, pieces: list[Piece], out: Any) -> None:
        if (decoded := self._decoded(source, box)) is not None:
            self.copy_pieces([(*decoded, pieces)], out)
        elif (runs := self._runs(source, box)) and self._stream(
            [_Streamed(source, box, runs, pieces, out)]
        ):
            pass
        elif box.size * source.dtype.itemsize <= largest_block_bytes(source, self.limits):
            self.copy_pieces([(self._uploaded(source, box), box.start, pieces)], out)
        else:
            for part, inside in blocks(source, pieces, self.limits):
                self.copy_pieces([(self._uploaded(source, part), part.start, inside)], out)

    def _runs(
        self, source: Source, box: Box, least_bytes: int = 2**20
    ) -> list[tuple[str, int, Box]] | None:
        """Return the runs of files that hold a box, if it is worth streaming them and they fit."""
        stored, _, widest = gpu_codecs.conversions_of(source)
        nbytes = box.size * stored.dtype.itemsize
        if (
            not self.streams
            or nbytes < max(least_bytes, 1)
            or box.size * widest > self.spare.batch_bytes
        ):
            return None
        runs = stored.runs(box)
        return runs if runs and (len(runs) - 1) * _SHORT_RUN_BYTES < nbytes else None

    @property
    def streams(self) -> bool:
        """Tell whether the budget has room for the pinned buffer that files stream through."""
        return self.limits.block_bytes >= STAGING_BYTES

    def _stream(self, batch: Sequence[_Streamed]) -> bool:
        """Upload runs, and copy their pieces. Return False, before copying, if a read fails."""
        if self.stop.is_set():
            raise CancelledError
        found, runs, nbytes = [], [], 0
        for item in batch:
            stored, steps, _ = gpu_codecs.conversions_of(item.source)
            found.append((stored.dtype, steps, nbytes := _aligned(nbytes)))
            for path, start, part in item.runs:
                runs.append((path, start, size := part.size * stored.dtype.itemsize, nbytes))
                nbytes += size
        pointer = self.coder.buffers["chunks"].reserve(nbytes)
        if not self.uploader.upload(runs, pointer.ptr, nbytes):
            return False
        for (_, box, parts, pieces, out), (dtype, steps, offset) in zip(batch, found, strict=True):
            if len(parts) == 1:
                block = cupy.ndarray(box.shape, dtype, pointer + offset)
            else:
                block = self._joined(pointer.ptr + offset, [p for *_, p in parts], box, dtype)
            self.copy_pieces([(self._converted(block, steps), box.start, pieces)], out)
        return True

    def _joined(self, address: int, parts: list[Box], box: Box, dtype: np.dtype[Any]) -> Any:
        """Return `box` as one array, given its parts end to end at an address."""
        block, table = self.coder.buffers["block"].array(box.shape, dtype), []
        for part in parts:
            dst = block.data.ptr + byte_offset(part.relative_to(box.start), block.strides)
            strides = c_strides(part.shape, dtype.itemsize)
            table.append([address, dst, *part.shape, *strides, *block.strides])
            address += part.size * dtype.itemsize
        self.kernels.run_table(np.array(table, np.int64), dtype.itemsize)
        return block

    def _decoding(self, source: Source, box: Box) -> GpuCodecs | None:
        if not source.compressed:
            return None
        codecs = gpu_codecs.for_decoding(source, box, self.spare, self.limits.block_bytes)
        if isinstance(codecs, str):
            return None
        count = self.coder.fitting(codecs.name, codecs.count, codecs.chunk_bytes, encoding=False)
        return codecs if count == codecs.count else None

    def _decoded(self, source: Source, box: Box) -> tuple[Any, Shape] | None:
        """Return an array that holds `box`, and its first index, if the GPU can decode that."""
        codecs = self._decoding(source, box)
        if codecs is None or source.parts(box) > codecs.count:
            return None
        from draster._storage.gpu_chunks import decode_box

        stored, steps, _ = gpu_codecs.conversions_of(source)
        assert isinstance(stored, ChunkedSource)
        with stored.unchanged():
            found = decode_box(stored, box, codecs, self.coder, self.uploader)
        return found and (self._converted(found[0], steps), found[1])

    def _uploaded(self, source: Source, box: Box) -> Any:
        if box.size * source.dtype.itemsize <= _TINY_BYTES:
            source.read(box, host := np.empty(box.shape, source.dtype))
            return cupy.ndarray(box.shape, source.dtype, cupy.asarray(as_bytes(host)).data)
        stored, steps, widest = gpu_codecs.conversions_of(source)
        if box.size * widest > self.spare.batch_bytes:
            stored, steps = source, []
        (pinned, twin), nbytes = self.reading, box.size * stored.dtype.itemsize
        room = max(nbytes, min(2 * nbytes, largest_block_bytes(source, self.limits)))
        pointer = twin.reserve(nbytes if nbytes <= twin.nbytes else room)
        block = cupy.ndarray(box.shape, stored.dtype, pointer)
        if isinstance(stored, MemorySource) and stored.device == self.device:
            self.kernels.copy(block, box.of(stored.array))
        else:
            host = pinned.reserve(nbytes if nbytes <= pinned.nbytes else room)
            stored.read(box, np.ndarray(box.shape, stored.dtype, host))
            pinned.upload(pointer, nbytes)
        return self._converted(block, steps)

    def _converted(self, block: Any, steps: Sequence[gpu_codecs.Step]) -> Any:
        for number, (conversion, dtype) in enumerate(steps):
            out = self.coder.buffers[f"converted {number % 2}"].array(block.shape, dtype)
            values.convert(conversion, block, out)
            block = out
        return block


class GpuStream:
    """One task's share of a GPU: a stream, and buffers that the next task uses again.

    Streams overlap: while one uploads, another runs kernels and a third downloads.
    """

    def __init__(
        self, gpu: int | None, stop: threading.Event, spare: Spare, scratch: memory.SharedScratch
    ) -> None:
        self._gpu = cupy.cuda.Device(gpu)
        with self._gpu:
            self._stream = cupy.cuda.Stream(non_blocking=True)
            # Unpickling a plan only queues the upload of its arrays, on the default stream.
            self._stream.wait_event(cupy.cuda.Stream.null.record())
            self._done = cupy.cuda.Event(block=True, disable_timing=True)
            self.evaluator = CudaEvaluator(Limits(), spare, scratch)
            self.evaluator.stop = stop
            self._slab_bytes = 0
            self._slab = memory.DeviceBuffer(pooled=False)
            self._host_slab = memory.PinnedBuffer(pooled=False)

    def begin(self, limits: Limits, slab_bytes: int, block_bytes: int, unused_bytes: int) -> None:
        """Turn to another pass. Buffers larger than it needs are kept, up to `unused_bytes`."""
        self.evaluator.limits = limits._replace(cached_bytes=limits.block_bytes)
        self._slab_bytes = slab_bytes
        with self._current():
            pairs = self.evaluator.reading, (self._host_slab, self._slab)
            for pair, nbytes in zip(pairs, (block_bytes, slab_bytes), strict=True):
                extra_bytes = max(pair[0].nbytes, pair[1].nbytes, nbytes) - nbytes
                if extra_bytes <= unused_bytes:
                    unused_bytes -= extra_bytes
                else:
                    pair[0].free()
                    pair[1].free()

    def fill_each(self, parts: Sequence[tuple[Expr, Box, Any]]) -> None:
        """Do `out[...] = expr[box]` for views on the GPU, and wait for that."""
        with self._working():
            if len(parts) == 1:
                self.evaluator.fill(*parts[0])
            else:
                self.evaluator.fill_each(parts)

    def write(self, parts: Sequence[tuple[Expr, Box, Sink]]) -> list[Any]:
        """Fill boxes from one read, and write each to its sink. Return what the sinks do."""
        items, dtype = sum([box.size for _, box, _ in parts]), parts[0][0].dtype
        results, offset = [], 0
        with self._working():
            pointer = self._slab.reserve(self._slab_bytes)
            boxes = [(expr, box) for expr, box, _ in parts]
            self.evaluator.fill_all(boxes, self._slab.array((items,), dtype))
            for _, box, sink in parts:
                slab = cupy.ndarray(box.shape, dtype, pointer + offset if offset else pointer)
                results.append(self._write(slab, box, sink))
                offset += slab.nbytes
        return results

    def _write(self, slab: Any, box: Box, sink: Sink) -> Any:
        if slab.nbytes and sink.encoding and (codecs := self._encoding(sink, box)):
            from draster._storage.gpu_chunks import EncodedSlab

            coder, pinned = self.evaluator.coder, self._host_slab
            encoded = EncodedSlab(slab, box, sink.unit, sink.encoding, codecs, coder, pinned)
            return sink.write_chunks(box, encoded.chunks)
        if sink.packs and self.evaluator.streams and slab.nbytes > STAGING_BYTES > slab.itemsize:
            return sink.write_packed(
                box, lambda parts: packed(slab, parts, *self.evaluator.reading)
            )
        data = self.on_host(box.size, slab.dtype).reshape(box.shape)
        if slab.nbytes:
            self._host_slab.download(slab.data, slab.nbytes)
        return sink.write(box, data)

    def _encoding(self, sink: Sink, box: Box) -> GpuCodecs | None:
        spare = self.evaluator.spare
        codecs = gpu_codecs.for_encoding(sink, box, spare)
        if isinstance(codecs, str):
            return None
        from draster._storage.gpu_chunks import frame_bytes

        count = min(codecs.count, 2 * spare.batch_bytes // frame_bytes(codecs))
        count = self.evaluator.coder.fitting(codecs.name, count, codecs.chunk_bytes, encoding=True)
        return codecs._replace(count=count) if count else None

    def on_host(self, items: int, dtype: np.dtype[Any]) -> np.ndarray:
        """Return the memory that slabs are downloaded to, which is free between writes."""
        with self._current():
            self._host_slab.reserve(self._slab_bytes)
            return self._host_slab.array((items,), dtype)

    def __del__(self) -> None:
        if hasattr(self, "_host_slab"):
            with self._current():
                del self.evaluator, self._slab, self._host_slab
                memory.release_cached_memory()

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with self._gpu, self._stream:
            yield

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._gpu, self._stream:
            try:
                yield
            finally:
                self._done.record()
                self._done.synchronize()
