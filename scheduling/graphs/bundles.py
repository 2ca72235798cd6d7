"""Shuffle a persisted array, knowing which worker has each block.

Each worker sends each task one bundle, with the fragments of all its blocks. That takes far fewer
tasks than one for each fragment, and a bundle that stays on its worker is never copied.
"""

from __future__ import annotations

import collections
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import List, Task, TaskRef

from draster._extras import is_instance
from draster._kernels import Device, Int64s
from draster._regions.box import Box
from draster.scheduling.graphs import grids
from draster.scheduling.graphs.dependencies import DaskSource, new_array
from draster.scheduling.graphs.task_blocks import Bundle, Placeholder, checked_block

_MEMORY_SHARE = 0.25  # of a worker's limit: a task takes all its blocks, so none can be spilled
# By client and worker, to save a round trip to each for every graph.
_gpu_limits: weakref.WeakKeyDictionary[Any, dict[str, float]] = weakref.WeakKeyDictionary()


class Bundled(DaskSource):
    """Cuts a persisted array into fragments, along its own blocks and along `targets`."""

    holds_arrays = False

    def __init__(self, whole: DaskSource, owners: list[int], targets: grids.Bounds) -> None:
        token = tokenize(whole.fingerprint(), owners, targets)
        name, graph = f"draster-bundle-{token}", {}
        fragments = Placeholder(grids.union(whole.bounds, targets), whole.dtype, whole.device)
        numbers = np.arange(grids.count(fragments.bounds))
        positions = fragments.positions(numbers)
        starts = fragments.starts(positions)
        blocks = whole.numbers_at(starts)
        cells = Placeholder(targets, whole.dtype, whole.device).numbers_at(starts)
        own = whole.positions(blocks)
        starts -= whole.starts(own)
        cuts = np.stack([whole.shapes(own), starts, starts + fragments.shapes(positions)], axis=1)

        members = collections.defaultdict(list)
        self._keys = [
            (name, owners[block], cell)
            for block, cell in zip(blocks.tolist(), cells.tolist(), strict=True)
        ]
        for number, key in enumerate(self._keys):
            members[key].append(number)
        # Bundles share these, so that the graph is quicker to build and to pickle.
        every_ref = list(map(TaskRef, whole.all_keys()))
        refs_to = functools.cache(lambda *wanted: List(*[every_ref[n] for n in wanted]))
        for key, inside in members.items():
            refs = refs_to(*blocks[inside].tolist())
            arguments = numbers[inside], cuts[inside], whole.dtype, whole.device, refs
            graph[key] = Task(key, _bundle, *arguments)
        chunks = grids.to_chunks(fragments.bounds)
        super().__init__(new_array(graph, name, chunks, whole.array, [whole.array]))
        self._whole = whole

    def keys(self, numbers: Sequence[int]) -> list[Any]:
        return [self._keys[number] for number in numbers]

    def read(self, box: Box, out: np.ndarray) -> None:
        self._whole.read(box, out)


def _bundle(
    numbers: Int64s, cuts: Int64s, dtype: np.dtype[Any], device: Device, blocks: list[Any]
) -> Bundle:
    views = [
        checked_block(block, tuple(shape), dtype, device)[tuple(map(slice, start, stop))]
        for block, (shape, start, stop) in zip(blocks, cuts.tolist(), strict=True)
    ]
    return new_bundle(dict(zip(numbers.tolist(), views, strict=True)), device)


def new_bundle(fragments: dict[int, Any], device: Device) -> Bundle:
    if device == "cpu":
        return Bundle(fragments)
    from draster.scheduling.graphs.gpu_exchange import GpuBundle

    return GpuBundle(fragments)


def owners_of(source: DaskSource) -> list[int] | None:
    """Return a number for the worker that has each block, or None if bundles cannot be used."""
    if not (futures := source.entries()):
        return None
    if not all(is_instance(f, "distributed", "Future") and f.status == "finished" for f in futures):
        return None
    client = futures[0].client
    if client.asynchronous:
        return None
    places = client.who_has(futures)
    owners = [min(places[future.key], default="") for future in futures]
    limits = _limits(client, source.device, set(owners))
    owned: collections.Counter[str] = collections.Counter()
    for owner, size in zip(owners, source.sizes(range(len(futures))), strict=True):
        owned[owner] += size * source.dtype.itemsize
    if any(nbytes > _MEMORY_SHARE * limits.get(owner, 0) for owner, nbytes in owned.items()):
        return None
    return list(map(list(owned).index, owners))


def _limits(client: Any, device: Device, wanted: set[str]) -> dict[str, float]:
    """Return the bytes that each worker can hold on the device."""
    if device == "cuda":
        if not wanted.issubset(_gpu_limits.get(client, ())):
            _gpu_limits[client] = client.run(_gpu_bytes, on_error="ignore")
        return _gpu_limits[client]
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return {address: each["memory_limit"] or math.inf for address, each in workers.items()}


def _gpu_bytes() -> int:
    from draster._kernels.cuda import cupy

    return cupy.cuda.runtime.memGetInfo()[1]
