"""The record that lets a killed job go on. docs/crash-safety.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from draster._io.folder import Folder, Span
from draster._io.local import flush
from draster._io.ranges import MAX_IN_FLIGHT
from draster.scheduling.planning.route import Route, Spill

VERSION = 1
_JOURNAL = "journal.json"


@dataclass
class Journal:
    job: str  # a digest of what is done to the sources and how the target is laid out
    sources: str  # a digest of their state
    routes: list[Route]  # kept, since another budget or release would choose others
    scratch: str
    # Without `sync`, a marker may reach the disk before its data. It then holds until a restart.
    unsynced_since_boot: float | None = None
    sealed: bool = False  # the target is whole, and only publishing remains

    @classmethod
    def load(cls, work: Folder) -> Journal | None:
        text = work.read(_JOURNAL)
        if not text:  # a power cut can leave an unsynced file empty
            return None
        try:
            fields = json.loads(text)
            version = fields.pop("version")
            if version == VERSION:
                return cls(**{**fields, "routes": list(map(_route, fields["routes"]))})
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ValueError(f"the journal {work.locate(_JOURNAL)} is damaged") from None
        raise ValueError(
            f"the journal {work.locate(_JOURNAL)} has format version {version!r}, and this "
            f"draster reads {VERSION}: upgrade it to finish that job"
        )

    def save(self, work: Folder) -> None:
        routes = [
            {"stops": [stop._asdict() for stop in route.spills], "slab": route.slab}
            for route in self.routes
        ]
        fields = {"version": VERSION, **asdict(self), "routes": routes}
        work.write(_JOURNAL, [json.dumps(fields).encode()])


def _route(fields: dict[str, Any]) -> Route:
    stops = [
        Spill(**{name: tuple(v) if isinstance(v, list) else v for name, v in stop.items()})
        for stop in fields["stops"]
    ]
    return Route(tuple(stops), tuple(fields["slab"]))


class Markers:
    """One file for each finished slab, written after it. It may hold the slab's stored size."""

    def __init__(self, work: Folder) -> None:
        self._folder = work.child("done")

    def has(self, number: int, slab: int) -> bool:
        return self._folder.stat(f"{number}.{slab}") is not None

    def add(self, number: int, slab: int, stored_bytes: int | None) -> None:
        self._folder.write(
            f"{number}.{slab}", [] if stored_bytes is None else [b"%d" % stored_bytes]
        )

    def sizes(self, number: int, slabs: Collection[int]) -> dict[int, int | None]:
        texts = self._folder.read_many([Span(f"{number}.{slab}") for slab in slabs], MAX_IN_FLIGHT)
        return {s: int(t) if t and t.isdigit() else None for s, t in zip(slabs, texts, strict=True)}

    def forget(self, number: int, slabs: Collection[int]) -> None:
        self._folder.delete([f"{number}.{slab}" for slab in slabs])
        if slabs and self._folder.sync and not self._folder.remote and self._folder.exists():
            flush([self._folder.location])

    def clear(self) -> None:
        self._folder.remove()

    def done(self) -> dict[int, set[int]]:
        """The finished slabs of each pass that has any."""
        done: dict[int, set[int]] = {}
        for key, _ in self._folder.scan():
            number, _, slab = key.partition(".")
            if number.isdecimal() and slab.isdecimal():
                done.setdefault(int(number), set()).add(int(slab))
        return done
