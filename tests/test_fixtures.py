"""What earlier releases stored must open in this one. The fixtures are never rewritten."""

import shutil

import ml_dtypes
import numpy as np
import pytest
import zarr

import draster as dr
from tests.support import ROOT, arange, assert_same

V1 = ROOT / "tests" / "fixtures" / "v1"
DATA = arange(6, 10, 8)


def chain(xp, x):
    """With every kind of node that NumPy has a twin of, since each is part of a job's identity."""
    x = xp.pad(xp.astype(x, np.dtype("int16")), ((0, 0), (1, 1), (0, 0)), constant_values=-1)
    x = xp.take(x, [7, 0, 3, 3, 5, 1], axis=2)
    return xp.reshape(xp.permute_dims(x, (1, 2, 0)), (72, 6))


@pytest.mark.parametrize(
    "name", ["plain.npy", "two.zarr", "sharded.zarr", "group.zarr", "group.h5", "group.safetensors"]
)
def test_outputs_open(name):
    x = dr.open(V1 / name, "data" if name.startswith("group") else None)
    assert_same(x.compute(), DATA)


def test_a_bfloat16_output_opens():
    assert_same(dr.open(V1 / "bfloat16.zarr").compute(), DATA.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(("name", "skipped"), [("first_pass", 2), ("second_pass", 5)])
def test_unfinished_jobs_finish(tmp_path, name, skipped):
    target = tmp_path / f"{name}.zarr"
    work = shutil.copytree(V1 / f"{name}.zarr.draster-work", tmp_path / f"{name}.zarr.draster-work")
    journal = work / "journal.json"  # it names where the job was begun
    journal.write_text(journal.read_text().replace("/data/", f"{tmp_path}/"))
    report = dr.store(chain(dr, dr.asarray(DATA)), target, chunks=(18, 6))
    assert (report.tasks_skipped, report.tasks_run) == (skipped, 7 - skipped)
    assert_same(zarr.open_array(target)[...], chain(np, DATA))
    assert list(tmp_path.iterdir()) == [target]
