"""Exchanging a persisted array by where its blocks lie.

Each worker sends each task one bundle, with the parcels of all its blocks. That takes far fewer
tasks than one for each parcel, no block is moved to be cut, and a bundle that stays on its worker
is never copied.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import List, Task, TaskRef

from draster._extras import is_instance
from draster._kernels import Int64s
from draster._regions.box import Box
from draster.scheduling.graphs import edges as grids
from draster.scheduling.graphs.dependencies import DaskSource, new_array
from draster.scheduling.graphs.edges import Edges
from draster.scheduling.graphs.task_blocks import Bundle, StandIn, checked_block

_MEMORY_SHARE = 0.25  # of a worker's limit: a task takes all its blocks, so none can be spilled


class Bundled(DaskSource):
    """A persisted array, cut into parcels along `takers` as well as along its own blocks."""

    def __init__(self, whole: DaskSource, holders: list[int], takers: Edges) -> None:
        token = tokenize(whole.fingerprint(), holders, takers)
        name, graph = f"draster-bundle-{token}", {}
        parcels = StandIn(grids.union(whole.edges, takers), whole.dtype, whole.device)
        numbers = np.arange(grids.count(parcels.edges))
        positions = parcels.positions(numbers)
        starts = parcels.starts(positions)
        blocks = whole.numbers_at(starts)
        cells = StandIn(takers, whole.dtype, whole.device).numbers_at(starts)
        own = whole.positions(blocks)
        starts -= whole.starts(own)
        cuts = np.stack([whole.shapes(own), starts, starts + parcels.shapes(positions)], axis=1)

        members = collections.defaultdict(list)
        self._keys = [
            (name, holders[block], cell)
            for block, cell in zip(blocks.tolist(), cells.tolist(), strict=True)
        ]
        for number, key in enumerate(self._keys):
            members[key].append(number)
        for key, inside in members.items():
            refs = List(*map(TaskRef, whole.keys(blocks[inside].tolist())))
            graph[key] = Task(key, _bundle, numbers[inside], cuts[inside], whole.dtype, refs)
        chunks = grids.to_chunks(parcels.edges)
        super().__init__(new_array(graph, name, chunks, whole.dtype, "cpu", [whole.array]))
        self._whole = whole

    def keys(self, numbers: Sequence[int]) -> list[Any]:
        return [self._keys[number] for number in numbers]

    def read(self, box: Box, out: np.ndarray) -> None:
        self._whole.read(box, out)


def _bundle(numbers: Int64s, cuts: Int64s, dtype: np.dtype[Any], blocks: list[Any]) -> Bundle:
    views = [
        checked_block(block, tuple(shape), dtype, "cpu")[tuple(map(slice, start, stop))]
        for block, (shape, start, stop) in zip(blocks, cuts.tolist(), strict=True)
    ]
    return Bundle(dict(zip(numbers.tolist(), views, strict=True)))


def holders_of(source: DaskSource) -> list[int] | None:
    """For each block, a number for the worker that has it; None unless bundles can be used."""
    layer = source.array.dask.layers.get(source.array.name)
    if source.device != "cpu" or not (layer and layer.is_materialized()):
        return None
    numbers = range(grids.count(source.edges))
    futures = [layer.get(key) for key in source.keys(numbers)]
    if not all(is_instance(f, "distributed", "Future") and f.status == "finished" for f in futures):
        return None
    client = futures[0].client
    if client.asynchronous:
        return None
    places, workers = client.who_has(futures), client.scheduler_info(n_workers=-1)["workers"]
    holders = [min(places[future.key], default="") for future in futures]
    sizes = source.shapes(source.positions(numbers)).prod(axis=1) * source.dtype.itemsize
    held: collections.Counter[str] = collections.Counter()
    for holder, nbytes in zip(holders, sizes.tolist(), strict=True):
        held[holder] += nbytes
    limits = {address: each["memory_limit"] or math.inf for address, each in workers.items()}
    if any(nbytes > _MEMORY_SHARE * limits.get(holder, 0) for holder, nbytes in held.items()):
        return None
    return list(map(list(held).index, holders))
