"""What a job needs to know and do on GPUs: their memory, and a cluster of them."""

from __future__ import annotations

import collections
import dataclasses
import socket
from typing import TYPE_CHECKING, Any

from draster._extras import require
from draster.scheduling.planning.budget import Budget

if TYPE_CHECKING:
    import distributed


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


def _own_gpu() -> tuple[tuple[str, str], int, int]:
    """The current GPU's name among all hosts, its number in this process, and its spare bytes."""
    from draster._kernels.cuda import cupy, memory

    gpu = cupy.cuda.Device()
    return (socket.gethostname(), gpu.pci_bus_id), gpu.id, memory.spare_bytes()


def wait_for_stream() -> None:
    from draster._kernels.cuda import cupy

    cupy.cuda.get_current_stream().synchronize()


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
