"""Take chains of codecs apart, and choose the one that a new array is to have in any format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from draster._storage.codecs import CHECKSUMS, Codecs
from draster._storage.decompress import COMPRESSORS, Config

Chain = tuple[Config, ...]

FILTERS = ("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize")
BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
DEFAULT_SETTINGS: Mapping[str, Mapping[str, Any]] = {
    "zstd": {"level": 0, "checksum": False},
    "blosc": {"cname": "zstd", "clevel": 5, "shuffle": 1, "blocksize": 0},
    "gzip": {"level": 5},
}
SHUFFLE: Config = {"id": "shuffle"}  # its item size is filled in for each array
_WRITABLE = (*FILTERS, "shuffle", *COMPRESSORS, *CHECKSUMS)


@dataclass(frozen=True)
class Compressor:
    """The codecs that a user has asked for. The format fills in the settings that they lack."""

    configs: Chain = ()
    shuffle_open: bool = False  # the format may add a shuffle

    @property
    def bare_name(self) -> str | None:
        """Return the compressor's name, if that is all that was said."""
        bare = self.shuffle_open and self.configs and len(self.configs[0]) == 1
        return self.configs[0]["id"] if bare else None


def among(chain: Iterable[Config], names: Iterable[str]) -> Chain:
    return tuple([config for config in chain if config["id"] in names])


def without(chain: Iterable[Config], names: Iterable[str]) -> Chain:
    return tuple([config for config in chain if config["id"] not in names])


def compressor_in(chain: Chain) -> Config | None:
    return next(reversed(among(chain, COMPRESSORS)), None)


def is_checked(chain: Chain) -> bool:
    return any(config["id"] in CHECKSUMS or config.get("checksum") for config in chain)


def writable(chain: Chain, dtype: np.dtype[Any], fallback: Chain) -> Chain:
    """Return the codecs that we can write for `dtype`.

    If that loses whatever made the chunks small, `fallback` takes its place.
    """
    chain = without(chain, ["vlen-utf8"])
    kept = among(chain, _WRITABLE)
    filters = among(chain, FILTERS)
    if chain[: len(filters)] != filters or filtered_dtype(filters, dtype) is None:
        kept = without(kept, FILTERS)
    if len(kept) == len(chain) or compressor_in(kept):
        return kept
    return (*without(kept, ["shuffle", *CHECKSUMS]), *fallback, *among(kept, CHECKSUMS))


def filtered_dtype(filters: Chain, dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return the dtype that filters make of `dtype`, or None if they are meant for another."""
    for config in filters:
        taken = np.dtype(config.get("decode_dtype") or config.get("dtype") or dtype)
        kinds = {"packbits": "b", "bitround": "f", "quantize": "f"}.get(config["id"], "iuf")
        if taken != dtype or not dtype.isnative or dtype.kind not in kinds:
            return None
        made = config.get("encode_dtype") or config.get("astype")
        dtype = np.dtype("u1" if config["id"] == "packbits" else made or dtype)
    return dtype


def is_lossless(config: Config) -> bool:
    """Tell whether a filter gives back any values of the dtype that it is meant for."""
    if config["id"] != "delta":
        return config["id"] == "packbits"
    dtype = np.dtype(config.get("dtype"))
    return dtype.kind in "iu" and np.dtype(config.get("astype") or dtype) == dtype


def _is_repeatable(config: Config) -> bool:
    """Tell whether a filter gives back the values that have been through it before."""
    if config["id"] not in ("bitround", "packbits") and not config.keys() & {
        "dtype",
        "decode_dtype",
    }:
        return False  # only zarr-python knows what it would be
    if config["id"] == "fixedscaleoffset":
        dtype, packed = np.dtype(config["dtype"]), np.dtype(config.get("astype") or "f8")
        if dtype.kind != "f" or packed.kind not in "iu":
            return False
        steps = abs(config["offset"] * config["scale"]) + 2.0 ** (8 * packed.itemsize)
        return bool(8 * steps * float(np.finfo(dtype).eps) < 1)
    return config["id"] != "delta" or is_lossless(config)


def can_repeat(filters: Chain, fills: Iterable[Any], dtype: np.dtype[Any]) -> bool:
    """Tell whether filters give back the values of an array that is stored with them.

    Its missing chunks hold one of `fills`, which have not been through the filters.
    """
    if filtered_dtype(filters, dtype) is None or not all(map(_is_repeatable, filters)):
        return False
    values, codecs = np.array(list(fills), dtype), Codecs(filters)
    with np.errstate(all="ignore"):
        back = codecs.decode(codecs.encode(values), np.empty_like(values))
    return back.tobytes() == values.tobytes()


def unfiltered(chain: Chain) -> Chain:
    """Put a codec that no format has in the filters' place, so that each finds its nearest."""
    return ({"id": "lost filters"}, *without(chain, FILTERS))


def with_checksum(chain: Chain, wanted: bool | None, name: str) -> Chain:
    """End the chain with the checksum `name`, or take every checksum out. None changes nothing."""
    if wanted is None or (wanted and among(chain, [name])):
        return chain
    if wanted:
        return (*without(chain, CHECKSUMS), {"id": name})
    return tuple(
        [{**c, "checksum": False} if c.get("checksum") else c for c in without(chain, CHECKSUMS)]
    )


def spelled(chain: Chain) -> str:
    """Name the codecs for people, each as the `compressor` option would."""

    def spell(config: Config) -> str:
        words = [config["id"], *(config.get(key) for key in ("cname", "clevel", "level"))]
        if config["id"] == "blosc" and config.get("shuffle") in (0, 1, 2):
            words.append(BLOSC_SHUFFLES[config["shuffle"]])
        return ":".join([str(word) for word in words if word is not None])

    return " + ".join(map(spell, chain)) or "none"
