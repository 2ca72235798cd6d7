"""The groups that list images: labels, wells, plates and bioformats2raw's series."""

from __future__ import annotations

import itertools
import posixpath
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from draster._formats.ome.versions import LAYOUT, XML, XML_GROUP, Attrs, ome_of, with_ome
from draster._formats.ome.xml import Image, updated_xml

Groups = dict[str, Attrs]

_FIELD = re.compile(r"([A-Za-z]+)/([0-9]+)/([A-Za-z0-9]+)")


def new_collection(names: Sequence[str]) -> tuple[list[str], Groups]:
    """Return where each of these images goes, and the groups that list them.

    One image is the root. Names such as "A/1/0" are a plate's fields. Others become a series.
    """
    fields = [found.groups() for name in names if (found := _FIELD.fullmatch(name))]
    if len(fields) < len(names):
        if len(names) == 1:
            return [""], {}
        paths = list(map(str, range(len(names))))
        return paths, {"": _new({LAYOUT: 3}), XML_GROUP: _new({"series": paths})}
    rows = sorted({row for row, _, _ in fields}, key=lambda row: (len(row), row))
    columns = sorted({column for _, column, _ in fields}, key=int)
    wells: dict[tuple[str, str], list[Any]] = {}
    for row, column, field in fields:
        wells.setdefault((row, column), []).append({"path": field})
    plate = {
        "rows": [{"name": row} for row in rows],
        "columns": [{"name": column} for column in columns],
        "wells": [
            {"path": f"{r}/{c}", "rowIndex": rows.index(r), "columnIndex": columns.index(c)}
            for r, c in wells
        ],
        "field_count": max(map(len, wells.values())),
    }
    groups: Groups = {"/".join(key): _new({"well": {"images": v}}) for key, v in wells.items()}
    return list(names), {"": _new({"plate": plate}), **groups}


def new_labels(names: Sequence[str]) -> Attrs:
    return _new({"labels": list(names)})


def _new(ome: Attrs) -> Attrs:
    return with_ome({}, "", ome)


def in_step(groups: Groups, images: Mapping[str, Image], lost: set[str]) -> Groups:
    """Return the groups with the `lost` images taken off their lists, and with true XML."""
    groups, lost = dict(groups), set(lost)
    series = {
        path: _series(groups, path, {*images, *lost})
        for path, attrs in groups.items()
        if LAYOUT in ome_of(attrs, path)
    }
    for path in sorted(groups, reverse=True):  # wells before their plate
        if not (ome := ome_of(groups[path], path)):
            continue

        def kept(entries: Any, path: str = path) -> list[Any]:
            names = [one.get("path") if isinstance(one, Mapping) else one for one in entries]
            places = [posixpath.join(path, str(name)) for name in names]
            pairs = zip(entries, places, strict=True)
            return [one for one, place in pairs if place in groups and place not in lost]

        if isinstance(ome.get("labels"), list):
            ome["labels"] = kept(ome["labels"])
        for key, listed in (("well", "images"), ("plate", "wells")):
            if isinstance(ome.get(key), Mapping):
                ome[key] = {**ome[key], listed: kept(ome[key].get(listed, ()))}
                if not ome[key][listed]:
                    del ome[key]
                    lost.add(path)
        groups[path] = with_ome(groups[path], path, ome)
    for path, members in series.items():
        _update_series(groups, path, members, images)
    return groups


def _series(groups: Groups, path: str, images: set[str]) -> list[str]:
    """Return the paths of a collection's images, in the order of its XML."""
    holder = posixpath.join(path, XML_GROUP)
    if isinstance(stated := ome_of(groups.get(holder, {}), holder).get("series"), list):
        return [posixpath.join(path, str(name)) for name in stated]
    numbered = (posixpath.join(path, str(number)) for number in itertools.count())
    return list(itertools.takewhile(images.__contains__, numbered))


def _update_series(
    groups: Groups, path: str, members: Sequence[str], images: Mapping[str, Image]
) -> None:
    holder, prefix = posixpath.join(path, XML_GROUP), path and f"{path}/"
    attrs = dict(groups.get(holder, {}))
    held = [name for name in images if name.startswith(prefix) and "/labels/" not in f"/{name}"]
    if XML in attrs:
        try:
            if not set(members) <= set(held):
                raise ValueError("it describes images that the target lacks")
            if not members and any(images[name].changed for name in held):
                raise ValueError("nothing says which image is which")
            attrs[XML], removed = updated_xml(attrs[XML], [images[name] for name in members])
            what = removed and f"the {' and '.join(removed)} elements of {XML}: the images changed"
        except ValueError as error:
            del attrs[XML]
            what = f"{XML}: {error}"
        if what:
            warnings.warn(f"leaving out {what}", stacklevel=2)
    if set(members) != set(held) and (members or holder not in groups):
        ordered = dict.fromkeys([*[name for name in members if name in held], *held])
        paths = [name.removeprefix(prefix) for name in ordered]
        attrs = with_ome(attrs, holder, {"series": paths} if paths else {})
    if attrs or holder in groups:
        groups[holder] = attrs
    if not held:
        groups[path] = with_ome(groups[path], path, {})
