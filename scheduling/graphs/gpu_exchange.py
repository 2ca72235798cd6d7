"""Send fragments from GPU to GPU, where two workers share a host.

Dask carries only a ticket. The receiver copies the bytes as it unpacks the message, so what dask
believes a worker to have, that worker owns. The sender's bundle keeps the lent memory, and dask
keeps the bundle until the receiver has replied. If the copy fails, because the sender has died or
its GPU is out of reach, the receiver raises `OSError`. Dask takes that for a broken connection, and
asks again or has the bundle made again. A bundle is lent only once, then sent through the host.
"""

from __future__ import annotations

import collections
import pickle
import sys
from typing import Any

import numpy as np
from distributed.comm import get_address_host
from distributed.protocol import cuda_deserialize, cuda_serialize, dask_deserialize, dask_serialize

from draster._kernels import cuda
from draster._kernels.cuda import cupy, lending
from draster._regions.box import Shape, c_strides
from draster.scheduling.graphs.task_blocks import Bundle

_LEAST_LENT_BYTES = 2**20  # fewer go through the host sooner than a handle is made and opened
# Dask waits before it asks again. So lending stops once half the loans, and this many, have failed.
_SPARE_REPEATS = 4
_BYTE = np.dtype(np.uint8)

counts: collections.Counter[str] = collections.Counter()  # of bundles "lent" and "repeated"


class GpuBundle(Bundle):
    """Holds fragments that are CuPy arrays on one GPU."""

    lent: Any = None

    @property
    def layout(self) -> tuple[dict[int, Shape], np.dtype[Any]]:
        return {number: x.shape for number, x in self.fragments.items()}, self._first.dtype

    @property
    def gpu(self) -> Any:
        return self._first.device

    @property
    def _first(self) -> Any:
        return next(iter(self.fragments.values()))

    def pack_into(self, packed: Any) -> None:
        """Copy the fragments in one call: after each, this thread would wait for the GIL."""
        table, dst, itemsize = [], cuda.address(packed), self._first.itemsize
        for x in self.fragments.values():
            table.append(
                [cuda.address(x), dst, *x.shape, *x.strides, *c_strides(x.shape, itemsize)]
            )
            dst += x.nbytes
        cuda.run_table(np.array(table, np.int64), itemsize)

    def packed(self) -> Any:
        with self.gpu:
            self.pack_into(packed := cuda.empty((self.__sizeof__(),), _BYTE))
        return packed

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (*self.layout, self.packed())


def _unpacked(shapes: dict[int, Shape], dtype: np.dtype[Any], packed: Any) -> GpuBundle:
    fragments, offset = {}, 0
    for number, shape in shapes.items():
        fragments[number] = cupy.ndarray(shape, dtype, packed.data + offset)
        offset += fragments[number].nbytes
    return GpuBundle(fragments)


def _ticket(bundle: GpuBundle, context: Any) -> lending.Ticket | None:
    """Lend the bundle, or return None if it must go through the host. Spilling has no context."""
    ends = [(context or {}).get(end, {}).get("address") for end in ("sender", "recipient")]
    if not all(ends) or len(set(map(get_address_host, ends))) > 1:
        return None
    if bundle.lent is not None:
        counts["repeated"] += 1
        return None
    nbytes = bundle.__sizeof__()
    if nbytes < _LEAST_LENT_BYTES or counts["repeated"] > counts["lent"] / 2 + _SPARE_REPEATS:
        return None
    with bundle.gpu:
        bundle.lent, ticket = lending.lend(nbytes, bundle.pack_into) or (None, None)
    counts["lent"] += ticket is not None
    return ticket


@dask_serialize.register(GpuBundle)
def _serialize(bundle: GpuBundle, context: Any = None) -> tuple[dict[str, bytes], list[Any]]:
    ticket = _ticket(bundle, context)
    frames = [] if ticket else [bundle.packed().get().data]
    return {"contents": pickle.dumps((*bundle.layout, ticket))}, frames


@dask_deserialize.register(GpuBundle)
def _deserialize(header: dict[str, bytes], frames: list[Any]) -> GpuBundle:
    shapes, dtype, ticket = pickle.loads(header["contents"])
    packed = lending.fetch(ticket) if ticket else cupy.asarray(np.frombuffer(frames[0], _BYTE))
    return _unpacked(shapes, dtype, packed)


@cuda_serialize.register(GpuBundle)
def _serialize_for_ucx(bundle: GpuBundle) -> tuple[dict[str, bytes], list[Any]]:
    return {"contents": pickle.dumps(bundle.layout)}, [bundle.packed()]


@cuda_deserialize.register(GpuBundle)
def _deserialize_from_ucx(header: dict[str, bytes], frames: list[Any]) -> GpuBundle:
    shapes, dtype = pickle.loads(header["contents"])
    return _unpacked(shapes, dtype, cupy.asarray(frames[0]))


if "dask_cuda" in sys.modules:  # so that its workers spill bundles when the GPU is full
    from dask_cuda.is_device_object import is_device_object

    is_device_object.register(GpuBundle, lambda bundle: True)
