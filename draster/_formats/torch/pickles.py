"""Read a pickle as data. Nothing that it names is imported or called.

Each class or function in it becomes a `Record`, which only notes what was asked of it. The modules
beside this one give a meaning to those few names that they know.
"""

from __future__ import annotations

import functools
import pickle
import struct
from typing import Any, BinaryIO, ClassVar, NamedTuple

from draster._io.ranges import corrupt

_REFUSED = (pickle.EXT1, pickle.EXT2, pickle.EXT4)  # they look objects up without `find_class`
_DAMAGE = (pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError, AttributeError)


class Record:
    """What a call of `name` would have been given, and what was then put into its result."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    items: list[tuple[Any, Any]]
    appended: list[Any]
    state: Any = None
    called = False  # False for an instance that was only allocated and given its state

    def __new__(cls, *args: Any, **options: Any) -> Record:
        record = super().__new__(cls)
        record.args, record.items, record.appended = (*args, *options.values()), [], []
        return record

    def __init__(self, *args: Any) -> None:
        self.called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, value: Any) -> None:
        self.appended.append(value)


class Persistent(NamedTuple):
    """Refers to data outside the pickle."""

    id: Any


def name_of(value: Any) -> str:
    """Return the name of the class or function that a value is or came from, or else ""."""
    return value.name if isinstance(value, Record | type) else ""  # type: ignore[union-attr]


# The unpickler in C sizes a table by a number in the file, so one bad byte could take gigabytes.
class _Unpickler(pickle._Unpickler):
    persistent: list[Persistent]
    dispatch: ClassVar = {  # type: ignore[misc]
        code: load
        for code, load in pickle._Unpickler.dispatch.items()
        if bytes([code]) not in _REFUSED
    }
    # A bytearray would be allocated at the size that the file states, before it is read.
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]

    def find_class(self, module: str, name: str) -> type[Record]:
        module = "builtins" if module == "__builtin__" else module
        return _record_class(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # the older layout refers so to a class, with its source code
            return pid[1]
        self.persistent.append(Persistent(pid))
        return self.persistent[-1]


@functools.lru_cache(256)
def _record_class(name: str) -> type[Record]:
    return type("Record", (Record,), {"name": name})


def load(stream: BinaryIO, label: str, persistent: list[Persistent] | None = None) -> Any:
    """Read the next pickle, and add its references to `persistent`. Raise `ValueError` if bad."""
    unpickler = _Unpickler(stream, encoding="utf-8", errors="surrogateescape")
    unpickler.persistent = [] if persistent is None else persistent
    try:
        return unpickler.load()
    except (*_DAMAGE, struct.error, MemoryError, OverflowError, RecursionError) as error:
        raise corrupt(label, f"its pickle cannot be read ({error!r:.100})") from None
