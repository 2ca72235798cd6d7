"""Find where new steps belong along an archive's axis, reading as little of it as will do."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from draster._api.archives import matching
from draster._api.archives.incoming import Incoming
from draster._api.datasets import time_units
from draster._api.storing.placing import Line
from draster._regions.box import Box

_LAST_STEPS = 8  # tell whether an axis is in order, and how it is spaced
_UNEVEN = 0.15  # by which the steps of a regular axis may differ, as months do


class Steps(NamedTuple):
    positions: np.ndarray  # of each new step, in the archive as it is to be
    added: int  # how many of them lie beyond its end
    label: Callable[[int], str]


def find_steps(new: Incoming, index: str | None, length: int, count: int) -> Steps:
    """Match the steps by the coordinate `index`. Raise `ValueError` for one that has no place."""
    if index is None:
        return Steps(np.arange(length, length + count), count, str)
    start = max(0, length - _LAST_STEPS)
    while True:
        start -= start % new.store.arrays[index].chunks[0]
        own, held = new.lines(index, Box((start,), (length,)))
        sign = _direction(held)
        if not start or (sign and (sign * own.values > sign * held.values[0]).all()):
            break
        start = max(0, length - 4 * (length - start)) if sign else 0

    label = own.shown
    for at in np.flatnonzero(own.values != own.values)[:1]:
        raise ValueError(f"step {at} of the new data has no value of {index!r}")
    found = matching.positions(own, held)
    fresh = found < 0
    positions = np.where(fresh, length + np.cumsum(fresh) - 1, start + found)
    for keys in (own.values, positions):
        _, first, counts = np.unique(keys, return_index=True, return_counts=True)
        for at in first[counts > 1][:1]:
            raise ValueError(f"the new data has {index} = {label(at)} twice")
    if sign and fresh.any():
        last = held.values[-_LAST_STEPS:]
        _check_order(
            index, own._replace(values=np.append(last, own.values[fresh])), len(last), sign
        )
    return Steps(positions, int(fresh.sum()), label)


def _direction(held: Line) -> int:
    """Return 1 for an axis that rises, -1 for one that falls, and 0 for one in no order."""
    if held.values.dtype.kind != "f":
        return 0
    dated, gaps = time_units.is_date(held.attrs.get("units")), np.diff(held.values)
    if not gaps.size:
        return int(dated)
    # Numbers such as those of stations may rise by chance.
    ordered = dated or len(gaps) >= _LAST_STEPS - 1 or _is_regular(gaps)
    return (int((gaps > 0).all()) - int((gaps < 0).all())) * ordered


def _is_regular(gaps: np.ndarray) -> bool:
    return len(gaps) > 1 and bool(np.ptp(gaps) <= _UNEVEN * abs(gaps).min())


def _check_order(dim: str, line: Line, held: int, sign: int) -> None:
    """Raise `ValueError` unless the axis stays in order, and warn of a gap if it is regular."""
    gaps = sign * np.diff(line.values)
    for at in np.flatnonzero(gaps <= 0)[:1]:
        raise ValueError(
            f"{dim} = {line.shown(at + 1)} cannot follow {line.shown(at)}: an "
            "append adds steps only at the end, and in order. To insert steps, join the files "
            "anew, or fill a template by region"
        )
    before = gaps[: max(held - 1, 0)]
    # An earlier gap does not make an axis irregular.
    usual = before[before < 1.5 * before.min()] if before.size else gaps[held:]
    if usual.size and 2 * usual.size > before.size and np.ptp(usual) <= _UNEVEN * usual.min():
        for at in np.flatnonzero(gaps[len(before) :] > 1.5 * usual.max())[:1] + len(before):
            warnings.warn(
                f"{dim} has a gap: it goes from {line.shown(at)} to "
                f"{line.shown(at + 1)}, which is {gaps[at] / usual.mean():.3g} steps",
                stacklevel=2,
            )
