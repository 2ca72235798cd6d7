"""Object stores, against a real S3 server on loopback."""

import json
import os
import subprocess
import sys
import threading
import uuid

import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from draster._expr import blocks, estimate
from draster._formats.registry import open_staging
from draster._formats.zarr.writer import ZarrWriter
from draster._io import remote
from draster._io.opening import open_folder
from draster._io.publishing import lease
from draster._io.publishing.remote import RemoteStaging
from draster.scheduling.planning.gathers import GatherRouter
from draster.scheduling.running.journal import Markers
from tests import s3_server as server
from tests.formats.files import draster
from tests.support import ROOT, arange, assert_same, whole_story

pytestmark = [pytest.mark.filterwarnings("ignore:::zarr"), pytest.mark.usefixtures("no_cloud")]

DATA = arange(48, 32, 32) + 1
NEW = DATA.transpose(1, 2, 0)
OLD = -NEW[:9]


@pytest.fixture
def place(port):
    place = server.Place(port)
    zarr.create_array(place.store("maps.zarr"), data=DATA, chunks=(2, 32, 32))
    return place


def test_source_target_and_scratch_on_s3(place, monkeypatch):
    monkeypatch.setattr(blocks, "DECODE_COST", 1000)  # so that so small a job is staged
    data = arange(64, 64, 64)
    zarr.create_array(place.store("maps.zarr"), data=data, chunks=(2, 64, 64), overwrite=True)
    plan = place.turn(
        scratch=place.url("scratch"), memory="1536KiB", chunks=(8, 16, -1), verify=True
    )
    assert plan.passes > 1
    plan.run()
    assert_same(place.values("out.zarr"), data.transpose(1, 2, 0))
    assert place.names() == {"maps.zarr", "out.zarr"}
    with pytest.raises(FileExistsError, match="overwrite"):
        plan.run()


@pytest.mark.parametrize(
    "layout",
    [
        {"compressors": None},
        {"shards": (8, 32, 32)},
        {"shards": (8, 32, 32), "compressors": None},
        {"zarr_format": 2, "order": "F"},
    ],
    ids=str,
)
def test_reading_zarr(place, layout):
    data = DATA.copy()
    data[8:20] = 0
    zarr.create_array(place.store("é 1#.zarr"), data=data, chunks=(4, 16, 32), **layout)
    x = dr.open(place.url("é 1#.zarr/"), storage_options=place.options)
    assert_same(x[3:40:2, 5:, 7:9].compute(), data[3:40:2, 5:, 7:9])


def test_npy_is_read_by_range_and_not_written(place, tmp_path):
    np.save(tmp_path / "a.npy", data := arange(4, 2**19))
    place.files.put("a.npy", tmp_path / "a.npy")
    with server.Relay(place.port) as relay:
        x = dr.open(place.url("a.npy"), storage_options=server.storage_options(relay.port))
        assert_same(x[:, 100:200].compute(), data[:, 100:200])
        assert relay.received_bytes < data.nbytes // 100
    with pytest.raises(ValueError, match="takes only whole files"):
        dr.store(data, place.url("b.npy"), storage_options=place.options)


def test_a_shard_larger_than_one_request(place):
    data = arange(9, 2**19)
    options = {"chunks": (1, -1), "shards": (-1, -1), "compressor": "none"}
    dr.store(data, place.url("big.zarr"), storage_options=place.options, **options)
    assert_same(place.values("big.zarr"), data)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_groups(place, zarr_format):
    dataset = xr.Dataset({"v": (("t", "y", "x"), DATA)}, {"t": np.arange(48.0)}, {"title": "maps"})
    dataset.to_zarr(place.store("a.zarr"), consolidated=False, zarr_format=zarr_format)
    for overwrite in (False, True):
        group = dr.open_group(place.url("a.zarr"), storage_options=place.options)
        dr.store(group, place.url("b.zarr"), storage_options=place.options, overwrite=overwrite)
        copied = xr.open_zarr(place.store("b.zarr"), consolidated=True, chunks=None)
        xr.testing.assert_identical(copied, dataset)
    assert set(dr.open_group(place.url("b.zarr"), storage_options=place.options)) == {"t", "v"}


def test_a_region(place):
    region = (slice(3, 8), slice(None), slice(None))
    dr.store(-DATA[3:8], place.url("maps.zarr"), region=region, storage_options=place.options)
    assert_same(place.values("maps.zarr"), np.concatenate([DATA[:3], -DATA[3:8], DATA[8:]]))
    assert place.names() == {"maps.zarr"}


def test_a_stopped_region_keeps_only_the_chunks_that_nobody_has_replaced(place, monkeypatch):
    data = arange(8, 256, 1024)
    array = zarr.create_array(
        place.store("a.zarr"), data=-data, chunks=(1, 256, 1024), compressors=None
    )
    options = {"region": (), "memory": "8MiB", "storage_options": place.options}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RemoteStaging, "finish", lambda _: 1 / 0)
        dr.store(data, place.url("a.zarr"), **options)
    array[0] = 7
    report = dr.store(data, place.url("a.zarr"), **options)
    assert report.tasks_run == 1 and report.tasks_skipped
    assert_same(array[...], data)


def test_targets_that_are_refused(place):
    x = dr.open(place.url("maps.zarr"), storage_options=place.options)
    place.files.put("papers.zarr/thesis.tex", b"words")
    for name, kind, message in [
        ("maps.zarr", ValueError, "is the source"),
        ("maps.zarr/in.zarr", ValueError, "lies inside the source"),
        ("papers.zarr", FileExistsError, "holds no Zarr array"),
    ]:
        with pytest.raises(kind, match=message):
            dr.store(x, place.url(name), storage_options=place.options, overwrite=True)
    assert place.names() == {"maps.zarr", "papers.zarr"}
    with pytest.raises(FileNotFoundError, match=r"absent\.zarr"):
        dr.open(place.url("absent.zarr"), storage_options=place.options)
    with pytest.raises(FileNotFoundError, match="s3://absent: NoSuchBucket"):
        dr.store(x, "s3://absent/a.zarr", storage_options=place.options)


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_outage_at_any_point(place, overwrite):
    def reset():
        place.files.delete([key for key in place.listing() if key.startswith("out.zarr")])
        if overwrite:
            zarr.create_array(place.store("out.zarr"), data=OLD, chunks=(1, 32, 48))

    with server.Relay(place.port) as relay:
        reach = {**server.storage_options(relay.port), "retries": 0}
        reset()
        plan = place.turn(reach, overwrite=overwrite)
        relay.reset()
        plan.run()
        requests, skipped = relay.requests, 0
        for allowed in [requests // 2, requests - 38, requests - 27, requests - 5]:
            reset()
            relay.reset(allowed)
            with pytest.raises(OSError, match="cannot reach s3://"):
                plan.run()
            relay.reset()
            seen, staged = map(place.values, ["out.zarr", "out.zarr.draster-work/new/out.zarr"])
            assert seen is None or np.array_equal(seen, NEW) or np.array_equal(seen, OLD)
            if overwrite and seen is None:
                assert_same(staged, NEW)
            recorded = "out.zarr.draster-work/journal.json" in place.listing()
            try:
                skipped += place.turn(reach, overwrite=overwrite).run().tasks_skipped
                assert place.names() == {"maps.zarr", "out.zarr"}
            except FileExistsError:
                assert seen is not None and not overwrite and not recorded
            assert_same(place.values("out.zarr"), NEW)
            assert sum(key.startswith("out.zarr/") for key in place.listing()) == 4 * 4 + 1
    assert skipped


def test_a_job_stopped_just_after_its_last_metadata_finishes(place, monkeypatch):
    seal = ZarrWriter.seal

    def seal_and_stop(writer):
        seal(writer)
        raise KeyboardInterrupt

    plan = place.turn()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ZarrWriter, "seal", seal_and_stop)
        plan.run()
    ours = bytes(place.files.get("out.zarr/zarr.json").bytes())
    zarr.open_array(place.store("out.zarr")).attrs["owner"] = "someone else"
    with pytest.raises(FileExistsError, match="exists already"):
        plan.run()
    place.files.put("out.zarr/zarr.json", ours)
    assert plan.run().tasks_skipped == plan.tasks
    assert place.names() == {"maps.zarr", "out.zarr"}
    assert_same(place.values("out.zarr"), NEW)


def test_deleting_an_unfinished_target_starts_it_again(place):
    with server.Relay(place.port) as relay:
        plan = place.turn({**server.storage_options(relay.port), "retries": 0})
        relay.reset(allowed=120)
        with pytest.raises(OSError, match="cannot reach"):
            plan.run()
    assert any("/done/" in key for key in place.listing())
    place.files.delete([key for key in place.listing() if key.startswith("out.zarr/")])
    place.turn().run()
    assert_same(place.values("out.zarr"), NEW)


def test_a_short_outage_is_ridden_out(place):
    with server.Relay(place.port) as relay:
        plan = place.turn(server.storage_options(relay.port))
        relay.reset(allowed=30)
        threading.Timer(1, relay.reset).start()
        plan.run()
    assert_same(place.values("out.zarr"), NEW)


def test_a_killed_command_resumes_at_once(place, tmp_path):
    """Its credentials come from the environment."""
    script = """if True:
        import itertools, os, sys
        from draster._cli import main
        from draster.scheduling.running.journal import Markers
        add, count = Markers.add, itertools.count()
        Markers.add = lambda *args: os.kill(os.getpid(), 9) if next(count) > 2 else add(*args)
        main()"""
    environment = {
        **os.environ,
        "AWS_ENDPOINT_URL": place.options["endpoint_url"],
        "AWS_REGION": server.REGION,
        "AWS_ACCESS_KEY_ID": server.KEY,
        "AWS_SECRET_ACCESS_KEY": server.SECRET,
    }
    words = [place.url("maps.zarr"), place.url("out.zarr"), "--pattern", "t y x -> y x t"]
    command = [sys.executable, "-c", script, "copy", *words, "--chunks=8,8,-1", "--memory=256KiB"]
    assert subprocess.run(command, env=environment, cwd=ROOT).returncode == -9
    assert place.values("out.zarr") is None
    report = place.turn().run()
    assert report.tasks_skipped >= 2 and report.seconds < lease.EXPIRY_SECONDS
    assert_same(place.values("out.zarr"), NEW)


def test_a_second_job_is_refused_and_a_dead_one_expires(place, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    first = open_staging(place.url("out.zarr"), storage_options=place.options)
    with first.lock(), pytest.raises(OSError, match=f"another job .process {os.getpid()} "):
        place.turn(overwrite=True).run()
    assert place.names() == {"maps.zarr"}

    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    place.files.put("out.zarr.draster-work/lock", json.dumps({"host": "far", "pid": 1}).encode())
    place.turn().run()
    assert place.names() == {"maps.zarr", "out.zarr"}


def test_a_job_that_lost_its_lease_does_not_publish(place):
    staging = open_staging(place.url("out.zarr"), overwrite=True, storage_options=place.options)
    with staging.lock():
        staging.folder.write("out.zarr/zarr.json", [b"{}"])
        place.files.put("out.zarr.draster-work/lock", b'{"job": "another"}')
        with pytest.raises(OSError, match="another job"):
            staging.publish(["out.zarr"])
    assert "out.zarr" not in place.names()
    assert "out.zarr.draster-work/lock" in place.listing()


def test_secrets_never_show(place, monkeypatch, caplog):
    caplog.set_level(0)
    plan = place.turn(scratch=place.url("scratch"))
    shown = [
        repr(plan),
        getattr(plan, "_repr_html_", str)(),
        repr(open_folder(place.url("x"), storage_options=place.options).connection),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(remote.RemoteFolder, "remove", lambda folder: None)
        patch.setattr(RemoteStaging, "finish", lambda staging: None)
        shown.append(repr(plan.run()))
    shown.append(bytes(place.files.get("out.zarr.draster-work/journal.json").bytes()).decode())
    for wrong in ({"secret": "wrong-" + server.SECRET}, {"token": server.SECRET, "key": "nobody"}):
        folder = open_folder(place.url("x"), storage_options={**place.options, **wrong})
        for action in (folder.keys, lambda: folder.write("big", [bytes(2**23)])):  # noqa: B023
            with pytest.raises(OSError, match="cannot reach") as caught:
                action()
            shown.append(whole_story(caught.value))
    text = "".join([*shown, caplog.text, *place.listing()])
    assert server.SECRET not in text and server.KEY not in text


def test_the_usual_ways_to_give_credentials(place, tmp_path):
    endpoint = place.options["endpoint_url"]
    (tmp_path / ".aws").mkdir()
    keys = f"aws_access_key_id={server.KEY}\naws_secret_access_key={server.SECRET}\n"
    (tmp_path / ".aws/credentials").write_text(f"[default]\n{keys}[lab]\n{keys}")
    where = {"endpoint_url": endpoint, "region_name": server.REGION}
    for options in [
        {"key": server.KEY, "secret": server.SECRET, "anon": False, "client_kwargs": where},
        {"aws_access_key_id": server.KEY, "aws_secret_access_key": server.SECRET, **where},
        {"profile": "lab", **where},
        where,
    ]:
        assert dr.open(place.url("maps.zarr"), storage_options=options).shape == DATA.shape
    with pytest.raises(PermissionError, match="check the credentials"):
        dr.open(place.url("maps.zarr"), storage_options={"anon": True, **where})


def test_the_lease_is_checked_before_a_new_target_opens(place, monkeypatch):
    add = Markers.add

    def add_and_lose_the_lease(*args):
        add(*args)
        place.files.put("out.zarr.draster-work/lock", b'{"job": "another"}')

    monkeypatch.setattr(Markers, "add", add_and_lose_the_lease)
    with pytest.raises(OSError, match="another job"):
        place.turn().run()
    assert place.values("out.zarr") is None


def test_the_old_target_outlives_a_copy_that_the_store_refuses(place, monkeypatch):
    zarr.create_array(place.store("out.zarr"), data=OLD)

    def refuse(self, other, keys):
        raise OSError("the copy source is larger than the maximum allowable size")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="larger than"):
        patch.setattr(remote.RemoteFolder, "copy_to", refuse)
        place.turn(overwrite=True).run()
    assert_same(place.values("out.zarr"), OLD)
    assert place.turn(overwrite=True).run().tasks_run == 0
    assert_same(place.values("out.zarr"), NEW)


def test_files_too_large_to_copy_are_refused_by_the_plan(place):
    x, options = dr.broadcast_to(dr.asarray(1), (6, 2**27)), {"storage_options": place.options}
    options |= {"chunks": -1, "compressor": "none", "memory": "32GiB"}
    dr.plan(x, place.url("big.zarr"), **options)
    with pytest.raises(ValueError, match="S3 copies at most"):
        dr.plan(x, place.url("big.zarr"), overwrite=True, **options)


@pytest.mark.parametrize("key", ["out.zarr/notes/thesis.tex", "out.zarr.draster-work/a/thesis.tex"])
def test_a_users_object_is_never_deleted(place, key):
    zarr.create_array(place.store("out.zarr"), data=OLD)
    place.files.put(key, b"precious")
    before = place.listing()
    with pytest.raises(FileExistsError, match=r"thesis\.tex"):
        place.turn(overwrite=True).run()
    assert place.listing() == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_chunk_that_is_lost_before_the_rerun_is_written_again(place, monkeypatch, overwrite):
    def stop(_):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(ZarrWriter, "seal", stop)
        place.turn(overwrite=overwrite).run()
    place.files.delete(next(key for key in place.listing() if "out.zarr/c/" in key))
    assert place.turn(overwrite=overwrite).run().tasks_run >= 1
    assert_same(place.values("out.zarr"), NEW)


def test_a_dask_arrays_own_store_is_not_a_target(place):
    import dask.array as da

    x = da.from_zarr(zarr.open_array(place.store("maps.zarr"), mode="r"))[::-1]
    with pytest.raises(ValueError, match="is the source"):
        dr.store(x, place.url("maps.zarr"), region=(), storage_options=place.options)


def test_an_obstore_store_as_target_and_source(port):
    store = server.reference_store(port, f"{uuid.uuid4().hex}/archive")
    dr.store(DATA[:9], store, chunks=(4, -1, -1))
    dr.store(DATA[9:], store, append=0)
    wrapped = zarr.storage.ObjectStore(store)
    assert_same(zarr.open_array(wrapped)[...], DATA)
    assert_same(dr.open(wrapped).T.compute(), DATA.T)
    with pytest.raises(ValueError, match="sources are never changed"):
        dr.store(dr.asarray(zarr.open_array(wrapped)).T, store, overwrite=True)


def test_a_split_shuffle_with_everything_on_s3(place, monkeypatch):
    monkeypatch.setattr(estimate, "_ROW_COST", 2**26)  # so that so small a job takes buckets
    monkeypatch.setattr(GatherRouter, "_enough_rows", lambda *_: 16)
    y = dr.shuffle(dr.open(place.url("maps.zarr"), storage_options=place.options), seed=1)
    options = {"chunks": (8, -1, -1), "verify": True, "storage_options": place.options}
    plan = dr.plan({"train": y[:40], "valid": y[40:]}, place.url("out.zarr"), **options)
    assert [route.has_buckets for route in plan._schedule.routes] == [True, True]
    plan.run()
    parts = [place.values(f"out.zarr/{name}") for name in ("train", "valid")]
    assert_same(np.concatenate(parts), dr.shuffle(DATA, seed=1))
    assert place.names() == {"maps.zarr", "out.zarr"}


def test_a_last_url_that_looks_like_a_source_is_kept(place):
    for day in range(3):
        zarr.create_array(place.store(f"day{day}.zarr"), data=DATA[day])
    urls = [place.url(f"day{day}.zarr") for day in range(3)]
    flags = ["--overwrite", "--storage-options", json.dumps(place.options)]
    assert "looks like one of the sources" in draster("copy", *urls, *flags, fails=True)
    assert_same(place.values("day2.zarr"), DATA[2])
