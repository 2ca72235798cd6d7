"""Transpose a large region in strips, following its precomputed tables (see `strip_program`).

Memory takes whole lines at full speed wherever they go, but gives them at full speed only from a
few long runs. So a *strip* is just enough source rows to fill one cache line of each destination
run, and is read from end to end. It is transposed a *square* at a time: a line of every row.
"""

from __future__ import annotations

from draster._kernels.cpu import layout as at
from draster._kernels.cpu import vectors
from draster._kernels.cpu.emit import Code, Int, Variable, inline, words
from draster._kernels.cpu.layout import ARGUMENTS, FIRST, LANE_BYTES, LINE_BYTES, SCRATCH, STOP
from draster._kernels.cpu.tiled import DST, SOURCES, SRC, locate, new_place

_STEPS = 8  # of a square: half of its rows, a lane wide


def run_strips(call_address: int) -> int:
    """Copy a range of tiles. Arguments: the program, source addresses, destination addresses."""
    call = words(call_address)
    program, scratch = call[ARGUMENTS], call[SCRATCH]
    place = new_place(program, scratch, 0)
    for tile in range(call[FIRST], call[STOP]):
        locate(program, call[ARGUMENTS + 1], call[ARGUMENTS + 2], tile, place)
        _run_tile(program, scratch, place)
    return _finish()


@inline
def _finish(code: Code) -> None:
    code.builder.fence("seq_cst")  # non-temporal stores are not ordered otherwise


@inline
def _run_tile(code: Code, program: Int, scratch: Int, place: Int) -> None:
    with code.loop(0, program[at.RUN_BYTES], LINE_BYTES) as done:
        strip, sizes = _Strip(code, program, scratch, place, done), at.TRANSPOSE_ITEMSIZES
        itemsize = program[at.ITEMSIZE]
        whole = (program[at.WHOLE_LINES] & code.call_c("draster_permutes_lines")) > 0
        with code.either(whole) as (by_lines, by_lanes):
            with by_lines:
                for k in code.first_of(itemsize.equals(size) for size in at.LINE_ITEMSIZES):
                    strip.transpose_lines(at.LINE_ITEMSIZES[k])
            with by_lanes:
                for k in code.first_of(itemsize.equals(size) for size in sizes):
                    strip.transpose(sizes[k])
        with code.when(code.select(whole & strip.is_inner, 0, 1) > 0):  # else none is left
            strip.write_the_rest()


class _Strip:
    """Emits the copy of a strip, which continues each destination run after `done` bytes.

    Scratch holds a line for each column of this strip, and of the one before. A run may start
    anywhere in a cache line, so each line that is written is spliced from those two.

    With a skew, the odd columns are *late*: their lines wait until the next strip is about to
    overwrite them in scratch. Successive writes then go to even and odd cache lines in turn.
    """

    def __init__(self, code: Code, program: Int, scratch: Int, place: Int, done: Int) -> None:
        self.code, self.program, self.done = code, program, done
        self.src, self.dst = place[SOURCES][0] + place[SRC], place[DST] + done
        self.rows = program + program[at.ROWS] + done // program[at.ITEMSIZE] * 8
        self.columns = program + program[at.COLUMNS]
        turn, pitch = done // LINE_BYTES & 1, program[at.PITCH_BYTES]
        self.lines, self.earlier = scratch + turn * pitch, scratch + pitch - turn * pitch
        self.left = program[at.RUN_BYTES] - done
        self.is_inner = (done > 0) & (self.left > LINE_BYTES)
        self.skew = program[at.SKEW]

    def transpose(self, itemsize: int) -> None:
        """Transpose each square, while prefetching later ones and writing the one before."""
        code, program, side = self.code, self.program, LINE_BYTES // itemsize
        share, squares = side // _STEPS, program[at.SQUARES + 1]
        with code.loop(0, squares) as square:
            src = self.src + (program + program[at.SQUARES])[square]
            with code.loop(0, _STEPS) as step:
                first = square * side + step * share
                ahead = program + program[at.SRC_LINES] + first * 16
                half, lane = step // 4, step & 3  # so only half of the rows need to stay cached
                for k in range(share):
                    code.prefetch(self.src + self.rows[ahead[2 * k]] + ahead[2 * k + 1])
                offsets = (self.rows + half * (side * 4)).words(side // 2)
                corner = src + lane * LANE_BYTES
                loads = [corner + offset for offset in offsets]
                target = self.lines + (square * side + lane * (2 * share)) * LINE_BYTES
                target += half * (LINE_BYTES // 2)
                for k, vector in enumerate(vectors.transpose(code, loads, itemsize)):
                    code.store(target + k * LINE_BYTES, vector)
                for k in range(share):
                    with code.either(((first + k) & self.skew) > 0) as (late, prompt):
                        with late, code.when((self.done > LINE_BYTES) & (square < squares - 1)):
                            self._stream(first + (k + side), late=True)
                        with prompt, code.when(self.is_inner & (square > 0)):
                            self._stream(first + (k - side))

    def transpose_lines(self, itemsize: int) -> None:
        """Transpose each square in registers, and write an inner strip's lines from there."""
        code, program, side = self.code, self.program, LINE_BYTES // itemsize
        with code.loop(0, program[at.SQUARES + 1]) as square:
            src, first = self.src + (program + program[at.SQUARES])[square], square * side
            ahead = program + program[at.SRC_LINES] + first * 16
            for k in range(side):
                line = self.src + self.rows[ahead[2 * k]] + ahead[2 * k + 1]
                code.prefetch(line, first_level=True)
            rows = [src + offset for offset in self.rows.words(side)]
            columns = vectors.transpose_lines(code, rows, itemsize)
            lines, earlier = self.lines + first * LINE_BYTES, self.earlier + first * LINE_BYTES
            for k, column in enumerate(columns):
                code.store(lines + k * LINE_BYTES, column)
            with code.when(self.is_inner):
                for k, column in enumerate(columns):
                    dst = self.dst + (self.columns + first * 8)[k]
                    held, before = dst & (LINE_BYTES - 1), earlier + k * LINE_BYTES
                    line = vectors.funnel(code, code.load(before, LINE_BYTES), column, held)
                    code.stream(dst - held, line)

    def _stream(self, column: Int, late: bool = False) -> None:
        """Write the cache line in which this strip (if late, the one before) begins in a run."""
        code, dst = self.code, self.dst + self.columns[column] - late * LINE_BYTES
        earlier, lines = (self.lines, self.earlier) if late else (self.earlier, self.lines)
        held = dst & (LINE_BYTES - 1)
        shift = column * LINE_BYTES - held
        head = code.load(earlier + shift + LINE_BYTES, LINE_BYTES)
        tail = code.load(lines + shift, LINE_BYTES)
        code.stream(dst - held, vectors.splice(code, head, tail, held))

    def write_the_rest(self) -> None:
        """Write all of the first or last strip, or else the lines that no square will write.

        Those are the last square's, but the first square's for late columns.
        """
        code, count = self.code, self.program[at.COLUMNS + 1]
        last_square = count - count // self.program[at.SQUARES + 1]
        with code.loop(code.select(self.is_inner, last_square, 0), count) as turn:
            column = turn - code.select(self.is_inner, (turn & self.skew) * last_square, 0)
            dst, line = self.dst + self.columns[column], column * LINE_BYTES
            held = dst & (LINE_BYTES - 1)
            written = Variable(code, 0)
            whole = ((self.done > 0) | held.equals(0)) & (held + self.left >= LINE_BYTES)
            with code.either(whole) as (streamed, partial):
                with streamed:
                    self._stream(column)
                    written.set(held * -1 + LINE_BYTES)
                with partial, code.when(self.done > 0):
                    head = self.earlier + line + LINE_BYTES - held
                    vectors.move_part_of_line(code, head, dst - held, held)
            with code.when(self.done.equals(0) | (self.left <= LINE_BYTES)):
                start = written.get()
                nbytes = code.select(self.done > 0, self.left - start, held * -1)
                vectors.move_part_of_line(code, self.lines + line + start, dst + start, nbytes)
