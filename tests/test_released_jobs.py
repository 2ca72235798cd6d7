"""What a release left unfinished resumes in this one, and what it finished opens."""

import contextlib
import json
import os
import tarfile
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import safetensors.numpy
import tifffile
import zarr

import draster as dr
from tests.fixtures.freeze import RELEASES
from tests.fixtures.job import (
    ARCHIVES,
    EXACT_TIME,
    FOLDER,
    finished_slabs,
    in_empty_folder,
    journal,
    on_machine,
    sealed,
    token_sample,
)
from tests.fixtures.jobs_0_2 import ROWS

pytestmark = pytest.mark.skipif(FOLDER.resolve() != FOLDER, reason="journals hold resolved paths")

JOBS = {f"{r.version}/{name}": job for r in RELEASES for name, job in r.jobs.items()}
UNFINISHED = [name for name, job in JOBS.items() if job.killed and not job.refusal]


@pytest.fixture(autouse=True)
def no_wait_for_the_claims_of_other_machines(monkeypatch):
    monkeypatch.setattr("draster._io.publishing.lease.EXPIRY_SECONDS", 0.05)


def read(target):
    """Read an array, or arrays by name, with the format's own library."""
    match target.suffix:
        case ".npy":
            return np.load(target)
        case ".bin":
            return np.fromfile(target, ROWS.dtype).reshape(-1, *ROWS.shape[1:])
        case ".tif":
            with tifffile.TiffFile(target) as file:
                return {str(n): level.asarray() for n, level in enumerate(file.series[0].levels)}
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


@contextlib.contextmanager
def unpacked(job):
    with in_empty_folder():
        with tarfile.open(job.archive) as tar:
            tar.extractall(filter="data")
            for entry in tar:
                if exact := entry.pax_headers.get(EXACT_TIME):
                    os.utime(entry.name, ns=(int(exact),) * 2)
        if job.has_formula and Path("token-sample").read_text() != token_sample():
            pytest.skip("dask's tokens differ with this Python, dask, NumPy or hash library")
        if job.has_hdf5_offsets and h5py.version.hdf5_version_tuple < (2,):
            pytest.skip("this HDF5 lays out a file otherwise")
        for record in FOLDER.glob("*/sealed.json"):  # tar cannot keep the inodes that it lists
            marks = json.loads(record.read_text())
            for name, mark in marks.items():
                staged = record.with_name("new") / name
                mark[0] = (staged if staged.exists() else Path(name)).stat().st_ino
            record.write_text(json.dumps(marks))
        yield


def assert_finished(job):
    targets, expected = job.target, job.expected() if callable(job.expected) else job.expected
    if isinstance(targets, str):
        targets, expected = [targets], [expected]
    for target, arrays in zip(targets, map(by_name, expected), strict=True):
        result = by_name(read(Path(target)))
        assert result.keys() == arrays.keys()
        for key, values in arrays.items():
            np.testing.assert_array_equal(result[key], values, strict=True)
    assert not list(FOLDER.glob("*.draster-*"))


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_killed_job_resumes(name):
    job = JOBS[name]
    with unpacked(job), on_machine():
        finished, was_sealed = len(finished_slabs()), sealed()
        report = job.run()
        assert_finished(job)
    least = {"all": finished, "some": 1, "none": 0}[job.skips]
    assert least <= report["tasks_skipped"] <= finished > 0
    if least:
        assert (report["tasks_run"] == 0) == was_sealed


@pytest.mark.parametrize("name", [name for name in UNFINISHED if not name.startswith("0.1/")])
def test_another_machine_trusts_only_what_was_flushed(name):
    job = JOBS[name]
    with unpacked(job), on_machine("second-host"):
        flushed, was_sealed = journal()["flushed"], sealed()
        report = job.run()
        assert_finished(job)
    if flushed is not None and not was_sealed:  # else every slab was flushed
        assert report["tasks_skipped"] == sum(map(len, flushed.values()))


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if job.refusal])
def test_a_job_that_cannot_resume_is_refused_and_kept(name):
    def files():
        return {path: path.read_bytes() for path in FOLDER.rglob("*") if path.is_file()}

    job = JOBS[name]
    with unpacked(job), on_machine():
        before = {path: data for path, data in files().items() if "lock" not in path.name}
        with pytest.raises(FileExistsError, match=job.refusal):
            job.run()
        assert before.items() <= files().items()


def test_a_released_claim_holds_its_chunks_and_no_others():
    job = JOBS["0.2/claimed_region"]
    with unpacked(job):
        dr.store(job.expected["a"][:2], "out.zarr/a", region=(slice(0, 2),))
        with pytest.raises(BlockingIOError, match="on first-host"):
            dr.store(job.expected["a"][2:3], "out.zarr/a", region=(slice(2, 3),))


def test_another_append_drops_what_a_released_one_left():
    job = JOBS["0.2/append"]
    with unpacked(job):
        assert Path("out.zarr/a/c/5").exists()
        dr.store(
            {name: x[:1] for name, x in dr.open_group("new.nc").items()}, "out.zarr", append="time"
        )
        result = read(Path("out.zarr"))
        assert not list(Path("out.zarr").glob("*/c/[4-9]/*/*"))
    for key, values in job.expected.items():
        np.testing.assert_array_equal(result[key], values[:4], strict=True)


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if not job.killed])
def test_a_finished_output_opens(name):
    job = JOBS[name]
    with unpacked(job):
        for key, values in by_name(job.expected).items():
            result = dr.open(job.target, key or None).compute()
            np.testing.assert_array_equal(result, values, strict=True)
        job.facts(job.target)


def test_every_archive_has_its_job():
    assert set(ARCHIVES.glob("*/*")) == {job.archive for job in JOBS.values()}
