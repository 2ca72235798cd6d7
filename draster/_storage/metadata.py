"""What travels with an array besides its values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from draster._regions.box import Shape


@dataclass(frozen=True)
class Compressor:
    name: str  # "none", "zstd", "blosc", "gzip", or another numcodecs id
    settings: Mapping[str, Any] = field(default_factory=dict)  # as numcodecs spells them


@dataclass(frozen=True)
class Metadata:
    """None stands for "the source does not say"."""

    # One entry an axis. These follow their axes through a rearrangement.
    dims: tuple[str | None, ...] | None = None
    chunks: Shape | None = None
    shards: Shape | None = None

    attrs: Mapping[str, Any] = field(default_factory=dict)
    fill_value: Any = None
    compressor: Compressor | None = None
    zarr_format: int | None = None
    # Facts that only the formats' own readers and writers interpret.
    encoding: Mapping[str, Any] = field(default_factory=dict)
    # Every file that was opened to make the array, read or not. No target may touch them.
    opened_files: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
