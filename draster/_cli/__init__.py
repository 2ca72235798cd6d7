"""The `draster` command."""

from __future__ import annotations

import os
import signal
import sys
import traceback
import warnings
from typing import Any

import click

import draster
from draster._cli.copy import copy
from draster._cli.demo import demo
from draster._cli.info import info
from draster._cli.terminal import printable

# What bad input, a bad file or a full disk raises. Anything else is our fault, and shows in full.
_EXPECTED = (OSError, ValueError, TypeError, IndexError, ImportError, MemoryError)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except KeyboardInterrupt as error:
            _report("Interrupted.", error)
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            raise
        except _EXPECTED as error:
            if ctx.meta.get("traceback"):
                for line in "".join(traceback.format_exception(error)).splitlines():
                    click.echo(printable(line), err=True)
            _report(f"Error: {_describe(error)}", error)
            ctx.exit(1)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(printable(f"Warning: {message}"), err=True)


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return (
            f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error.strerror
        )
    return str(error) or type(error).__name__


def _report(message: str, error: BaseException) -> None:
    for line in (message, *getattr(error, "__notes__", ())):
        click.echo(printable(line), err=True)


def _with_traceback_flag(command: click.Command) -> click.Command:
    def remember(ctx: click.Context, _: click.Parameter, given: bool) -> None:
        ctx.meta["traceback"] = given

    settings: Any = {"is_flag": True, "is_eager": True, "expose_value": False, "callback": remember}
    return click.option("--traceback", help="Show the traceback of an error.", **settings)(command)


@click.group(
    cls=_Commands,
    commands=list(map(_with_traceback_flag, [copy, info, demo])),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(draster.__version__, prog_name="draster")
def commands() -> None:
    """Rearrange arrays of any size at the speed of a plain copy."""


def main() -> None:
    # A batch system ends a job by SIGTERM: stop as tidily as for Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    commands.main(sys.argv[1:], prog_name="draster")
