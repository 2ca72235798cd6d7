"""Workers write a pyramid, wherever its source is."""

import dask.array as da
import numpy as np
import pytest

import draster as dr
from tests.scheduling.test_pyramids import DATA, check, pyramid


@pytest.mark.parametrize("source", ["file", "memory", "dask"])
def test_levels_on_a_cluster(workers, tmp_path, source):
    np.save(path := tmp_path / "a.npy", DATA)
    x = {"file": dr.open(path), "memory": DATA, "dask": da.from_array(DATA, 50)}[source]
    options = {"chunks": (16, 64, 64), "memory": "16MiB", "sync": False, "scheduler": workers}
    dr.store(pyramid(dr.asarray(x)), tmp_path / "p.zarr", **options)
    check(tmp_path / "p.zarr")
