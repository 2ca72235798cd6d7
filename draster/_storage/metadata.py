"""What travels with an array besides its values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from draster._regions.box import Shape
from draster._storage.axes import BLANK, Axis, loss

if TYPE_CHECKING:
    from draster._storage.codecs import Codecs


@dataclass(frozen=True)
class Metadata:
    """None stands for "the source does not say"."""

    # One entry an axis. These follow their axes through a rearrangement.
    dims: tuple[str | None, ...] | None = None
    chunks: Shape | None = None
    shards: Shape | None = None
    axes: tuple[Axis, ...] | None = None  # without names; see `with_axes` and `named_axes`
    # What could not be kept true on the way here. Storing the array warns of it.
    dropped: tuple[str, ...] = ()

    attrs: Mapping[str, Any] = field(default_factory=dict)
    fill_value: Any = None
    compressor: Codecs | None = None  # the whole chain, with codecs that we cannot run
    zarr_format: int | None = None
    # Facts that only the formats' own readers and writers interpret.
    encoding: Mapping[str, Any] = field(default_factory=dict)
    # Every file that was opened to make the array, read or not. No target may touch them.
    opened_files: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def with_axes(self, axes: Sequence[Axis]) -> Metadata:
        """Set the axes, and with them the dimension names."""
        dims = tuple([axis.name for axis in axes])
        named = replace(self, dims=dims if any(dims) else None)
        return named.with_changed_axes([replace(axis, name=None) for axis in axes], ())

    def named_axes(self, ndim: int) -> tuple[Axis, ...]:
        pairs = zip(self.dims or [None] * ndim, self.axes or [BLANK] * ndim, strict=False)
        return tuple([replace(axis, name=name) for name, axis in pairs])

    def name_of(self, axis: int) -> str:
        return repr(self.dims[axis]) if self.dims and self.dims[axis] else str(axis)

    def with_changed_axes(
        self,
        axes: Sequence[Axis],
        changes: Iterable[tuple[str, Axis, Axis]],
        earlier: Iterable[str] = (),
    ) -> Metadata:
        """Set unnamed axes, and note what each change (a name, before and after) has lost."""
        notes = [f"the {what} of axis {name}" for name, *pair in changes if (what := loss(*pair))]
        dropped = tuple(dict.fromkeys([*self.dropped, *earlier, *notes]))
        axes = tuple([BLANK if axis == BLANK else axis for axis in axes])
        stated = any(axis is not BLANK for axis in axes)
        return replace(self, axes=tuple(axes) if stated else None, dropped=dropped)
