"""Where tasks start, on a cluster whose workers steal nothing."""

import collections

import dask
import distributed
import numpy as np
import pytest

import draster as dr
from tests.cluster.conftest import LOOPBACK
from tests.support import arange, assert_same

VALUES = arange(64, 96)


@pytest.fixture(scope="module")
def client():
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            processes=False,
            protocol="tcp",
            worker_dashboard_address="127.0.0.1:0",
            **LOOPBACK,
        ) as local,
        distributed.Client(local, set_as_default=False) as connected,
    ):
        yield connected


@pytest.fixture
def source(tmp_path):
    np.save(tmp_path / "in.npy", VALUES)
    return dr.open(tmp_path / "in.npy")


def tasks_of_each_worker(stream):
    ran = [task["worker"] for task in stream.data if "draster-plan" not in str(task["key"])]
    return list(collections.Counter(ran).values())


def test_few_chunks_of_a_file_are_made_on_all_workers(client, source):
    with distributed.get_task_stream(client) as stream:
        turned = client.persist(source.T.to_dask((24, 64)))
        client.gather(distributed.futures_of(turned))
    assert tasks_of_each_worker(stream) == [2, 2]
    assert_same(client.compute(turned).result(), VALUES.T)


def test_few_slabs_are_stored_by_all_workers(client, source, tmp_path):
    options = {"chunks": (32, 96), "memory": "100KiB", "sync": False}
    with distributed.get_task_stream(client) as stream:
        report = dr.store(source, tmp_path / "out.zarr", scheduler=client, **options)
    assert report.tasks_run == 2
    assert tasks_of_each_worker(stream) == [1, 1]
    assert_same(np.asarray(dr.open(tmp_path / "out.zarr")), VALUES)
