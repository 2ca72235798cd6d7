"""The arguments and options that say what to open, shared by `copy` and `info`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from draster._api.datasets.order import natural_order, template
from draster._cli.parsing import merged_concat, parse_concat, parse_extents, parse_storage_options

Command = TypeVar("Command", bound=Callable[..., Any])


def source_options(command: Command) -> Command:
    options = [
        click.option(
            "--name",
            "names",
            multiple=True,
            metavar="VAR",
            help="Take only this array, with its coordinates. May be repeated or hold wildcards.",
        ),
        click.option(
            "--concat",
            type=parse_concat,
            multiple=True,
            callback=merged_concat,
            metavar="AXIS|DIM",
            help="Join the files along this axis, instead of stacking them on a new one. "
            "Repeat it for several dimensions, or give it by name: '*o_proj*=1'.",
        ),
        click.option("--dtype", metavar="TYPE", help="For raw binary files: uint16, '>f4', ..."),
        click.option(
            "--shape",
            type=parse_extents,
            metavar="N,N,...",
            help="For raw binary files: the shape of each. One extent may be -1.",
        ),
        click.option(
            "--offset",
            type=click.IntRange(min=0),
            default=0,
            metavar="BYTES",
            help="For raw binary files: the length of a header to skip.",
        ),
        click.option(
            "--storage-options",
            type=parse_storage_options,
            metavar="JSON",
            help="The endpoint and credentials for URLs.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def typed_sources(sources: Sequence[str]) -> str | list[str]:
    """The sources in the order typed, unless a shell has put numbered files in text order."""
    if len(sources) == 1:
        return sources[0]
    typed = list(sources)
    if len(set(map(template, typed))) > 1 or not in_shell_order(typed):
        return typed
    natural, note = natural_order(typed)
    if typed != natural and len(typed) == 2:  # any two may have been typed by hand
        natural, note = typed, "taking the two files as given, not in order of their numbers"
    elif typed != natural:
        note = note or "taking the files in order of their numbers, 2 before 10"
    if note:
        click.echo(f"Note: {note}.", err=True)
    return natural


def in_shell_order(paths: list[str]) -> bool:
    """Shells sort by code point or, in most locales, by letters and digits alone."""
    by_locale = sorted(paths, key=lambda path: re.sub(r"[\W_]", "", path).lower())
    return paths in (sorted(paths), by_locale)
