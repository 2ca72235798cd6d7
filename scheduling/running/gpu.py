"""What a job needs to know and do on GPUs: their memory, and a cluster of them."""

from __future__ import annotations

import collections
import dataclasses
import socket
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from draster._expr.blocks import largest_block_bytes
from draster._expr.estimate import estimate
from draster._expr.nodes import Expr
from draster._expr.tree import sources
from draster._extras import require
from draster._limits import STAGING_BYTES
from draster._regions.box import Box
from draster._storage.gpu_codecs import GpuCodecs, Spare, for_decoding, for_encoding
from draster._storage.sink import Sink
from draster.scheduling.planning.budget import Budget
from draster.scheduling.planning.passes import Pass
from draster.scheduling.planning.slabs import samples

if TYPE_CHECKING:
    import distributed

    from draster._expr.evaluate_cuda import GpuStream

# This many tasks of this size keep a GPU's codecs busy. More only wait for the GIL.
_CODING_TASKS, _CODING_TASK_BYTES = 8, 2**28


class GpuRoom:
    """What the running tasks of one process have on its GPU."""

    def __init__(self, passes: Sequence[Pass], budget: Budget, slots: int) -> None:
        self._gpu = budget.gpu
        self._task_bytes = max([pass_.task_bytes for pass_ in passes], default=0)
        busy = max(1, min(slots, sum([pass_.grid.size for pass_ in passes[:slots]])))
        self._spare = Spare(max(0, (budget.device_memory or 0) // busy - self._task_bytes), busy)
        self._lock = threading.Lock()
        self._scratch: Callable[[], Any] = lambda: None  # weak: it goes with the last stream

    def stream_for(self, pass_: Pass, last: GpuStream | None, stop: threading.Event) -> GpuStream:
        """Return the `last` stream of a task, or else a new one, made ready for a pass."""
        stream, limits = last or self._new_stream(stop), pass_.limits
        read = [s for s in sources(pass_.expr) if s.kind != "memory" or s.device != "cuda"]
        block_bytes = max([largest_block_bytes(source, limits) for source in read], default=0)
        stream.begin(limits, pass_.buffer_bytes, block_bytes, self._task_bytes - pass_.task_bytes)
        return stream

    def _new_stream(self, stop: threading.Event) -> GpuStream:
        from draster._expr.evaluate_cuda import GpuStream
        from draster._kernels.cuda import cupy, memory

        with self._lock, cupy.cuda.Device(self._gpu):
            scratch = self._scratch() or memory.SharedScratch(
                self._spare.scratch_bytes, pooled=False
            )
            self._scratch = weakref.ref(scratch)
        return GpuStream(self._gpu, stop, self._spare, scratch)

    def codec_choices(self, passes: Sequence[Pass]) -> str:
        """Say where chunks are decoded and encoded, judging by a slab of each pass."""
        found = []
        for pass_ in passes:
            for box in samples(pass_.grid)[:1]:
                read = estimate(pass_.expr, box, pass_.limits).footprints
                for source in sources(pass_.expr):
                    if source.compressed and id(source) in read:
                        block_bytes = pass_.limits.block_bytes
                        chosen = for_decoding(source, read[id(source)], self._spare, block_bytes)
                        found.append(("decoded", chosen))
                if not (pass_.sink.takes_full_size or pass_.intermediate):
                    found.append(("encoded", for_encoding(pass_.sink, box, self._spare)))
        places = [
            f"{done} on the CPU ({chosen})" if isinstance(chosen, str) else f"{done} on the GPU"
            for done, chosen in found
        ]
        return ", ".join(sorted(set(places)))


def gpu_budget(
    budget: Budget, device_memory: int | None, client: distributed.Client | None
) -> Budget:
    """`budget` for the GPU of each worker, or of this thread. Raises where there is none.

    Workers that share a GPU share its budget, which by default is half of what it has left.
    """
    found = list(client.run(_own_gpu).values()) if client else [_own_gpu()]
    sharers = collections.Counter(name for name, _, _ in found)
    each = min(
        (spare_bytes // 2 if device_memory is None else device_memory) // sharers[name]
        for name, _, spare_bytes in found
    )
    return dataclasses.replace(
        budget,
        device="cuda",
        device_memory=each,
        device_sharers=max(sharers.values()),
        gpu=None if client else found[0][1],
    )


def for_gpu_codecs(budget: Budget, exprs: Sequence[Expr], sinks: Sequence[Sink] = ()) -> Budget:
    """`budget` with fewer threads, if nearly all that the host does is move compressed bytes."""
    if budget.threads <= _CODING_TASKS or budget.memory < _CODING_TASKS * _CODING_TASK_BYTES:
        return budget
    spare = Spare((budget.device_memory or 0) // _CODING_TASKS, _CODING_TASKS)
    coded: collections.Counter[bool] = collections.Counter()  # bytes, by whether the GPU codes them
    for expr in exprs:
        for source in sources(expr):
            if source.kind != "memory" or source.device != "cuda":
                box = Box.whole(source.shape)
                codecs = source.compressed and for_decoding(source, box, spare, STAGING_BYTES)
                nbytes = min(box.size * source.dtype.itemsize, expr.nbytes)
                coded[isinstance(codecs, GpuCodecs)] += nbytes
    for expr, sink in zip(exprs, sinks, strict=False):
        on_gpu = isinstance(for_encoding(sink, Box.whole(expr.shape), spare), GpuCodecs)
        coded[on_gpu and not sink.remote] += expr.nbytes
    fewer = coded[True] > 10 * coded[False]
    return dataclasses.replace(budget, threads=_CODING_TASKS) if fewer else budget


def _own_gpu() -> tuple[tuple[str, str], int, int]:
    """The current GPU's name among all hosts, its number in this process, and its spare bytes."""
    from draster._kernels.cuda import cupy, memory

    gpu = cupy.cuda.Device()
    return (socket.gethostname(), gpu.pci_bus_id), gpu.id, memory.spare_bytes()


def gpu_cluster(**options: Any) -> distributed.LocalCluster:
    """A `LocalCUDACluster`, whose workers take turns on the GPUs if they outnumber them."""
    import draster._kernels.cuda  # noqa: F401  (says what is missing before any worker starts)

    dask_cuda = require("dask_cuda", "dask-cuda", "a cluster of GPU workers")

    class GpuCluster(dask_cuda.LocalCUDACluster):  # type: ignore[name-defined]
        def new_worker_spec(self) -> dict[Any, Any]:
            specs, gpus = list(self.worker_spec.values()), len(self.cuda_visible_devices)
            if len(specs) < gpus:
                return super().new_worker_spec()
            return {f"sharing-{len(specs)}": specs[len(specs) % gpus]}

    return GpuCluster(**options)
