"""Sources that restate CF-encoded values, so that files with different encodings can be joined."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from draster._storage.converted import ConvertedSource
from draster._storage.marks import Marks
from draster._storage.source import Source


class Packing(NamedTuple):
    """How the CF conventions turn stored numbers into physical ones."""

    scale: float
    offset: float
    missing: tuple[Any, ...]  # stored values, other than NaN, that stand for none
    kind: str  # "u" for integers that are stored as signed only because NetCDF 3 has no other

    @classmethod
    def of(cls, attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> Packing:
        marks = [np.ravel(attrs[key]) for key in ("_FillValue", "missing_value") if key in attrs]
        numbers = [value for mark in marks if mark.dtype.kind in "iuf" for value in mark]
        with np.errstate(all="ignore"):
            stored = [dtype.type(v) if dtype.kind == "f" else v for v in numbers]
        flag = str(attrs.get("_Unsigned", "")).lower()
        return cls(
            float(np.ravel(attrs.get("scale_factor", 1))[0]),
            float(np.ravel(attrs.get("add_offset", 0))[0]),
            tuple(sorted({value.item() for value in stored if value == value})),
            {"true": "u", "false": "i"}.get(flag, "") if dtype.kind in "iu" else "",
        )


class UnpackedSource(ConvertedSource):
    """Physical values as floats, with NaN where one is missing."""

    def __init__(self, inner: Source, dtype: np.dtype[Any], packing: Packing, marks: Marks) -> None:
        super().__init__(inner, dtype)
        self.packing, self.marks = packing, marks

    def convert(self, values: np.ndarray, out: np.ndarray) -> None:
        scale, offset, *_ = self.packing
        np.copyto(out, self.marks.numbers(values), casting="unsafe")
        np.copyto(out, np.nan, where=self.marks.missing(values))
        if scale != 1:
            out *= scale
        if offset:
            out += offset

    def signature(self) -> Any:
        return self.dtype, self.packing

    def overhead_bytes(self, box_bytes: int) -> int:
        return super().overhead_bytes(box_bytes) + 3 * box_bytes // self.dtype.itemsize


class RetimedSource(ConvertedSource):
    """Times in a finer unit or from another epoch: `values * factor + shift`."""

    _NOT_A_TIME = np.iinfo(np.int64).min

    def __init__(self, inner: Source, dtype: np.dtype[Any], factor: int, shift: int) -> None:
        super().__init__(inner, dtype)
        self.factor, self.shift = factor, shift

    def convert(self, values: np.ndarray, out: np.ndarray) -> None:
        known = values != self._NOT_A_TIME
        if self.dtype.kind == "i":
            reach = max(-int(values.min(initial=0, where=known)), int(values.max(initial=0)))
            if reach * self.factor + abs(self.shift) >= 2**63:
                raise ValueError(f"the times of {self.label} overflow in the other files' units")
        np.copyto(out, values)
        out *= self.factor
        out += self.shift
        np.copyto(out, self._NOT_A_TIME if self.dtype.kind == "i" else np.nan, where=~known)

    def signature(self) -> Any:
        return self.dtype, self.factor, self.shift
