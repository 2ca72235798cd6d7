"""The Zarr 3 chains of codecs that we leave to zarr-python."""

from __future__ import annotations

import functools
import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from draster._formats.zarr.extensions import named, numcodecs_config
from draster._formats.zarr.inflating import COMPRESSORS, SLACK_BYTES, most_encoded_bytes


@dataclass(frozen=True)
class ForeignChain:
    """zarr-python runs it on an array of one chunk in memory."""

    document: Mapping[str, Any]  # of that array
    itemsize: int | None  # None for strings of varying length
    raw = False

    def _open(self, files: dict[str, Any], codecs: Any) -> Any:
        import zarr
        from zarr.buffer.cpu import Buffer

        import draster._formats.zarr.bounded  # noqa: F401  (registers its codec)

        files["zarr.json"] = json.dumps({**self.document, "codecs": codecs}).encode()
        files.update({key: Buffer.from_bytes(data) for key, data in files.items()})
        config: Any = {"write_empty_chunks": True}
        return zarr.open_array(zarr.storage.MemoryStore(files), zarr_format=3, config=config)

    @property
    def _key(self) -> str:
        return "c" + "/0" * len(self.document["shape"])

    @functools.cached_property
    def _decoding(self) -> tuple[Any, int | None]:
        if self.itemsize is None:
            return self.document["codecs"], None
        items = math.prod(self.document["shape"])
        return _bounded(self.document["codecs"], items, items * self.itemsize)

    def check(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that numcodecs' codecs are not in the specification
            try:
                self._open({}, self.document["codecs"])
            except KeyError as error:
                raise ValueError(f"the codec {error} is unknown") from None

    def encode(self, chunk: np.ndarray) -> memoryview | None:
        """Return None for a chunk that zarr-python leaves out, as it holds only the fill value."""
        files: dict[str, Any] = {}
        self._open(files, self.document["codecs"])[...] = chunk
        return memoryview(files[self._key].to_bytes()) if self._key in files else None

    def decode(self, data: Any, out: np.ndarray) -> None:
        out[...] = self._open({self._key: bytes(data)}, self._decoding[0])[...]

    def most_stored_bytes(self, items: int, itemsize: int) -> int | None:
        nbytes = self._decoding[1]
        return None if nbytes is None else nbytes + SLACK_BYTES

    def overhead_bytes(self, chunk_bytes: int, items: int, *, encoding: bool) -> int:
        return 8 * chunk_bytes


def _bounded(codecs: Any, items: int, nbytes: int) -> tuple[list[Any], int]:
    """Return the codecs with a limit on each compressor, and the most that they make of a chunk."""
    bounded = []
    for entry in codecs:
        name, settings = named(entry)
        if name == "sharding_indexed":
            inner_items = math.prod(settings["chunk_shape"])
            count = items // inner_items
            inner, inner_bytes = _bounded(settings["codecs"], inner_items, nbytes // count)
            entry = {"name": name, "configuration": {**settings, "codecs": inner}}
            nbytes = count * (inner_bytes + 16) + 4 * len(settings["index_codecs"])
        else:
            config = numcodecs_config(name, settings)
            if config["id"] in COMPRESSORS:
                limit = {
                    "id": config["id"],
                    "settings": config,
                    "limit_bytes": nbytes + SLACK_BYTES,
                }
                entry = {"name": "draster.bounded", "configuration": limit}
            nbytes = most_encoded_bytes(config, nbytes)
        bounded.append(entry)
    return bounded, nbytes
