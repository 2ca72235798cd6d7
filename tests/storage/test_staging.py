import itertools
import os
from pathlib import Path

import pytest

from draster._formats.registry import open_staging
from draster._io.publishing import local as publishing_local


def tree(path):
    if path.is_file():
        return path.read_bytes()
    return {child.name: tree(child) for child in path.iterdir()} if path.exists() else None


def old_store(path):
    path.mkdir()
    (path / "zarr.json").write_bytes(b"old")
    return path


def stage(staging):
    staging.folder.write(f"{staging.name}/zarr.json", [b"ne", b"w"])
    staging.work.write("journal.json", [b'{"version": 1}'])


def test_the_target_appears_only_when_published(tmp_path):
    target = tmp_path / "deep/er/out.zarr"
    staging = open_staging(f"{target}/", overwrite=False, sync=True, storage_options=None)
    staging.check([staging.name])
    assert tree(tmp_path) == {}
    with staging.lock():
        stage(staging)
        assert not target.exists()
        staging.publish([staging.name])
        staging.finish()
    assert tree(target.parent) == {"out.zarr": {"zarr.json": b"new"}}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("exchange", [True, False])
def test_publishing_can_be_cut_off_anywhere(tmp_path, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(publishing_local, "_exchange", lambda *paths: False)
    for point in itertools.count():
        (tmp_path / str(point)).mkdir()
        target = old_store(tmp_path / f"{point}/out.zarr")
        staging = open_staging(target, overwrite=True)
        stage(staging)
        calls = itertools.count()

        def dying(function, calls=calls, point=point):
            def call(*args, **options):
                if next(calls) >= point:
                    raise Killed
                return function(*args, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "mkdir", "unlink", "rmdir", "fsync"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                staging.publish([staging.name])
                staging.finish()
                break
            except Killed:
                pass
        whole = [{"zarr.json": b"old"}, {"zarr.json": b"new"}]
        if exchange or target.exists():
            assert tree(target) in whole
        else:
            assert tree(Path(staging.work.locate("old/out.zarr"))) == whole[0]
        if staging.work.read("journal.json"):
            staging.publish([staging.name])
        staging.finish()
        assert tree(target.parent) == {"out.zarr": whole[1]}
    assert point > 10


def test_a_target_that_appears_meanwhile_is_kept(tmp_path):
    staging = open_staging(tmp_path / "out.zarr")
    stage(staging)
    old_store(tmp_path / "out.zarr")
    with pytest.raises(FileExistsError, match="overwrite"):
        staging.publish([staging.name])
    assert tree(tmp_path / "out.zarr") == {"zarr.json": b"old"}


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link.zarr").symlink_to(old_store(tmp_path / "real.zarr"))
    staging = open_staging(tmp_path / "link.zarr", overwrite=True)
    stage(staging)
    staging.publish([staging.name])
    assert (tmp_path / "link.zarr").is_symlink()
    assert tree(tmp_path / "real.zarr") == {"zarr.json": b"new"}


def test_existing_targets(tmp_path):
    old_store(tmp_path / "a.zarr")
    with pytest.raises(FileExistsError, match=r"a\.zarr exists.*overwrite"):
        open_staging(tmp_path / "a.zarr").check(["a.zarr"])
    open_staging(tmp_path / "a.zarr", overwrite=True).check(["a.zarr"])
    (tmp_path / "a.zarr/zarr.json").rename(tmp_path / "a.zarr/thesis.tex")
    with pytest.raises(FileExistsError, match="holds no Zarr array"):
        open_staging(tmp_path / "a.zarr", overwrite=True).check(["a.zarr"])
    with pytest.raises(NotADirectoryError, match=r"thesis\.tex"):
        open_staging(tmp_path / "a.zarr/thesis.tex/b.zarr").check(["b.zarr"])


@pytest.mark.parametrize(
    ("target", "source", "relation"),
    [
        ("a.zarr", "a.zarr", "is"),
        ("link", "a.zarr", "is"),
        ("a.zarr", "link", "is"),
        ("hard", "a.zarr/zarr.json", "is"),
        ("a.zarr/x/b.zarr", "a.zarr", "lies inside"),
        ("link/b.zarr", "a.zarr", "lies inside"),
        ("a.zarr", "a.zarr/zarr.json", "contains"),
        ("a.zarr", "link/zarr.json", "contains"),
    ],
)
def test_a_target_may_not_touch_a_source(tmp_path, target, source, relation):
    (tmp_path / "link").symlink_to(old_store(tmp_path / "a.zarr"))
    (tmp_path / "hard").hardlink_to(tmp_path / "a.zarr/zarr.json")
    staging = open_staging(tmp_path / target, overwrite=True)
    with pytest.raises(ValueError, match=f"{relation} the source"):
        staging.check_apart([staging.name], [str(tmp_path / source)])


def test_a_second_job_is_refused_and_an_idle_one_leaves_nothing(tmp_path):
    first, second = open_staging(tmp_path / "a.zarr"), open_staging(tmp_path / "a.zarr")
    with first.lock():
        stage(first)
        first.discard()
        assert first.work.keys() == ["lock"]
        with pytest.raises(BlockingIOError, match=f"another job .process {os.getpid()}"):
            second.lock().__enter__()
    with second.lock():
        pass
    assert tree(tmp_path) == {}
