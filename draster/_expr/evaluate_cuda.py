"""Evaluating on the GPU. Importing this raises unless there is one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from draster._expr.blocks import Limits, largest_block_bytes
from draster._expr.evaluate import Evaluator
from draster._expr.nodes import Expr
from draster._io.buffers import as_bytes
from draster._kernels import Device
from draster._kernels.cuda import cupy, memory
from draster._regions.box import Box, Shape
from draster._regions.piece import Piece
from draster._storage.source import Source

# CuPy uploads a block this small, such as a fill value, without making anyone wait.
_TINY_BYTES = 4096


class CudaEvaluator(Evaluator):
    """Works on the current stream. A block is read while the one before is uploaded."""

    device: Device = "cuda"

    def __init__(self, limits: Limits, *, pooled: bool = True) -> None:
        super().__init__(limits._replace(cached_bytes=limits.block_bytes))
        self._pooled = pooled
        self._uploads: list[memory.Transfer] = []

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return memory.empty(shape, dtype)

    def copy_block(self, source: Source, box: Box, pieces: list[Piece], out: Any) -> None:
        nbytes = box.size * source.dtype.itemsize
        if nbytes <= _TINY_BYTES:
            source.read(box, host := np.empty(box.shape, source.dtype))
            tiny = cupy.asarray(as_bytes(host))
            block = cupy.ndarray(box.shape, source.dtype, tiny.data)
            self.copy_pieces([(block, box.start, pieces)], out)
            return
        if not self._uploads:
            self._uploads = [memory.Transfer(pooled=self._pooled) for _ in range(2)]
        self._uploads.reverse()
        upload = self._uploads[0]
        if upload.capacity_bytes < nbytes:
            upload.resize(max(nbytes, min(2 * nbytes, largest_block_bytes(source, self.limits))))
        source.read(box, upload.on_host(box.shape, source.dtype))
        try:
            upload.upload(nbytes)
            self.copy_pieces([(upload.on_device(box.shape, source.dtype), box.start, pieces)], out)
        finally:
            upload.release()


class GpuStream:
    """One task's share of a GPU: a stream, and buffers inside a budget.

    Streams overlap: while one uploads, another runs kernels and a third downloads.
    """

    def __init__(
        self, gpu: int | None, limits: Limits, stop: threading.Event, slab_bytes: int = 0
    ) -> None:
        self._gpu = cupy.cuda.Device(gpu)
        with self._gpu:
            self._stream = cupy.cuda.Stream(non_blocking=True)
        with self._current():
            self.evaluator = CudaEvaluator(limits, pooled=False)
            self.evaluator.stop = stop
            self._slab = memory.Transfer(pooled=False)
            self._slab.resize(slab_bytes)

    def fill(self, expr: Expr, box: Box, out: Any) -> None:
        """`out[...] = expr[box]` for a view on the GPU. Done on return."""
        with self._current():
            try:
                self.evaluator.fill(expr, box, out)
            finally:
                self._slab.release()
                self._slab.wait()

    def download(self, boxes: Sequence[tuple[Expr, Box]]) -> np.ndarray:
        """Return one box after another on the host, flat, and valid until the next call."""
        items, dtype = sum([box.size for _, box in boxes]), boxes[0][0].dtype
        with self._current():
            slab = self._slab.on_device((items,), dtype)
            try:
                if slab.nbytes:
                    self.evaluator.fill_all(boxes, slab)
                    self._slab.download(slab.nbytes)
            finally:
                self._slab.release()
            return self.on_host(items, dtype)

    def on_host(self, items: int, dtype: np.dtype[Any]) -> np.ndarray:
        """Return the memory that `download` fills, for other work."""
        return self._slab.on_host((items,), dtype)

    def __del__(self) -> None:
        if hasattr(self, "_slab"):
            with self._current():
                del self.evaluator
                self._slab.resize(0)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with self._gpu, self._stream:
            yield
