"""Read the `compressor` and `checksum` options, and find what carries over from the sources."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from draster._api.storing.by_name import by_name, data_arrays
from draster._expr.nodes import Expr
from draster._expr.tree import sources
from draster._formats.foreign import codec_config
from draster._storage import chains
from draster._storage.chains import BLOSC_SHUFFLES, FILTERS, Chain, Compressor
from draster._storage.codecs import CHECKSUMS, Codecs
from draster._storage.converted import ConvertedSource
from draster._storage.decompress import COMPRESSORS
from draster._storage.joined import JoinedSource
from draster._storage.sink import ArraySpec
from draster._storage.source import Source

_LEVELS = {"zstd": range(-(2**17), 23), "blosc": range(10), "gzip": range(10), "none": range(0)}
_INSIDE_BLOSC = ("zstd", "lz4", "lz4hc", "blosclz", "zlib")


def with_codecs(
    specs: Mapping[str, ArraySpec], exprs: Mapping[str, Expr], compressor: Any, checksum: Any
) -> dict[str, ArraySpec]:
    """Return the specs with the codecs asked for, and with only those filters that stay true."""
    names = list(specs)
    if _is_codec_document(compressor, names):
        compressor = [compressor]
    if isinstance(compressor, Mapping):
        compressor = {key: _compressor(value) for key, value in compressor.items()}
    else:
        compressor = _compressor(compressor)
    asked = by_name(compressor, names, names, "compressor")
    checked = by_name(checksum, names, names, "checksum")
    if bad := [value for value in checked.values() if value not in (True, False)]:
        raise TypeError(f"checksum must be True or False, not {bad[0]!r}")

    found = dict(specs)
    for name, spec in specs.items():
        if spec.metadata.compressor is None and name not in asked and name not in checked:
            continue
        metadata, stored = spec.metadata, _unchanged_sources(exprs[name])
        if metadata.compressor and not _filters_hold(spec, stored):
            metadata = dataclasses.replace(
                metadata, compressor=Codecs(chains.unfiltered(metadata.compressor.configs))
            )
        filters = chains.among(asked.get(name, Compressor()).configs, FILTERS)
        if chains.filtered_dtype(filters, spec.dtype) is None:
            raise ValueError(
                f"the filter {filters[0]['id']} does not suit {name or 'the array'}, which is "
                f"{spec.dtype}; give compressor a dict by name"
            )
        found[name] = dataclasses.replace(
            spec,
            metadata=metadata,
            compressor=asked.get(name),
            checksum=bool(checked[name]) if name in checked else None,
            same_chunks=bool(stored) and all(s.metadata.chunks == spec.chunks for s in stored),
        )
    same = {name for name, spec in found.items() if spec.same_chunks}
    if same and len(same) < len(found) and same.isdisjoint(data_arrays(exprs, {})):
        # Coordinates alone are not worth codecs that some readers lack.
        found |= {name: dataclasses.replace(found[name], same_chunks=False) for name in same}
    return found


def _members(source: Source) -> Iterator[Source]:
    if isinstance(source, JoinedSource):
        for member in source.members:
            yield from _members(member)
    else:
        yield source


def _unchanged_sources(expr: Expr) -> list[Source]:
    """Return the sources, if all the values come straight out of the result's own codecs."""
    if (codecs := expr.metadata.compressor) is None:
        return []
    stored = [member for source in sources(expr) for member in _members(source)]
    if any(isinstance(source, ConvertedSource) for source in stored):
        return []
    return stored if all(source.metadata.compressor == codecs for source in stored) else []


def _filters_hold(spec: ArraySpec, stored: list[Source]) -> bool:
    """Tell whether the carried filters would give back every value of the result."""
    metadata = spec.metadata
    assert metadata.compressor
    filters = chains.among(metadata.compressor.configs, FILTERS)
    if metadata.encoding.get("stated_codecs") or all(map(chains.is_lossless, filters)):
        return True
    fills = {source.metadata.fill_value or 0 for source in stored}
    return bool(stored) and chains.can_repeat(filters, fills, spec.dtype)


def _is_codec_document(value: Any, names: list[str]) -> bool:
    """Tell a codec that is written as a dict from a dict by array name."""
    if not isinstance(value, Mapping):
        return False
    return any(isinstance(value.get(key), str) and key not in names for key in ("id", "name"))


def _compressor(value: Any) -> Compressor | None:
    """Read one value of the option. Raise `ValueError` or `TypeError` if it is not understood."""
    if value is None or isinstance(value, str):
        return None if value is None else _from_text(value)
    chain = chain_of(value)
    for config in chain:
        name = config["id"]
        if name in FILTERS and not chains.is_lossless(config):
            raise ValueError(f"the codec {name} changes values; use keepbits or a cast for that")
        if name not in (*FILTERS, "shuffle", *COMPRESSORS, *CHECKSUMS):
            raise ValueError(f"the codec {name} cannot be written; use zstd, blosc or gzip")
    Codecs(chain).check()
    if chain[: len(filters := chains.among(chain, FILTERS))] != filters:
        raise ValueError(f"the filter {filters[0]['id']} must come before the other codecs")
    return Compressor(chain)


def _from_text(text: str) -> Compressor:
    name, *words = re.split(r"\s*:\s*", text.strip().lower())
    if name not in _LEVELS:
        hint = f'; Blosc has it, as "blosc:{name}"' if name in _INSIDE_BLOSC else ""
        raise ValueError(f"compressor must be one of {', '.join(_LEVELS)}, not {name!r}{hint}")
    shuffles = {"blosc": BLOSC_SHUFFLES, "none": ()}.get(name, BLOSC_SHUFFLES[:2])
    inner, levels = _INSIDE_BLOSC if name == "blosc" else (), _LEVELS[name]
    settings: dict[str, Any] = {}
    for word in words:
        value: Any
        if re.fullmatch(r"[-+]?\d+", word) and int(word) in levels:
            key, value = "clevel" if name == "blosc" else "level", int(word)
        elif word in shuffles:
            key, value = "shuffle", shuffles.index(word)
        elif word in inner:
            key, value = "cname", word
        else:
            known = [f"a level up to {levels[-1]}", *inner, *shuffles] if levels else ["nothing"]
            raise ValueError(
                f"the compressor {name} has no setting {word!r}; it takes {', '.join(known)}"
            )
        if settings.setdefault(key, value) != value:
            raise ValueError(f"the compressor {text!r} has two settings of one kind")
    if name == "none":
        return Compressor()
    shuffle = settings.get("shuffle") if name == "blosc" else settings.pop("shuffle", None)
    first = (chains.SHUFFLE,) if shuffle and name != "blosc" else ()
    return Compressor((*first, {"id": name, **settings}), shuffle_open=shuffle is None)


def chain_of(codecs: Any) -> Chain:
    """Spell zarr-python's or numcodecs' codecs, one or several, as numcodecs does."""
    configs = map(codec_config, codecs if isinstance(codecs, list | tuple) else [codecs])
    return chains.without(configs, ["bytes", "vlen-utf8"])
