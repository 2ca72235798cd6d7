"""Power cuts, simulated by recording each `fsync` and discarding whatever none of them covered."""

import contextlib
import errno
import itertools
import json
import os
import random
import shutil
import socket
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
import xarray as xr
import zarr

import draster as dr
from draster._expr import blocks
from draster._io import flushing
from draster.scheduling.running import checkpoints
from draster.scheduling.running.checkpoints import Checkpoints
from draster.scheduling.running.journal import Journal, Markers
from draster.scheduling.running.runners import LocalRunner
from tests.archives import days, opened
from tests.support import arange, assert_same

DATA = arange(48, 32, 64) + 1
NEW = DATA.transpose(1, 2, 0)
SERIES = {"chunks": (8, 16, -1)}
JOBS = {
    "one pass": ("maps.npy", "out.zarr", {**SERIES, "compressor": "none"}),
    "two passes": ("maps.zarr", "out.zarr", SERIES),
    "npy": ("maps.npy", "out.npy", {}),
    "region": ("maps.npy", "out.zarr", {"region": ()}),
    "tensors": ("maps.npy", "out.safetensors", {"memory": "64MiB"}),
}


class Flushed(bytes):
    """A file's content, with the modification time that `fsync` saves too."""

    def __new__(cls, path):
        self = super().__new__(cls, path.read_bytes())
        self.mtime_ns = path.stat().st_mtime_ns
        return self


class Disk:
    """What has reached the disk below a folder, and what a cut would leave at each step."""

    def __init__(self, root, patch):
        self.root, self.flushed, self.calls, self.cuts = root, {}, [], []
        self.held = []  # so that no inode's number is used twice
        for path in [root, *root.rglob("*")]:
            self.record(path)
        replace = os.replace

        def fsync(fd):
            path = Path(os.readlink(f"/proc/self/fd/{fd}"))
            self.calls.append(("fsync", path))
            self.record(path)

        def rename(src, dst):
            replace(src, dst)
            self.calls.append(("rename", Path(dst)))
            self.cuts.append(self.names())

        patch.setattr(os, "fsync", fsync)
        patch.setattr(os, "replace", rename)
        patch.setattr(os, "sync", None)
        patch.setattr(flushing, "_THREADS", 1)
        patch.setattr(checkpoints, "_DRAIN_SECONDS", 3600)

    def record(self, path):
        self.held.append(os.open(path, os.O_RDONLY))
        held = {p.name: p.stat().st_ino for p in path.iterdir()} if path.is_dir() else None
        self.flushed[path.stat().st_ino] = Flushed(path) if held is None else held

    def names(self):
        """Return two outcomes: only flushed names are left; or all are, but with no new data."""

        def flushed(inode):
            held = self.flushed.get(inode)
            return {n: flushed(i) for n, i in held.items()} if isinstance(held, dict) else held

        def named(path):
            if path.is_dir():
                return {p.name: named(p) for p in path.iterdir()}
            status = path.stat()
            marker = path.read_bytes() if path.parent.name == "done" else bytes(status.st_size)
            return self.flushed.get(status.st_ino, marker)

        return flushed(self.root.stat().st_ino), named(self.root)


def restore(path, held):
    if isinstance(held, dict):
        path.mkdir()
        for name, inner in held.items():
            restore(path / name, inner)
    elif held is not None:
        path.write_bytes(held)
        os.utime(path, ns=(0, getattr(held, "mtime_ns", 0)))


class Job:
    def __init__(self, name, folder):
        source, target, self.options = JOBS[name]
        self.name, self.source, self.root = name, folder / source, folder / "disk"
        self.target, self.work = self.root / target, self.root / f"{target}.draster-work"
        self.root.mkdir()
        np.save(folder / "maps.npy", DATA)
        if source == "maps.zarr":
            zarr.create_array(self.source, data=DATA, chunks=(1, 32, 64))
        if name == "region":
            zarr.create_array(self.target, data=-NEW, chunks=(8, 16, 48))
            os.utime(self.target / "zarr.json", (0, 0))

    def run(self, **options):
        def turned():
            return dr.permute_dims(dr.open(self.source), (1, 2, 0))

        # Views of one opened array would share a single task.
        x = {str(n): turned()[n] for n in range(32)} if self.name == "tensors" else turned()
        options = {"memory": "224KiB", "scheduler": "synchronous", **self.options, **options}
        return dr.store(x, self.target, **options)

    def values(self):
        if self.name == "tensors":
            tensors = safetensors.numpy.load_file(self.target)
            return np.stack([tensors[str(n)] for n in range(32)])
        return np.load(self.target) if self.name == "npy" else zarr.open_array(self.target)[...]

    @contextlib.contextmanager
    def recorded(self):
        """Record a run that takes a checkpoint after every other task."""
        task, count = Checkpoints.task, itertools.count(1)

        @contextlib.contextmanager
        def task_and_checkpoint(checkpoints, slabs):
            with task(checkpoints, slabs):
                yield
            if next(count) % 2:
                checkpoints.take()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Checkpoints, "task", task_and_checkpoint)
            disk = Disk(self.root, patch)
            try:
                yield disk
            finally:
                for fd in disk.held:
                    os.close(fd)

    def stop_after(self, slabs, **options):
        add, count = Markers.add, itertools.count(1)

        def add_and_stop(*args):
            add(*args)
            if next(count) == slabs:
                raise InterruptedError

        with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(Markers, "add", add_and_stop)
            self.run(**options)

    def restart(self, left):
        shutil.rmtree(self.root)
        restore(self.root, left)

    def after_cut(self, left):
        """Check what a cut left, finish the job, and return how many slabs that skipped."""
        self.restart(left)
        if self.name == "region":
            whole = self.values().reshape(4, 8, 4, 16, 48) // NEW.reshape(4, 8, 4, 16, 48)
            assert (abs(whole.sum((1, 3, 4))) == 8 * 16 * 48).all()
        elif self.target.exists():
            assert_same(self.values(), NEW)
            return 0
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(psutil, "boot_time", lambda: 2.0**40)
            patch.setattr(os, "fsync", lambda fd: None)
            report = self.run()
        assert_same(self.values(), NEW)
        return report.tasks_skipped


@pytest.fixture(autouse=True)
def dear_decoding(monkeypatch):
    monkeypatch.setattr(blocks, "DECODE_COST", 1000)


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("name", JOBS)
def test_a_rerun_after_a_cut_is_right_and_keeps_some_work(tmp_path, monkeypatch, name, elsewhere):
    if elsewhere:  # as on a cluster, where each task flushes for itself
        monkeypatch.setattr(LocalRunner, "remote", True)
    job = Job(name, tmp_path)
    with job.recorded() as disk:
        job.run()
    assert_same(job.values(), NEW)
    last = disk.names()
    middle, late = random.Random(name).choice(disk.cuts), disk.cuts[-4]
    skipped = [job.after_cut(left) for cut in (late, middle, disk.cuts[-1]) for left in cut]
    assert skipped[0] > 0
    for left in last:
        job.restart(left)
        assert_same(job.values(), NEW)


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("name", ["one pass", "npy", "region"])
def test_what_a_stopped_run_left_unflushed_is_flushed_by_the_next(tmp_path, name, sync):
    job = Job(name, tmp_path)
    with job.recorded() as disk:
        job.stop_after(2, sync=sync)
        assert job.run().tasks_skipped == 2
    for left in disk.names():
        job.restart(left)
        assert_same(job.values(), NEW)


def test_a_short_job_waits_once_and_never_for_scratch(tmp_path, monkeypatch):
    job = Job("two passes", tmp_path)
    disk = Disk(job.root, monkeypatch)
    job.run()
    chunks = [call for call, path in disk.calls if "/new/out.zarr/c/" in str(path)]
    assert [call for call, _ in itertools.groupby(chunks)] == ["rename", "fsync"]
    assert {call for call, path in disk.calls if "/scratch/" in str(path)} == {"rename"}
    assert disk.calls[-1] == ("fsync", job.root)
    for fd in disk.held:
        os.close(fd)


@pytest.mark.filterwarnings("ignore:::zarr")
@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"shards": {"time": 4}}])
def test_a_cut_during_an_append_leaves_the_old_archive_or_the_new(tmp_path, layout):
    target = (root := tmp_path / "disk") / "a.zarr"
    dr.store(days(0, 3), target, append="time", chunks={"time": 2}, sync=False, **layout)
    with pytest.MonkeyPatch.context() as patch:
        disk = Disk(root, patch)
        dr.store(days(3, 5), target, append="time", scheduler="synchronous")
    waits = [call for call, _ in itertools.groupby(call for call, _ in disk.calls)]
    assert waits.count("fsync") == 3
    lengths = []
    for left in [*itertools.chain(*disk.cuts[-5::2]), *disk.names()]:
        shutil.rmtree(root)
        restore(root, left)
        dr.store(days(0, 1), target, append="time", sync=False)  # finishes what had begun
        found = opened(target, consolidated=False)
        lengths.append(found.sizes["time"])
        xr.testing.assert_equal(found, days(0, lengths[-1]))
    assert (lengths[0], lengths[-2:]) == (3, [5, 5])
    for fd in disk.held:
        os.close(fd)


def test_a_small_append_that_failed_can_be_run_again(tmp_path, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    dr.store(DATA[:2], tmp_path / "a.zarr", sync=False)
    plan = dr.plan(DATA[2:3], tmp_path / "a.zarr", append=0)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output error"):
        patch.setattr(os, "fsync", fail)
        plan.run()
    plan.run()
    assert os.listdir(tmp_path) == ["a.zarr"]
    assert_same(zarr.open_array(tmp_path / "a.zarr")[...], DATA[:3])


def test_checkpoints_are_taken_while_tasks_run(tmp_path, monkeypatch):
    job, save, seen = Job("one pass", tmp_path), Journal.save, []
    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0.001)
    saved, add = threading.Event(), Markers.add

    def save_and_tell(journal, work):
        save(journal, work)
        if journal.flushed:
            saved.set()

    def wait_and_add(markers, number, slab, size):
        if slab == 1 and saved.wait(60):
            seen.append(json.loads((job.work / "journal.json").read_text())["flushed"])
        add(markers, number, slab, size)

    monkeypatch.setattr(Journal, "save", save_and_tell)
    monkeypatch.setattr(Markers, "add", wait_and_add)
    job.run()
    assert seen == [{"0": [0]}]


def test_a_failed_flush_between_checkpoints_fails_the_job(tmp_path, monkeypatch):
    job, fsync, add = Job("one pass", tmp_path), os.fsync, Markers.add
    failed = threading.Event()

    def fail_once(fd):
        if threading.current_thread().name == "draster-checkpoints" and not failed.is_set():
            failed.set()
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(fd)

    def wait_and_add(markers, number, slab, size):
        assert slab == 0 or failed.wait(60)
        add(markers, number, slab, size)

    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 3600)
    monkeypatch.setattr(os, "fsync", fail_once)
    monkeypatch.setattr(Markers, "add", wait_and_add)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        job.run()
    assert job.run().tasks_skipped == 0
    assert_same(job.values(), NEW)


def test_slabs_whose_flush_failed_are_written_again(tmp_path, monkeypatch):
    job, fsync = Job("one pass", tmp_path), os.fsync

    def fail_for_chunks(fd):
        if "/c/" in os.readlink(f"/proc/self/fd/{fd}"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(fd)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output error"):
        patch.setattr(os, "fsync", fail_for_chunks)
        job.run()
    assert not job.target.exists()
    assert job.run().tasks_skipped == 0


def test_another_host_does_not_trust_unflushed_slabs(tmp_path, monkeypatch):
    job = Job("one pass", tmp_path)
    job.stop_after(2)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert job.run().tasks_skipped == 0


@pytest.mark.parametrize(("boot", "skipped"), [(None, 2), (1.0, 0)])
def test_a_journal_of_version_1_is_taken_up_as_version_2(tmp_path, boot, skipped):
    job = Job("one pass", tmp_path)
    job.stop_after(2)
    journal = job.work / "journal.json"
    fields = json.loads(journal.read_text()) | {"version": 1, "unsynced_since_boot": boot}
    del fields["flushed"], fields["host"]
    journal.write_text(json.dumps(fields))
    job.stop_after(1)
    fields = json.loads(journal.read_text())
    assert (fields["version"], len(fields["flushed"].get("0", ()))) == (2, skipped)
    assert job.run().tasks_skipped == skipped + 1
    assert_same(job.values(), NEW)
