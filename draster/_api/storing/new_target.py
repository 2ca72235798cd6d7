"""Lay out a target that is written whole: its arrays, their chunks and codecs, and its writer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from draster._api.archives.destination import Destination
from draster._api.storing.chunking import array_specs
from draster._api.storing.compressors import with_codecs
from draster._api.storing.contents import GroupAttrs
from draster._api.storing.first_defaults import unfinished_writer
from draster._api.storing.images import ImageOptions, with_images
from draster._api.storing.infinite_marks import with_finite_marks
from draster._api.storing.missing import for_new_target
from draster._api.storing.rounding import with_kept_bits
from draster._api.storing.text import check_text
from draster._collector import collector_paused
from draster._expr.nodes import Expr
from draster._regions.box import Box
from draster._storage.sink import ArraySpec, Writer, WriteRequest
from draster.scheduling.planning.passes import Output

_IMAGE_OPTIONS = ("levels", "downsample", "dims", "pixel_size", "channels", "chunks", "shards")


class NewTarget:
    """`layout` holds the arguments of `store` that shape the target. Making one writes nothing."""

    def __init__(
        self,
        place: Destination,
        x: Any,
        exprs: dict[str, Expr],
        group_attrs: GroupAttrs,
        layout: Mapping[str, Any],
        memory: int | None,
    ) -> None:
        self._place, self._layout = place, layout
        kind, self.staging = place.format, place.staging()
        self._format, self._zarr_format = kind, place.zarr_format(layout["zarr_format"])
        check_text(exprs, kind)
        exprs = {name: for_new_target(e, typed_attrs=kind.typed_attrs) for name, e in exprs.items()}
        if not kind.typed_attrs:
            exprs = {name: with_finite_marks(name, expr) for name, expr in exprs.items()}
        exprs = with_kept_bits(exprs, group_attrs, layout["keepbits"])
        image = ImageOptions(**{name: layout[name] for name in _IMAGE_OPTIONS}, memory=memory)
        alone = place.is_member or place.template or place.append is not None
        exprs, group_attrs = with_images(exprs, group_attrs, kind, image, may_add=not alone)
        self.exprs, self._group_attrs = place.prepared(x, exprs, group_attrs)
        # An index takes as `shards` a number of files, or the size of each.
        of_files = kind.find_shards and isinstance(image.shards, int | str)
        self._chunks = image.chunks
        self._shards = None if of_files else image.shards
        self._shard_files = image.shards if of_files else None

    def writer(self, memory: int | None) -> Writer:
        """Return the writer, with default chunks that suit a budget."""
        chunking = self._chunks, self._shards, memory
        specs = self._place.specs(array_specs(self.exprs, *chunking))
        specs = with_codecs(specs, self.exprs, self._layout["compressor"], self._layout["checksum"])
        if not (writer := self._writer_of(specs)).encodings():
            return writer
        earlier = unfinished_writer(self.staging.work, self.exprs, specs, chunking, self._writer_of)
        return earlier or writer

    @collector_paused()
    def _writer_of(self, specs: Mapping[str, ArraySpec]) -> Writer:
        request = WriteRequest(
            self.staging.folder,
            self.staging.name,
            specs,
            self._group_attrs,
            chunks_given=self._chunks is not None,
            shards_given=self._shards is not None,
            zarr_format=self._zarr_format,
            shard_files=self._shard_files,
        )
        return self._format.writer(request)

    @collector_paused()
    def outputs(self, writer: Writer) -> list[Output]:
        written = self._place.written(self.exprs, self._group_attrs)
        return [Output(n, e, writer.sinks[n], Box.whole(e.shape)) for n, e in written.items()]
