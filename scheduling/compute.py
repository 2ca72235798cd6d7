"""Evaluating an expression into memory."""

from draster._expr.materialize import device_of, materialize


def compute(expr, *, memory, scheduler, device):
    return materialize(expr, device or device_of(expr))
