"""Let another process on this host read GPU memory, through a CUDA IPC handle.

What is lent is an allocation of its own, written once. It never comes from a pool, which would
reuse it while a reader has it mapped. It ends in a random seal, which the reader checks after the
data: a handle that has outlived its memory gives an error, and never other values.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from draster._kernels.cuda.driver import DEVICE_COUNT, cupy
from draster._kernels.cuda.memory import empty

# The driver packs smaller allocations together, and a handle would map their neighbours too.
_PAGE_BYTES = 2**21
_SEAL_BYTES = 16
_BYTE = np.dtype(np.uint8)
_runtime = cupy.cuda.runtime


class Ticket(NamedTuple):
    """Holds what another process needs to read a loan."""

    handle: bytes
    nbytes: int
    seal: bytes


def lend(nbytes: int, fill: Callable[[Any], None]) -> tuple[Any, Ticket] | None:
    """Allocate bytes on the current GPU, `fill` them, and return them with their ticket.

    The ticket is good while they are referenced. Returns None if they cannot be lent.
    """
    if not _has_peer_access(_runtime.getDevice()):
        return None
    size = nbytes + _SEAL_BYTES
    try:
        memory = cupy.cuda.Memory(size + -size % _PAGE_BYTES)
        ticket = Ticket(_runtime.ipcGetMemHandle(memory.ptr), nbytes, os.urandom(_SEAL_BYTES))
    except _runtime.CUDARuntimeError:  # a pool has taken the card, or this system has no IPC
        return None
    lent = cupy.ndarray((size,), _BYTE, cupy.cuda.MemoryPointer(memory, 0))
    fill(lent[:nbytes])
    lent[nbytes:].set(np.frombuffer(ticket.seal, _BYTE))
    cupy.cuda.get_current_stream().synchronize()
    return lent, ticket


def fetch(ticket: Ticket) -> Any:
    """Copy lent bytes to the current GPU. Raise `OSError` if they are gone or out of reach."""
    out, seal = empty((ticket.nbytes,), _BYTE), np.zeros(_SEAL_BYTES, _BYTE)
    stream = cupy.cuda.get_current_stream()
    try:
        with contextlib.ExitStack() as stack:
            start = _runtime.ipcOpenMemHandle(ticket.handle)
            stack.callback(_runtime.ipcCloseMemHandle, start)
            stack.callback(stream.synchronize)
            for dst, src, nbytes in [
                (out.data.ptr, start, ticket.nbytes),
                (seal.ctypes.data, start + ticket.nbytes, _SEAL_BYTES),
            ]:
                _runtime.memcpyAsync(dst, src, nbytes, _runtime.memcpyDefault, stream.ptr)
    except _runtime.CUDARuntimeError as error:
        raise OSError(f"another worker's GPU memory cannot be read: {error}") from error
    if seal.tobytes() != ticket.seal:
        raise OSError("another worker's GPU memory was freed before it was read")
    return out


@functools.cache
def _has_peer_access(gpu: int) -> bool:
    others = [other for other in range(DEVICE_COUNT) if other != gpu]
    return all(_runtime.deviceCanAccessPeer(other, gpu) for other in others)
