"""Cast as NumPy does, but keep missing values missing and valid ones valid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._storage import converted
from draster._storage.marks import Marks
from draster._storage.source import Source

# The flags of `survey`: the value is missing; the cast makes it valid; the cast makes it missing;
# `_Unsigned` changes its sign. `TAKEN << i` says that a valid value equals candidate fill `i`.
MISSING, UNMASKED, MASKED, RESIGNED, TAKEN = (1 << bit for bit in range(5))


class Cast(NamedTuple):
    """Holds how a source marks missing values, and each dtype that it is cast to in turn."""

    marks: Marks
    dtypes: tuple[np.dtype[Any], ...]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if len(self.dtypes) > 1:
            values = self.marks.numbers(values)
        with np.errstate(all="ignore"):
            for dtype in self.dtypes[1:]:
                values = values.astype(dtype)
        return values


def cast_by(
    inner: Source, dtype: Any, function: Any, cast: Cast, *args: Any, signature: Any = None
) -> Source:
    work_bytes = 4 + sum([step.itemsize for step in cast.dtypes[1:]])  # masks, and each cast
    return converted.ConvertedSource(
        inner, dtype, function, (cast, *args), signature=signature, work_bytes=work_bytes
    )


def refilled(inner: Source, cast: Cast, fill: Any) -> Source:
    """Cast, and write `fill` wherever a value is missing."""
    return cast_by(inner, cast.dtypes[-1], _refill, cast, fill, signature=(cast, fill))


def _refill(values: np.ndarray, out: np.ndarray, cast: Cast, fill: Any) -> None:
    out[...] = cast(values)
    if fill is not None:
        out[cast.marks.missing(values)] = fill


def round_apart(values: np.ndarray, out: np.ndarray, cast: Cast, marks: Marks) -> None:
    """Cast, rounding the other way where the nearest float would change whether it is missing."""
    converted.cast(values, out)
    wrong = cast.marks.missing(values) != marks.missing(out)
    if wrong.any():
        towards = np.where(values[wrong] > out[wrong], np.inf, -np.inf).astype(out.dtype)
        out[wrong] = np.nextafter(out[wrong], towards)


def survey(
    values: np.ndarray, out: np.ndarray, cast: Cast, marks: Marks, candidates: Sequence[Any]
) -> None:
    """Set flags that say what the cast would do to each value, if read under `marks`."""
    result = cast(values)
    before, after = cast.marks.missing(values), marks.missing(result)
    findings = {MISSING: before, UNMASKED: before & ~after, MASKED: after & ~before}
    if cast.marks.kind and result.itemsize > values.itemsize:
        findings[RESIGNED] = cast.marks.numbers(values) != values
    findings |= {TAKEN << i: (result == c) & ~before for i, c in enumerate(candidates)}
    out[...] = 0
    for bit, where in findings.items():
        np.bitwise_or(out, bit, out=out, where=where)
