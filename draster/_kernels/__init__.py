"""Copy strided regions between buffers. Only a cast sees dtypes, and not just item sizes."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Protocol, cast, overload

import numpy as np
from numpy.typing import NDArray

Device = Literal["cpu", "cuda"]
Int64s = NDArray[np.int64]


def checked_device(device: Any) -> Device | None:
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
    return device


class Kernels(Protocol):
    """Lists the module-level functions of the back ends `cpu`, `cuda`, `reference` and `deferred`.

    Strides count bytes and may be negative, unaligned or, in a source, zero. Addresses are
    absolute, so the caller keeps the buffers alive and has checked the bounds. No source
    overlaps a destination, and no region writes an element twice. Any item size and any rank
    work. `threads=None` means every core the process may use; the GPU ignores it, and works on
    the current device and stream without synchronising.
    """

    def address(self, array: Any) -> int:
        """Return the address of `array[0, ..., 0]`."""

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        """Return an uninitialised C-contiguous array."""

    def copy(self, dst: Any, src: Any, threads: int | None = None) -> None:
        """Do `dst[...] = src`, bit for bit, for two views of one shape and item size."""

    def contiguous(self, src: Any, threads: int | None = None) -> Any:
        """Return a C-contiguous copy of the view `src`."""

    def join(self, arrays: Sequence[Any], axis: int, *, stack: bool) -> Any | None:
        """Concatenate or stack into a new array, with little overhead for each input.

        Returns None unless the inputs are all plain arrays of this back end with one dtype,
        their shapes fit and `axis` is in range. The caller then evaluates an expression.
        """

    def take(self, src: Any, indices: Any, axis: int) -> Any | None:
        """Take `indices` along `axis` into a new array. Neither argument may be empty.

        The indices are int64 on the host, or integers beside `src` on the GPU, which then is
        waited for. Returns None if one is out of bounds, or if an expression is quicker.
        """

    def repeat(self, src: Any, counts: Any, axis: int) -> Any | None:
        """Repeat each position of `axis` by its count. Returns None where `take` would."""

    def run_table(
        self, table: Int64s, itemsize: int, *, ordered: bool = False, threads: int | None = None
    ) -> None:
        """Copy each region of a host table of shape `(regions, 2 + 3 * rank)`.

        A row is `src_address, dst_address, *size, *src_strides, *dst_strides`. With `ordered`,
        rows may overlap in the destination and later ones win; without, they are disjoint.
        """

    def gather(
        self,
        size: Sequence[int],
        src_strides: Sequence[int],
        dst_strides: Sequence[int],
        src_addresses: Int64s,
        dst_addresses: Int64s,
        itemsize: int,
        threads: int | None = None,
    ) -> None:
        """Copy one region (of rank 0 for single items) at each pair of host-listed addresses."""


class HostKernels(Kernels, Protocol):
    """Lists what the back ends on the host have besides."""

    def convert(
        self, dst: Any, src: Any, threads: int | None = None, *, saturate: bool = False
    ) -> None:
        """Do `dst[...] = src` for two views of one shape, with NumPy's cast and its warnings.

        With `saturate`, what is too large for float8_e4m3fn becomes its largest value, not NaN,
        and an integer that does not fit another integer type becomes the nearest that does.
        """

    def pick(self, dst: Any, src: Any, indices: Int64s, threads: int | None = None) -> bool:
        """Do `dst[i] = src[*i, *indices[i]]` for each index `i` of `dst`.

        Returns False if an index is out of bounds, or if regions are quicker.
        """

    def compress(self, dst: Any, src: Any, mask: Any, threads: int | None = None) -> None:
        """Do `dst[...] = src[mask]`. All three are C-contiguous, and the mask has one axis."""

    def triangle(self, src: Any, k: int, *, upper: bool) -> Any:
        """Copy matrices with contiguous rows, with zero bytes on one side of diagonal `k`."""


# NumPy does the work until so many bytes have been asked for that compiled code repays its start.
LOADING_BYTES = 2**24  # loading it from the cache takes 0.1 s
COMPILING_BYTES = 2**27  # compiling it takes seconds, but only once on a machine

_UNCHANGED = contextlib.nullcontext()


def on_gpu_holding(arrays: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Return a context that selects the GPU of the first CuPy array, if there is one."""
    if cupy := sys.modules.get("cupy"):
        for array in arrays:
            if isinstance(array, cupy.ndarray):
                here = array.data.device_id == cupy.cuda.runtime.getDevice()
                return _UNCHANGED if here else cupy.cuda.Device(array.data.device_id)
    return _UNCHANGED


def wait_for_stream() -> None:
    """Wait for the work that this thread has queued on the GPU."""
    import cupy

    cupy.cuda.get_current_stream().synchronize()


_use_reference = contextvars.ContextVar("use_reference", default=False)
_host, _asked_bytes = "deferred", 0


@overload
def kernels_for(device: Literal["cpu"]) -> HostKernels: ...
@overload
def kernels_for(device: Device) -> Kernels: ...
def kernels_for(device: Device) -> Kernels:
    """Return the back end for `device`, which is imported on first use."""
    if device != "cpu":
        return _back_end(device)
    return _back_end("reference" if _use_reference.get() else _host)


def host_kernels(nbytes: int) -> HostKernels:
    """Count `nbytes` more of work, and return `cpu` if all so far repays it, else `reference`.

    If the CPU kernels cannot be compiled or loaded, it warns once and returns `reference`.
    """
    global _host, _asked_bytes
    if _host == "deferred":
        _asked_bytes += nbytes
        if _asked_bytes < LOADING_BYTES:
            return _back_end("reference")
        cpu: Any = _back_end("cpu")
        if _asked_bytes < COMPILING_BYTES and not cpu.is_built():
            return _back_end("reference")
        _host = "cpu" if cpu.available() else "reference"
    return _back_end(_host)


@contextlib.contextmanager
def reference_kernels() -> Iterator[None]:
    """Make the calling thread use the NumPy kernels on the host, within this context."""
    token = _use_reference.set(True)
    try:
        yield
    finally:
        _use_reference.reset(token)


@functools.cache
def _back_end(name: str) -> HostKernels:
    return cast(HostKernels, importlib.import_module(f"{__name__}.{name}"))
