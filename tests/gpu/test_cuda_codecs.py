"""Chunks that the GPU decodes and encodes, against zarr-python, TensorStore and NumPy."""

import functools
import itertools
import os
import subprocess
import sys

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zarr

import draster as dr
from draster._storage import gpu_codecs
from draster._storage.memory import MemorySource
from tests.gpu.damage import codec_for, damaged, sample
from tests.support import ROOT, arange, assert_same

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "sync": False, "scheduler": "synchronous"}


@pytest.fixture
def coded(monkeypatch):
    """Count the chunks that nvCOMP is given."""
    pytest.importorskip("nvidia.libnvcomp")
    from draster._kernels.cuda import nvcomp

    counts = {"decode": 0, "encode": 0}

    def counting(run, name, count, *arguments):
        counts[run.__name__] += count
        run(name, count, *arguments)

    for kind in counts:
        monkeypatch.setattr(nvcomp, kind, functools.partial(counting, getattr(nvcomp, kind)))
    return counts


def field(shape, dtype):
    """Return noisy values with a corner of zeros, which is not stored."""
    values = np.random.default_rng(0).poisson(300, shape).astype(dtype)
    values[: shape[0] // 3, : shape[1] // 2] = 0
    return values


def through_tensorstore(path):
    tensorstore = pytest.importorskip("tensorstore")
    driver = "zarr3" if (path / "zarr.json").exists() else "zarr"
    return (
        tensorstore.open({"driver": driver, "kvstore": f"file://{path}"}).result().read().result()
    )


LAYOUTS = {
    "files": {},
    "shards": {"shards": (14, 100, 99)},
    "level 19": {"compressors": zarr.codecs.ZstdCodec(level=19)},
    "fortran": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Zstd(1)},
    "lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "shuffle": {"zarr_format": 2, "compressors": numcodecs.Zstd(1), "filters": "shuffle"},
}


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunks_are_decoded_on_the_gpu(tmp_path, coded, layout, dtype):
    x, options = field((61, 230, 190), dtype), dict(LAYOUTS[layout])
    if "filters" in options:
        options["filters"] = [numcodecs.Shuffle(x.itemsize)]
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(7, 50, 33), fill_value=0, **options)
    lazy = dr.open(tmp_path / "x.zarr")
    for chain in (
        lambda a: a,
        lambda a: a[3:, ::-2, 5:-1].transpose(2, 0, 1),
        lambda a: a.astype("f8")[:, 1:],
    ):
        coded["decode"] = 0
        assert_same(chain(lazy).compute(device="cuda", scheduler="synchronous").get(), chain(x))
        assert coded["decode"] > 150


@pytest.mark.parametrize("shuffle", [False, True])
def test_hdf5_chunks_are_decoded_on_the_gpu(tmp_path, coded, shuffle):
    h5py, x = pytest.importorskip("h5py"), field((70, 130, 120), "u2")
    x[5] = 9
    options = {"compression": 32015, "allow_unknown_filter": True, "shuffle": shuffle}
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        stored = file.create_dataset(
            "x", x.shape, "u2", chunks=(1, 130, 120), fillvalue=9, **options
        )
        for row in {*range(70)} - {5}:
            data = numcodecs.Shuffle(2).encode(x[row]) if shuffle else x[row]
            stored.id.write_direct_chunk((row, 0, 0), numcodecs.Zstd(1).encode(data))
    assert_same(dr.open(path).compute(device="cuda", scheduler="synchronous").get(), x)
    assert coded["decode"] == 69


@pytest.mark.parametrize("location", ["start", "end"])
def test_shards_that_are_absent_or_damaged(tmp_path, coded, location):
    x, path = field((30, 230, 190), "u2"), tmp_path / "x.zarr"
    x[:15, :100] = 0
    shards = {"shape": (14, 100, 99), "index_location": location}
    zarr.create_array(path, data=x, chunks=(7, 50, 33), shards=shards, fill_value=0)
    assert not (path / "c/0/0/0").exists()
    assert_same(dr.open(path).compute(device="cuda", scheduler="synchronous").get(), x)
    assert coded["decode"] > 100
    (path / "c/1/1/1").write_bytes((path / "c/1/1/1").read_bytes()[:-9])
    with pytest.raises(ValueError, match="c/1/1/1"):
        dr.open(path).compute(device="cuda", scheduler="synchronous")


def test_frames_that_state_no_size_and_deleted_arrays(tmp_path, coded):
    tensorstore = pytest.importorskip("tensorstore")
    x, path = field((64, 256, 256), "u2"), tmp_path / "x.zarr"
    zarr.create_array(path, shape=x.shape, dtype=x.dtype, chunks=(1, 256, 256), fill_value=7)
    tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()[1:] = x[1:]
    x[0] = 7
    for key in path.glob("c/*0/0/0"):
        frame = bytes(numcodecs.Zstd(1).encode(x[int(key.parts[-3])]))
        assert frame[4] == 0xA0
        key.write_bytes(frame[:4] + b"\0\x38" + frame[9:])
    lazy = dr.open(path)
    assert_same(lazy.compute(device="cuda", scheduler="synchronous").get(), x)
    assert coded["decode"] == 63
    path.rename(tmp_path / "gone")
    with pytest.raises(FileNotFoundError):
        lazy.compute(device="cuda", scheduler="synchronous")


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shards": (14, 100, 99)},
        {"compressor": "gzip:1"},
        {"compressor": "zstd:1:shuffle", "zarr_format": 2},
        {"compressor": numcodecs.LZ4(), "zarr_format": 2},
    ],
    ids=str,
)
def test_chunks_are_encoded_on_the_gpu(cupy, tmp_path, coded, options, dtype):
    x, paths = field((61, 430, 190), dtype), [tmp_path / "gpu.zarr", tmp_path / "cpu.zarr"]
    options = {"chunks": (7, 50, 33), "compressor": "zstd", **options}
    plan = dr.plan(cupy.asarray(x), paths[0], **options, **ON_GPU, verify=True)
    assert "encoded on the GPU" in str(plan)
    plan.run()
    assert coded["encode"] > 400
    assert_same(zarr.open_array(paths[0])[...], x)
    if "zarr_format" not in options:  # TensorStore has neither LZ4 nor filters
        assert_same(through_tensorstore(paths[0]), x)
    dr.store(x, paths[1], **options, sync=False)
    gpu, cpu = ({file.relative_to(path) for file in path.rglob("*")} for path in paths)
    assert gpu == cpu
    assert_same(dr.open(paths[0]).compute(device="cuda", scheduler="synchronous").get(), x)


@pytest.mark.parametrize("name", ["zstd", "lz4"])
def test_every_kind_of_content_goes_both_ways(tmp_path, coded, name):
    x = np.stack([np.frombuffer(sample(seed, 300_000), "u1") for seed in range(70)])
    options = {"chunks": (1, 300_000), "zarr_format": 2}
    dr.store(x, path := tmp_path / "x.zarr", compressor=codec_for(name, 0), **options, **ON_GPU)
    assert_same(zarr.open_array(path)[...], x)
    for seed, row in enumerate(x):
        (path / f"{seed}.0").write_bytes(codec_for(name, seed).encode(row))
    assert_same(dr.open(path).compute(device="cuda", scheduler="synchronous").get(), x)
    assert coded == {"encode": 70, "decode": 70}


@pytest.mark.parametrize("window_bytes", [1, 100_000])
@pytest.mark.parametrize(
    "options",
    [{"shards": (14, 100, 99)}, {"compressor": numcodecs.LZ4(), "zarr_format": 2}],
    ids=str,
)
def test_a_batch_comes_down_in_parts(cupy, tmp_path, coded, monkeypatch, options, window_bytes):
    monkeypatch.setattr("draster._storage.gpu_chunks._WINDOW_BYTES", window_bytes)
    x, path = field((61, 430, 190), "f4"), tmp_path / "x.zarr"
    options = {"chunks": (7, 50, 33), "compressor": "zstd", **options}
    dr.store(cupy.asarray(x), path, **options, **ON_GPU)
    assert coded["encode"] > 400
    assert_same(zarr.open_array(path)[...], x)


def test_the_cpu_takes_over_and_the_plan_says_why(tmp_path, coded, monkeypatch):
    x = field((64, 256, 256), "f4")
    dr.store(x, source := tmp_path / "x.zarr", chunks=(1, -1, -1), compressor="zstd", sync=False)

    def planned(**options):
        options = {"chunks": (-1, 32, 32), **ON_GPU, "overwrite": True, **options}
        plan = dr.plan(dr.open(source), tmp_path / "out.zarr", **options)
        coded.update(encode=0, decode=0)
        plan.run()
        assert_same(zarr.open_array(tmp_path / "out.zarr")[...], x)
        assert ("decoded on the GPU" in str(plan)) == bool(coded["decode"])
        assert ("encoded on the GPU" in str(plan)) == bool(coded["encode"])
        return str(plan)

    assert "decoded on the GPU, encoded on the GPU" in planned()
    assert "encoded on the CPU (the GPU has no level 9)" in planned(compressor="zstd:9")
    assert "encoded on the CPU (the chunks are large)" in planned(chunks=(-1, -1, -1))
    assert "on the GPU" not in planned(device_memory="16MiB")
    monkeypatch.setattr(gpu_codecs, "has_nvcomp", lambda: False)
    assert "decoded on the CPU (nvCOMP is not installed)" in planned()


def test_codecs_stay_inside_device_memory(cupy, tmp_path, coded):
    x, budget = field((1024, 128, 128), "f4"), 2304 * 2**20
    dr.store(x, source := tmp_path / "x.zarr", chunks=(1, -1, -1), compressor="zstd", sync=False)
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + budget)
    try:
        options = {"chunks": (-1, 8, 8), "keepbits": 20, "device_memory": budget, **ON_GPU}
        dr.store(dr.open(source), tmp_path / "out.zarr", **options)
    finally:
        pool.set_limit(0)
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], x)
    assert min(coded.values()) >= 200


def test_tasks_take_turns_with_nvcomps_memory(cupy, tmp_path, coded):
    x, pool = field((1024, 256, 256), "f4"), cupy.get_default_memory_pool()
    on_gpu, budget = cupy.asarray(x), 6 * 2**30
    pool.free_all_blocks()
    pool.set_limit((before := pool.total_bytes()) + budget)
    try:
        options = {"chunks": (1, -1, -1), "compressor": "zstd", "memory": "512MiB", "sync": False}
        dr.store(on_gpu, tmp_path / "x.zarr", device_memory=budget, **options)
    finally:
        pool.set_limit(0)
    assert_same(zarr.open_array(tmp_path / "x.zarr")[...], x)
    assert coded["encode"] > 900 and pool.total_bytes() <= before + 2**21


def test_two_passes_stream_through_scratch(tmp_path, coded):
    x = field((601, 300, 333), "f4")
    dr.store(x, source := tmp_path / "x.zarr", chunks=(1, -1, -1), compressor="zstd:1", sync=False)
    options = {"chunks": (-1, 7, 9), "shards": (-1, 21, 90), "memory": "100MiB", **ON_GPU}
    plan = dr.plan(dr.open(source), tmp_path / "out.zarr", **options)
    plan.run()
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], x)
    assert plan.passes == 2 and min(coded.values()) > 500


FLOATS = ["f2", ml_dtypes.bfloat16, "f4", "f8"]


def any_bits(dtype):
    """Return random bits, and values near ties. NaNs are quiet: CPUs differ on the others."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(1)
    x = np.frombuffer(rng.bytes(2**16 * dtype.itemsize), dtype).copy()
    if dtype.kind not in "iu":
        ties = rng.integers(-(2**12), 2**12, 2**15) * 2.0 ** rng.integers(-30, 8, 2**15)
        with np.errstate(all="ignore"):
            x[::2] = ties * rng.choice([1, 1 + 2**-40], 2**15)
            x[:8:2] = np.inf, -np.inf, -0.0, ml_dtypes.finfo(dtype).max
            x.view(f"u{x.itemsize}")[x != x] |= 1 << (ml_dtypes.finfo(dtype).nmant - 1)
    return x


@pytest.fixture
def converted(monkeypatch):
    from draster._kernels.cuda import values

    calls, run = [], values.convert
    monkeypatch.setattr(values, "convert", lambda *given: calls.append(run(*given)))
    return calls


@pytest.mark.parametrize("old", [*FLOATS, "i1", "u2", "i4", "u4"])
def test_casts_give_numpys_bits(converted, old):
    x = any_bits(old)
    targets = FLOATS if old in FLOATS else [*FLOATS, "u1", "i8"]
    for new in [new for new in targets if new != old]:
        with np.errstate(all="ignore"):
            expected = x.astype(new)
        result = dr.asarray(x).astype(new).compute(device="cuda")
        assert result.view("u1").get().tobytes() == expected.tobytes(), new
        on_host = old in ("i4", "u4", "f8") and new is ml_dtypes.bfloat16
        assert on_host or converted.pop() is None


@pytest.mark.parametrize("narrow", ["float8_e4m3fn", "float8_e5m2"])
def test_casts_to_float8_and_back(converted, narrow):
    x = any_bits("bfloat16")
    with np.errstate(all="ignore"):
        expected = x.astype(narrow).astype("f4")
    result = dr.asarray(x).astype(narrow).astype("f4").compute(device="cuda")
    assert result.get().tobytes() == expected.tobytes()
    assert converted


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_gives_the_cpus_bits(cupy, tmp_path, converted, dtype):
    x = any_bits(dtype)
    for bits, device in itertools.product([0, 5], ["cpu", "cuda"]):
        dr.store(x, tmp_path / f"{device}{bits}.safetensors", keepbits=bits, device=device)
    for bits in 0, 5:
        cpu, gpu = (tmp_path / f"{device}{bits}.safetensors" for device in ("cpu", "cuda"))
        assert cpu.read_bytes() == gpu.read_bytes()
    assert len(converted) >= 2


def test_rounding_keeps_missing_values(cupy, tmp_path, converted):
    x = np.resize(np.array([-999.25, 1.23456, 1023.9, 2000.1, 511.99, 7.001], "f4"), 60_000)
    attributes = {"missing_value": [-999.25, 512.0], "valid_max": 1023.9375}
    zarr.create_array(tmp_path / "x.zarr", data=x, attributes=attributes)
    for device in "cpu", "cuda":
        dr.store(
            dr.open(tmp_path / "x.zarr"), tmp_path / f"{device}.zarr", keepbits=4, device=device
        )
    cpu, gpu = (zarr.open_array(tmp_path / f"{device}.zarr")[...] for device in ("cpu", "cuda"))
    assert_same(gpu, cpu)
    assert converted and (gpu == x)[:6].tolist() == [True, False, True, True, True, False]


def test_a_fingerprint_follows_the_values_and_not_the_layout(cupy):
    x = arange(3001, 1001, dtype="u4")
    swapped, last = x.copy(), x.copy()
    swapped[0, :4], swapped[-1, 1:5] = x[-1, 1:5], x[0, :4]
    last[-1, -1] ^= 1 << 31
    found = [MemorySource(cupy.asarray(each)).fingerprint() for each in (x, swapped, last, x[::-1])]
    assert len(set(found)) == 4
    assert MemorySource(cupy.asarray(x.T.copy()).T).fingerprint() == found[0]


KILLED = """
import os, signal, sys, cupy, numpy as np, draster as dr
from draster._storage.memory import MemorySource
from draster._formats.zarr.sink import ZarrSink

if sys.argv[3] == "host":
    MemorySource.fingerprint = MemorySource.fingerprint_on_host
write, calls = ZarrSink.write_chunks, []

def dying(*arguments):
    calls.append(write(*arguments))
    if len(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return calls[-1]

ZarrSink.write_chunks = dying
dr.store(cupy.asarray(np.load(sys.argv[1])), sys.argv[2], **{options})
"""


@pytest.mark.parametrize("hashed_on", ["gpu", "host"])
def test_a_killed_job_resumes(cupy, tmp_path, coded, hashed_on):
    np.save(tmp_path / "x.npy", x := field((256, 256, 256), "f4"))
    options = {"chunks": (1, -1, -1), "compressor": "zstd", "memory": "32MiB", **ON_GPU}
    arguments = tmp_path / "x.npy", (target := tmp_path / "x.zarr"), hashed_on
    command = [sys.executable, "-c", KILLED.format(options=options), *arguments]
    assert subprocess.run(command, cwd=ROOT).returncode == -9
    with pytest.raises(FileExistsError, match="sources have changed"):
        dr.store(cupy.asarray(x + 1), target, **options)
    report = dr.store(cupy.asarray(x), target, **options)
    assert report.tasks_skipped == 2 and report.tasks_run and coded["encode"]
    assert_same(zarr.open_array(target)[...], x)


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("name", ["zstd", "lz4"])
def test_a_damaged_chunk_gives_an_error_or_the_cpus_values(tmp_path, coded, name):
    size, path, outcomes = 150_000, tmp_path / "x.zarr", []
    x = np.stack([np.frombuffer(sample(seed, size), "u1") for seed in range(35)])
    options = {"chunks": (1, size), "zarr_format": 2, "compressors": codec_for(name, 0)}
    zarr.create_array(path, data=x, **options)
    lazy = dr.open(path)
    for seed in range(200):
        row, codec = seed % 35, codec_for(name, seed)
        file, frame, expected = path / f"{row}.0", codec.encode(x[row]), x.copy()
        file.write_bytes(damaged(frame, seed))
        coded["decode"] = 0
        try:
            expected[row] = lazy[row].compute(device="cpu")
        except ValueError:
            with pytest.raises(ValueError, match=f"{os.sep}{row}.0 is truncated or corrupt"):
                lazy.compute(device="cuda", scheduler="synchronous")
            assert coded["decode"] % 34 == 0
        else:
            assert_same(lazy.compute(device="cuda", scheduler="synchronous").get(), expected)
        outcomes.append(coded["decode"])
        file.write_bytes(frame)
    print(f"{outcomes.count(35)} of 200 were still valid, and went to nvCOMP")
    assert min(outcomes) == 34 and 20 < outcomes.count(35) < 180
