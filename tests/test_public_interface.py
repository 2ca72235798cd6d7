"""Every public name, signature and flag is listed in public_interface.txt, and kept for good.

After adding one on purpose: python -m tests.test_public_interface > tests/public_interface.txt
"""

import dataclasses
import inspect
import types

import click

import draster as dr
import draster.formats
from draster._api.datasets.group import Group
from draster._cli import commands
from tests.support import ROOT

# What Python adds to a class, which differs between its versions and is no protocol of ours.
IMPLICIT = {"__replace__", "__annotate_func__", "__class_getitem__", "__setattr__", "__delattr__"}


def signature(function):
    """Names, kinds and defaults, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(label, kind, instance=None):
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.partition(".")[0] == "draster":
            found |= vars(base)
    if dataclasses.is_dataclass(kind):
        found |= dict.fromkeys(field.name for field in dataclasses.fields(kind))
    found |= getattr(instance, "__dict__", {})
    for name, member in sorted(found.items()):
        if isinstance(member, types.FunctionType) and name.startswith("__"):
            # Only draster calls the constructor of a class that takes one of its own objects.
            if name not in IMPLICIT and (name != "__init__" or kind in (dr.Region, dr.View)):
                yield f"{label}.{name}{signature(member)}"
        elif not name.startswith("_"):
            is_method = isinstance(member, types.FunctionType)
            yield f"{label}.{name}{signature(member) if is_method else ''}"


def names(module):
    for name in sorted(module.__all__):
        value, label = getattr(module, name), f"{module.__name__}.{name}"
        if isinstance(value, types.ModuleType):
            yield from names(value)
        elif isinstance(value, types.FunctionType):
            yield label + signature(value)
        else:
            yield label
            if isinstance(value, type):
                yield from members(label, value)


def flags(label, command):
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            yield f"{label} {parameter.metavar}"
        else:
            spellings = ", ".join([*parameter.opts, *parameter.secondary_opts])
            yield f"{label} {spellings}{'' if parameter.is_flag else ' VALUE'}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield f"{label} {name}"
        yield from flags(f"{label} {name}", subcommand)


def interface():
    from draster.scheduling.running.job import Report

    plan = dr.plan(dr.zeros(1), "never-written.zarr")
    return [
        *names(dr),
        *names(draster.formats),
        *members("info", type(dr.__array_namespace_info__())),
        *members("group", Group),
        *members("plan", type(plan), plan),
        *members("report", Report),
        *flags("$ draster", commands),
    ]


def test_the_interface_is_as_listed():
    assert interface() == (ROOT / "tests/public_interface.txt").read_text().splitlines()


def test_modules_show_no_other_names():
    for module in (dr, dr.fft, dr.linalg, dr.mnn, draster.formats):
        assert {name for name in dir(module) if not name.startswith("_")} <= set(module.__all__)


if __name__ == "__main__":
    print("\n".join(interface()))
