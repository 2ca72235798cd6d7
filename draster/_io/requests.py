"""Keep several requests in flight, and take their answers in order."""

from __future__ import annotations

import collections
import concurrent.futures
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from draster._io.folder import Span


def in_turn(
    spans: Iterable[Span], send: Callable[[Span], Future[Any]], ahead: int, ahead_bytes: int | None
) -> Iterator[bytes | None]:
    """Do as `Folder.read_many`, given a function that starts to read a span."""
    pending: collections.deque[tuple[Future[Any], int]] = collections.deque()
    pending_bytes = 0

    def oldest() -> bytes | None:
        nonlocal pending_bytes
        future, size_bytes = pending.popleft()
        pending_bytes -= size_bytes
        data = future.result()
        return None if data is None else bytes(data)

    try:
        for span in spans:
            size_bytes = 0 if ahead_bytes is None else (span.stop or 0) - span.start
            while len(pending) >= ahead or (
                pending and pending_bytes + size_bytes > (ahead_bytes or 0)
            ):
                yield oldest()
            pending.append((send(span), size_bytes))
            pending_bytes += size_bytes
        while pending:
            yield oldest()
    finally:
        for future, _ in pending:
            future.cancel()


def finish(requests: Iterator[Future[Any]], ahead: int) -> None:
    """Wait for requests, `ahead` at a time. None is left in flight, even after an error."""
    pending: collections.deque[Future[Any]] = collections.deque()
    try:
        for future in requests:
            pending.append(future)
            if len(pending) >= ahead:
                pending.popleft().result()
        while pending:
            pending.popleft().result()
    except Exception:
        concurrent.futures.wait(pending)
        raise
