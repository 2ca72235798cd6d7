"""Fields in file names, such as "z{z}_t{t}.tif", each of which becomes an axis."""

from __future__ import annotations

import errno
import itertools
import math
import re
import warnings
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from draster._api.datasets.order import natural_order
from draster._io.folder import public_location

FIELD = re.compile(r"\{([A-Za-z_]\w*)(?::(s|\d*d))?\}")
_TOKEN = re.compile(rf"({FIELD.pattern}|\*\*/|\*|\?|\[!?\]?[^]/]*\])")
_NUMBER = r"-?\d+(?:\.\d+)?"
_WILDCARDS = {"**/": "(?:.*/)?", "*": "[^/]*", "?": "[^/]"}
_LAST = ("t", "c", "z")
_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(\d\d)*")


class Fields(NamedTuple):
    """What the names of some files say."""

    paths: list[str]  # in the order of their fields
    values: dict[str, list[Any]]  # each field's numbers or words, in order
    places: dict[str, dict[str, int]]  # for each field, each file's position by its label

    def coordinate(self, name: str) -> np.ndarray:
        values = self.values[name]
        if isinstance(values[0], str):
            return np.array(values)
        whole = all(value == int(value) and abs(value) < 2**63 for value in values)
        return np.array(values, np.int64 if whole else np.float64)


def as_glob(pattern: str) -> str:
    return re.sub(f"(?:\\*?{FIELD.pattern})+\\*?", "*", pattern)


def read_fields(root: str, pattern: str, paths: Sequence[str]) -> Fields | None:
    """Read the fields of the `paths` that are `root` and then `pattern`, if there are any.

    Raises `FileNotFoundError`, with the name that was expected, if a file is missing.
    """
    tokens = [match.groups() for match in FIELD.finditer(pattern)]
    formats = dict.fromkeys(name for name, _ in tokens) | {n: how for n, how in tokens if how}
    names = sorted(formats, key=lambda name: _LAST.index(name) if name in _LAST else -1)
    relative = {path: path[len(root) :] for path in paths}

    def matched(words: Sequence[str]) -> dict[str, dict[str, str]]:
        parse = _parser(pattern, words)
        return {path: found for path, rest in relative.items() if (found := parse(rest))}

    # A field is a number if it can be: z{z}.tif does not mean zmax.tif beside z1.tif.
    stated = [name for name in names if formats[name] == "s"]
    free = [name for name in names if not formats[name]]
    tries = (
        [*stated, *more] for n in range(len(free) + 1) for more in itertools.combinations(free, n)
    )
    words, found = next(((words, found) for words in tries if (found := matched(words))), ([], {}))
    if not found:
        return None
    if len(found) < len(paths) and (others := matched([*stated, *free]).keys() - found.keys()):
        warnings.warn(
            f"leaving out {len(others)} file{'s' * (len(others) > 1)} with a word where the others "
            f"have a number, such as {public_location(min(others))}; a field written as "
            f"{{{free[-1]}:s}} takes both",
            stacklevel=2,
        )

    spellings: dict[str, dict[Any, str]] = {}
    positions: dict[str, dict[str, int]] = {}
    for name in names:
        texts = dict.fromkeys(fields[name] for fields in found.values())
        value_of = {text: text if name in words else Decimal(text) for text in texts}
        spellings[name] = {value_of[text]: text for text in _sorted(value_of, name in words)}
        ranks = {value: rank for rank, value in enumerate(spellings[name])}
        positions[name] = {text: ranks[value] for text, value in value_of.items()}
    cells = {path: tuple([positions[n][found[path][n]] for n in names]) for path in found}
    _check_complete(root, pattern, spellings, set(cells.values()))
    ordered = sorted(found, key=cells.__getitem__)
    labels = {path: public_location(path) for path in ordered}
    return Fields(
        ordered,
        {name: list(spellings[name]) for name in names},
        {name: {labels[p]: cells[p][axis] for p in ordered} for axis, name in enumerate(names)},
    )


def _sorted(value_of: dict[str, Any], are_words: bool) -> list[str]:
    if not are_words:
        return sorted(value_of, key=value_of.__getitem__)
    return natural_order(value_of)[0]


def _parser(pattern: str, words: Sequence[str]) -> Callable[[str], dict[str, str] | None]:
    """Return a function that gives a name's fields. Those not among `words` are numbers."""
    stem, dot, suffix = pattern.rpartition(".")
    if not (dot and suffix.isalnum()):
        stem, suffix = pattern, ""
    regex, names, end = "", [], 0
    for match in _TOKEN.finditer(stem):
        token, name, how = match.groups()
        regex += re.escape(stem[end : match.start()])
        end = match.end()
        if name:
            names.append(name)
            digits = rf"\d{{{int(how[:-1])},}}?" if how and how[:-1] else _NUMBER
            regex += f"({'[^/]+' if name in words else digits})"
        else:  # the glob has checked which characters a set allows
            regex += _WILDCARDS.get(token, "[^/]") + "?" * (token == "*")
    compiled = re.compile(regex + re.escape(stem[end:]) + (suffix and rf"\.(?i:{suffix})"))

    def parse(path: str) -> dict[str, str] | None:
        if not (match := compiled.fullmatch(path)):
            return None
        fields: dict[str, str] = {}
        for name, text in zip(names, match.groups(), strict=True):
            known = fields.setdefault(name, text)
            if known != text and (name in words or Decimal(known) != Decimal(text)):
                return None
        return fields

    return parse


def _check_complete(
    root: str, pattern: str, spellings: dict[str, dict[Any, str]], cells: set[tuple[int, ...]]
) -> None:
    texts = {name: list(spelled.values()) for name, spelled in spellings.items()}

    def missing(fields: dict[str, str], note: str) -> FileNotFoundError:
        expected = root + FIELD.sub(lambda match: fields[match[1]], pattern)
        return FileNotFoundError(errno.ENOENT, f"No such file, {note}", public_location(expected))

    if lacking := math.prod(map(len, texts.values())) - len(cells):
        every = itertools.product(*(range(len(found)) for found in texts.values()))
        cell = next(cell for cell in every if cell not in cells)
        fields = {name: texts[name][rank] for name, rank in zip(texts, cell, strict=True)}
        grid = " x ".join(f"{len(found)} {name}" for name, found in texts.items())
        raise missing(fields, f"of which {grid} lack {lacking:,}")
    for name, spelled in spellings.items():
        if (gap := _first_gap(name, spelled)) is not None:
            fields = {other: found[0] for other, found in texts.items()} | {name: gap}
            note = f"which leaves a gap in {name}; to take those there are, write {{{name}:s}}"
            raise missing(fields, note)


def _first_gap(name: str, spelled: dict[Any, str]) -> str | None:
    """Spell the first number that a counter skips, or an otherwise evenly spaced t or z."""
    values, texts = list(spelled), list(spelled.values())
    if len(values) < 2 or isinstance(values[0], str) or all(map(_DATE.fullmatch, texts)):
        return None
    steps = [b - a for a, b in itertools.pairwise(values)]
    step = min(steps)
    even = name in ("t", "z") and 2 * steps.count(step) >= len(steps)
    if not (step == 1 or even) or any(other % step for other in steps):
        return None
    before = next((n for n, other in enumerate(steps) if other != step), None)
    if before is None:
        return None
    padded = [len(text) for text in texts if re.match(r"-?0\d", text)]
    return f"{values[before] + step:0{padded[0]}f}" if padded else f"{values[before] + step:f}"
