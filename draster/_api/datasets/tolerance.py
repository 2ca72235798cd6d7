"""Tell coordinates that differ only by rounding from those that differ."""

from __future__ import annotations

import numpy as np

_SUMMED_ERROR = 1e-13  # relative: what float64 gathers when a grid is built by adding steps
_SINGLE_ERROR = 8 * float(np.finfo(np.float32).eps)  # the same for float32
_SHARE_OF_A_STEP = 0.01


def rounding_error(values: np.ndarray, *, dated: bool = False) -> float:
    """Return how far rounding may have moved these coordinates. Integers are exact.

    A grid may have been computed in float32 whatever its dtype, so that much is allowed where it
    is a small part of a step. Dates count from an arbitrary epoch, and get no such allowance.
    """
    if values.dtype.kind != "f" or not (finite := np.isfinite(values)).any():
        return 0
    largest = np.abs(values[finite]).max()
    error = _SUMMED_ERROR * float(largest)
    if dated:
        return error
    step = 0.0
    for axis in range(values.ndim):
        steps = np.abs(np.diff(np.where(finite, values, np.nan).astype(float), axis=axis))
        if (steps := steps[steps > 0]).size:
            step = max(step, float(steps.min() if values.ndim == 1 else np.median(steps)))
    coarse = min(_SINGLE_ERROR * float(largest), _SHARE_OF_A_STEP * step)
    stored = float(np.spacing(largest)) / 2
    return max(error, coarse, min(stored, step / 4) if step else stored)
