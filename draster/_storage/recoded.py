"""Convert CF-encoded values, so that files with different encodings can be joined."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from draster._storage.marks import Marks

_NOT_A_TIME = np.iinfo(np.int64).min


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
            _first_number(attrs.get("scale_factor", 1), 1.0),
            _first_number(attrs.get("add_offset", 0), 0.0),
            tuple(sorted({value.item() for value in stored if value == value})),
            {"true": "u", "false": "i"}.get(flag, "") if dtype.kind in "iu" else "",
        )


def _first_number(value: Any, default: float) -> float:
    """Return the number in an attribute, or `default` if it holds none, as with "n/a"."""
    try:
        return float(np.ravel(value)[0])
    except (ValueError, TypeError, IndexError):
        return default


def unpack(values: np.ndarray, out: np.ndarray, packing: Packing, marks: Marks) -> None:
    """Compute the physical values as floats, with NaN where one is missing."""
    np.copyto(out, marks.numbers(values), casting="unsafe")
    np.copyto(out, np.nan, where=marks.missing(values))
    if packing.scale != 1:
        out *= packing.scale
    if packing.offset:
        out += packing.offset


def retime(values: np.ndarray, out: np.ndarray, factor: int, shift: int, label: str) -> None:
    """Convert times to a finer unit or another epoch: `values * factor + shift`."""
    known = values != _NOT_A_TIME
    if out.dtype.kind == "i":
        largest = max(-int(values.min(initial=0, where=known)), int(values.max(initial=0)))
        if largest * factor + abs(shift) >= 2**63:
            raise ValueError(f"the times of {label} overflow in the other files' units")
    np.copyto(out, values)
    out *= factor
    out += shift
    np.copyto(out, _NOT_A_TIME if out.dtype.kind == "i" else np.nan, where=~known)
