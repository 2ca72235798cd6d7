"""Jobs that are killed or fail: no output opens with wrong values, and a rerun finishes it.

`DRASTER_KILL_POINTS=200 pytest tests/test_faults.py` kills more jobs than the default 10.
"""

import contextlib
import errno
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import zarr

import draster as dr
from draster._expr import blocks
from tests.support import arange, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

KILL_POINTS = int(os.environ.get("DRASTER_KILL_POINTS", "10"))
DATA = arange(48, 64, 64) + 1
NEW = DATA.transpose(1, 2, 0)
OLD = -NEW[:9]
FORK = multiprocessing.get_context("fork")


@dataclass
class Job:
    target: str
    passes: int
    options: dict = field(default_factory=dict)
    source: str = "maps.zarr"

    def plan(self, sources, folder, **options):
        x = dr.permute_dims(dr.open(sources / self.source), (1, 2, 0))
        options = {"memory": "224KiB", "sync": False, **self.options, **options}
        return dr.plan(x, folder / self.target, **options)

    def prepare(self, folder):
        folder.mkdir(exist_ok=True)
        if self.options.get("overwrite"):
            save = np.save if self.target.endswith(".npy") else zarr.save_array
            save(folder / self.target, OLD)


SERIES = {"chunks": (8, 8, -1)}
JOBS = {
    "one pass": Job("out.zarr", 1, SERIES, "maps.npy"),
    "two passes": Job("out.zarr", 2, {**SERIES, "sync": True}),
    "overwrite": Job("out.zarr", 2, {**SERIES, "overwrite": True, "zarr_format": 2}),
    "shards": Job("out.zarr", 1, {**SERIES, "shards": (8, 16, -1), "overwrite": True}, "maps.npy"),
    "npy": Job("out.npy", 1, {"overwrite": True}, "maps.npy"),
}


@pytest.fixture(scope="module", autouse=True)
def dear_decoding():
    """So that a compressed source is staged, small though it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "DECODE_COST", 1000)
        yield


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    zarr.create_array(folder / "maps.zarr", data=DATA, chunks=(1, 64, 64))
    np.save(folder / "maps.npy", DATA)
    return folder


def values(path):
    """What an outside reader sees there; None if it does not open."""
    try:
        array = np.load(path) if path.suffix == ".npy" else zarr.open_array(path, mode="r")
    except (FileNotFoundError, EOFError, ValueError):
        return None
    return array[...]


def assert_nothing_wrong(job, folder):
    seen = values(folder / job.target)
    if job.options.get("overwrite"):
        assert seen is not None, "the old target is lost"
        assert np.array_equal(seen, OLD) or np.array_equal(seen, NEW)
    else:
        assert seen is None or np.array_equal(seen, NEW)
    staged = values(folder / f"{job.target}.draster-work/new/{job.target}")
    assert staged is None or np.array_equal(staged, NEW)


def assert_finished(job, folder):
    assert_same(values(folder / job.target), NEW)
    assert os.listdir(folder) == [job.target]
    assert not list(folder.rglob("*draster*"))


def in_child(function):
    child = FORK.Process(target=function)
    child.start()
    child.join()
    return child.exitcode


def run_until(plan, point):
    """Kill a run at its `point`th change to the disk. Returns how many it came to."""
    steps = FORK.RawValue("q", 0)
    counter = itertools.count(1)

    def step(before_dying=lambda: None):
        steps.value = number = next(counter)
        if number >= point:
            before_dying()
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, args):
        changes = ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate")
        if event in changes or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
            step()

    def torn(write):
        def call(fd, data, *offset):
            step(lambda: write(fd, data[: len(data) // 2], *offset))
            return write(fd, data, *offset)

        return call

    def run():
        os.write, os.pwrite = torn(os.write), torn(os.pwrite)
        sys.addaudithook(audit)
        plan.run()

    assert in_child(run) in (0, -signal.SIGKILL)
    return steps.value


@pytest.fixture(scope="module")
def lengths(sources, tmp_path_factory):
    """How many changes each job makes. Running them here first makes the forks cheap."""
    found = {}
    for name, job in JOBS.items():
        for run in (lambda plan: plan.run(), lambda plan: run_until(plan, float("inf"))):
            job.prepare(folder := tmp_path_factory.mktemp("whole"))
            plan = job.plan(sources, folder)
            assert min(plan.passes, 2) == job.passes and plan.tasks > 2
            found[name] = run(plan)
            assert_finished(job, folder)
    return found


def rerun(job, sources, folder):
    """Returns the number of slabs that were skipped; None if the job had ended."""
    work = folder / f"{job.target}.draster-work"
    ended = values(folder / job.target) is not None and not (work / "journal.json").exists()
    if ended and not job.options.get("overwrite"):
        with pytest.raises(FileExistsError, match="exists already"):
            job.plan(sources, folder).run()
        return None
    return job.plan(sources, folder).run().tasks_skipped


@pytest.mark.parametrize("seed", range(KILL_POINTS))
def test_a_killed_job_leaves_nothing_wrong_and_resumes(sources, lengths, tmp_path, seed):
    name = list(JOBS)[seed % len(JOBS)]
    job, length, rng = JOBS[name], lengths[name], random.Random(seed)
    job.prepare(tmp_path)
    # Sealing and publishing are short, and lie just before the removal of the markers.
    publishing = length - job.plan(sources, tmp_path).tasks - 30
    first = max(1, publishing) if seed % 3 == 0 else 1
    run_until(job.plan(sources, tmp_path), rng.randint(first, length))
    assert_nothing_wrong(job, tmp_path)
    if seed % 2 and not np.array_equal(values(tmp_path / job.target), NEW):
        run_until(job.plan(sources, tmp_path), rng.randint(1, length // 4))
        assert_nothing_wrong(job, tmp_path)
    done = len(list(tmp_path.glob("*.draster-work/done/*")))
    skipped = rerun(job, sources, tmp_path)
    assert skipped is None or skipped >= done
    assert_finished(job, tmp_path)


@pytest.mark.parametrize("name", JOBS)
def test_a_full_disk(sources, lengths, tmp_path, monkeypatch, name):
    job = JOBS[name]
    job.prepare(tmp_path)
    written = itertools.count()

    def filling(write):
        def call(*args):
            if next(written) > 3:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(*args)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", filling(os.write))
        patch.setattr(os, "pwrite", filling(os.pwrite))
        with pytest.raises(OSError, match="No space left") as caught:
            job.plan(sources, tmp_path).run()
    assert str(tmp_path) in str(caught.value)
    assert_nothing_wrong(job, tmp_path)
    job.plan(sources, tmp_path).run()
    assert_finished(job, tmp_path)


@pytest.mark.parametrize("name", ["one pass", "two passes", "npy"])
def test_a_file_size_quota(sources, lengths, tmp_path, name):
    """The kernel itself cuts a write short, and refuses the next."""
    job = JOBS[name]
    job.prepare(tmp_path)

    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(OSError, match="File too large"):
            job.plan(sources, tmp_path).run()

    assert in_child(run) == 0
    assert_nothing_wrong(job, tmp_path)
    job.plan(sources, tmp_path).run()
    assert_finished(job, tmp_path)


def test_too_little_disk_is_found_before_anything_is_written(sources, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=DATA.nbytes // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="too little disk space"):
        JOBS["npy"].plan(sources, tmp_path).run()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["two passes", "overwrite"])
def test_a_corrupt_source_chunk(sources, tmp_path, name):
    job, folder = JOBS[name], tmp_path / "targets"
    job.prepare(folder)
    sources = Path(shutil.copytree(sources, tmp_path / "sources"))
    chunk = sources / "maps.zarr/c/40/0/0"
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:-20])
    with pytest.raises(ValueError, match="c/40/0/0 is truncated or corrupt"):
        job.plan(sources, folder).run()
    assert_nothing_wrong(job, folder)
    assert not np.array_equal(values(folder / job.target), NEW)

    chunk.write_bytes(whole)
    job.plan(sources, folder, overwrite=True).run()
    assert_finished(job, folder)


def test_a_job_whose_sources_changed_is_refused(sources, lengths, tmp_path):
    job, folder = JOBS["two passes"], tmp_path / "targets"
    sources = Path(shutil.copytree(sources, tmp_path / "sources"))
    maps = zarr.open_array(sources / "maps.zarr")
    maps[0] = 7
    run_until(job.plan(sources, folder), lengths["two passes"] // 2)
    maps[0] = DATA[0]
    with pytest.raises(FileExistsError, match="sources have changed"):
        job.plan(sources, folder).run()
    job.plan(sources, folder, overwrite=True).run()
    assert_finished(job, folder)


def test_another_job_is_refused_until_it_overwrites(sources, lengths, tmp_path):
    job = JOBS["two passes"]
    run_until(job.plan(sources, tmp_path), lengths["two passes"] // 2)
    with pytest.raises(FileExistsError, match="the job has changed"):
        job.plan(sources, tmp_path, chunks=(2, 8, -1)).run()
    assert job.plan(sources, tmp_path, chunks=(2, 8, -1), overwrite=True).run().tasks_skipped == 0
    assert_finished(job, tmp_path)
    assert len(os.listdir(tmp_path / "out.zarr/c/0")) == 8


@pytest.mark.parametrize("name", ["one pass", "two passes", "npy"])
@pytest.mark.parametrize("part", ["new", "scratch"])
def test_slabs_whose_files_were_deleted_are_redone(sources, lengths, tmp_path, name, part):
    job = JOBS[name]
    job.prepare(tmp_path)
    run_until(job.plan(sources, tmp_path), lengths[name] * 2 // 3)
    shutil.rmtree(tmp_path / f"{job.target}.draster-work" / part, ignore_errors=True)
    job.plan(sources, tmp_path).run()
    assert_finished(job, tmp_path)


def test_two_jobs_on_one_target(sources, lengths, tmp_path):
    job = JOBS["one pass"]
    writing, go_on = FORK.Event(), FORK.Event()

    def pause(event, args):
        if event == "os.rename" and "/new/" in str(args[1]):
            writing.set()
            go_on.wait(60)

    def run():
        sys.addaudithook(pause)
        job.plan(sources, tmp_path).run()

    first = FORK.Process(target=run)
    first.start()
    with contextlib.ExitStack() as stack:
        stack.callback(first.join)
        stack.callback(go_on.set)
        assert writing.wait(60)
        with pytest.raises(OSError, match=f"another job .process {first.pid} "):
            job.plan(sources, tmp_path, overwrite=True).run()
    assert first.exitcode == 0
    assert_finished(job, tmp_path)


@pytest.mark.parametrize("seed", range(max(KILL_POINTS // 10, 2)))
def test_a_killed_region_leaves_whole_chunks(sources, tmp_path, seed):
    def plan():
        region = (slice(3, 51), slice(None), slice(None))
        x = dr.open(sources / "maps.npy")
        return dr.plan(x, tmp_path / "out.zarr", region=region, memory="224KiB", sync=False)

    old = -arange(56, 64, 64)
    array = zarr.create_array(tmp_path / "out.zarr", data=old, chunks=(4, 32, 32))
    new = np.concatenate([old[:3], DATA, old[51:]])
    run_until(plan(), random.Random(seed).randint(20, 150))
    seen = array[...]
    for t, y, x in itertools.product(range(0, 56, 4), (0, 32), (0, 32)):
        chunk = np.s_[t : t + 4, y : y + 32, x : x + 32]
        assert np.array_equal(seen[chunk], old[chunk]) or np.array_equal(seen[chunk], new[chunk])
    assert not list((tmp_path / "out.zarr").rglob("*draster*"))
    plan().run()
    assert_same(array[...], new)
    assert os.listdir(tmp_path) == ["out.zarr"]
