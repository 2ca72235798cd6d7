"""Several named arrays, as one file or store holds them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from draster._api.array import Array


class Group(Mapping[str, Array]):
    """Lazy arrays by name, and the attributes of the groups that hold them.

    The names of nested arrays hold "/", and `group["a"]` is the group of those under "a/".
    `group | {"name": array}` is a group with that array added or replaced, and
    `del group["name"]` or `group["name"] = array` changes this one; no file is touched.
    """

    def __init__(
        self, arrays: Mapping[str, Array], group_attrs: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self._arrays = dict(arrays)
        self._group_attrs = {path: dict(attrs) for path, attrs in group_attrs.items()}
        self._group_attrs.setdefault("", {})

    @property
    def attrs(self) -> dict[str, Any]:
        return self._group_attrs[""]

    def __getitem__(self, name: str) -> Any:
        if name in self._arrays:
            return self._arrays[name]
        path = name.strip("/") if isinstance(name, str) else ""
        if path in self._arrays and path:
            return self._arrays[path]
        if not path or path not in self._group_attrs:
            raise KeyError(name)
        attrs = {"": self._group_attrs[path], **_below(self._group_attrs, path)}
        return Group(_below(self._arrays, path), attrs)

    def __setitem__(self, name: str, array: Any) -> None:
        self._arrays[name] = array

    def __delitem__(self, name: str) -> None:
        del self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __or__(self, arrays: Mapping[str, Any]) -> Group:
        return Group({**self._arrays, **arrays}, self._group_attrs)

    def __repr__(self) -> str:
        lines = [f"  {name!r}: {array.dtype} {array.shape}" for name, array in self.items()]
        return "\n".join([f"<draster group of {len(self)} arrays>", *lines])


def _below(items: Mapping[str, Any], path: str) -> dict[str, Any]:
    prefix = f"{path}/"
    return {name.removeprefix(prefix): v for name, v in items.items() if name.startswith(prefix)}
