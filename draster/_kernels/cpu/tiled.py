"""The kernel for large regions: it runs a program (see `program`) tile by tile.

While one tile's blocks are rearranged and written out, the next tile's lines are prefetched a few
at a time, so that reading, shuffling and writing overlap.
"""

from __future__ import annotations

from . import layout as at
from . import streaming, vectors
from .emit import Code, Int, Variable, inline, words
from .layout import ARGUMENTS, FIRST, SCRATCH, STOP
from .leaves import rows, run_leaf

# The words of a tile's place: offset in the source, address in the destination, and address of
# its first source in the list of sources.
_SRC, _DST, _SOURCES = range(3)


def run_tiles(job_address: int) -> int:
    """Arguments: the program, and the lists of source and destination addresses."""
    job = words(job_address)
    program, sources, targets = job[ARGUMENTS], job[ARGUMENTS + 1], job[ARGUMENTS + 2]
    scratch, stop = job[SCRATCH], job[STOP]
    here, ahead = _new_place(), _new_place()
    _open_slots(program, scratch)
    for tile in range(job[FIRST] - 1, stop):
        here, ahead = ahead, here
        _locate(program, sources, targets, min(tile + 1, stop - 1), ahead)
        if tile >= job[FIRST]:
            _run_tile(program, scratch, _stage(program, scratch, here), here, ahead)
    return _close_slots(program, scratch)


@inline
def _new_place(code: Code) -> Int:
    return code.stack(3)


@inline
def _locate(code: Code, program: Int, sources: Int, targets: Int, tile: Int, place: Int) -> None:
    region = tile // program[at.TILES]
    rest = Variable(code, tile - region * program[at.TILES])
    place[_SRC], place[_DST] = program[at.ORIGIN], targets[region] + program[at.ORIGIN + 1]
    place[_SOURCES] = sources + region * 8
    with rows(code, program, at.LOOPS, 6) as loop:
        count, extent, last_start, src_stride, dst_stride, source_stride = loop.words(6)
        outer = rest.get() // count
        start = code.min((rest.get() - outer * count) * extent, last_start)
        rest.set(outer)
        place[_SRC] += start * src_stride
        place[_DST] += start * dst_stride
        place[_SOURCES] += start * source_stride * 8


@inline
def _stage(code: Code, program: Int, scratch: Int, place: Int) -> Int:
    """Copy the tile's source to scratch if the program says so. Return where to read it."""
    nbytes, staged = program[at.STAGED_BYTES], scratch + program[at.STAGED_AT]
    sources, offset = place[_SOURCES], place[_SRC]
    with rows(code, program, at.STAGED_RUNS, 3) as run:
        source, dst = sources[run[1]], staged + run[2]
        with code.either(source.equals(0)) as (zeros, data):
            with zeros:
                code.call_c("draster_memset", dst, 0, nbytes)
            with data:
                vectors.move(code, source + offset + run[0], dst, nbytes)
    return code.select(nbytes > 0, staged, sources[0] + offset)


class _Prefetcher:
    """Walks a table of offsets from `base`, a few lines at each call."""

    def __init__(self, code: Code, base: Int, table: Int, count: Int) -> None:
        self._code, self._base, self._stop = code, base, table + count * 8
        self._next = Variable(code, table)

    def advance(self, lines: Int) -> None:
        code, start = self._code, self._next.get()
        self._next.set(code.min(start + lines * 8, self._stop))
        with code.loop(start, self._next.get(), 8) as entry:
            code.prefetch(self._base + entry[0])


def _source_prefetcher(code: Code, program: Int, scratch: Int, place: Int) -> _Prefetcher:
    lines, listed = program + program[at.SRC_LINES], scratch + program[at.LINES_AT]
    numbers, sources = program + program[at.LINE_SOURCES], place[_SOURCES]
    with code.loop(0, program[at.LINE_SOURCES + 1]) as k:
        source = sources[numbers[k]]
        listed[k] = code.select(source.equals(0), scratch - place[_SRC], source + lines[k])
    several = program[at.LINE_SOURCES + 1] > 0
    base = place[_SRC] + code.select(several, 0, sources[0])
    return _Prefetcher(code, base, code.select(several, listed, lines), program[at.SRC_LINES + 1])


@inline
def _run_tile(code: Code, program: Int, scratch: Int, src: Int, here: Int, ahead: Int) -> None:
    src_lines = _source_prefetcher(code, program, scratch, ahead)
    # Streamed runs need only the part lines at their ends, and only where they are not continued.
    tile_run, advance = program[at.TILE_RUN_BYTES], ahead[_DST] - here[_DST]
    dst_table = program + program[at.DST_LINES]
    count = code.select((advance > 0) & (advance <= tile_run), 0, program[at.DST_LINES + 1])
    dst_lines = _Prefetcher(code, ahead[_DST], dst_table, count)
    run_ends = _Prefetcher(
        code, here[_DST] + tile_run - 1, dst_table, code.select(tile_run > 0, count, 0)
    )
    output, nbytes, pitch = program[at.OUTPUT], program[at.RUN_BYTES], program[at.PITCH_BYTES]
    run_share = program[at.RUN_SHARE]
    with rows(code, program, at.BLOCKS, 3) as block:
        dst, slots = here[_DST] + block[1], scratch + program[at.SLOTS_AT] + block[2]
        src_lines.advance(program[at.LEAF_SHARE])
        with code.when(count > 0):
            dst_lines.advance(program[at.DST_SHARE])
            run_ends.advance(program[at.DST_SHARE])
        run_leaf(code, program, src + block[0], code.select(output.equals(at.DIRECT), dst, scratch))
        buffered = Variable(code, scratch)
        with rows(code, program, at.RUNS, 2) as run:
            src_lines.advance(run_share)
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
