"""A job that the first release left unfinished resumes in this one, and gives NumPy's result."""

import json
import tarfile
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import safetensors.numpy
import zarr

from tests.fixtures.released_jobs import ARCHIVES, FOLDER, JOBS, in_empty_folder, token_sample


def read(target):
    """Read an array, or arrays by name, with the format's own library."""
    match target.suffix:
        case ".npy":
            return np.load(target)
        case ".zarr":
            node = zarr.open(target, mode="r")
            if isinstance(node, zarr.Array):
                return node[...]
            return {name: array[...] for name, array in node.arrays()}
        case ".h5":
            with h5py.File(target) as file:
                return {name: dataset[...] for name, dataset in file.items()}
        case ".nc":
            with netCDF4.Dataset(target) as file:
                return {name: np.asarray(values[...]) for name, values in file.variables.items()}
        case ".safetensors":
            return safetensors.numpy.load_file(target)
    files = json.loads(target.read_text())["weight_map"]
    return {name: safetensors.numpy.load_file(file)[name] for name, file in files.items()}


def by_name(arrays):
    return arrays if isinstance(arrays, dict) else {"": arrays}


@pytest.mark.skipif(FOLDER.resolve() != FOLDER, reason="the journals hold paths with no links")
@pytest.mark.parametrize("name", JOBS)
def test_a_released_job_resumes(name):
    job = JOBS[name]
    with in_empty_folder():
        with tarfile.open(ARCHIVES / f"{name}.tar.xz") as tar:
            tar.extractall(filter="data")
        if job.has_formula and Path("token-sample").read_text() != token_sample():
            pytest.skip("dask's tokens differ with this Python, dask, NumPy or hash library")
        work = Path(f"{job.target}.draster-work")
        finished = len(list(work.glob("done/*")))

        report = job.run()

        assert report["tasks_skipped"] == finished > 0
        assert (report["tasks_run"] == 0) == (job.killed_in_pass is None)
        assert not work.exists()
        result, expected = by_name(read(Path(job.target))), by_name(job.expected)
    assert result.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(result[key], values, strict=True)


def test_every_archive_has_its_job():
    assert {path.name for path in ARCHIVES.iterdir()} == {f"{name}.tar.xz" for name in JOBS}
