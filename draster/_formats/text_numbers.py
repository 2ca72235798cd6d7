"""Some NetCDF files spell the numbers of the CF conventions as text, which readers stumble on."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import numpy as np

from draster._storage.marks import FILL_ATTRS, VALID_ATTRS, fitting_fill


def with_numbers(attrs: dict[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return the attributes of a variable, with "0.01" as 0.01 where CF asks for a number."""
    for key in ("scale_factor", "add_offset", *FILL_ATTRS, *VALID_ATTRS):
        if dtype.kind in "iuf" and isinstance(text := attrs.get(key), str):
            with contextlib.suppress(ValueError):
                words = re.split(r"[,\s]+", text.strip())
                numbers = [
                    int(word) if word.lstrip("+-").isdecimal() else float(word) for word in words
                ]
                stored = key in FILL_ATTRS + VALID_ATTRS
                values = [fitting_fill(n, dtype) if stored else np.float64(n) for n in numbers]
                if None not in values:
                    attrs = attrs | {key: values[0] if len(values) == 1 else np.array(values)}
    return attrs
