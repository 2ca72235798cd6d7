"""`store` and `plan`, with results read back by zarr-python and NumPy."""

import ml_dtypes
import numpy as np
import pytest
import zarr

import draster as dr
from draster._formats.zarr.sink import ZarrSink
from tests.support import arange, assert_same, smallest_budget


@pytest.fixture
def stored(tmp_path):
    def make(array, chunks, name="in.zarr", **options):
        zarr.create_array(tmp_path / name, data=array, chunks=chunks, **options)
        return dr.open(tmp_path / name)

    return make


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def read(path):
    return zarr.open_array(path, mode="r")[...]


@pytest.mark.parametrize("layout", [{"chunks": (20, 20)}, {"chunks": (5, 5), "shards": (20, 20)}])
def test_each_chunk_or_shard_has_one_writer(stored, out, layout, monkeypatch):
    boxes, write = [], ZarrSink.write
    monkeypatch.setattr(ZarrSink, "write", lambda s, b, d: boxes.append(b) or write(s, b, d))
    x = stored(arange(60, 60), (5, 5))
    layout = {**layout, "compressor": "gzip"}  # or the chunks would be copied, in one task
    dr.store(x, out, memory=smallest_budget(x, out, **layout), **layout)
    assert_same(read(out), arange(60, 60))
    assert len(boxes) > 1
    assert sum(box.size for box in boxes) == 3600
    assert all(edge % 20 == 0 for box in boxes for edge in box.start + box.stop)


def test_a_region_across_chunk_seams(stored, out):
    expected = -arange(80, 60)
    zarr.create_array(out, data=expected, chunks=(10, 60))
    dr.store(stored(arange(60, 60), (10, 60)), out, region=(slice(7, 67),), verify=True)
    expected[7:67] = arange(60, 60)
    assert_same(read(out), expected)


def test_a_region_by_dimension_name_and_its_refusals(out):
    expected = -arange(20, 30)
    zarr.create_array(out, data=expected, chunks=(4, 4), shards=(8, 8), dimension_names=["t", "x"])
    dr.store(arange(5, 11, dtype="int16"), out, region={"x": slice(-13, -2), "t": slice(6, 11)})
    expected[6:11, -13:-2] = arange(5, 11)
    with pytest.raises(ValueError, match=r"shape \(2, 30\)"):
        dr.store(arange(3, 30), out, region=slice(0, 2))
    with pytest.raises(TypeError, match="could lose values"):
        dr.store(np.ones((2, 30)), out, region=slice(0, 2))
    with pytest.raises(ValueError, match="is the source"):
        dr.store(dr.open(out)[2:4], out, region=slice(0, 2))
    assert_same(read(out), expected)


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ((30, 60), (30, 60)),
        ([-1, 7], (60, 7)),
        ({"t": -1, 1: 4}, (60, 4)),
        (8, (8, 8)),
        (((25, 25, 10), (60,)), (25, 60)),
        (None, (1, 60)),
    ],
)
def test_the_chunks_are_those_asked_for(stored, out, chunks, expected):
    dr.store(stored(arange(60, 60), (1, 60), dimension_names=["t", "x"]), out, chunks=chunks)
    assert zarr.open_array(out).chunks == expected
    assert_same(read(out), arange(60, 60))


@pytest.mark.parametrize(
    ("array", "chunks", "step"),
    [
        (arange(10, 6), (3, 4), lambda xp, x: xp.reshape(x, (4, 15))),
        (arange(12, 8), (5, 8), lambda xp, x: xp.reshape(x, (4, 3, 8))),
        (arange(4), (3,), lambda xp, x: xp.pad(x, (1, 9), "wrap")),
        (arange(3, 5, 6), (2, 2, 2), lambda xp, x: x[1, :, [4, 0]]),
        (arange(0, 5), (2, 2), lambda xp, x: x.T),
        (arange(), (), lambda xp, x: x),
    ],
)
def test_any_chunking(stored, out, array, chunks, step):
    dr.store(step(dr, stored(array, chunks)), out)
    assert_same(read(out), step(np, array))


def test_odd_reflection_is_refused_by_name():
    with pytest.raises(ValueError, match="reflect_type"):
        dr.pad(dr.asarray(arange(5, 4)), 2, "reflect", reflect_type="odd")


def test_a_long_edge_pad_stays_in_the_budget(stored, out):
    x = arange(3000, 3000)
    padded = dr.pad(stored(x, (500, 500), compressors=None), ((20_000, 0), (0, 0)), "edge")
    plan = dr.plan(padded, out, memory="32MiB", compressor="zstd", sync=False)
    assert plan.memory_bytes <= 32 * 2**20
    plan.run()
    result = zarr.open_array(out)
    assert result.chunks == (500, 500)
    assert_same(result[19_400:], np.pad(x, ((600, 0), (0, 0)), "edge"))
    assert_same(result[:3], x[[0, 0, 0]])


def test_shuffled_rows_take_few_tasks(stored, out):
    x, order = arange(200_000, 64), np.random.default_rng(0).permutation(200_000)
    shuffled = dr.take(stored(x, (1000, 64), compressors=None), order, axis=0)
    report = dr.store(shuffled, out, memory="64MiB", sync=False)
    assert report.tasks_run <= 200
    assert_same(read(out), x[order])


def test_windows_take_few_tasks(out):
    zarr.create_array(out.with_stem("in"), shape=(300, 256, 256), chunks=(1, 256, 256), dtype="i4")
    windows = dr.sliding_window_view(dr.open(out.with_stem("in")), 48, axis=0)
    assert dr.plan(windows, out, memory="512MiB").tasks <= 2 * 300


def test_stacked_memory_maps_are_not_read_until_needed(tmp_path):
    planes = []
    for number in range(400):
        np.save(tmp_path / f"{number}.npy", np.zeros((4, 4), "int32"))
        planes.append(dr.asarray(np.load(tmp_path / f"{number}.npy", mmap_mode="r")))
    stacked = dr.stack(planes, axis=-1)
    for number in range(400):
        np.load(tmp_path / f"{number}.npy", mmap_mode="r+")[...] = number
    assert_same(stacked.compute(), np.broadcast_to(arange(400), (4, 4, 400)))


def test_a_mosaic_takes_one_pass(stored, out):
    tiles = np.random.default_rng(0).integers(0, 256, (400, 50, 50, 3), "uint8")
    mosaic = dr.rearrange(stored(tiles, (1, 50, 50, 3)), "(a b) y x c -> (a y) (b x) c", a=20)
    plan = dr.plan(mosaic, out, chunks=(100, 100, 3), memory="2MiB")
    assert (plan.passes, plan.scratch_bytes) == (1, 0)
    plan.run()
    assert_same(read(out), tiles.reshape(20, 20, 50, 50, 3).swapaxes(1, 2).reshape(1000, 1000, 3))


def test_bfloat16_stays_bfloat16_or_is_refused(out):
    x = arange(768, 2304, dtype="uint16").view(ml_dtypes.bfloat16)
    dr.store(dr.asarray(x).T, out)
    assert_same(dr.open(out).compute(), x.T)
    with pytest.raises((TypeError, ValueError), match="bfloat16"):
        dr.store(x, out.with_suffix(".npy"))


def test_metadata_follows_the_axes(stored, out):
    x = stored(
        arange(6, 8, 10),
        (1, 8, 10),
        attributes={"units": "K"},
        fill_value=-9,
        dimension_names=["time", "lat", "lon"],
        compressors=zarr.codecs.GzipCodec(level=3),
    )
    dr.store(dr.rearrange(dr.pad(x[::2], 1), "t y x -> y x t"), out)
    result = zarr.open_array(out)
    assert result.metadata.dimension_names == ("lat", "lon", "time")
    assert (dict(result.attrs), result.fill_value) == ({"units": "K"}, -9)
    assert result.compressors == (zarr.codecs.GzipCodec(level=3),)


def test_a_compressed_corner_turn_takes_two_passes_and_leaves_no_scratch(stored, out, tmp_path):
    x = arange(128, 256, 256)
    turned = dr.permute_dims(stored(x, (1, 256, 256)), (1, 2, 0))
    scratch = tmp_path / "scratch"
    plan = dr.plan(turned, out, chunks=(16, 16, -1), memory="12MiB", scratch=scratch, sync=False)
    assert (plan.passes, plan.scratch_bytes, plan.written_bytes) == (2, x.nbytes, 2 * x.nbytes)
    assert plan.read_bytes == 2 * x.nbytes
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]
    plan.run()
    assert_same(read(out), x.transpose(1, 2, 0))
    assert not list(scratch.glob("*"))
    assert dr.plan(turned, out, chunks=(16, 16, -1), memory="1GiB").passes == 1


def test_the_budget_that_an_error_names_works_and_is_near_the_least(stored, out):
    x = stored(arange(100, 100), (50, 50))
    smallest = smallest_budget(x, out, chunks=(25, 100))
    with pytest.raises(dr.MemoryBudgetError):
        dr.store(x, out, chunks=(25, 100), memory=smallest * 4 // 5)
    assert [path.name for path in out.parent.iterdir()] == ["in.zarr"]
    dr.store(x, out, chunks=(25, 100), memory=smallest)
    assert_same(read(out), arange(100, 100))


def test_compute_counts_its_result(stored):
    x = stored(arange(500, 500), (50, 50))
    with pytest.raises(dr.MemoryBudgetError, match="store"):
        x.compute(memory=x.nbytes // 2)
    assert_same(x.T.compute(memory=2 * x.nbytes, scheduler="synchronous"), arange(500, 500).T)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"chunks": (2, 2, 2)}, ValueError, "one entry for each axis"),
        ({"chunks": (0, 2)}, ValueError, "positive"),
        ({"chunks": (2.5, 2)}, TypeError, "integers"),
        ({"chunks": {"depth": 2}}, ValueError, "'depth'"),
        ({"chunks": (4, 4), "shards": (6, 8)}, ValueError, "whole multiples"),
        ({"compressor": "lzma"}, ValueError, "zstd"),
        ({"zarr_format": 4}, ValueError, "2 or 3"),
        ({"memory": "plenty"}, ValueError, "not a size"),
        ({"memory": "-1GB"}, ValueError, "not a size"),
        ({"scheduler": "processes"}, ValueError, "scheduler"),
        ({"device": "tpu"}, ValueError, "'cpu' or 'cuda'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(out, options, error, message):
    with pytest.raises(error, match=message):
        dr.store(arange(8, 8), out, **options)
    assert not list(out.parent.iterdir())


def test_an_existing_target_needs_overwrite(out):
    dr.store(arange(4), out)
    with pytest.raises(FileExistsError, match="overwrite"):
        dr.store(arange(5), out)
    assert_same(read(out), arange(4))
    dr.store(arange(5), out, overwrite=True)
    assert_same(read(out), arange(5))
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("target", ["in.zarr", "in.zarr/c/inner.zarr"])
def test_sources_are_never_targets(stored, tmp_path, target):
    x = stored(arange(6, 6), (2, 2))
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match="source"):
        dr.store(x.T, tmp_path / target, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_too_little_disk_is_found_first(out):
    petabyte = dr.broadcast_to(dr.asarray(arange(1024)), (2**38, 1024))
    with pytest.raises(OSError, match="too little disk space"):
        dr.store(petabyte, out.with_suffix(".npy"))
    assert not list(out.parent.iterdir())


def test_verify_finds_a_wrong_kernel(out, monkeypatch):
    from draster._kernels import cpu

    monkeypatch.setattr(cpu, "run_table", lambda *args, **kwargs: None)
    with pytest.raises(OSError, match="verification failed"):
        dr.store(dr.asarray(arange(9, 9)).T, out, verify=True)
    assert not out.exists()
