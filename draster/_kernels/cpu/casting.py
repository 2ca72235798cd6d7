"""Cast while copying: choose the loop for a pair of dtypes, and how to walk the arrays."""

from __future__ import annotations

import contextvars
import ctypes
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from draster._kernels import kernels_for, reference
from draster._kernels.casting import casts_in_vectors, is_real
from draster._kernels.cpu import dispatch
from draster._kernels.cpu import layout as at
from draster._kernels.cpu.native import library
from draster._kernels.cpu.parallel import address, nest_of, run_parallel, thread_count
from draster._regions.box import contiguous_boxes

_Record = ctypes.c_int64 * at.CAST_WORDS
_FEW_ITEMS = 512  # NumPy casts these in the time that a call takes
_PART_ITEMS = 2**16  # that NumPy casts at a time
_SHARED_BYTES = 2**25  # NumPy casts less in vectors sooner than Python's threads help
_LONG_ROW = 32  # adjacent items that are cast in place, however the rows are arranged
_SIGNALLING = {"float16": 0x7D00, "float32": 0x7FA00000}
_QUIET_BIT = {"float16": 0x200, "float32": 0x400000}


def convert(
    dst: np.ndarray, src: np.ndarray, threads: int | None = None, *, saturate: bool = False
) -> None:
    if dst.shape != src.shape:
        raise ValueError("expected two arrays of one shape")
    found = _cast_for(src.dtype, dst.dtype, saturate) if dst.size > _FEW_ITEMS else None
    threads = thread_count(src.nbytes + dst.nbytes, threads)
    if found is None:
        _convert_by_numpy(dst, src, threads, saturate)
        return
    record = _Record(*found[0])
    cast, old, new = ctypes.addressof(record), src.itemsize, dst.itemsize
    nest, spec = _walk(dst.shape, src.strides, dst.strides, old, new)
    if spec is not None and spec.worth_planning(1):
        dispatch.cast_tiles(spec, address(src), address(dst), cast, old, threads)
    else:
        record[at.CAST_AHEAD] = 0 if library().foresees_rows else at.AHEAD_BYTES
        arguments = address(nest), address(src), address(dst), cast
        run_parallel(library().cast_rows, dst.size, arguments, threads)
    if record[at.CAST_OVERFLOWED] and (dst.dtype.kind in "iu" or np.geterr()["over"] != "ignore"):
        _convert_by_numpy(dst, src, threads, saturate)  # for its integers, warnings and errors


def _convert_by_numpy(dst: np.ndarray, src: np.ndarray, threads: int, saturate: bool) -> None:
    """Cast a part at a time with NumPy's loops, which release the GIL, after any transpose."""
    if dst.size <= _PART_ITEMS or not (is_real(src.dtype) and is_real(dst.dtype)):
        reference.convert(dst, src, saturate=saturate)
        return
    order = np.argsort([-abs(stride) for stride in dst.strides], kind="stable")
    dst, src = dst.transpose(order), src.transpose(order)
    strided = abs(src.strides[-1]) > src.itemsize or src.shape[-1] < _LONG_ROW
    strided &= not src.flags.c_contiguous
    quick = casts_in_vectors(src.dtype, dst.dtype) and src.nbytes + dst.nbytes < _SHARED_BYTES
    if not strided and (quick or threads == 1) and not saturate:  # which needs temporaries
        reference.convert(dst, src)
        return
    items = _PART_ITEMS if strided else max(_PART_ITEMS, dst.size // (4 * threads))
    boxes, lock = contiguous_boxes(dst.shape, items), threading.Lock()

    def work() -> None:
        while True:
            with lock:
                box = next(boxes, None)
            if box is None:
                return
            values = box.of(src)
            if strided:
                values = np.empty(box.shape, src.dtype)
                kernels_for("cpu").copy(values, box.of(src), threads=1)
            reference.convert(box.of(dst), values, saturate=saturate)

    with ThreadPoolExecutor(threads) as pool:  # the context holds `numpy.errstate`
        others = [pool.submit(contextvars.copy_context().run, work) for _ in range(threads - 1)]
        work()
        for other in others:
            other.result()


@functools.lru_cache(maxsize=512)
def _walk(
    shape: tuple[int, ...], src: tuple[int, ...], dst: tuple[int, ...], old: int, new: int
) -> tuple[np.ndarray, dispatch.RegionSpec | None]:
    """Return the axes for `cast_rows`, and a region if casting in tiles would be faster."""
    nest = nest_of(shape, src, dst, (0,) * len(shape))
    axes = nest[1:].reshape(-1, 4)
    size, src_step, dst_step, _ = axes[0]
    packed = src_step == old or (old == 1 and src_step in at.CHANNELS)
    if packed and dst_step == new and size >= _LONG_ROW:
        return nest, None
    # Tiles take the source as if it had been cast already, so its strides must be whole items.
    scaled = tuple(stride // old * new for stride in src)
    tiles = not any(stride % old for stride in src) and np.abs(axes[:, 1]).min() < at.LINE_BYTES
    spec = dispatch.spec_of(shape, scaled, dst, new)
    tiles &= spec.run_bytes < _LONG_ROW * new  # a tile would cut a longer run within an item
    if size < _LONG_ROW:
        longest = int(axes[:, 0].argmax())
        axes[[0, longest]] = axes[[longest, 0]]
    return nest, spec if tiles else None


@functools.lru_cache(maxsize=128)
def _cast_for(
    old: np.dtype[Any], new: np.dtype[Any], saturate: bool
) -> tuple[tuple[int, ...], np.ndarray | None] | None:
    """Return the start of a cast's record and the table that it points to, or None for no loop."""
    if not (old.isnative and new.isnative):
        return None
    table, detail, names = None, 0, (old.name, new.name)
    loop: tuple[Any, ...] = ("clamp" if saturate and old.name == "int64" else "vector", *names)
    if loop not in at.CASTS or ("float16" in names and not library().has_half):
        loop = ("table", old.itemsize, new.itemsize)
        number = old.name in at.NUMBER_BYTES or old.name.startswith(("bool", "float8"))
        real = new.name in at.FLOATS or new.name.startswith("float8")
        if not (loop in at.CASTS and number and real) or old.name == "int32":
            return None
        table = _table(old, new, saturate)
        detail = address(table)
    elif set(names) == set(_SIGNALLING):
        with np.errstate(all="ignore"):
            nan = np.array([_SIGNALLING[old.name]], f"u{old.itemsize}").view(old).astype(new)
        detail = nan.view(f"u{new.itemsize}").item() & _QUIET_BIT[new.name]
    run = library().cast_run_address
    return (run, at.CASTS.index(loop), old.itemsize, new.itemsize, detail), table


def _table(old: np.dtype[Any], new: np.dtype[Any], saturate: bool) -> np.ndarray:
    """Cast every item of one or two bytes, or a float32 for each value of its high half."""
    keys = np.arange(256 ** min(old.itemsize, 2), dtype=f"u{old.itemsize}")
    table = np.empty(len(keys), new)
    with np.errstate(all="ignore"):
        items = (keys << 16 if old.itemsize == 4 else keys).view(old)
        reference.convert(table, items, saturate=saturate)
    return table
