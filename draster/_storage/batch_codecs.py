"""Encode or decode many chunks in one call without the GIL, by the codecs' own C functions.

Those are in the extension modules of numcodecs, imagecodecs, deflate and google-crc32c. A build
need not export them, so each chain is first checked against `Codecs`, which does the work if the
check fails. Chunks are given by their addresses.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from draster._kernels import Int64s, kernels_for
from draster._storage.chunk_tables import batch_count, table_bytes
from draster._storage.codecs import Codecs, context_bytes

BLOSC_HEADER_BYTES = 16

_MAX_CHUNK_BYTES = 2**30  # some of the functions count in an int
_ZSTD_LEVEL, _ZSTD_CHECKSUM = 100, 201  # of ZSTD_cParameter
_ZSTD_ENCODING = ("ZSTD_createCCtx", "ZSTD_freeCCtx", "ZSTD_CCtx_setParameter", "ZSTD_compress2")
_DEFLATE_CONTEXT_BYTES = {False: 2**14, True: 2**20}
_MODULES = {
    "ZSTD": "numcodecs.zstd",
    "blosc": "numcodecs.blosc",
    "libdeflate": "deflate._deflate",
    "crc32c": "google_crc32c._crc32c",
}
_SETTINGS: dict[str, dict[str, Any]] = {  # with numcodecs' defaults
    "zstd": {"level": 0, "checksum": False},
    "zlib": {"level": 1},
    "gzip": {"level": 1},
    "blosc": {"cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0, "typesize": None},
}

# Takes the stored chunks, their lengths and where to decode to. Returns which were sound.
Decode = Callable[[Int64s, Int64s, Int64s], np.ndarray]
# Takes the chunks and a slot for each. Returns the encoded lengths.
Encode = Callable[[Int64s, Int64s], Int64s]


class _Compressor(NamedTuple):
    name: str
    settings: tuple[tuple[str, Any], ...]

    @property
    def config(self) -> dict[str, Any]:
        return {"id": self.name, **dict(self.settings)}


@dataclass(frozen=True)
class BatchCodecs:
    """A shuffle, a compressor and a CRC-32C, each of them optional, for chunks of `nbytes`."""

    nbytes: int
    itemsize: int
    shuffle: int  # the size of the items whose bytes are shuffled; 0 for no shuffle
    compressor: _Compressor | None
    checksum: bool

    @property
    def slot_bytes(self) -> int:
        """Return more bytes than these codecs make of any chunk, in whole cache lines."""
        return (self.nbytes + self.nbytes // 128 + 192) & -64

    @functools.cached_property
    def block_bytes(self) -> int:
        """Return the likely size of the blocks that can be decoded alone, or else 0."""
        if not self.compressor or self.compressor.name != "blosc" or self.shuffle or self.checksum:
            return 0
        config = self.compressor.config
        level, typesize = min(max(config["clevel"], 0), 9), config["typesize"] or self.itemsize
        size = 2**13 << (0, 1, 2, 3, 4, 4, 5, 5, 5, 5)[level]
        if config["cname"] in ("lz4hc", "zlib", "zstd"):
            size *= 4 if level == 9 else 2
        size = config["blocksize"] or size
        if level and config["cname"] != "zstd" and typesize <= 16:  # a stream for each byte
            size = min(max(min(size, 2**18) * typesize, 2**16), 2**20)
        return size if max(2 * size, 2**17) <= self.nbytes else 0

    def overhead_bytes(self, box_bytes: int, rank: int, *, encoding: bool) -> int:
        """Return the most that coding a box takes, besides requests in flight."""
        count = batch_count(self.nbytes, box_bytes)
        total = count * (self.slot_bytes + self.nbytes) + self.work_bytes(count, encoding=encoding)
        return total + table_bytes(box_bytes, rank)

    def work_bytes(self, count: int, *, encoding: bool) -> int:
        """Return the memory that a decoder or an encoder for `count` chunks takes."""
        total = count * self.nbytes * bool(self.shuffle)
        if self.compressor is None:
            return total
        if self.compressor.name in ("zlib", "gzip"):
            slow = encoding and self.compressor.config["level"] > 9
            return total + _DEFLATE_CONTEXT_BYTES[encoding] * (10 if slow else 1)
        return total + 2**17 + context_bytes(self.compressor.config, self.nbytes, encoding)

    def works(self) -> bool:
        """Tell whether the C functions can be called, and agree with `Codecs`."""
        return _works(self.itemsize, self.shuffle, self.compressor, self.checksum)

    @contextlib.contextmanager
    def decoder(self, count: int) -> Iterator[Decode]:
        """Yield a function that decodes up to `count` chunks, and writes only `nbytes` for each."""
        _memory, shuffled = slots(count if self.shuffle else 0, self.nbytes)
        with contextlib.ExitStack() as stack:
            decompress = _decompressor(self.compressor, self.nbytes, stack)

            def decode(src: Int64s, lengths: Int64s, dst: Int64s) -> np.ndarray:
                if self.checksum:
                    lengths = _checked_lengths(src, lengths)
                sound = decompress(src, lengths, shuffled[: len(src)] if self.shuffle else dst)
                if self.shuffle:
                    self._transpose(shuffled[: len(src)], dst, self.shuffle)
                return sound

            yield decode

    @contextlib.contextmanager
    def encoder(self, count: int) -> Iterator[Encode]:
        """Yield a function that encodes up to `count` chunks, each into `slot_bytes`."""
        _memory, shuffled = slots(count if self.shuffle else 0, self.nbytes)
        with contextlib.ExitStack() as stack:
            compress = self._compressor(stack)

            def encode(src: Int64s, dst: Int64s) -> Int64s:
                if self.shuffle:
                    self._transpose(src, shuffled[: len(src)], self.nbytes // self.shuffle)
                lengths = compress(shuffled[: len(src)] if self.shuffle else src, dst)
                if len(src) and not 0 < lengths.min() <= lengths.max() <= self.slot_bytes - 4:
                    raise RuntimeError(f"a chunk could not be compressed (code {lengths.min()})")
                if not self.checksum:
                    return lengths
                sums = call("crc32c_value", dst, lengths).astype("<u4")
                call("memmove", dst + lengths, addresses_of(sums), 4)
                return lengths + 4

            yield encode

    def _transpose(self, src: Int64s, dst: Int64s, rows: int) -> None:
        """Transpose each chunk as a matrix of bytes with `rows` rows."""
        columns = self.nbytes // rows
        kernels_for("cpu").gather((columns, rows), (1, columns), (rows, 1), src, dst, 1, 1)

    def _compressor(self, stack: contextlib.ExitStack) -> Encode:
        nbytes, room = self.nbytes, self.slot_bytes - 4
        if self.compressor is None:
            return lambda src, dst: np.full_like(call("memmove", dst, src, nbytes), nbytes)
        name, config = self.compressor.name, self.compressor.config
        if name == "zstd":
            context = _context(stack, "ZSTD_createCCtx", "ZSTD_freeCCtx")
            for parameter, key in (_ZSTD_LEVEL, "level"), (_ZSTD_CHECKSUM, "checksum"):
                _call_once("ZSTD_CCtx_setParameter", context, parameter, int(config[key]))
            return lambda src, dst: call("ZSTD_compress2", context, dst, room, src, nbytes)
        if name == "blosc":
            typesize = config["typesize"] or (1 if self.shuffle else self.itemsize)
            shuffle = (2 if typesize == 1 else 1) if config["shuffle"] == -1 else config["shuffle"]
            cname = np.frombuffer(config["cname"].encode() + b"\0", np.uint8)
            head, room = (config["clevel"], shuffle, typesize, nbytes), nbytes + BLOSC_HEADER_BYTES

            def compress(src: Int64s, dst: Int64s) -> Int64s:
                tail = room, kernels_for("cpu").address(cname), config["blocksize"], 1
                return _ints(call("blosc_compress_ctx", *head, src, dst, *tail))

            return compress
        level = 6 if config["level"] == -1 else config["level"]
        context = _context(
            stack, "libdeflate_alloc_compressor", "libdeflate_free_compressor", level
        )
        return lambda src, dst: call(f"libdeflate_{name}_compress", context, src, nbytes, dst, room)


def batch_codecs(codecs: Codecs, nbytes: int, itemsize: int) -> BatchCodecs | None:
    """Return the same chain for batches of chunks of `nbytes`, or None if there is none."""
    known = vars(codecs).setdefault("_batched", {})  # the planner asks thousands of times
    if (nbytes, itemsize) not in known:
        known[nbytes, itemsize] = _parse(codecs, nbytes, itemsize)
    return known[nbytes, itemsize]


def _parse(codecs: Codecs, nbytes: int, itemsize: int) -> BatchCodecs | None:
    if type(codecs) is not Codecs or codecs.stored is not None:
        return None
    configs, shuffle, compressor = list(codecs.configs), 0, None
    if configs and configs[0]["id"] == "shuffle":
        size = configs.pop(0).get("elementsize", 4)
        if type(size) is not int or not 0 <= size <= 64 or nbytes % max(size, 1):
            return None
        shuffle = size if size > 1 else 0
    if configs and (defaults := _SETTINGS.get(name := configs[0]["id"])):
        settings = {key: configs[0].get(key, value) for key, value in defaults.items()}
        if not all(
            isinstance(v, type(defaults[k] or 0))
            for k, v in settings.items()
            if v is not None or k != "typesize"
        ):
            return None
        compressor = _Compressor(name, tuple(settings.items()))
        del configs[0]
    checksum = configs in ([{"id": "crc32c"}], [{"id": "crc32c", "location": "end"}])
    if (configs and not checksum) or not 0 < nbytes <= _MAX_CHUNK_BYTES:
        return None
    return BatchCodecs(nbytes, itemsize, shuffle, compressor, checksum)


def _decompressor(
    compressor: _Compressor | None, nbytes: int, stack: contextlib.ExitStack
) -> Decode:
    def copy(src: Int64s, lengths: Int64s, dst: Int64s) -> np.ndarray:
        call("memmove", dst, src, np.minimum(lengths, nbytes))
        return lengths == nbytes

    def zstd(src: Int64s, lengths: Int64s, dst: Int64s) -> np.ndarray:
        return call("ZSTD_decompressDCtx", context, dst, nbytes, src, lengths) == nbytes

    def blosc(src: Int64s, lengths: Int64s, dst: Int64s) -> np.ndarray:
        # Blosc believes the length in a frame's header, so that is checked first.
        stated = np.zeros(len(src), np.int64)
        sound = _ints(call("blosc_cbuffer_validate", src, lengths, addresses_of(stated))) == 0
        sound &= stated == nbytes
        sound[sound] = (
            _ints(call("blosc_decompress_ctx", src[sound], dst[sound], nbytes, 1)) == nbytes
        )
        return sound

    def deflate(src: Int64s, lengths: Int64s, dst: Int64s) -> np.ndarray:
        # Without a place for the decoded length, any but `nbytes` is an error.
        used = np.zeros(len(src), np.int64)
        arguments = context, src, lengths, dst, nbytes, addresses_of(used), 0
        return (_ints(call(f"libdeflate_{name}_decompress_ex", *arguments)) == 0) & (
            used == lengths
        )

    name = compressor and compressor.name
    if name == "zstd":
        context = _context(stack, "ZSTD_createDCtx", "ZSTD_freeDCtx")
        return zstd
    if name in ("zlib", "gzip"):
        context = _context(stack, "libdeflate_alloc_decompressor", "libdeflate_free_decompressor")
        return deflate
    return blosc if name else copy


def _checked_lengths(src: Int64s, lengths: Int64s) -> Int64s:
    """Return the lengths without the checksum. One that does not match leaves nothing."""
    body, stored = np.maximum(lengths - 4, 0), np.zeros(len(src), "<u4")
    call("memmove", addresses_of(stored), src + body, lengths - body)
    return body * (call("crc32c_value", src, body).astype(np.uint32) == stored)


def slots(count: int, nbytes: int) -> tuple[np.ndarray, Int64s]:
    """Return memory for `count` rows of `nbytes`, which the caller keeps, and their addresses."""
    memory = np.empty((count, nbytes), np.uint8)
    return memory, addresses_of(memory)


def addresses_of(array: np.ndarray) -> Int64s:
    """Return the address of each row of an array."""
    return np.arange(len(array)) * array.strides[0] + kernels_for("cpu").address(array)


def call(name: str, *arguments: Int64s | int) -> Int64s:
    """Call a C function once for each item of the arrays among its arguments."""
    from draster._io import syscalls

    count = next(len(each) for each in arguments if isinstance(each, np.ndarray))
    return syscalls.call_each(_function(name), count, *arguments)


def _ints(results: Int64s) -> Int64s:
    """Return the results of a function that returns an `int`."""
    return results.astype(np.int32).astype(np.int64)


@functools.cache
def _function(name: str) -> Any:
    """Return a C function that keeps the GIL when Python calls it, as those calls are short."""
    module = _MODULES.get(name.partition("_")[0])
    return _function_in(_zstd_encoder() if name in _ZSTD_ENCODING else module, name)


@functools.cache
def _zstd_encoder() -> str:
    """Return the module with the latest Zstandard: 1.5.7 compresses a fifth faster than 1.5.6."""

    def version(module: str) -> int:
        try:
            return _function_in(module, "ZSTD_versionNumber")() & 0xFFFFFFFF
        except (ImportError, OSError, AttributeError):  # imagecodecs is an extra
            return 0

    return max(_MODULES["ZSTD"], "imagecodecs._zstd", key=version)


_libraries: dict[str | None, ctypes.PyDLL] = {}  # chosen once, since two copies must never mix


def _function_in(module: str | None, name: str) -> Any:
    if module not in _libraries:
        # A copy that the process has loaded globally serves the module's inner calls too.
        library = ctypes.PyDLL(None)
        if module and not hasattr(library, name):
            # The package first: its module fails to import while another thread imports it.
            importlib.import_module(module.partition(".")[0])
            library = ctypes.PyDLL(importlib.import_module(module).__file__)
        _libraries.setdefault(module, library)
    function = _libraries[module][name]
    function.restype = ctypes.c_int64
    return function


def _call_once(name: str, *arguments: int) -> int:
    return _function(name)(*map(ctypes.c_int64, arguments))


def _context(stack: contextlib.ExitStack, create: str, free: str, *arguments: int) -> int:
    """Make a codec's tables, which `stack` frees. Raises `MemoryError` if that fails."""
    if not (context := _call_once(create, *arguments)):
        raise MemoryError(f"{create} failed")
    stack.callback(_call_once, free, context)
    return context


@functools.lru_cache(maxsize=256)
def _works(itemsize: int, shuffle: int, compressor: _Compressor | None, checksum: bool) -> bool:
    from draster._io import syscalls

    unit = math.lcm(itemsize, shuffle or 1)
    batched = BatchCodecs(unit * max(2**10 // unit, 1), itemsize, shuffle, compressor, checksum)
    configs: list[Any] = [{"id": "shuffle", "elementsize": batched.shuffle}] * bool(batched.shuffle)
    configs += [batched.compressor.config] if batched.compressor else []
    plain = Codecs((*configs, *[{"id": "crc32c"}] * batched.checksum))
    sample = (np.arange(batched.nbytes) ** 2 // 97 % 11).astype(np.uint8)[None]
    (stored, slot), (decoded, target) = slots(1, batched.slot_bytes), slots(1, batched.nbytes)
    try:
        syscalls.read_runs(slot[:0], slot[:0], 0, slot[:0])
        with batched.encoder(1) as encode, batched.decoder(1) as decode:
            lengths = encode(addresses_of(sample), slot)
            sound = decode(slot, lengths, target)[0] and (decoded == sample).all()
        items, ours = sample.view(f"V{batched.itemsize}"), stored[0, : lengths[0]].data
        expected = plain.encode(items)
        if compressor and compressor.name == "zstd":  # its releases differ in the bytes they make
            return bool(sound and (plain.decode(ours, np.empty_like(items)) == items).all())
        return bool(sound) and expected == ours
    except Exception:  # a function is missing, or a setting is wrong, which `Codecs` then reports
        return False
