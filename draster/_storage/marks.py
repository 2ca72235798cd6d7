"""Tell which stored numbers are missing data, by the CF conventions as netCDF4 reads them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from draster._kernels.casting import is_real as is_real
from draster._storage.metadata import Metadata

FILL_ATTRS = ("_FillValue", "missing_value")
VALID_ATTRS = ("valid_range", "valid_min", "valid_max")
MARKING_ATTRS = (*FILL_ATTRS, *VALID_ATTRS, "_Unsigned")

# What NetCDF leaves in unwritten cells. Bytes have one too, which readers take for data.
DEFAULT_FILLS = {
    "i2": -32767,
    "i4": -2147483647,
    "i8": -9223372036854775806,
    "u2": 65535,
    "u4": 4294967295,
    "u8": 18446744073709551614,
    **dict.fromkeys(["f4", "f8"], 9.969209968386869e36),
}


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


def numbers_in(value: Any) -> list[Any]:
    """Return the numbers that an attribute lists, if it lists any."""
    if value is None:
        return []
    array = np.ravel(value)
    return array.tolist() if is_real(array.dtype) else []


def held(number: Any, dtype: np.dtype[Any]) -> Any:
    """Return the nearest float of `dtype`, or the equal integer; None if it has none."""
    with np.errstate(all="ignore"):
        near = np.asarray(number).astype(dtype).item()
    if not is_float(dtype):
        return near if near == number and dtype.kind != "b" else None
    kept = bool(near) == bool(number) and np.isfinite(near) == np.isfinite(float(number))
    return near if kept else None


def fitting_fill(value: Any, dtype: np.dtype[Any]) -> Any:
    """Return `value` as one item of `dtype`, or None if no item stands for it.

    A float may be rounded. A dtype that is neither a number nor text takes `value` as it is.
    """
    if dtype.kind in "SU":
        return value if isinstance(value, str | bytes) else None
    if value is None or dtype.kind not in "biufc":
        return value
    try:
        given = np.asarray(value).reshape(())
        if given.dtype.kind in "SU":
            given = np.asarray(dtype.type(given.item()))
        if given.dtype.kind == "c" and dtype.kind != "c":
            return None
        with np.errstate(all="ignore"):
            item = given.astype(dtype)[()]
        if dtype.kind in "fc":
            return item if np.isfinite(item) or not np.isfinite(given) else None
        return item if item.item() == given.item() else None
    except (ValueError, TypeError, OverflowError):
        return None


class Marks(NamedTuple):
    """Tells missing values from real ones. NaN is always missing."""

    fills: tuple[Any, ...] = ()
    low: Any = None
    high: Any = None
    kind: str = ""  # "u" or "i", if `_Unsigned` says that the integers are of the other kind

    @classmethod
    def of(cls, metadata: Metadata, dtype: np.dtype[Any]) -> Marks:
        attrs = marking_attrs(metadata)
        if metadata.encoding.get("netcdf") and "_FillValue" not in attrs:
            attrs["_FillValue"] = DEFAULT_FILLS.get(dtype.str[1:])
        return cls.stated(attrs, dtype)

    @classmethod
    def stated(cls, attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> Marks:
        kind = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower(), "")
        plain = cls(kind=kind if dtype.kind in "iu" and kind != dtype.kind else "")

        def read(key: str) -> list[Any]:
            return [plain.number(value, dtype) for value in numbers_in(attrs.get(key))]

        def bounds(key: str, count: int) -> list[Any]:
            """Return the valid range.

            netCDF4 ignores a bound that the dtype does not hold exactly.
            """
            given = numbers_in(attrs.get(key))
            exact = len(given) == count and all(held(v, dtype) == v for v in given)
            return read(key) if exact else []

        fills = {v for key in FILL_ATTRS for v in read(key) if v is not None and v == v}
        low, high = bounds("valid_range", 2) or [
            next(iter(bounds(key, 1)), None) for key in ("valid_min", "valid_max")
        ]
        return cls(tuple(sorted(fills)), low, high, plain.kind)

    def number(self, value: Any, dtype: np.dtype[Any]) -> Any:
        """Return what an attribute's value stands for. It may be given with either sign."""
        if (stored := held(value, dtype)) is not None:
            return self.numbers(np.array(stored, dtype)).item()
        return held(value, np.dtype(f"{self.kind}{dtype.itemsize}")) if self.kind else None

    def numbers(self, values: np.ndarray) -> np.ndarray:
        if not self.kind:
            return values
        return values.view(f"{values.dtype.str[0]}{self.kind}{values.itemsize}")

    def missing(self, values: np.ndarray) -> np.ndarray:
        numbers = self.numbers(values)
        found = np.asarray(numbers != numbers)
        for fill in self.fills:
            found |= numbers == fill
        if self.low is not None:
            found |= numbers < self.low
        if self.high is not None:
            found |= numbers > self.high
        return found


def marking_attrs(metadata: Metadata) -> dict[str, Any]:
    attrs = {key: metadata.attrs[key] for key in MARKING_ATTRS if key in metadata.attrs}
    # xarray takes a Zarr 2 array's fill value for it. Zero is more likely zarr-python's default.
    if metadata.zarr_format == 2 and metadata.dims and any(numbers_in(metadata.fill_value)):
        attrs.setdefault("_FillValue", metadata.fill_value)
    return attrs
