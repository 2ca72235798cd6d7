"""Casts for storing: as NumPy's, but missing values stay missing, and real ones real."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._storage.converted import ConvertedSource
from draster._storage.marks import Marks
from draster._storage.source import Source

# What a survey finds. The bit `TAKEN << i` says that a real value equals candidate `i`.
MISSING, UNMASKED, MASKED, RESIGNED, TAKEN = (1 << bit for bit in range(5))


class Cast(NamedTuple):
    """The way from a source's numbers to the result's: its marks, and each dtype in turn."""

    marks: Marks
    dtypes: tuple[np.dtype[Any], ...]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if len(self.dtypes) > 1:
            values = self.marks.numbers(values)
        with np.errstate(all="ignore"):
            for dtype in self.dtypes[1:]:
                values = values.astype(dtype)
        return values


class _CastSource(ConvertedSource):
    def __init__(self, inner: Source, dtype: np.dtype[Any], cast: Cast) -> None:
        super().__init__(inner, dtype)
        self.cast = cast

    def overhead_bytes(self, box_bytes: int) -> int:
        item_bytes = 4 + sum([dtype.itemsize for dtype in self.cast.dtypes[1:]])
        return super().overhead_bytes(box_bytes) + box_bytes // self.dtype.itemsize * item_bytes


class RefilledSource(_CastSource):
    """Has `fill` wherever a value is missing."""

    def __init__(self, inner: Source, cast: Cast, fill: Any) -> None:
        super().__init__(inner, cast.dtypes[-1], cast)
        self.fill = fill

    def convert(self, values: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.cast(values)
        if self.fill is not None:
            out[self.cast.marks.missing(values)] = self.fill

    def signature(self) -> Any:
        return self.cast, self.fill


class RoundedSource(_CastSource):
    """Rounds the other way where the nearest float would be masked, or unmasked, by `marks`."""

    def __init__(self, inner: Source, cast: Cast, marks: Marks) -> None:
        super().__init__(inner, cast.dtypes[-1], cast)
        self.marks = marks

    def convert(self, values: np.ndarray, out: np.ndarray) -> None:
        super().convert(values, out)
        wrong = self.cast.marks.missing(values) != self.marks.missing(out)
        if wrong.any():
            towards = np.where(values[wrong] > out[wrong], np.inf, -np.inf).astype(out.dtype)
            out[wrong] = np.nextafter(out[wrong], towards)


class SurveySource(_CastSource):
    """Says in bits what the cast would do to each value under `marks`."""

    def __init__(self, inner: Source, cast: Cast, marks: Marks, candidates: Sequence[Any]) -> None:
        super().__init__(inner, np.dtype(np.uint16), cast)
        self.marks, self.candidates = marks, candidates

    def convert(self, values: np.ndarray, out: np.ndarray) -> None:
        result = self.cast(values)
        was, now = self.cast.marks.missing(values), self.marks.missing(result)
        findings = {MISSING: was, UNMASKED: was & ~now, MASKED: now & ~was}
        if self.cast.marks.kind and result.itemsize > values.itemsize:
            findings[RESIGNED] = self.cast.marks.numbers(values) != values
        findings |= {TAKEN << i: (result == c) & ~was for i, c in enumerate(self.candidates)}
        out[...] = 0
        for bit, where in findings.items():
            np.bitwise_or(out, bit, out=out, where=where)
