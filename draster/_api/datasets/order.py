"""The order of numbered files: 2 before 10, -1 before 0, and 0.25 before 0.5."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

# A hyphen straight after a digit, as in a date, is never a sign.
_NUMBER = re.compile(r"((?:(?<!\d)-?[-+\u2212])?\d+(?:\.\d+)*(?:[eE][-+]?\d{1,3}(?!\d))?)")
# After these words, unlike "img", a hyphen may well be a sign.
_QUANTITY = re.compile(
    r"(?<![a-z])([txyz]|lat|lon|alt|depth|height|level|pos|offset|angle|tilt|temp|lag)$"
)


class _Reading(NamedTuple):
    numeric: bool  # as signed decimal numbers, and not as runs of digits
    certain: bool
    start: int = 0  # how many hyphens at the start of each number are only separators


def template(path: str) -> tuple[str, ...]:
    """Return the text around the numbers in `path`, in lower case."""
    return tuple(_NUMBER.split(path.lower())[::2])


def natural_order(paths: Iterable[str]) -> tuple[list[str], str | None]:
    """Sort `paths`, and say which order was taken if their numbers can be read in two ways."""
    paths = sorted(paths)
    pieces = [_NUMBER.split(path) for path in paths]  # text and numbers by turns
    if (counters := _counters(pieces)) is not None:
        return [path for *_, path in sorted(zip(*counters, paths, strict=True))], None

    from natsort import natsorted, ns

    templates = list(map(template, paths))
    # Numbers are compared with those that follow the same text in other names.
    places: dict[tuple[str, ...], list[int]] = {}
    for row, texts in enumerate(templates):
        for count in range(1, len(texts)):
            places.setdefault(texts[:count], []).append(row)

    def order(chosen: Iterable[tuple[str, ...]]) -> list[str]:
        """Sort with the numbers at these places replaced by their ranks."""
        names = [list(parts) for parts in pieces]
        for place in chosen:
            start = readings[place].start
            values = [Decimal(number[start:]) for number in numbers[place]]
            ranks = {value: str(rank) for rank, value in enumerate(sorted(set(values)))}
            for row, value in zip(places[place], values, strict=True):
                names[row][2 * len(place) - 1] = "-" * start + ranks[value]
        keys = dict(zip(paths, map("".join, names), strict=True))
        return natsorted(paths, key=keys.__getitem__, alg=ns.PATH | ns.IGNORECASE)

    numbers = {
        place: [pieces[row][2 * len(place) - 1].replace("\u2212", "-").lower() for row in rows]
        for place, rows in places.items()
    }
    readings = {
        place: _read(set(numbers[place]), place[-1], len({templates[row] for row in rows}) == 1)
        for place, rows in places.items()
    }
    numeric = {place for place, reading in readings.items() if reading.numeric}
    taken = order(numeric)
    for place, reading in readings.items():
        if not reading.certain and order(numeric ^ {place}) != taken:
            found = dict(zip((paths[row] for row in places[place]), numbers[place], strict=True))
            return taken, _note([found[path] for path in taken if path in found], reading.numeric)
    return taken, None


def _counters(pieces: list[list[str]]) -> list[list[int]] | None:
    """Return the numbers that vary, if names differ in plain digits alone, as most do."""
    if len(set(map(len, pieces))) != 1:
        return None
    varying = [column for column in zip(*pieces, strict=True) if len(set(column)) > 1]
    plain = all(all(map(str.isdecimal, column)) for column in varying)
    return [list(map(int, column)) for column in varying] if plain else None


def _note(numbers: Sequence[str], numeric: bool) -> str:
    shown = list(dict.fromkeys(numbers))
    if len(shown) > 12:
        shown[9:-2] = ["..."]
    how = "as signed or decimal numbers" if numeric else "as whole numbers between separators"
    return (
        f"the numbers in the file names can be read in two ways; taking them {how}, in the order "
        f"{', '.join(shown)}. For another order, list the files"
    )


def _read(numbers: set[str], before: str, alike: bool) -> _Reading:
    """Decide how to read `numbers`, which follow `before`, in names otherwise `alike` or not."""
    apart = not before[-1:].isalnum()  # as in "z_-1"
    hashed = not (apart or alike)  # hashes and the like hold every pattern by chance
    if hashed or len(numbers) < 2 or any(number.count(".") > 1 for number in numbers):
        return _Reading(False, True)
    doubled = any(number.startswith(("--", "-+")) for number in numbers)  # as in "z--1"
    if not doubled and (signs := _read_signs(numbers, before, apart)):
        return signs
    if all(number[0] == "-" for number in numbers):
        rest = _read({number[1:] for number in numbers}, before + "-", alike)
        return rest._replace(start=rest.start + 1)
    if doubled:
        return _Reading(False, True)
    if any("e" in number for number in numbers):
        if any(re.search(r"e[-+]|\..*e", number) for number in numbers):
            return _Reading(alike, True)
        return _Reading(False, not (apart and alike))
    if any(number[0] == "+" for number in numbers):
        return _Reading(True, True)
    return _read_points(numbers, before)


def _read_signs(numbers: set[str], before: str, apart: bool) -> _Reading | None:
    """Decide whether hyphens are signs. Return None if there are none, or they are separators."""
    negative = {number[1:] for number in numbers if number[0] == "-"}
    others = {number for number in numbers if number[0] != "-"}
    if not negative:
        return None
    if others:
        mirrored = any(n[0] == "+" or n in negative or not Decimal(n) for n in others)
        return _Reading(True, apart or mirrored)
    counted = any(re.fullmatch(r"0\d*", number) for number in negative)  # "-0" or "-001"
    if apart and not before.endswith("-"):
        return _Reading(not counted, any("." in number for number in negative))
    if not counted and _QUANTITY.search(before):
        return _Reading(False, False)
    return None


def _read_points(numbers: set[str], before: str) -> _Reading:
    """Decide whether "1.25" is a decimal, which comes before 1.5, or a version."""
    fractions = [number.partition(".")[2] for number in numbers if "." in number]
    if not fractions:
        return _Reading(False, True)
    shortest = min(map(len, fractions))
    longer = [fraction for fraction in fractions if len(fraction) > shortest]
    if not longer or any(fraction[0] == "0" for fraction in longer):
        return _Reading(True, True)
    if any(fraction[-1] == "0" for fraction in longer) or before.endswith(("v", "version")):
        return _Reading(False, False)  # a decimal would be written 1.1, not 1.10
    values = sorted(map(Decimal, numbers))
    if len(values) > 2 and len({b - a for a, b in itertools.pairwise(values)}) == 1:
        return _Reading(True, True)
    likely = values[0] < 1 or all(fraction[-1] == "5" or len(fraction) > 2 for fraction in longer)
    return _Reading(likely, False)
