"""Shapes, selections and NAME=VALUE lists, as people type them."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click
import numpy as np


def parse_extents(text: str) -> tuple[int, ...]:
    """Parse "512,32,32", "512x32x32", "(512, 32, 32)" and "512 32 32"."""
    words = re.split(r"\s*[,xX\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip(" ()[]").rstrip(", "))
    try:
        return tuple(map(int, words))
    except ValueError:
        raise ValueError(f"{text!r} is not a list of whole numbers, such as 512,32,32") from None


def parse_axis(text: str) -> int | str:
    """Parse an axis's number, or a dimension's name."""
    return int(text) if re.fullmatch(r"\s*[-+]?\d+\s*", text) else text.strip()


def _pairs(text: str) -> dict[str, str]:
    """Parse "a=1,b=2", "a = 1; b = 2" and "a=1 b=2"."""
    parts = re.split(r"[,;]|(?<=[\d:])\s+(?=\w+\s*=)", text.strip(" {}"))
    pairs: dict[str, str] = {}
    for part in filter(str.strip, parts):
        name, _, value = map(str.strip, part.partition("="))
        if not (name and value):
            raise ValueError(f"{part.strip()!r} is not of the form NAME=VALUE")
        if name in pairs:
            raise ValueError(f"{name!r} is given twice")
        pairs[name] = value
    return pairs


def parse_sizes(text: str) -> dict[str, int]:
    pairs = _pairs(text)
    try:
        return {name: int(value) for name, value in pairs.items()}
    except ValueError:
        raise ValueError(f"{text!r} must give whole numbers, such as z=40") from None


def parse_chunks(text: str) -> Any:
    if "=" in text:
        return {parse_axis(name): length for name, length in parse_sizes(text).items()}
    return None if text.strip().lower() == "auto" else parse_extents(text)


def parse_shards(text: str) -> Any:
    """Parse a shape like that of chunks, or for a checkpoint the size of each file."""
    is_size = re.fullmatch(r"\s*[\d.]+\s*([kmgt]i?b?|b)\s*", text, re.IGNORECASE)
    return text if is_size else parse_chunks(text)


def parse_by_name(text: str) -> dict[str | None, str]:
    """Reads "12", "t=12" and "t=8, u,v=6". The value with no name has the key None."""
    text = re.sub(r"\s*([=:])\s*", r"\1", text.strip(" {}"))
    values: dict[str | None, str] = {}
    # A list of values is cut after each one, since the names before it may hold commas or spaces.
    while text := text.lstrip(",; "):
        found = re.match(r"(?:([^=]+)=)?([^=,; ]+)(?=$|[,; ])", text)
        if not found:
            raise ValueError(f"{text!r} is not of the form VALUE or NAME=VALUE")
        if (name := found[1]) in values:
            raise ValueError(f"{name!r} is given twice" if name else "it is given twice")
        values[name], text = found[2], text[found.end() :]
    if not values:
        raise ValueError("it needs a value")
    return values


def parse_lengths(text: str) -> dict[str | None, str]:
    """Parse "z=2um,x=0.4um", with or without a space before each unit."""
    if "=" not in text:
        raise ValueError("it must name each axis, as in z=2um,y=0.4um,x=0.4um")
    return parse_by_name(re.sub(r"(?<=[\d.])\s+(?=[^\W\d]+\s*(?:[,;]|$|\s\w+\s*=))", "", text))


def parse_keepbits(text: str) -> dict[str | None, int]:
    values = parse_by_name(text)
    try:
        return {name: int(value) for name, value in values.items()}
    except ValueError:
        raise ValueError(f"{text!r} must give whole numbers, such as 12 or t2m=12") from None


def parse_dtypes(text: str) -> dict[str | None, np.dtype[Any]]:
    import ml_dtypes  # noqa: F401  (tells NumPy of bfloat16 and the float8 types)

    def parse(word: str) -> np.dtype[Any]:
        name = word.lower().removeprefix("torch.").removeprefix("np.")
        for spelling in (word, re.sub(r"^(?:(b)f|fp)(?=\d)", r"\1float", name)):
            with contextlib.suppress(TypeError, ValueError, SyntaxError):
                return np.dtype(spelling)
        raise ValueError(f"{word!r} is not a dtype, such as float32, int16 or bfloat16")

    return {name: parse(value) for name, value in parse_by_name(text).items()}


def parse_storage_options(text: str) -> dict[str, Any]:
    """Parse a JSON object. The `ValueError` leaves the text out, as it may hold a secret."""
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ValueError("""it must be a JSON object in quotes, such as '{"anon": true}'""")
    return options


def _index(text: str) -> Any:
    if text.strip() in ("...", "…"):
        return ...
    try:
        if ":" not in text:
            return int(text)
        return slice(*[int(part) if part.strip() else None for part in text.split(":")])
    except (ValueError, TypeError):
        raise ValueError(
            f"{text.strip()!r} is no position or slice of positions, such as 3, 0:100 or ::2; "
            "--sel takes dates and other labels"
        ) from None


def parse_selection(text: str) -> Any:
    if "=" in text:
        return {parse_axis(name): _index(value) for name, value in _pairs(text).items()}
    return tuple(map(_index, text.strip(" []").rstrip(", ").split(",")))


def parse_region(text: str) -> Any:
    """Parse "auto", a selection, or both, as in "time=auto,lat=0:10"."""
    if "=" in text:
        pairs = _pairs(text).items()
        return {parse_axis(k): v.lower() if v.lower() == "auto" else _index(v) for k, v in pairs}
    return "auto" if text.strip().lower() == "auto" else parse_selection(text)


def parse_labels(text: str) -> dict[str, list[str]]:
    """Parse "time=2021-02:2021-03,level=500,850". Only the coordinate can tell what they mean."""
    labels: dict[str, list[str]] = {}
    for part in filter(str.strip, re.split(r"[,;]|(?<=[^\s=,;])\s+(?=\w+\s*=)", text.strip(" {}"))):
        name, named, value = map(str.strip, part.rpartition("="))
        if not value or not (name if named else labels):
            raise ValueError(f"{part.strip()!r} is not of the form NAME=VALUE or NAME=FROM:TO")
        if name in labels:
            raise ValueError(f"{name!r} is given twice")
        labels.setdefault(name or list(labels)[-1], []).append(value)
    if not labels:
        raise ValueError("it needs a value, such as time=2021-02:2021-03")
    return labels


def parse_concat(text: str) -> list[int | str] | dict[str, int | str]:
    """Parse "time", "member,time", or for the arrays that a glob matches "*o_proj*=1"."""
    if "=" not in text:
        return list(map(parse_axis, text.split(",")))
    try:
        return {
            name or "*": axis if ":" in axis else int(axis)  # as in 0:3+1+1, for a fused array
            for name, axis in parse_by_name(text).items()
        }
    except ValueError:
        raise ValueError(f"{text!r} is not of the form GLOB=AXIS, such as '*o_proj*=1'") from None


def parse_renaming(text: str) -> dict[str, str]:
    old, _, new = map(str.strip, text.partition("="))
    if not (old and new) or "=" in new:
        raise ValueError(f"{text!r} is not of the form OLD=NEW, such as 'module.*=*'")
    return {old: new}


def merged_concat(context: click.Context, option: click.Parameter, values: Sequence[Any]) -> Any:
    """Return one axis, a tuple of several, or a mapping from globs to axes."""
    if any(isinstance(value, dict) for value in values):
        if not all(isinstance(value, dict) for value in values):
            raise click.BadParameter("give every axis as GLOB=AXIS, or none; '*=0' matches all")
        return _merged(context, option, values)
    axes = tuple(axis for value in values for axis in value)
    return axes if len(axes) > 1 else next(iter(axes), None)


def _merged(context: click.Context, option: click.Parameter, values: Sequence[Any]) -> Any:
    """Merge the NAME=VALUE pairs of a repeated option, of which click would keep only the last."""
    if len(values) < 2:
        return values[0] if values else None
    if not all(isinstance(value, dict) for value in values):
        raise click.BadParameter("it is given twice")
    for name, count in Counter(name for value in values for name in value).items():
        if count > 1:
            raise click.BadParameter(f"{'it' if name is None else repr(name)} is given twice")
    return {name: entry for value in values for name, entry in value.items()}


merging_option = functools.partial(click.option, multiple=True, callback=_merged)
