"""`store` with a list of targets: one read, one budget, and a kill at any point."""

import itertools
import os
import shutil

import numpy as np
import psutil
import pytest
import safetensors.numpy
import zarr

import draster as dr
from draster._io.publishing.local import LocalStaging
from draster._io.publishing.remote import RemoteStaging
from draster.scheduling.running.joint import JointStaging, JointWriter
from tests import s3_server
from tests.support import arange, assert_same

DATA = arange(600, 1200) + 1
PARTS = np.split(DATA, 3, axis=1)
NAMES = ["a.safetensors", "b.zarr", "c.npy"]
OPTIONS = {"memory": "4MiB", "scheduler": "synchronous", "sync": False}


class Killed(BaseException):
    pass


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", DATA)
    a, b, c = (dr.open("in.npy")[:, start : start + 400] for start in (0, 400, 800))
    return [{"w": a}, b, c]


def assert_finished():
    assert_same(safetensors.numpy.load_file(NAMES[0])["w"], PARTS[0])
    assert_same(zarr.open_array(NAMES[1])[...], PARTS[1])
    assert_same(np.load(NAMES[2]), PARTS[2])
    assert sorted(os.listdir()) == [*NAMES, "in.npy"]


def stopped(monkeypatch, owner, method, calls, *args, **options):
    """Run `store`, and stop it before that many calls of a method have been made."""
    real, count = getattr(owner, method), itertools.count(1)

    def stop(*args, **options):
        if next(count) == calls:
            raise Killed
        return real(*args, **options)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, method, stop)
        dr.store(*args, **OPTIONS | options)


def test_targets_of_any_format_are_written_and_verified(parts):
    plan = dr.plan(parts, NAMES, verify=True)
    assert plan.written_bytes == DATA.nbytes
    assert "arrays   3" in repr(plan) and "<" in plan._repr_html_()
    assert os.listdir() == ["in.npy"]
    plan.run()
    assert_finished()


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="needs Linux's counters")
@pytest.mark.parametrize("tensors", [1, 40])
def test_a_shared_source_is_read_once(tmp_path, tensors):
    model = {f"w{n}": DATA[: 1200 // (tensors + 1), :900] + n for n in range(tensors)}
    safetensors.numpy.save_file(model, source := tmp_path / "in.safetensors")
    opened = dr.open_group(source)
    ranks = [{n: x[:, 300 * r : 300 * r + 300] for n, x in opened.items()} for r in range(3)]
    targets = [tmp_path / f"rank{r}.safetensors" for r in range(3)]
    dr.store(ranks, targets, sync=False)  # imports
    plan = dr.plan(ranks, targets, sync=False, overwrite=True)
    before = psutil.Process().io_counters().read_chars
    plan.run()
    assert psutil.Process().io_counters().read_chars - before < 1.1 * source.stat().st_size
    for r, target in enumerate(targets):
        expected = {name: np.split(x, 3, 1)[r] for name, x in model.items()}
        np.testing.assert_equal(safetensors.numpy.load_file(target), expected)


def test_every_target_is_flushed_before_any_is_published(parts, monkeypatch):
    flushed, fsync, publish = set(), os.fsync, LocalStaging.publish
    monkeypatch.setattr(os, "fsync", lambda fd: (flushed.add(os.fstat(fd).st_ino), fsync(fd)))

    def checked(self, *args):
        for folder, _, files in os.walk(self.folder.location):
            assert {os.stat(f"{folder}/{name}").st_ino for name in [*files, "."]} <= flushed
        publish(self, *args)

    monkeypatch.setattr(LocalStaging, "publish", checked)
    dr.store(parts, NAMES)
    assert_finished()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_before_any_rename_or_deletion_resumes(parts, monkeypatch, overwrite):
    small = [{"w": parts[0]["w"][:2]}, parts[1][:2], parts[2][:2]]
    for step in itertools.count():
        if overwrite:
            dr.store([{"w": DATA[:1]}, DATA[:1], DATA[:1]], NAMES, **OPTIONS)
        left = [step]

        def dying(real, left=left):
            def call(*args, **options):  # once dead, the job's clean-up has no effect either
                left[0] -= 1
                if left[0] < 0:
                    raise Killed
                return real(*args, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                dr.store(small, NAMES, overwrite=overwrite, **OPTIONS)
                break
            except Killed:
                pass
        for name, part in zip(NAMES, PARTS, strict=True):
            if os.path.exists(name):
                found = np.asarray(dr.open(name))
                assert_same(found, part[:2] if len(found) == 2 else DATA[:1])
        # With the journal gone, the job is over, as it is for one target.
        if os.path.exists(f"{NAMES[0]}.draster-work/journal.json") or not os.path.exists(NAMES[0]):
            dr.store(small, NAMES, overwrite=overwrite, **OPTIONS)
        elif overwrite:
            dr.store(small, NAMES, overwrite=True, **OPTIONS)
        for name, part in zip(NAMES, PARTS, strict=True):
            assert_same(dr.open(name), part[:2])
        for name in set(os.listdir()) - {"in.npy"}:
            shutil.rmtree(name) if os.path.isdir(name) else os.remove(name)
    assert step > 20


def test_a_kill_between_two_targets_redoes_nothing(parts, monkeypatch):
    stopped(monkeypatch, LocalStaging, "publish", 2, parts, NAMES)
    assert [name for name in NAMES if os.path.exists(name)] == ["b.zarr"]
    with pytest.raises(FileNotFoundError, match="unfinished"):
        dr.open("c.npy")
    assert dr.store(parts, NAMES, **OPTIONS).tasks_run == 0
    assert_finished()


@pytest.mark.parametrize("lost", ["c.npy.draster-work", "c.npy.draster-work/new"])
def test_files_lost_between_two_targets_are_not_published(parts, monkeypatch, lost):
    np.save("c.npy", DATA[:1])
    stopped(monkeypatch, LocalStaging, "publish", 2, parts, NAMES, overwrite=True)
    shutil.rmtree(lost)
    with pytest.raises(FileExistsError, match=r"c\.npy were lost"):
        dr.store(parts, NAMES, **OPTIONS)
    dr.store(parts, NAMES, overwrite=True, **OPTIONS)
    assert_finished()


def test_another_jobs_files_are_never_taken_for_ours(parts, monkeypatch):
    stopped(monkeypatch, JointWriter, "seal", 1, parts, NAMES)
    with pytest.raises(FileExistsError, match="unfinished"):
        dr.store(-PARTS[2], "c.npy")
    stopped(monkeypatch, LocalStaging, "publish", 1, -PARTS[2], "c.npy", overwrite=True)
    with pytest.raises(FileExistsError, match=r"c\.npy was left unfinished by another job"):
        dr.store(parts, NAMES, **OPTIONS)
    assert dr.store(parts, NAMES, overwrite=True, **OPTIONS).tasks_skipped
    assert_finished()


@pytest.mark.parametrize(
    ("last", "options", "error", "message"),
    [
        ("old.npy", {}, FileExistsError, "exists already"),
        ("in.npy", {"overwrite": True}, ValueError, "is the source"),
        ("./b.zarr", {}, ValueError, "both write"),
        ("b.zarr/c.npy", {}, ValueError, "inside the target"),
        ("c.txt", {}, ValueError, "cannot tell which format"),
        ("c.npy", {"chunks": (2, 2)}, ValueError, "has no chunks"),
        ("c.zarr", {"scratch": "c.zarr/tmp"}, ValueError, "scratch folder"),
        ("c.zarr", {"region": slice(2)}, ValueError, "region takes one target"),
    ],
)
def test_a_fault_in_any_target_is_found_before_anything_is_written(
    parts, last, options, error, message
):
    np.save("old.npy", DATA[:1])
    with pytest.raises(error, match=message):
        dr.store([parts[1], DATA], ["b.zarr", last], **options)
    assert sorted(os.listdir()) == ["in.npy", "old.npy"]


def test_a_target_that_is_being_written_is_refused(parts):
    from draster._formats.registry import open_staging

    with open_staging("c.npy").lock(), pytest.raises(BlockingIOError, match=r"c\.npy"):
        dr.store(parts, NAMES)
    assert os.listdir() == ["in.npy"]


def test_templates_are_made_together_and_filled_apart(parts):
    dr.store(parts[:2], ["a.zarr", "b.zarr"], template=True, **OPTIONS)
    assert not zarr.open_array("b.zarr").nchunks_initialized
    dr.store(parts[1], "b.zarr", region=slice(0, 600), **OPTIONS)
    assert_same(zarr.open_array("b.zarr")[...], PARTS[1])
    assert zarr.open_group("a.zarr")["w"].shape == PARTS[0].shape


def test_the_two_lists_must_match(parts):
    with pytest.raises(ValueError, match="not 3 for 2"):
        dr.store(parts, NAMES[:2])
    with pytest.raises(TypeError, match="takes a list"):
        dr.store(DATA[:3], NAMES)


def test_targets_in_an_object_store(parts, monkeypatch, port, no_cloud):
    how, small = {"storage_options": s3_server.storage_options(port)}, [x[:2] for x in parts[1:]]
    kills = [(JointStaging, "record_sealed", 1), (RemoteStaging, "publish", 1)]
    kills += [(RemoteStaging, "finish", 1), (LocalStaging, "publish", 1)]
    for number, kill in enumerate(kills):
        targets = [f"s3://{s3_server.BUCKET}/{number}.zarr", f"{number}.npy"]
        if kill[1] == "finish":
            targets[1] = f"s3://{s3_server.BUCKET}/other.zarr"
        for step, overwrite in ((1, False), (-1, True)):
            arrays = [x[::step] for x in small]
            stopped(monkeypatch, *kill, arrays, targets, overwrite=overwrite, **how)
            assert dr.store(arrays, targets, overwrite=overwrite, **OPTIONS, **how).tasks_run == 0
            for target, part in zip(targets, PARTS[1:], strict=True):
                assert_same(dr.open(target, **how), part[:2][::step])
    keys = [item["path"] for item in s3_server.reference_store(port).list().collect()]
    assert keys and not [key for key in [*keys, *os.listdir()] if "draster-work" in key]
