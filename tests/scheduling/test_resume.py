"""A stopped job goes on from its journal, or refuses to."""

import contextlib
import json
import shutil
import threading

import numpy as np
import psutil
import pytest
import zarr

import draster as dr
from draster._formats.zarr.source import ZarrSource
from draster._io.local import LocalFolder
from draster._io.publishing.local import LocalStaging
from draster.scheduling.planning import passes
from draster.scheduling.running.journal import Markers
from tests.support import arange, assert_same

DATA = arange(64, 128, 256)


class Job:
    """A corner turn in two passes."""

    def __init__(self, folder, monkeypatch):
        self.source, self.target = folder / "in.zarr", folder / "out.zarr"
        self.work = folder / "out.zarr.draster-work"
        self.monkeypatch = monkeypatch
        zarr.create_array(self.source, data=DATA, chunks=(1, 128, 256))

    def plan(self, **options):
        options = {"chunks": (16, 16, -1), "memory": "4MiB", "sync": False} | options
        return dr.plan(dr.permute_dims(dr.open(self.source), (1, 2, 0)), self.target, **options)

    @contextlib.contextmanager
    def stopping_in_pass(self, number):
        """A job within this runs until three slabs of that pass are done."""
        add, lock, added = Markers.add, threading.Lock(), []

        def add_or_stop(markers, *slab):
            with lock:
                if added.count(number) == 3:
                    raise InterruptedError
                add(markers, *slab)
                added.append(slab[0])

        with self.monkeypatch.context() as patch, pytest.raises(InterruptedError) as stopped:
            patch.setattr(Markers, "add", add_or_stop)
            yield added
        assert "Run it again" in stopped.value.__notes__[0]

    def stop_in_pass(self, number, **options):
        with self.stopping_in_pass(number) as added:
            self.plan(**options).run()
        assert not self.target.exists()
        return len(added)

    def stop_before_publishing(self, **options):
        def stop(*_):
            raise InterruptedError

        with self.monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(LocalStaging, "publish", stop)
            self.plan(**options).run()

    def finish(self, **options):
        report = self.plan(**options).run()
        assert_same(zarr.open_array(self.target)[...], DATA.transpose(1, 2, 0))
        assert not self.work.exists()
        return report


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Job(tmp_path, monkeypatch)


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("options", [{}, {"memory": "1GiB", "overwrite": True, "verify": True}])
def test_finished_slabs_are_skipped_whatever_the_new_budget(job, number, options):
    tasks = job.plan().tasks
    done = job.stop_in_pass(number)
    report = job.finish(**options)
    assert (report.tasks_skipped, report.tasks_run) == (done, tasks - done)


def test_lost_scratch_files_are_made_again(job):
    done = job.stop_in_pass(1)
    next(job.work.glob("scratch/0/*")).unlink()
    assert job.finish().tasks_skipped == done - 1


def test_a_new_scratch_folder_replaces_the_old(job, tmp_path):
    job.stop_in_pass(1, scratch=tmp_path / "a")
    assert job.finish(scratch=tmp_path / "b").tasks_skipped == 3
    assert not list(tmp_path.glob("[ab]/*"))


def test_hosts_with_one_target_path_do_not_share_scratch_files(job, tmp_path, monkeypatch):
    """Each has its own disk, so the work folder of one is hidden from the other."""
    fast, hidden = tmp_path / "fast", tmp_path / "hidden"
    job.stop_in_pass(1, scratch=fast)
    job.work.rename(hidden)
    with monkeypatch.context() as patch, job.stopping_in_pass(1):
        patch.setattr("socket.gethostname", lambda: "another")
        zarr.create_array(tmp_path / "other.zarr", data=-DATA, chunks=(1, 128, 256))
        patch.setattr(job, "source", tmp_path / "other.zarr")
        job.plan(scratch=fast).run()
    shutil.rmtree(job.work)
    hidden.rename(job.work)
    assert job.finish(scratch=fast).tasks_skipped > 3


def test_unsynced_work_is_not_trusted_after_a_restart(job, monkeypatch):
    job.stop_in_pass(1)
    monkeypatch.setattr(psutil, "boot_time", lambda: 2.0**40)
    assert job.finish().tasks_skipped == 0


def test_another_job_is_refused(job):
    job.stop_in_pass(1)
    with pytest.raises(FileExistsError, match="job has changed"):
        job.plan(chunks=(32, 8, -1)).run()
    assert job.finish(chunks=(32, 8, -1), overwrite=True).tasks_skipped == 0


def test_changed_sources_are_refused(job):
    job.stop_in_pass(0)
    zarr.open_array(job.source)[50] = 0
    with pytest.raises(FileExistsError, match="sources have changed"):
        job.plan().run()


def test_a_source_that_changes_during_the_job_publishes_nothing(job, monkeypatch):
    add = Markers.add

    def add_and_meddle(markers, number, slab, size):
        add(markers, number, slab, size)
        if (number, slab) == (1, 0):
            zarr.open_array(job.source)[0] = 0

    monkeypatch.setattr(Markers, "add", add_and_meddle)
    with pytest.raises(OSError, match="changed while it was read"):
        job.plan().run()
    assert not job.target.exists()


def test_verify_finds_damage_done_between_runs(job):
    job.stop_in_pass(1, compressor="none", scheduler="synchronous", memory="2MiB")
    chunks = [path for path in job.work.glob("new/**/*") if path.is_file() and path.name.isdigit()]
    chunk = min(chunks, key=lambda path: path.stat().st_mtime_ns)  # the last slab is not marked
    chunk.write_bytes(chunk.read_bytes()[::-1])
    with pytest.raises(OSError, match="verification failed"):
        job.plan(compressor="none", verify=True).run()
    job.finish(compressor="none")


def test_a_journal_from_a_later_release_is_kept(job):
    job.stop_in_pass(0)
    journal = job.work / "journal.json"
    journal.write_text(json.dumps(json.loads(journal.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        job.plan().run()
    assert journal.exists()


def test_scratch_files_are_read_as_they_were_laid_out(job, monkeypatch):
    """Another release may judge differently what a slab reads."""
    done = job.stop_in_pass(1)
    monkeypatch.setattr(passes, "footprint", lambda expr, slab, source: source.shape)
    assert job.finish().tasks_skipped == done


def test_files_left_in_a_new_scratch_folder_are_not_trusted(job, tmp_path):
    job.stop_in_pass(1, scratch=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for path in tmp_path.glob("b/*/0/*"):
        path.write_bytes(bytes(path.stat().st_size))
    job.finish(scratch=tmp_path / "b")


@pytest.mark.parametrize("place", ["in.zarr", "in.zarr/c", "out.zarr/tmp"])
def test_scratch_lies_in_no_source_or_target(job, tmp_path, place):
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=r"scratch folder .* lies inside"):
        job.plan(scratch=tmp_path / place).run()
    assert sorted(tmp_path.rglob("*")) == before


def test_a_sealed_target_that_was_not_synced_is_redone_after_a_restart(job, monkeypatch):
    job.stop_before_publishing(compressor="none")
    max(path for path in job.work.glob("new/*/c/**/*") if path.is_file()).write_bytes(b"")
    monkeypatch.setattr(psutil, "boot_time", lambda: 2.0**40)
    assert job.finish(compressor="none").tasks_skipped == 0


def test_a_folder_that_appears_at_the_target_is_not_overwritten(job):
    job.stop_before_publishing()
    job.target.mkdir()
    (job.target / "thesis.tex").write_text("mine")
    with pytest.raises(FileExistsError, match="holds no Zarr"):
        job.plan(overwrite=True).run()
    assert (job.target / "thesis.tex").read_text() == "mine"


def test_a_region_job_does_not_go_on_in_an_array_that_was_made_anew(job):
    def create():
        shape, chunks = (128, 256, 64), (16, 16, 64)
        zarr.create_array(job.target, shape=shape, chunks=chunks, dtype=DATA.dtype, overwrite=True)

    create()
    with job.stopping_in_pass(1):
        job.plan(chunks=None, region=()).run()
    create()
    with pytest.raises(FileExistsError, match="job has changed"):
        job.plan(chunks=None, region=()).run()
    assert job.finish(chunks=None, region=(), overwrite=True).tasks_skipped == 0


def test_a_rerun_that_fails_puts_back_the_target_that_was_set_aside(job, monkeypatch):
    def set_aside_and_stop(*args, set_aside=LocalStaging._set_aside):
        set_aside(*args)
        raise InterruptedError

    zarr.create_array(job.target, data=DATA[0])
    monkeypatch.setattr("draster._io.publishing.local._exchange", lambda *_: False)  # as on NFS
    monkeypatch.setattr(LocalStaging, "_set_aside", set_aside_and_stop)
    with pytest.raises(InterruptedError):
        job.plan(overwrite=True, compressor="none").run()
    shutil.rmtree(job.work / "new")
    monkeypatch.setattr(LocalFolder, "free_bytes", lambda _: 0)
    with pytest.raises(OSError, match="too little disk space"):
        job.plan(overwrite=True, compressor="none").run()
    assert_same(zarr.open_array(job.target, mode="r")[...], DATA[0])


def test_a_source_that_many_arrays_share_is_looked_at_once_a_check(job, monkeypatch):
    calls, fingerprint = [], ZarrSource.fingerprint
    monkeypatch.setattr(ZarrSource, "fingerprint", lambda s: calls.append(s) or fingerprint(s))
    x = dr.open(job.source)
    dr.store({str(i): dr.astype(x[i], "f8") for i in range(5)}, job.target, sync=False)
    assert len(calls) == 2
    assert_same(zarr.open_group(job.target)["4"][...], DATA[4].astype("f8"))


@pytest.mark.parametrize("suffix", [".npy", ".zarr", ".h5", ".safetensors"])
def test_a_source_that_was_replaced_after_it_was_opened_is_refused(tmp_path, suffix):
    path, data = tmp_path / f"in{suffix}", arange(4, 6)
    dr.store(data, path, compressor="none")
    x = dr.open(path)
    dr.store(data.T, path, compressor="none", overwrite=True)
    for read in (lambda x: dr.store(x, tmp_path / "out.npy"), dr.Array.compute, np.asarray):
        with pytest.raises(OSError, match="has changed since it was opened"):
            read(x.astype("f8")[1:])


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".safetensors"])
def test_compute_accepts_a_file_whose_header_still_holds(tmp_path, suffix):
    path, data = tmp_path / f"in{suffix}", arange(6, 10)
    dr.store(data, path, compressor="none")
    x = dr.open(path)
    dr.store(-data, path, compressor="none", overwrite=True)
    assert_same(x.reshape(4, 15).compute(), -data.reshape(4, 15))


def test_computing_part_of_a_stack_checks_the_files_under_it(tmp_path):
    data = arange(5, 2, 3)
    for number, plane in enumerate(data):
        np.save(tmp_path / f"{number}.npy", plane)
    stacked, joined = dr.open(tmp_path), dr.open(tmp_path, concat=0)
    np.save(tmp_path / "2.npy", data[2].astype("i8"))
    for x in (stacked, stacked[2], stacked[4:1:-1].T, stacked[[2, 0]], joined[3:5], joined[5]):
        with pytest.raises(OSError, match=r"2\.npy has changed since it was opened"):
            x.compute()
    assert_same(stacked[:2:-1].compute(), data[:2:-1])
    assert_same(joined[:4].compute(), data[:2].reshape(4, 3))


def test_a_zarr_source_may_grow_after_it_was_opened(job, tmp_path):
    x, stored = dr.open(job.source), zarr.open_array(job.source)
    stored.append(DATA[:1])
    stored.attrs["note"] = "longer"
    dr.store(x[-1], tmp_path / "out.npy")
    assert_same(np.load(tmp_path / "out.npy"), DATA[-1])
    assert_same(x[-1].compute(), DATA[-1])
