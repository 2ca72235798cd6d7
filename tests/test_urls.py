"""Checking URLs, and reading from a web server on loopback."""

import functools
import gc
import http.server
import itertools
import multiprocessing
import pathlib
import subprocess
import sys
import threading

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import draster as dr
from draster._formats.registry import open_contents
from draster._io.opening import open_folder
from tests import s3_server as server
from tests.support import arange, assert_same, whole_story

pytestmark = [pytest.mark.filterwarnings("ignore:::zarr"), pytest.mark.usefixtures("no_cloud")]

DATA = arange(48, 32, 32) + 1


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("s3://bucket/a", {"secrett": "hidden"}, "no option 'secrett'"),
        ("s3://bucket/a", {"secret": "hidden"}, "both key and secret"),
        ("s3://bucket/a", {"endpoint_url": "127.0.0.1:1"}, "must start with http"),
        ("s3://me:hidden@bucket/a", {}, "not in the URL"),
        ("s3:///a", {}, "names no host or bucket"),
        ("ftp://me:hidden@127.0.0.1/a", {}, "ftp:// is not supported"),
    ],
)
def test_bad_urls_and_options_are_refused_without_a_request(url, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        open_folder(url, storage_options=options)
    assert "hidden" not in str(caught.value)


def test_a_url_that_has_lost_a_slash_is_not_taken_for_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (dr.open, functools.partial(dr.store, DATA)):
        with pytest.raises(ValueError, match="a URL starts with s3://, not s3:/;"):
            use(pathlib.Path("s3://bucket/a.zarr"))
    assert not list(tmp_path.iterdir())


class Pages(http.server.SimpleHTTPRequestHandler):
    """Python's own server, which knows no ranges. `/private` needs a signed query."""

    def send_head(self):
        if self.path.endswith("?signature=get") and self.command != "GET":
            return self.send_error(403)
        if self.path.startswith("/private") and not self.path.endswith("?signature=hidden"):
            return self.send_error(403)
        return super().send_head()

    def log_message(self, *args):
        pass


@pytest.fixture
def site(tmp_path):
    handler = functools.partial(Pages, directory=tmp_path)
    with http.server.ThreadingHTTPServer((server.HOST, 0), handler, False) as web:
        web.request_queue_size = 128
        web.server_bind()
        web.server_activate()
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://{server.HOST}:{web.server_port}"
        web.shutdown()


def test_reading_from_a_web_server(site, tmp_path):
    np.save(tmp_path / "a b.npy", DATA)
    zarr.create_array(tmp_path / "sharded", data=DATA, chunks=(4, 32, 32), shards=(24, 32, 32))
    xr.Dataset({"v": (("t", "y", "x"), DATA)}).to_zarr(tmp_path / "group.zarr")
    for path, name in [("a%20b.npy", None), ("sharded/", None), ("group.zarr", "v")]:
        assert_same(dr.open(f"{site}/{path}", name)[20:30, 1].compute(), DATA[20:30, 1])
    with pytest.raises(FileNotFoundError, match="absent"):
        dr.open(f"{site}/absent.npy")
    with pytest.raises(PermissionError, match="read-only"):
        dr.store(DATA, f"{site}/out.zarr")


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_process_is_refused_and_does_not_hang(site):
    def child():
        with pytest.raises(RuntimeError, match="spawn"):
            open_folder(site).stat("a")

    assert open_folder(site).stat("a") is None
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_a_signed_url_is_used_but_not_shown(site, tmp_path):
    np.save(tmp_path / "private.npy", DATA)
    x = dr.open(f"{site}/private.npy?signature=hidden")
    plan = dr.plan(x, tmp_path / "out.npy")
    plan.run()
    assert_same(np.load(tmp_path / "out.npy"), DATA)
    with pytest.raises(PermissionError, match=r"private\.npy") as caught:
        dr.open(f"{site.replace('//', '//me:hidden@')}/private.npy?signature=hidden2")
    assert "hidden" not in "".join(itertools.chain(map(repr, (x, plan)), whole_story(caught.value)))


def test_a_url_that_is_signed_for_get_alone(site, tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    dr.store(dr.open(f"{site}/a.npy?signature=get"), tmp_path / "out.npy")
    assert_same(np.load(tmp_path / "out.npy"), DATA)
    with pytest.raises(FileNotFoundError):
        dr.open(f"{site}/absent.npy?signature=get")


def test_hdf5_by_url_never_reads_another_file_as_this_one(site, tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file["x"] = DATA
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=2**13) as file:
        file["x"], file["link"] = -DATA, h5py.ExternalLink("part.h5", "x")
        for name, holder in {"far": "part.h5", "near": "."}.items():
            layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
            layout[...] = h5py.VirtualSource(holder, "x", DATA.shape)
            file.create_virtual_dataset(name, layout)
    assert set(open_contents(f"{site}/a.h5").unreadable) == {"far", "link"}
    assert_same(dr.open(f"{site}/a.h5", "near"), -DATA)


def test_no_thread_collects_while_h5py_waits_for_a_request(site, tmp_path):
    def note(phase, info):
        # An h5py object that was collected now would wait for this lock for ever.
        if phase == "start" and threading.current_thread().name == "draster-requests":
            free.append(h5py._objects.phil.acquire(False))
            if free[-1]:
                h5py._objects.phil.release()

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = ["a", "bc"]
    free, thresholds = [], gc.get_threshold()
    gc.callbacks.append(note)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        values = np.asarray(dr.open(f"{site}/a.h5"))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert values.tolist() == ["a", "bc"]
    assert free and all(free) and gc.isenabled()


@pytest.mark.parametrize("file_bytes", [2**24, 10**11, 5 * 2**40])
def test_an_upload_stays_within_the_parts_that_s3_allows(monkeypatch, file_bytes):
    from draster._io.connection import Connection

    class Store:
        def put(self, path, blocks, chunk_size, max_concurrency):
            assert 5 * 2**20 <= chunk_size <= 5 * 2**30
            assert file_bytes / chunk_size <= 10_000
            held.append(min(file_bytes, (max_concurrency + 1) * chunk_size))

    monkeypatch.setattr(Connection, "store", Store())
    folder, held = open_folder("s3://bucket/a"), []
    folder.write_many([("key", [bytes(2**23)])], file_bytes=file_bytes)
    assert folder.write_overhead_bytes(file_bytes) >= held[0]


def test_an_overlong_raw_chunk_is_reported(site, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=DATA, chunks=(4, 32, 32), compressors=None)
    with open(tmp_path / "a.zarr/c/0/0/0", "ab") as chunk:
        chunk.write(b"more")
    with pytest.raises(ValueError, match="c/0/0/0 is truncated or corrupt: it has"):
        dr.open(f"{site}/a.zarr")[0].compute()


@pytest.mark.parametrize("suffix", [".npy", ".h5"])
def test_headers_are_read_side_by_side(site, tmp_path, monkeypatch, suffix):
    for n in range(5):
        dr.store(DATA[n], tmp_path / f"{n}{suffix}", sync=False)
    together, send_head = threading.Barrier(4, timeout=30), Pages.send_head

    def wait_for_the_others(pages):
        if pages.command == "HEAD" and not pages.path.startswith("/0"):
            together.wait()
        return send_head(pages)

    with monkeypatch.context() as patch:
        patch.setattr(Pages, "send_head", wait_for_the_others)
        x = dr.open([f"{site}/{n}{suffix}" for n in range(5)])
    assert not together.broken and gc.isenabled()
    assert_same(x.compute(), DATA[:5])


SLOW_HANDOVER = """
import asyncio, os, sys, threading, time
import numpy as np, draster as dr

hand_over = asyncio.BaseEventLoop.call_soon_threadsafe

def slowly(*args, **options):
    if threading.current_thread() is threading.main_thread():
        return hand_over(*args, **options)
    os.write(1, b"(")
    handle = hand_over(*args, **options)
    time.sleep(0.3)
    os.write(1, b")")
    return handle

asyncio.BaseEventLoop.call_soon_threadsafe = slowly
assert np.asarray(dr.open(sys.argv[1])).tolist() == [0, 1, 2, 3]
"""


def test_python_does_not_exit_under_a_thread_that_hands_over_a_result(site, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(4))
    command = [sys.executable, "-c", SLOW_HANDOVER, f"{site}/a.npy"]
    marks = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert marks.count(b"(") == marks.count(b")") > 0
