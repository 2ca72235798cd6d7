"""Write runs of any alignment as whole cache lines that bypass the cache.

An ordinary store first reads its line from memory, which costs a third of the bandwidth. A
non-temporal store does not, but pays only for a whole line. So the unfinished last line of a run
waits in a small buffer, a *slot*, for the run that continues it. Any other run flushes it, so the
choice of slots affects speed alone.
"""

from __future__ import annotations

from draster._kernels.cpu import vectors
from draster._kernels.cpu.emit import Code, Int, Variable
from draster._kernels.cpu.layout import LINE_BYTES

END = LINE_BYTES // 8  # the word of a slot that holds the address where its run ended


def stream_run(code: Code, src: Int, dst: Int, nbytes: Int, slot: Int) -> None:
    """Write a run of a cache line or more from scratch. Reads up to a line beyond both its ends."""
    end, resume, shift = dst + nbytes, slot[END], src - dst
    last_line = end - LINE_BYTES
    line = Variable(code, resume & -LINE_BYTES)
    with code.either((dst <= resume) & (resume <= end)) as (continued, fresh):
        with continued, code.when(line.get() <= last_line):
            held = resume & (LINE_BYTES - 1)
            head = code.load(slot + LINE_BYTES - held, LINE_BYTES)
            tail = code.load(line.get() + shift, LINE_BYTES)
            code.stream(line.get(), vectors.splice(code, head, tail, held))
            line.set(line.get() + LINE_BYTES)
        with fresh:
            drain(code, slot)
            line.set((dst + LINE_BYTES - 1) & -LINE_BYTES)
            vectors.move_part_of_line(code, src, dst, line.get() - dst)
    with code.loop(line.get(), last_line + 1, LINE_BYTES) as at:
        code.stream(at, code.load(at + shift, LINE_BYTES))
    code.store(slot, code.load(last_line + shift, LINE_BYTES))
    slot[END] = end


def drain(code: Code, slot: Int) -> None:
    end = slot[END]
    held = end & (LINE_BYTES - 1)
    vectors.move_part_of_line(code, slot + LINE_BYTES - held, end - held, held)
