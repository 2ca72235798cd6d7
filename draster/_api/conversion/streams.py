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
        return on_torch_stream(arrays[0].get_device())
    if is_instance(arrays[0], "jax", "Array") and arrays[0].__dlpack_device__()[0] == CUDA:
        return _as_jax(tuple(arrays))
    return _UNCHANGED


class _Stream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def on_torch_stream(gpu: int) -> contextlib.AbstractContextManager[Any]:
    """Return a context for PyTorch's stream on a GPU. Each microsecond here delays a kernel."""
    torch = sys.modules["torch"]
    stream = _cupy_stream(gpu, torch._C._cuda_getCurrentRawStream(gpu))
    if sys.modules["cupy"].cuda.runtime.getDevice() == gpu == torch._C._cuda_getDevice():
        return stream
    return _on_other_gpu(gpu, stream)


@functools.lru_cache(maxsize=256)
def _cupy_stream(gpu: int, handle: int) -> Any:
    from draster._kernels.cuda import cupy

    with cupy.cuda.Device(gpu):
        return cupy.cuda.Stream.from_external(_Stream(handle))


@contextlib.contextmanager
def _on_other_gpu(gpu: int, stream: Any) -> Iterator[None]:
    # PyTorch exports only the tensors of its own current GPU.
    with sys.modules["torch"].cuda.device(gpu), sys.modules["cupy"].cuda.Device(gpu), stream:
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
