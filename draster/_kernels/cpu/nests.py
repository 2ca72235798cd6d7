"""Emit a walk over three strided arrays at once, for the kernels that need no program."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from draster._kernels.cpu.emit import Code, Int, Variable
from draster._kernels.cpu.layout import ARGUMENTS, FIRST, NO_LIMIT, STOP
from draster._limits import MAX_RANK

_AXIS_BYTES = 32  # a size, and a stride for each array


@contextmanager
def rows_of(code: Code, call: Int) -> Iterator[tuple[Int, list[Int], list[Int]]]:
    """Loop over the call's range of items, a row of the innermost axis at a time.

    The call's arguments begin with the axes (their number, then each, innermost first) and three
    addresses. Yields the number of items, their three addresses, and the three strides.
    """
    nest, *bases = (call + 8 * ARGUMENTS).words(4)
    rank, axes, positions = nest[0], nest + 8, code.stack(MAX_RANK)
    addresses = [Variable(code, base) for base in bases]

    def advance(strides: list[Int], steps: Int) -> None:
        for address, stride in zip(addresses, strides, strict=True):
            address.set(address.get() + steps * stride)

    rest = Variable(code, call[FIRST])
    with code.loop(0, rank) as k:
        size, *strides = (axes + k * _AXIS_BYTES).words(4)
        outer = rest.get() // size
        positions[k] = rest.get() - outer * size
        advance(strides, positions[k])
        rest.set(outer)
    width, *steps = axes.words(4)
    start, left = Variable(code, positions[0]), Variable(code, call[STOP] - call[FIRST])
    with code.escapable() as finish, code.loop(0, NO_LIMIT):
        count = code.min(width - start.get(), left.get())
        yield count, [address.get() for address in addresses], steps
        left.set(left.get() - count)
        with code.when(left.get() <= 0):
            finish()
        advance(steps, start.get() * -1)
        start.set(0)
        with code.escapable() as carried, code.loop(1, rank) as k:
            size, *strides = (axes + k * _AXIS_BYTES).words(4)
            step = code.select(positions[k] + 1 < size, 1, positions[k] * -1)
            positions[k] += step
            advance(strides, step)
            with code.when(step > 0):
                carried()
