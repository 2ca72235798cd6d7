"""Convert the parts of an array, one from each file, to one dtype, packing and time unit."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from draster._api.datasets import time_units
from draster._storage.converted import ConvertedSource
from draster._storage.marks import Marks
from draster._storage.metadata import Metadata
from draster._storage.recoded import Packing, retime, unpack
from draster._storage.source import Source

BY_HAND = "open them one by one, make them agree, and join them with dr.concat or dr.stack"

_PACKING_ATTRS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
RANGE_ATTRS = ("valid_range", "valid_min", "valid_max", "actual_range")
FLAG_ATTRS = ("flag_values", "flag_masks", "flag_meanings")
_MEANING_ATTRS = (*FLAG_ATTRS, "pixel_size", "pixel_unit", "scales", "offsets")


class Part(NamedTuple):
    """One file's share of an array."""

    label: str
    source: Source
    metadata: Metadata
    inherited: Mapping[str, Any] = {}  # for cell bounds, the attributes of their coordinate

    @property
    def shape(self) -> tuple[int, ...]:
        shape, axes = self.source.shape, self.source.axes
        return shape if axes is None else tuple(shape[axis] for axis in axes)

    @property
    def packing(self) -> Packing:
        return Packing.of(self.metadata.attrs, self.source.dtype)

    def attr(self, key: str) -> Any:
        return self.metadata.attrs.get(key, self.inherited.get(key))


def same(a: Any, b: Any) -> bool:
    """Compare attribute values, taking NaN as equal to itself."""
    if a is b or (type(a) is str and type(b) is str):
        return a is b or a == b
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, np.ndarray | np.generic) or isinstance(b, np.ndarray | np.generic):
        return same(*(v.tolist() if isinstance(v, np.ndarray | np.generic) else v for v in (a, b)))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b or (a != a and b != b))


def require_same(
    parts: Sequence[Part], what: str, fact: Callable[[Part], Any], way_out: str = BY_HAND
) -> None:
    expected = fact(parts[0])
    for part in parts:
        if not same(fact(part), expected):
            raise ValueError(
                f"the files disagree on {what}: {_shown(expected)} in {parts[0].label}, "
                f"but {_shown(fact(part))} in {part.label}; {way_out}"
            )


def _shown(value: Any) -> str:
    return f"{value!r:.200}" if isinstance(value, str) else f"{value!s:.200}"


def reconcile(name: str, parts: Sequence[Part]) -> list[Part]:
    """Convert the parts to one dtype and metadata. Raise `ValueError` if they disagree."""
    of = f" of {name!r}" if name else ""
    for key in _MEANING_ATTRS:
        stated = [part for part in parts if key in part.metadata.attrs]
        if stated:
            require_same(stated, f"the {key}{of}", lambda part, key=key: part.attr(key))  # type: ignore[misc]
    is_variable = bool(name) and parts[0].metadata.dims is not None
    if all(part.source.dtype.kind in "iuf" for part in parts):
        parts = _one_time_unit(of, _one_packing(of, parts))
    require_same(parts, f"the units{of}", _units)
    parts = _one_dtype(of, parts, widen=is_variable)

    first = parts[0].metadata
    stale = [k for k in RANGE_ATTRS if not all(same(p.attr(k), parts[0].attr(k)) for p in parts)]
    metadata = dataclasses.replace(first, attrs=_without(first.attrs, stale))
    return [part._replace(metadata=metadata) for part in parts]


def single_spaced(value: Any) -> Any:
    return " ".join(value.split()) if isinstance(value, str) else value


def _units(part: Part) -> Any:
    return single_spaced(part.attr("units"))


def _without(attrs: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if key not in keys}


def _restated(part: Part, source: Source, **changes: Any) -> Part:
    source.axes = part.source.axes
    return part._replace(source=source, metadata=dataclasses.replace(part.metadata, **changes))


def _one_packing(of: str, parts: Sequence[Part]) -> Sequence[Part]:
    packings = [part.packing for part in parts]
    signs = {part.source.dtype.itemsize for part in parts if packings[0].kind}
    if len(set(packings)) == 1 and len(signs) <= 1:
        return parts
    wide = [part.source.dtype.kind != "f" and part.source.dtype.itemsize == 8 for part in parts]
    if any(wide) and not time_units.is_date(_units(parts[0])):
        # Floats cannot hold every 64-bit integer.
        require_same(parts, f"the packing{of}", lambda part: part.packing)
    return _unpacked(parts)


def _unpacked(parts: Sequence[Part]) -> list[Part]:
    """Unpack to floats that are as precise as the stored values, the scale and the offset."""
    dtypes = {np.dtype("float32"), *(part.source.dtype for part in parts)}
    for part in parts:
        stated = (part.metadata.attrs.get(key) for key in ("scale_factor", "add_offset"))
        dtypes |= {np.asarray(value).dtype for value in stated if value is not None}
    dtype = np.result_type(*dtypes)
    nan = dtype.type("nan")
    restated = []
    for part in parts:
        inner, signature = part.source, (dtype, part.packing)
        args = part.packing, Marks.of(part.metadata, inner.dtype)
        source = ConvertedSource(inner, dtype, unpack, args, signature=signature, work_bytes=3)
        attrs = _without(part.metadata.attrs, _PACKING_ATTRS + RANGE_ATTRS) | {"_FillValue": nan}
        restated.append(_restated(part, source, attrs=attrs, fill_value=nan))
    return restated


def _one_time_unit(of: str, parts: Sequence[Part]) -> Sequence[Part]:
    units = [_units(part) for part in parts]
    calendars = [time_units.calendar_name(part.attr("calendar")) for part in parts]
    if not time_units.calendars_agree(units, calendars):
        require_same(
            parts,
            f"the calendar{of}",
            lambda part: time_units.calendar_name(part.attr("calendar")),
            "convert them to one calendar first, as xarray's convert_calendar does",
        )
    if all(same(text, units[0]) for text in units) or not all(isinstance(u, str) for u in units):
        return parts
    common = time_units.common_units(units, calendars[0])
    if common is None:
        return parts
    if any(p.packing != (1, 0, (), "") for p in parts):
        parts = _unpacked(parts)

    text, conversions = common
    whole = all(part.source.dtype.kind in "iu" for part in parts)
    dtype = np.dtype(np.int64 if whole else np.float64)
    restated = []
    for part, conversion in zip(parts, conversions, strict=True):
        attrs = _without(part.metadata.attrs, (*RANGE_ATTRS, "time_origin"))
        if "units" in attrs:
            attrs["units"] = text
        args = *conversion, part.source.label
        source = ConvertedSource(part.source, dtype, retime, args, signature=(dtype, *conversion))
        restated.append(_restated(part, source, attrs=attrs)._replace(inherited={"units": text}))
    return restated


def _one_dtype(of: str, parts: Sequence[Part], *, widen: bool) -> Sequence[Part]:
    dtypes = {part.source.dtype for part in parts}
    if len(dtypes) == 1:
        return parts
    kinds = {dtype.kind for dtype in dtypes}
    if not (kinds in ({"U"}, {"S"}) or (widen and _widen_exactly(parts, dtypes))):
        require_same(parts, f"the dtype{of}", lambda part: part.source.dtype.newbyteorder("="))
    dtype = np.result_type(*dtypes)
    return [
        part if part.source.dtype == dtype else _restated(part, ConvertedSource(part.source, dtype))
        for part in parts
    ]


def _widen_exactly(parts: Sequence[Part], dtypes: set[np.dtype[Any]]) -> bool:
    if any(dtype.kind not in "iuf" for dtype in dtypes):
        return False
    if np.result_type(*dtypes).kind != "f" or time_units.is_date(_units(parts[0])):
        return True
    return not any(dtype.kind != "f" and dtype.itemsize == 8 for dtype in dtypes)
