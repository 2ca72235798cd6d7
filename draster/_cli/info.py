"""`draster info`: what is in a file, a store, or several as one."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from draster._api.datasets.files import Opened, read_files
from draster._api.datasets.picking import pick
from draster._api.lazy.array import Array
from draster._cli.sources import source_options, typed_sources
from draster._cli.terminal import printable
from draster._formats.json_values import json_value
from draster._sizes import format_size
from draster._storage.axis_attrs import attrs_with_axes
from draster._storage.chains import compressor_in
from draster._storage.metadata import Metadata

_SHOWN_CHARACTERS = 100
_Axis = int | str | None


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SRC...")
@source_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def info(
    sources: Sequence[str], names: Sequence[str], concat: _Axis, as_json: bool, **how: Any
) -> None:
    """Show the arrays in SRC, with their shapes, chunks and attributes.

    Several files are shown as `copy` would join them or, if they do not fit together, one by one.
    """
    opened = read_files(typed_sources(sources), **how)
    try:
        found = [_describe(opened, names, concat)]
    except (ValueError, TypeError) as error:
        if names or concat is not None:
            raise
        click.echo(printable(f"Note: {error}"), err=True)
        found = [_describe_file(Opened([file], False)) for file in opened.files]
    if as_json:
        click.echo(json.dumps(found[0] if len(found) == 1 else found, indent=2))
    else:
        click.echo("\n".join(printable(line) for one in found for line in _lines(one)))


def _describe(opened: Opened, names: Sequence[str], concat: _Axis) -> dict[str, Any]:
    data = pick(opened, names, concat)
    if isinstance(data, Array):
        return _heading(opened) | _array(data._expr, data._expr.metadata)
    arrays = {name: _array(array._expr, array._expr.metadata) for name, array in data.items()}
    return _heading(opened) | _group(arrays, data._group_attrs)


def _describe_file(opened: Opened) -> dict[str, Any]:
    """Describe one file, including the arrays that cannot be copied."""
    contents = opened.files[0].contents
    if "" in opened.names:
        return _describe(opened, (), None)
    arrays = {name: _array(source, source.metadata) for name, source in contents.arrays.items()}
    unreadable = {"unreadable": dict(contents.unreadable)} if contents.unreadable else {}
    return _heading(opened) | _group(arrays, contents.group_attrs) | unreadable


def _heading(opened: Opened) -> dict[str, Any]:
    first = opened.files[0]
    return {"source": first.label, "files": len(opened.files), "format": first.contents.format}


def _group(arrays: dict[str, Any], attrs: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {
        "nbytes": sum(array["nbytes"] for array in arrays.values()),
        "attrs": json_value(attrs.get("", {})),
        "groups": {path: json_value(found) for path, found in attrs.items() if path},
        "arrays": arrays,
    }


def _array(array: Any, metadata: Any) -> dict[str, Any]:
    return json_value(
        {
            "shape": array.shape,
            "dtype": str(array.dtype),
            "nbytes": math.prod(array.shape) * array.dtype.itemsize,
            "dims": metadata.dims,
            "chunks": metadata.chunks,
            "shards": metadata.shards,
            "compressor": _compressor_name(metadata),
            "fill_value": metadata.fill_value,
            "attrs": attrs_with_axes(metadata),
        }
    )


def _lines(found: dict[str, Any]) -> Iterator[str]:
    more = f" and {found['files'] - 1} more" if found["files"] > 1 else ""
    yield f"{found['source']}{more}: {found['format']}, {format_size(found['nbytes'])}"
    if "arrays" not in found:
        yield from _array_lines("", found)
        return
    for name, array in found["arrays"].items():
        yield from _array_lines(f"{name}: ", array)
    for name, reason in found.get("unreadable", {}).items():
        yield f"  {name}: cannot be read: {reason}"
    for path, attrs in {"": found["attrs"], **found["groups"]}.items():
        if attrs:
            yield f"  attributes of {path}:" if path else "  attributes:"
            yield from _attr_lines(attrs)


def _array_lines(title: str, array: dict[str, Any]) -> Iterator[str]:
    shape, dims = tuple(array["shape"]), array["dims"]
    facts = [f"{array['dtype']} {shape}"]
    if dims:
        facts.append(f"dims ({', '.join(dim or '?' for dim in dims)})")
    facts.append(format_size(array["nbytes"]))
    facts += [f"{key} {tuple(array[key])}" for key in ("chunks", "shards") if array[key]]
    if array["compressor"]:
        facts.append(f"compressor {array['compressor']}")
    if array["fill_value"] is not None and "_FillValue" not in array["attrs"]:
        facts.append(f"fill value {array['fill_value']}")
    yield f"  {title}{', '.join(facts)}"
    yield from _attr_lines(array["attrs"])


def _attr_lines(attrs: Mapping[str, Any]) -> Iterator[str]:
    for key, value in attrs.items():
        text = str(value)
        yield f"      {key} = {text[:_SHOWN_CHARACTERS]}{'...' * (len(text) > _SHOWN_CHARACTERS)}"


def _compressor_name(metadata: Metadata) -> str | None:
    config = compressor_in(metadata.compressor.configs) if metadata.compressor else None
    if metadata.zarr_format:
        return config["id"] if config else "none"
    name = config["id"] if config else None
    return "gzip" if name == "zlib" else name  # as h5py calls deflate
