"""Run on the GPU and CUDA stream of the caller's library, which CuPy does not know of."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from draster._api.conversion.dlpack import CUDA
from draster._extras import is_instance
from draster._kernels import on_gpu_holding

if TYPE_CHECKING:
    from concurrent.futures import Executor

_UNCHANGED = contextlib.nullcontext()


def on_callers_stream(arrays: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """Return a context that selects the GPU and stream of the first array's library."""
    if not arrays or type(arrays[0]).__module__ == "numpy":
        return _UNCHANGED
    if type(arrays[0]).__module__ == "cupy":
        return on_gpu_holding(arrays)
    if is_instance(arrays[0], "jax.core", "Tracer"):
        return _UNCHANGED
    if is_instance(arrays[0], "torch", "Tensor") and arrays[0].is_cuda:
        return _as_torch(arrays[0].device)
    if is_instance(arrays[0], "jax", "Array") and arrays[0].__dlpack_device__()[0] == CUDA:
        return _as_jax(tuple(arrays))
    return _UNCHANGED


class _Stream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextlib.contextmanager
def _as_torch(device: Any) -> Iterator[None]:
    from draster._kernels.cuda import cupy

    cuda = sys.modules["torch"].cuda  # which exports only the tensors of its own current GPU
    stream = _Stream(cuda.current_stream(device).cuda_stream)
    with (
        cuda.device(device),
        cupy.cuda.Device(device.index),
        cupy.cuda.Stream.from_external(stream),
    ):
        yield


@contextlib.contextmanager
def _as_jax(arrays: tuple[Any, ...]) -> Iterator[None]:
    """Keep the arrays alive until they are read: JAX shares no stream, and would reuse them."""
    from draster._kernels.cuda import cupy

    with cupy.cuda.Device(arrays[0].__dlpack_device__()[1]):
        try:
            yield
        finally:
            read = cupy.cuda.Event(block=True, disable_timing=True)
            read.record(cupy.cuda.get_current_stream())
            _keeper().submit(lambda held: read.synchronize(), arrays)


@functools.cache
def _keeper() -> Executor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1, "draster-keeper")
