"""Silence zarr-python's warnings, in one thread at a time."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator

# Threads that overlap in `catch_warnings` can leave its filter in place for good.
_lock = threading.RLock()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with _lock, warnings.catch_warnings(action="ignore"):
        yield
