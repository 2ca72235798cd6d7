"""Downsample dask arrays chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from draster._expr.downsampling import DownsampledSource, Reduction, coarser
from draster._expr.materialize import empty_on
from draster._expr.nodes import Expr
from draster._expr.tree import map_sources
from draster._kernels.downsampling import downsample
from draster._storage.converted import ConvertedSource
from draster._storage.source import Source
from draster.scheduling.graphs import grids
from draster.scheduling.graphs.dependencies import DaskSource
from draster.scheduling.graphs.task_blocks import block_device


def downsampled_by_dask(
    exprs: Sequence[Expr], kinds: Collection[str], to_dask: Callable[[Expr, Any], Any]
) -> list[Expr]:
    """Replace each downsampled source of one of these kinds by a dask array."""
    made: dict[Source, Source | None] = {}

    def replaced(source: Source) -> Source | None:
        if source not in made:
            made[source] = None
            if isinstance(source, ConvertedSource) and (inner := replaced(source.inner)):
                made[source] = source.with_inner(inner)
            elif isinstance(source, DownsampledSource) and source.kind in kinds:
                made[source] = by_dask(map_sources(source.finer, replaced), source.reduction)
        return made[source]

    def by_dask(finer: Expr, reduction: Reduction) -> Source:
        array = to_dask(finer, "auto")
        # Each chunk ends where its last whole window does.
        axes = zip(grids.from_chunks(array.chunks), reduction.factors, strict=True)
        bounds = tuple([(*sorted({at - at % f for at in cuts[:-1]}), cuts[-1]) for cuts, f in axes])
        if (chunks := grids.to_chunks(bounds)) != array.chunks:
            array = to_dask(finer, chunks)
        pairs = zip(chunks, reduction.factors, strict=True)
        chunks = tuple([coarser(along, (f,) * len(along)) for along, f in pairs])
        named = {"meta": array._meta, "token": "draster-downsample"}
        return DaskSource(array.map_blocks(_downsample, *reduction, chunks=chunks, **named))

    return [map_sources(expr, replaced) for expr in exprs]


def _downsample(block: Any, factors: tuple[int, ...], method: str) -> Any:
    out = empty_on(block_device(block), coarser(block.shape, factors), block.dtype)
    downsample(out, block, factors, method)
    return out
