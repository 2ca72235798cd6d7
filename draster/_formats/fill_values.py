"""Whether a `_FillValue` attribute can serve as an array's fill value."""

from __future__ import annotations

from typing import Any

import numpy as np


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
