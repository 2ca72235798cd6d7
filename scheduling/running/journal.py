"""The record that lets a killed job go on. docs/architecture.md describes the format."""

from __future__ import annotations

import functools
import json
import socket
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from draster._io.flushing import flush
from draster._io.folder import Folder, Span
from draster._io.ranges import MAX_IN_FLIGHT
from draster.scheduling.planning.route import Loan, Route, Spill

VERSION = 2
_JOURNAL = "journal.json"
_SHARED = ".shared"
_BOOT_TIME_JITTER = 5  # seconds by which clock corrections may move the reported boot time

Slab = tuple[int, int]  # the number of a pass, and that of one of its slabs


@dataclass
class Journal:
    job: str  # a digest of what is done to the sources and how the target is laid out
    sources: str  # a digest of their state
    routes: list[Route]  # kept, since another budget or release would choose others
    scratch: str
    # Set if a marker may reach the disk before its data. It then holds until a restart.
    unsynced_since_boot: float | None = None
    sealed: bool = False  # the target is whole, and only publishing remains
    # The slabs of each pass that hold after a restart even so. None without `sync`.
    flushed: dict[int, set[int]] | None = None
    host: str | None = None  # whose page cache holds the others

    @classmethod
    def load(cls, work: Folder) -> Journal | None:
        text = work.read(_JOURNAL)
        if not text:  # a power cut can leave an unsynced file empty
            return None
        try:
            fields = json.loads(text)
            version = fields.pop("version")
            if version in (1, VERSION):  # the defaults say what version 1 meant
                if (flushed := fields.get("flushed")) is not None:
                    fields["flushed"] = {int(n): set(slabs) for n, slabs in flushed.items()}
                return cls(**{**fields, "routes": list(map(_route, fields["routes"]))})
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ValueError(f"the journal {work.locate(_JOURNAL)} is damaged") from None
        raise ValueError(
            f"the journal {work.locate(_JOURNAL)} has format version {version!r}, and this "
            f"draster reads 1 to {VERSION}: upgrade it to finish that job"
        )

    def save(self, work: Folder) -> None:
        fields = {"version": VERSION, **vars(self)}
        # Thousands of small arrays share a few routes.
        routes = ", ".join(map(functools.cache(_spelled), fields.pop("routes")))
        others = json.dumps(fields, default=sorted, check_circular=False).removesuffix("}")
        work.write(_JOURNAL, [f'{others}, "routes": [{routes}]}}'.encode()])

    def rely_on_cache(self, *, sync: bool) -> None:
        """Note that markers will be ahead of this machine's disk."""
        import psutil

        self.unsynced_since_boot = psutil.boot_time()
        self.flushed, self.host = (
            (self.flushed or {}, socket.gethostname()) if sync else (None, None)
        )

    def cache_is_lost(self) -> bool:
        """Tell whether the job relied on a page cache other than the one that we see."""
        import psutil

        if self.unsynced_since_boot is None:
            return False
        restarted = abs(self.unsynced_since_boot - psutil.boot_time()) > _BOOT_TIME_JITTER
        return restarted or self.host not in (None, socket.gethostname())


def _spelled(route: Route) -> str:
    fields = {"stops": [stop._asdict() for stop in route.spills], "slab": route.slab}
    return json.dumps(fields | ({"loan": route.loan} if route.loan else {}))


def _route(fields: dict[str, Any]) -> Route:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    stops = [Spill(**{name: frozen(v) for name, v in stop.items()}) for stop in fields["stops"]]
    loan = Loan(*frozen(fields["loan"])) if "loan" in fields else None
    return Route(tuple(stops), tuple(fields["slab"]), loan)


class Markers:
    """One file for each finished slab, written after it. It may hold the slab's stored size.

    Small arrays share a file, which lists them. Those that others write are seen after `done`.
    """

    def __init__(self, work: Folder) -> None:
        self.folder = work.child("done")
        self._shared: dict[Slab, tuple[str, int | None]] = {}  # the file, and the stored size

    def has(self, number: int, slab: int) -> bool:
        return self.shares(number, slab) or self.folder.stat(f"{number}.{slab}") is not None

    def shares(self, number: int, slab: int) -> bool:
        """Tell whether a shared marker is known to list a slab."""
        return (number, slab) in self._shared

    def add(self, number: int, slab: int, stored_bytes: int | None) -> None:
        self.folder.write(
            f"{number}.{slab}", [] if stored_bytes is None else [b"%d" % stored_bytes]
        )

    def add_shared(self, stored_bytes: Mapping[Slab, int | None]) -> None:
        rows = [(*slab, nbytes) for slab, nbytes in stored_bytes.items()]
        key = f"{rows[0][0]}.{rows[0][1]}{_SHARED}"
        self.folder.write(key, [json.dumps(rows).encode()])
        self._shared.update({slab: (key, nbytes) for slab, nbytes in stored_bytes.items()})

    def _keys(self, slabs: Iterable[Slab]) -> set[str]:
        shared = self._shared
        return {shared[s][0] if s in shared else f"{s[0]}.{s[1]}" for s in slabs}

    def paths(self, slabs: Iterable[Slab]) -> list[str]:
        return list(map(self.folder.locate, self._keys(slabs)))

    def sizes(self, number: int, slabs: Collection[int]) -> dict[int, int | None]:
        sizes = {s: self._shared[number, s][1] for s in slabs if (number, s) in self._shared}
        if own := [slab for slab in slabs if slab not in sizes]:
            texts = self.folder.read_many([Span(f"{number}.{s}") for s in own], MAX_IN_FLIGHT)
            for slab, text in zip(own, texts, strict=True):
                sizes[slab] = int(text) if text and text.isdigit() else None
        return sizes

    def forget(self, slabs: Collection[Slab]) -> None:
        """Delete the markers of these slabs, and so forget any others that share them."""
        if not slabs:
            return
        keys = self._keys(slabs)
        self.folder.delete(keys | {f"{number}.{slab}" for number, slab in slabs})
        if self.folder.sync and not self.folder.remote and self.folder.exists():
            flush([self.folder.location])

    def keep_only(self, kept: Mapping[int, Collection[int]]) -> None:
        # A slab that was written twice may be listed twice, so look again.
        while others := [
            (number, slab)
            for number, slabs in self.done().items()
            for slab in slabs.difference(kept.get(number, ()))
        ]:
            self.forget(others)

    def clear(self) -> None:
        self.folder.remove()

    def done(self) -> dict[int, set[int]]:
        """The finished slabs of each pass that has any."""
        done: dict[int, set[int]] = {}
        keys = [key for key, _ in self.folder.scan()]
        for key in keys:
            number, _, slab = key.partition(".")
            if number.isdecimal() and slab.isdecimal():
                done.setdefault(int(number), set()).add(int(slab))
        keys = [key for key in keys if key.endswith(_SHARED)]
        texts = self.folder.read_many(map(Span, keys), MAX_IN_FLIGHT)
        self._shared = {
            slab: (key, nbytes)
            for key, text in zip(keys, texts, strict=True)
            for slab, nbytes in _listed(text).items()
        }
        for shared_number, shared_slab in self._shared:
            done.setdefault(shared_number, set()).add(shared_slab)
        return done


def _listed(text: bytes | None) -> dict[Slab, int | None]:
    try:
        return {(number, slab): nbytes for number, slab, nbytes in json.loads(text or b"")}
    except (ValueError, TypeError):  # a power cut can leave anything in an unflushed file
        return {}
