"""Several named arrays, as one file or store holds them."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from draster._api.lazy.array import Array

_NAMES = reprlib.Repr()
_NAMES.maxlist, _NAMES.maxstring = 12, 100


class Group(MutableMapping[str, Array]):
    """Lazy arrays by name, and the attributes of the groups that hold them.

    The names of nested arrays hold "/", and `group["a"]` is a view of those under "a/". It is
    edited like a dict, and `group | {"name": array}` is a new group; no file is touched.
    """

    def __init__(
        self, arrays: Mapping[str, Array], group_attrs: Mapping[str, Mapping[str, Any]]
    ) -> None:
        # These two are the outermost group's, and its views share them.
        self._arrays = dict(arrays)
        self._attrs = {path: dict(attrs) for path, attrs in group_attrs.items()}
        self._attrs.setdefault("", {})
        self._prefix = ""

    @property
    def attrs(self) -> dict[str, Any]:
        return self._attrs[self._prefix.removesuffix("/")]

    @property
    def _group_attrs(self) -> dict[str, dict[str, Any]]:
        return {"": self.attrs} | self._own(self._attrs)

    def _own(self, items: Mapping[str, Any]) -> dict[str, Any]:
        if not (prefix := self._prefix):
            return dict(items)
        return {key.removeprefix(prefix): v for key, v in items.items() if key.startswith(prefix)}

    def __getitem__(self, name: str) -> Any:
        if name in self:
            return self._arrays[self._prefix + name]
        path = name.strip("/") if isinstance(name, str) else ""
        if path and path in self:
            return self[path]
        if not path or self._prefix + path not in self._attrs:
            error = KeyError(name)
            error.add_note(f"The group has {_NAMES.repr(list(self))}.")
            raise error
        view = copy.copy(self)
        view._prefix += f"{path}/"
        return view

    def __setitem__(self, name: str, array: Any) -> None:
        self._arrays[self._prefix + name] = array

    def __delitem__(self, name: str) -> None:
        del self._arrays[self._prefix + name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._prefix + name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._own(self._arrays))

    def __len__(self) -> int:
        return len(self._own(self._arrays))

    def __or__(self, arrays: Mapping[str, Any]) -> Group:
        return Group({**self, **arrays}, self._group_attrs)

    def __repr__(self) -> str:
        lines = [
            f"  {name!r}: {f'{x.dtype} {x.shape}' if hasattr(x, 'dtype') else type(x).__name__}"
            for name, x in self.items()
        ]
        return "\n".join([f"<draster group of {len(self)} arrays>", *lines])
