"""Sizes in bytes, as people write and read them."""

from __future__ import annotations

import numbers


def parse_size(size: int | float | str, what: str) -> int:
    """Bytes, from a number or from text such as "512MiB" or "0.5G"."""
    from dask.utils import parse_bytes

    if isinstance(size, bool) or not isinstance(size, numbers.Real | str):
        raise TypeError(f"{what} must be a number of bytes or text such as '512MiB', not {size!r}")
    try:
        # Without a digit, `parse_bytes` would read "MiB", and even "", as one of the unit.
        nbytes = parse_bytes(str(size).strip()) if any(map(str.isdigit, str(size))) else -1
    except (ValueError, OverflowError):
        nbytes = -1
    if nbytes < 0:
        raise ValueError(f"{what}={size!r} is not a size; write it like '512MiB' or '2GB'")
    return nbytes


def format_size(nbytes: float) -> str:
    from dask.utils import format_bytes

    return format_bytes(int(nbytes)).replace("kiB", "KiB")  # as IEC spells it
