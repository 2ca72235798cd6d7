"""Check, on shapes alone, that a plan's cost rises smoothly as its budget falls."""

import itertools
import math
import os

import numpy as np
import pytest
import zarr

import draster as dr
from tests.support import smallest_budget

MiB = 2**20


def random_cell(rng, shape, items):
    """Return a cell of about `items` elements, filled along the axes in a random order."""
    cell = [1] * len(shape)
    for axis in rng.permutation(len(shape)):
        cell[axis] = int(np.clip(items ** rng.choice([0.5, 1]), 1, shape[axis]))
        items /= cell[axis]
    return tuple(cell)


def rounds(plan):
    return plan.tasks / plan._schedule.slots


def random_job(seed, folder):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet([3] * rng.integers(2, 5))
    shape = tuple(int(n) + 2 for n in 2 ** (shares * rng.uniform(20, 33)))
    codec = rng.choice([None, "auto", zarr.codecs.BloscCodec(), zarr.codecs.GzipCodec()])
    chunks = random_cell(rng, shape, 2 ** rng.uniform(13, 25))
    dtype = rng.choice(["u1", "i2", "f4", "f8"])
    path = folder / "in.zarr"
    zarr.create_array(path, shape=shape, chunks=chunks, dtype=dtype, compressors=codec)
    x = dr.permute_dims(dr.open(path), tuple(rng.permutation(len(shape)).tolist()))
    x = [x, x, x[1:, ::-1], dr.reshape(x, (-1, *x.shape[2:]))][rng.integers(4)]
    options = {"scheduler": "threads", "verify": bool(rng.random() < 0.15)}
    if rng.random() < 0.3:
        return x, folder / "out.npy", options
    options["chunks"] = random_cell(rng, x.shape, 2 ** rng.uniform(13, 23))
    options["compressor"] = str(rng.choice(["none", "zstd"]))
    return x, folder / "out.zarr", options


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRASTER_SEEDS", "9"))))
def test_cost_rises_smoothly_down_to_the_budget_that_an_error_names(tmp_path, monkeypatch, seed):
    cores = [1, 2, 16][seed % 3]
    monkeypatch.setattr("draster.scheduling.running.schedulers.usable_cores", lambda: cores)
    for module in ("budget", "passes"):
        monkeypatch.setattr(f"draster.scheduling.planning.{module}.page_cache_bytes", lambda: 2**33)
    x, target, options = random_job(seed, tmp_path)
    named = smallest_budget(x, target, **options)
    budgets = [int(named * factor) for factor in (1, 1.2, 1.7, 2.5, 4, 10)]
    plans = [dr.plan(x, target, memory=memory, **options) for memory in budgets]
    story = x, options, [(p.passes, p.tasks, round(p.read_bytes / x.nbytes, 1)) for p in plans]
    for plan in plans:
        schedule = plan._schedule
        assert schedule.slots * max(p.task_bytes for p in schedule.passes) <= plan.memory_bytes
        slab_bytes = min(math.isqrt(x.nbytes * 2**14), 16 * MiB, x.nbytes // 16)
        assert plan.tasks <= 8 * plan.passes * max(cores, x.nbytes / slab_bytes), story
        assert plan.read_bytes <= 12 * x.nbytes, story
    for less, more in itertools.combinations(plans, 2):  # more memory is never much worse
        assert rounds(more) <= 4 * rounds(less) + 8, story
        assert more.read_bytes <= 4 * less.read_bytes, story
    for less, more in itertools.pairwise(plans):  # nor is a little less
        assert less.tasks <= 12 * more.tasks, story
        assert less.read_bytes <= 6 * more.read_bytes, story


@pytest.mark.parametrize("memory", ["200MiB", "256MiB", "512MiB"])
def test_a_huge_chunk_is_not_decoded_again_and_again(tmp_path, memory):
    path = tmp_path / "in.zarr"
    zarr.create_array(path, shape=(20, 8192, 6000), chunks=(1, 8192, 6000), dtype="u1")
    x = dr.open(path).mT
    plan = dr.plan(x, tmp_path / "out.zarr", chunks=(20, 256, 256), memory=memory)
    assert (plan.passes, plan.read_bytes) == (2, 2 * x.nbytes)


def test_verify_counts_the_buffers_of_the_format_s_library(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", shape=(64, 1024, 1024), chunks=(1, 64, 64), dtype="u1")
    x, target = dr.open(tmp_path / "in.zarr"), tmp_path / "out.npy"
    assert smallest_budget(x, target, verify=True) >= smallest_budget(x, target) + 8 * MiB
