"""What travels with an array besides its values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from draster._regions.box import Shape

if TYPE_CHECKING:
    from draster._storage.codecs import Codecs


@dataclass(frozen=True)
class Metadata:
    """None stands for "the source does not say"."""

    # One entry an axis. These follow their axes through a rearrangement.
    dims: tuple[str | None, ...] | None = None
    chunks: Shape | None = None
    shards: Shape | None = None

    attrs: Mapping[str, Any] = field(default_factory=dict)
    fill_value: Any = None
    compressor: Codecs | None = None  # the whole chain, with codecs that we cannot run
    zarr_format: int | None = None
    # Facts that only the formats' own readers and writers interpret.
    encoding: Mapping[str, Any] = field(default_factory=dict)
    # Every file that was opened to make the array, read or not. No target may touch them.
    opened_files: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
