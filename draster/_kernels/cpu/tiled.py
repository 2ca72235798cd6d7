"""Copy a large region tile by tile, following its precomputed tables (see `program`).

While one tile's blocks are rearranged and written out, the next tile's lines are prefetched a few
at a time, so that reading, shuffling and writing overlap.
"""

from __future__ import annotations

from draster._kernels.cpu import layout as at
from draster._kernels.cpu import streaming, vectors
from draster._kernels.cpu.emit import Code, Int, Variable, inline, words
from draster._kernels.cpu.layout import ARGUMENTS, FIRST, SCRATCH, STOP
from draster._kernels.cpu.microkernels import rows, run_microkernel

# The words of a tile's place: offset in the source, address in the destination, address of its
# first source in the list of sources, and address of the buffer where it may be staged.
SRC, DST, SOURCES, STAGE = range(4)
_LEAD_LINES = 32  # how far prefetching runs ahead of staging


def run_tiles(call_address: int) -> int:
    """Copy a range of tiles. Arguments: the program, source addresses, destination addresses.

    A fourth is the record of a cast, if the program casts each tile as it is staged.
    """
    call = words(call_address)
    program, sources, targets = call[ARGUMENTS], call[ARGUMENTS + 1], call[ARGUMENTS + 2]
    first, stop, scratch, cast = call[FIRST], call[STOP], call[SCRATCH], call[ARGUMENTS + 3]
    here, ahead = new_place(program, scratch, 0), new_place(program, scratch, 1)
    _open_slots(program, scratch)
    for tile in range(first, stop + 1):
        here, ahead = ahead, here
        locate(program, sources, targets, tile - (tile == stop), ahead)
        _run_tile(program, scratch, cast, here, ahead, int(tile > first), int(tile < stop))
    return _close_slots(program, scratch)


@inline
def new_place(code: Code, program: Int, scratch: Int, number: Int) -> Int:
    place = code.stack(4)
    place[SRC], place[DST], place[SOURCES] = 0, 0, place
    place[STAGE] = scratch + program[number + at.STAGED_AT]
    return place


@inline
def locate(code: Code, program: Int, sources: Int, targets: Int, tile: Int, place: Int) -> None:
    region = tile // program[at.TILES]
    rest = Variable(code, tile - region * program[at.TILES])
    place[SRC], place[DST] = program[at.ORIGIN], targets[region] + program[at.ORIGIN + 1]
    place[SOURCES] = sources + region * 8
    with rows(code, program, at.LOOPS, 6) as loop:
        count, extent, last_start, src_stride, dst_stride, source_stride = loop.words(6)
        outer = rest.get() // count
        start = code.min((rest.get() - outer * count) * extent, last_start)
        rest.set(outer)
        place[SRC] += start * src_stride
        place[DST] += start * dst_stride
        place[SOURCES] += start * source_stride * 8


def _stage(code: Code, program: Int, cast: Int, place: Int, first: Int, stop: Int) -> None:
    """Copy some pieces of a tile's source to scratch."""
    nbytes, pieces = program[at.STAGED_BYTES], program + program[at.STAGED_PIECES]
    sources, offset, buffer = place[SOURCES], place[SRC], place[STAGE]
    with code.loop(pieces + first * 24, pieces + stop * 24, 24) as piece:
        source, dst = sources[piece[1]], buffer + piece[2]
        src = source + offset + piece[0]
        for case in code.first_of([source.equals(0), cast.equals(0), cast.differs(0)]):
            if case == 0:
                code.call_c("draster_memset", dst, 0, nbytes)
            elif case == 1:
                vectors.move(code, src, dst, nbytes)
            else:
                code.call_address(cast[at.CAST_RUN], cast, src, dst, program[at.STAGED_ITEMS])


class _Prefetcher:
    """Prefetches the offsets in a table from `base`, a few cache lines at each call."""

    def __init__(self, code: Code, base: Int, table: Int, count: Int) -> None:
        self._code, self._base, self._stop = code, base, table + count * 8
        self._next = Variable(code, table)

    def advance(self, lines: Int) -> None:
        code, start = self._code, self._next.get()
        self._next.set(code.min(start + lines * 8, self._stop))
        with code.loop(start, self._next.get(), 8) as entry:
            code.prefetch(self._base + entry[0])


def _source_prefetcher(code: Code, program: Int, scratch: Int, place: Int, on: Int) -> _Prefetcher:
    lines, listed = program + program[at.SRC_LINES], scratch + program[at.LINES_AT]
    numbers, sources = program + program[at.LINE_SOURCES], place[SOURCES]
    with code.loop(0, program[at.LINE_SOURCES + 1] * on) as k:
        source = sources[numbers[k]]
        listed[k] = code.select(source.equals(0), scratch - place[SRC], source + lines[k])
    several = program[at.LINE_SOURCES + 1] > 0
    base = place[SRC] + code.select(several, 0, sources[0])
    table = code.select(several, listed, lines)
    return _Prefetcher(code, base, table, program[at.SRC_LINES + 1] * on)


@inline
def _run_tile(
    code: Code,
    program: Int,
    scratch: Int,
    cast: Int,
    here: Int,
    ahead: Int,
    has_here: Int,
    has_ahead: Int,
) -> None:
    """Write the tile `here`, while fetching the tile `ahead`."""
    src_lines = _source_prefetcher(code, program, scratch, ahead, has_ahead)
    # For streamed runs, prefetch only the partial lines at the ends that no other run continues.
    tile_run, advance = program[at.TILE_RUN_BYTES], ahead[DST] - here[DST]
    dst_table = program + program[at.DST_LINES]
    dst_count = code.select((advance > 0) & (advance <= tile_run), 0, program[at.DST_LINES + 1])
    dst_lines = _Prefetcher(code, ahead[DST], dst_table, dst_count * has_ahead)
    ends_count = code.select(tile_run > 0, dst_count, 0)
    run_ends = _Prefetcher(code, here[DST] + tile_run - 1, dst_table, ends_count * has_here)

    staged, pieces = program[at.STAGED_BYTES] > 0, program[at.STAGED_PIECES + 1] * has_ahead
    src = code.select(staged, here[STAGE], here[SOURCES][0] + here[SRC])
    src_lines.advance(code.select(staged, _LEAD_LINES, 0))
    blocks = code.select(has_here > 0, program[at.BLOCKS + 1], 1)
    due, stop = Variable(code, 0), Variable(code, 0)
    share = (pieces * 2**32 + blocks - 1) // blocks  # in fixed point
    with code.loop(0, blocks) as number:
        src_lines.advance(program[at.MICROKERNEL_SHARE])
        with code.when(dst_count > 0):
            dst_lines.advance(program[at.DST_SHARE])
            run_ends.advance(program[at.DST_SHARE])
        with code.when(has_here > 0):
            block = program + program[at.BLOCKS] + number * 24
            _run_block(code, program, scratch, src, here[DST], block, src_lines)
        with code.when(staged):
            first = stop.get()
            due.set(due.get() + share)
            stop.set(due.get() // 2**32)
            _stage(code, program, cast, ahead, first, stop.get())


def _run_block(
    code: Code, program: Int, scratch: Int, src: Int, dst: Int, block: Int, src_lines: _Prefetcher
) -> None:
    src, dst, slots = src + block[0], dst + block[1], scratch + program[at.SLOTS_AT] + block[2]
    output = program[at.OUTPUT]
    written = code.select(output.equals(at.DIRECT), dst, scratch)
    run_microkernel(code, program, src, written, src_lines.advance)
    nbytes, pitch, share = program[at.RUN_BYTES], program[at.PITCH_BYTES], program[at.RUN_SHARE]
    buffered = Variable(code, scratch)
    with rows(code, program, at.RUNS, 2) as run:
        src_lines.advance(share)
        with code.either(output.equals(at.STREAMED)) as (streamed, cached):
            with streamed:
                streaming.stream_run(code, buffered.get(), dst + run[0], nbytes, slots + run[1])
            with cached:
                vectors.move(code, buffered.get(), dst + run[0], nbytes)
        buffered.set(buffered.get() + pitch)


@inline
def _open_slots(code: Code, program: Int, scratch: Int) -> None:
    nbytes = program[at.SLOTS] * at.SLOT_BYTES
    code.call_c("draster_memset", scratch + program[at.SLOTS_AT], 0, nbytes)


@inline
def _close_slots(code: Code, program: Int, scratch: Int) -> None:
    with code.loop(0, program[at.SLOTS]) as number:
        streaming.drain(code, scratch + program[at.SLOTS_AT] + number * at.SLOT_BYTES)
    code.builder.fence("seq_cst")  # non-temporal stores are not ordered otherwise
