"""A stopped job goes on from its journal, or refuses to."""

import json
import threading

import psutil
import pytest
import zarr

import draster as dr
from draster.scheduling.journal import Markers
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

    def stop_in_pass(self, number, **options):
        """Run until three slabs of that pass are done."""
        add, lock, added = Markers.add, threading.Lock(), []

        def add_or_stop(markers, *slab):
            with lock:
                if added.count(number) == 3:
                    raise InterruptedError
                add(markers, *slab)
                added.append(slab[0])

        with self.monkeypatch.context() as patch, pytest.raises(InterruptedError) as stopped:
            patch.setattr(Markers, "add", add_or_stop)
            self.plan(**options).run()
        assert "Run it again" in stopped.value.__notes__[0]
        assert not self.target.exists()
        return len(added)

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

    def add_and_meddle(markers, number, slab):
        add(markers, number, slab)
        if (number, slab) == (1, 0):
            zarr.open_array(job.source)[0] = 0

    monkeypatch.setattr(Markers, "add", add_and_meddle)
    with pytest.raises(OSError, match="changed while it was read"):
        job.plan().run()
    assert not job.target.exists()


def test_verify_finds_damage_done_between_runs(job):
    job.stop_in_pass(1, compressor="none")
    chunk = min(path for path in job.work.glob("new/**/*") if path.is_file())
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
