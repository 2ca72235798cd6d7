"""Call nvCOMP's batched C functions on the current stream. Their tables lie on the GPU."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from draster._kernels.cuda.driver import cupy

_ON_THE_CORES = 2  # a hardware decoder takes only memory that was allocated for it
_GZIP_EFFORT = 2  # which makes less than zlib's level 1 does

# For each codec, its name in nvCOMP, and the first field of its options for encoding.
_CODECS = {"zstd": ("Zstd", 0), "lz4": ("LZ4", 0), "gzip": ("Gzip", _GZIP_EFFORT)}


class _Options(ctypes.Structure):
    _fields_ = [("first", ctypes.c_int), ("others", ctypes.c_int * 15)]


def _options(name: str, encoding: bool) -> _Options:
    return _Options(_CODECS[name][1] if encoding else _ON_THE_CORES)


@functools.cache
def _library() -> ctypes.CDLL:
    from nvidia import libnvcomp

    if (library := libnvcomp.load_library()) is None:
        raise ImportError(f"nvCOMP is installed in {libnvcomp.__path__[0]}, but cannot be loaded")
    return library


def _call(name: str, function: str, *arguments: Any) -> None:
    function = f"nvcompBatched{_CODECS[name][0]}{function}"
    words = [ctypes.c_size_t(each) if isinstance(each, int) else each for each in arguments]
    if status := getattr(_library(), function)(*words):
        raise RuntimeError(f"{function} failed with status {status}")


@functools.lru_cache(maxsize=256)
def most_encoded_bytes(name: str, chunk_bytes: int) -> int:
    found = ctypes.c_size_t()
    options = _options(name, True)
    _call(name, "CompressGetMaxOutputChunkSize", chunk_bytes, options, ctypes.byref(found))
    return found.value


@functools.lru_cache(maxsize=1024)
def scratch_bytes(name: str, count: int, chunk_bytes: int, encoding: bool, gpu: int) -> int:
    """Return how much scratch memory a batch takes on `gpu`, which is the current one."""
    found, stream = ctypes.c_size_t(), cupy.cuda.get_current_stream().ptr
    function = "CompressGetTempSize" if encoding else "DecompressGetTempSize"
    sizes = count, chunk_bytes, _options(name, encoding), ctypes.byref(found), count * chunk_bytes
    _call(name, function, *sizes, stream)
    return found.value


def encode(
    name: str, count: int, chunk_bytes: int, scratch: tuple[int, int], columns: list[int]
) -> None:
    """Queue a batch. `scratch` is an address and a size.

    `columns` point to the chunks' addresses and lengths, then the frames', then the statuses.
    """
    chunks, lengths, frames, frame_lengths, statuses = columns
    arguments = chunks, lengths, chunk_bytes, count, *scratch, frames, frame_lengths
    stream = cupy.cuda.get_current_stream().ptr
    _call(name, "CompressAsync", *arguments, _options(name, True), statuses, stream)


def decode(name: str, count: int, scratch: tuple[int, int], columns: list[int]) -> None:
    """Queue a batch of frames that are known to be valid: any other may hang the GPU.

    `columns` point to the frames' addresses and lengths, the chunks' addresses and room, the
    lengths that come out, and the statuses.
    """
    frames, frame_lengths, chunks, room, lengths, statuses = columns
    arguments = frames, frame_lengths, room, lengths, count, *scratch, chunks
    stream = cupy.cuda.get_current_stream().ptr
    _call(name, "DecompressAsync", *arguments, _options(name, False), statuses, stream)
