"""Pause Python's garbage collector, for as long as any thread asks for that."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_lock = threading.RLock()  # a finalizer or a signal handler may come back here
_pauses: list[bool] = []  # whether the collector was on when each began


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Hold off collections, and then leave the collector as it was.

    Making thousands of objects that all stay alive would have it scan the whole heap for nothing.
    """
    with _lock:
        _pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _pauses.pop() and not _pauses:
                gc.enable()
