"""Random chains from Zarr and .npy to Zarr and .npy, in budgets that force many slabs."""

import os

import numpy as np
import pytest
import zarr

import draster as dr
from draster._expr import blocks, estimate
from draster.scheduling.planning import slabs
from tests.chains import random_chain
from tests.support import assert_same, smallest_budget


def random_chunks(rng, shape):
    return tuple(int(rng.choice([1 + n // 9, 1 + n // 2, n])) for n in shape)


def saved(array, rng, folder):
    if rng.random() < 0.3:
        np.save(folder / "in.npy", np.asfortranarray(array) if rng.random() < 0.5 else array)
        return folder / "in.npy"
    zarr.create_array(
        folder / "in.zarr",
        data=array,
        chunks=(1 + len(array) // 30, *array.shape[1:]),
        zarr_format=int(rng.choice([2, 3])),
        compressors="auto" if rng.random() < 0.7 else None,
    )
    return folder / "in.zarr"


@pytest.fixture
def small_is_large(monkeypatch):
    """Price overheads so that kilobytes are planned as gigabytes are."""
    monkeypatch.setattr(slabs, "_TASK_COST", 256)
    monkeypatch.setattr(blocks, "BLOCK_COST", 16)
    monkeypatch.setattr(blocks, "PART_COST", 16)
    monkeypatch.setattr(estimate, "_PIECE_COST", 16)
    monkeypatch.setattr(estimate, "_SMALL_TANGLE", 1000)
    monkeypatch.setattr("draster.scheduling.planning.passes.request_cost", lambda nbytes: 64)


@pytest.mark.parametrize("batch", range(int(os.environ.get("DRASTER_SEEDS", "25")) // 25 or 1))
def test_stored_chains(tmp_path, batch, small_is_large):
    passes, tasks = [], []
    for seed in range(5000 + batch * 25, 5000 + batch * 25 + 25):
        rng = np.random.default_rng(seed)
        array, chain, expected = random_chain(seed, extent=70, max_size=60_000)
        print(chain.description)
        folder = tmp_path / str(seed)
        folder.mkdir()
        x = chain(dr.open(saved(array, rng, folder)))
        to_zarr = rng.random() < 0.7
        target = folder / ("out.zarr" if to_zarr else "out.npy")
        options = {"chunks": random_chunks(rng, x.shape)} if to_zarr else {}
        options |= {"sync": False, "verify": rng.random() < 0.2}
        memory = smallest_budget(x, target, **options) + int(rng.choice([0, x.nbytes // 8]))
        memory += 0 if to_zarr else 4096

        plan = dr.plan(x, target, memory=memory, **options)
        report = plan.run()
        assert_same(zarr.open_array(target)[...] if to_zarr else np.load(target), expected)
        assert (report.tasks_run, report.tasks_skipped) == (plan.tasks, 0)
        assert plan.memory_bytes <= memory
        assert len(list(folder.iterdir())) == 2
        assert_same(x.compute(), expected)
        passes.append(plan.passes)
        tasks.append(plan.tasks)
    assert max(passes) >= 2
    assert max(tasks) >= 20
