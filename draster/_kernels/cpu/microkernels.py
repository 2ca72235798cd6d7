"""Emit the microkernels: the innermost loops, which rearrange one block in the L1 cache.

Each follows tables of byte offsets (see `microkernel_tables`), so one compiled loop serves any
shape, and a block may span several short axes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

from draster._kernels.cpu import vectors
from draster._kernels.cpu.emit import Code, Int
from draster._kernels.cpu.layout import (
    INNER,
    LANE_BYTES,
    MICROKERNEL,
    MICROKERNELS,
    NARROW_BYTES,
    OUTER,
    STEP_SHARE,
)

Prefetch = Callable[[Int], None]  # fetches so many more lines of the next tile


def rows(code: Code, program: Int, table: int, row_words: int) -> Any:
    """Loop over the addresses of the rows of one of the program's tables."""
    start = program + program[table]
    return code.loop(start, start + program[table + 1] * (8 * row_words), 8 * row_words)


def run_microkernel(code: Code, program: Int, src: Int, dst: Int, prefetch: Prefetch) -> None:
    microkernel = program[MICROKERNEL]
    for number in code.first_of(microkernel.equals(number) for number in range(len(MICROKERNELS))):
        kind, size = MICROKERNELS[number]
        if kind == "move":
            _move(code, program, src, dst, size)
        elif kind == "shuffle":
            _shuffle(code, program, src, dst, size)
        elif kind in ("zip", "unzip"):
            _zip(code, program, src, dst, size[0], size[1], unzip=kind == "unzip")
        else:
            _transpose(code, program, src, dst, size, 1 if kind == "transpose" else 2, prefetch)


def _move(code: Code, program: Int, src: Int, dst: Int, width: int) -> None:
    with rows(code, program, INNER, 2) as row:
        code.store(dst + row[1], code.load(src + row[0], width))


def _transpose(
    code: Code, program: Int, src: Int, dst: Int, itemsize: int, lanes: int, prefetch: Prefetch
) -> None:
    side = LANE_BYTES // itemsize
    with (
        rows(code, program, OUTER, 1 + lanes * side) as outer,
        rows(code, program, INNER, 1 + side) as inner,
    ):
        src_corner, dst_corner = src + inner[0], dst + outer[0]
        loads = [src_corner + outer[1 + k] for k in range(lanes * side)]
        columns = vectors.transpose(code, loads, itemsize)
        for k in reversed(range(side)):  # so that a real column overwrites those that pad it
            code.store(dst_corner + inner[1 + k], columns[k])
        if itemsize <= NARROW_BYTES:  # so that memory is busy during the shuffles
            prefetch(program[STEP_SHARE])


def _zip(
    code: Code, program: Int, src: Int, dst: Int, itemsize: int, channels: int, unzip: bool
) -> None:
    lanes = (program + program[OUTER]).words(2 * channels)
    with rows(code, program, INNER, 2) as repeat:
        src, dst = src + repeat[0], dst + repeat[1]
        loaded = vectors.load_lanes(code, [src + offset for offset in lanes[::2]], itemsize)
        zipped = vectors.interleave(code, loaded, LANE_BYTES // itemsize if unzip else channels)
        for offset, lane in zip(lanes[1::2], zipped, strict=True):
            code.store(dst + offset, lane)


def _shuffle(code: Code, program: Int, src: Int, dst: Int, loads: int) -> None:
    with rows(code, program, OUTER, 1 + 3 * loads) as outer:
        target = dst + outer[0]
        windows = [src + outer[1 + k] for k in range(loads)]
        picks = [code.load(outer + 8 * (1 + loads + 2 * k), LANE_BYTES) for k in range(loads)]
        with rows(code, program, INNER, 2) as repeat:
            shift = repeat[0]
            parts = [
                vectors.look_up(code, code.load(window + shift, LANE_BYTES), pick)
                for window, pick in zip(windows, picks, strict=True)
            ]
            code.store(target + repeat[1], reduce(code.builder.or_, parts))
