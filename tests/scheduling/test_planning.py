"""Plans for terabytes, on shapes alone."""

import collections
from threading import get_ident

import numpy as np
import pytest
import zarr

import draster as dr
from draster._expr import encoded
from draster._formats.zarr.sink import ZarrSink
from draster._formats.zarr.source import ZarrSource
from draster.scheduling.planning.route import Route, Router, Spill
from draster.scheduling.running.journal import Markers
from tests.support import arange, assert_same


@pytest.fixture
def plan(tmp_path):
    def corner_turn(shape, chunks, target_chunks, memory, **options):
        source = tmp_path / "in.zarr"
        zarr.create_array(source, shape=shape, chunks=chunks, dtype="f4", overwrite=True, **options)
        options = {"chunks": target_chunks, "memory": memory, "scheduler": "synchronous"}
        return dr.plan(dr.open(source), tmp_path / "out.zarr", **options)

    return corner_turn


def test_a_reanalysis_takes_two_passes_and_tasks_in_proportion(plan):
    found = plan((350640, 721, 1440), (1, 721, 1440), (350640, 7, 8), "2GB")
    nbytes = 350640 * 721 * 1440 * 4
    assert (found.passes, found.scratch_bytes, found.written_bytes) == (2, nbytes, 2 * nbytes)
    assert found.read_bytes < 2.05 * nbytes
    assert found.tasks < 4 * nbytes / 10**9
    assert found.memory_bytes <= 2 * 10**9


def test_passes_grow_only_as_the_budget_shrinks(plan):
    job = ((2**20, 2**14, 2**14), (1, 1024, 1024), (2**20, 2, 2))
    passes = [plan(*job, memory).passes for memory in ("64GiB", "2GiB", "128MiB")]
    assert passes[0] == 2
    assert passes == sorted(passes)
    assert 3 <= passes[-1] <= 5


def test_uncompressed_chunks_and_aligned_ones_need_no_scratch(plan):
    job = ((512, 1024, 1024), (1, 1024, 1024), (512, 32, 32), "512MiB")
    assert plan(*job, compressors=None).passes == 1
    assert plan(*job).passes == 2
    aligned = plan((10**5, 1024, 1024), (1, 1024, 1024), (16, 256, 256), "512MiB")
    assert (aligned.passes, aligned.read_bytes) == (1, 10**5 * 2**22)


@pytest.mark.parametrize(
    ("cache_bytes", "compressors", "passes"),
    [(2**33, None, 1), (2**30, None, 2), (2**33, "auto", 2)],
)
def test_beyond_the_page_cache_one_pass_needs_neighbours_to_share_reads(
    plan, monkeypatch, cache_bytes, compressors, passes
):
    for module in ("budget", "passes"):
        monkeypatch.setattr(
            f"draster.scheduling.planning.{module}.page_cache_bytes", lambda: cache_bytes
        )
    job = ((5120, 1024, 1024), (1, 1024, 1024), (5120, 32, 32), "352MiB")
    assert plan(*job, compressors=compressors).passes == passes


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
def test_slabs_start_in_order(tmp_path, monkeypatch, scheduler):
    started = collections.defaultdict(list)  # by thread, since two may overtake each other
    monkeypatch.setattr(Markers, "has", lambda _, number, slab: started[get_ident()].append(slab))
    monkeypatch.setattr("draster.scheduling.running.schedulers.usable_cores", lambda: 2)
    x = arange(200, 1024)
    options = {"chunks": (1, -1), "compressor": "none", "sync": False, "memory": "64KiB"}
    dr.store(x, tmp_path / "out.zarr", scheduler=scheduler, **options)
    assert sum(map(len, started.values())) > 20
    assert all(slabs == sorted(slabs) for slabs in started.values())


def test_a_slice_reads_only_its_chunks(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", shape=(10**6, 100), chunks=(10, 100), dtype="u1")
    found = dr.plan(dr.open(tmp_path / "in.zarr")[::1000], tmp_path / "out.npy")
    assert found.read_bytes == 1000 * 1000


def test_a_tangled_reshape_takes_one_more_pass(tmp_path):
    x = arange(1009, 613)
    np.save(tmp_path / "in.npy", x)
    tangled = dr.reshape(dr.open(tmp_path / "in.npy").T, x.shape).T
    found = dr.plan(tangled, tmp_path / "out.zarr", chunks=(100, 100), memory="2MiB")
    assert found.passes == 2
    found.run()
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], x.T.reshape(x.shape).T)


def test_a_tangle_is_not_followed_in_search_of_chunks_to_copy(tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "in.zarr", shape=(8191, 8209), chunks=(256, 256), dtype="f4")
    x, lower, counts = dr.open(tmp_path / "in.zarr"), encoded.lower, []
    for _ in range(5):
        x = dr.reshape(x.T, x.shape)[1:]

    def counted(*args):
        for count, piece in enumerate(lower(*args)):
            counts.append(count)
            assert count < 10
            yield piece

    monkeypatch.setattr(encoded, "lower", counted)
    assert dr.plan(x, tmp_path / "out.zarr", chunks=(256, 256)).passes > 1
    assert counts


def test_no_spill_is_priced_whose_codec_alone_outweighs_its_gain(tmp_path, monkeypatch):
    for module in ("budget", "passes"):
        monkeypatch.setattr(f"draster.scheduling.planning.{module}.page_cache_bytes", lambda: 2**33)
    monkeypatch.setattr(Router, "_spilling", lambda *_: pytest.fail("a spill was priced"))
    zarr.create_array(tmp_path / "in.zarr", shape=(65537, 65521), chunks=(1024, 1024), dtype="f4")
    x = dr.open(tmp_path / "in.zarr")
    for _ in range(3):
        x = dr.reshape(x.T, x.shape)[1:]
    options = {"chunks": (1024, 1024), "memory": "2GB", "scheduler": "synchronous"}
    routes = dr.plan(x, tmp_path / "out.zarr", **options)._schedule.routes
    assert [spill.compressed for spill in routes[0].spills] == [True, True]


@pytest.mark.parametrize("compressed", [False, True])
def test_a_route_of_three_passes_runs_right(tmp_path, monkeypatch, compressed):
    spills = (Spill((), (3, 50, 40), (11, 17, 13), compressed), Spill((), (11, 17, 13)))
    monkeypatch.setattr(Router, "route", lambda *_: Route(spills, (60, 4, 8)))
    x = arange(60, 50, 40)
    zarr.create_array(tmp_path / "in.zarr", data=x, chunks=(1, 50, 40))
    options = {"chunks": (60, 4, 4), "sync": False, "verify": True}
    found = dr.plan(dr.open(tmp_path / "in.zarr"), tmp_path / "out.zarr", **options)
    assert (found.passes, found.scratch_bytes) == (3, 2 * x.nbytes)
    found.run()
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], x)


def test_scratch_is_compressed_beyond_the_page_cache_if_the_source_is(plan, monkeypatch):
    def compressed(**options):
        found = plan((5120, 1024, 1024), (1, 1024, 1024), (5120, 32, 32), "352MiB", **options)
        return [spill.compressed for spill in found._schedule.routes[0].spills]

    for cache_bytes, expected in [(2**40, False), (2**30, True)]:
        for module in ("budget", "passes"):
            name = f"draster.scheduling.planning.{module}.page_cache_bytes"
            monkeypatch.setattr(name, lambda nbytes=cache_bytes: nbytes)
        assert compressed() == [expected]
    assert compressed(compressors=None) == [False]


def test_a_resumed_job_writes_again_a_compressed_spill_that_was_cut_short(tmp_path, monkeypatch):
    route = Route((Spill((), (10, 50, 40), (60, 10, 40), compressed=True),), (60, 10, 40))
    x = arange(60, 50, 40)
    zarr.create_array(tmp_path / "in.zarr", data=x, chunks=(1, 50, 40))

    def store():
        source, target = dr.open(tmp_path / "in.zarr"), tmp_path / "out.zarr"
        return dr.store(source, target, chunks=(60, 5, 5), scheduler="synchronous")

    with monkeypatch.context() as patch:
        patch.setattr(Router, "route", lambda *_: route)
        patch.setattr(ZarrSink, "write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store()
    (file,) = tmp_path.glob("out.zarr.draster-work/scratch/*/2.0.0")
    assert file.stat().st_size < x.nbytes / 6 / 2
    file.write_bytes(file.read_bytes()[:-1])
    report = store()
    assert (report.tasks_skipped, report.tasks_run) == (5, 6)
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], x)


@pytest.mark.parametrize(("libraries", "roomy"), [((), True), (("not loaded",), False)])
def test_a_later_job_has_larger_slabs(tmp_path, monkeypatch, libraries, roomy):
    monkeypatch.setattr("draster.scheduling.planning.budget._LIBRARIES", libraries)
    monkeypatch.setattr("draster.scheduling.running.schedulers.usable_cores", lambda: 2)
    layout = {"shape": (256, 1024, 1024), "chunks": (1, 1024, 1024), "dtype": "f4"}
    lz4 = zarr.codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")
    zarr.create_array(tmp_path / "in.zarr", compressors=lz4, **layout)
    options = {"chunks": (-1, 32, 32), "memory": "256MiB", "scheduler": "threads"}
    found = dr.plan(dr.open(tmp_path / "in.zarr"), tmp_path / "out.zarr", **options)
    assert (found._schedule.passes[0].slab_bytes >= 2**26) == roomy


def test_compute_reads_the_index_of_each_shard_once(tmp_path, monkeypatch):
    layout = {"chunks": (4, 64, 64), "shards": (32, 256, 256), "dtype": "u2"}
    zarr.create_array(tmp_path / "in.zarr", shape=(64, 1024, 1024), **layout)
    counts = []
    monkeypatch.setattr(ZarrSource, "read", lambda self, box, out: counts.append(self.indexes(box)))
    dr.open(tmp_path / "in.zarr").compute(scheduler="synchronous")
    assert sum(counts) == 32
