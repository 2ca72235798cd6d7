"""Chunks that go in batches give the same bytes and errors as those that go one at a time."""

import contextlib
import ctypes.util
import functools
import os
import subprocess
import sys

import h5py
import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import draster as dr
from draster._formats.registry import open_contents
from draster._io import syscalls
from draster._regions.box import Box
from draster._storage import batch_codecs, chunk_tables, chunked
from draster._storage.codecs import Codecs
from tests.storage.boxes import batch_any_box, read
from tests.storage.seeded import pick, served
from tests.storage.test_zarr_chunks import peak_bytes
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

SHUFFLE, CRC = {"id": "shuffle", "elementsize": 4}, {"id": "crc32c"}
CHAINS = {
    "raw": [],
    "checksum": [CRC],
    "shuffle": [SHUFFLE],
    "zstd": [{"id": "zstd", "level": 1}],
    "checked zstd": [{"id": "zstd", "checksum": True}, CRC],
    "shuffled zlib": [SHUFFLE, {"id": "zlib", "level": 4}],
    "gzip": [{"id": "gzip", "level": -1}],
    "blosc": [{"id": "blosc"}],
    "shuffled blosc": [SHUFFLE, {"id": "blosc", "cname": "zstd", "shuffle": -1}],
}
chains = pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)


def opened(path, name=""):
    return open_contents(path).arrays[name]


def values(shape, dtype="i4", seed=0):
    return np.random.default_rng(seed).integers(1, 9, shape).astype(dtype)


@contextlib.contextmanager
def one_at_a_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch_codecs.BatchCodecs, "works", lambda self: False)
        yield


@contextlib.contextmanager
def only_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunked, "_encode_singly", None)
        patch.setattr(chunked.ChunkedSource, "_decode", None)
        yield


@pytest.fixture(autouse=True)
def any_box_in_batches(monkeypatch):
    batch_any_box(monkeypatch)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(chunk_tables, "_BATCH_BYTES", 300)
    monkeypatch.setattr(chunk_tables, "_ROWS", (7, 7))


def some_box(rng, shape):
    start = rng.integers(shape)
    return Box(tuple(start.tolist()), tuple((rng.integers(start, shape) + 1).tolist()))


def outcome(source, box=None):
    try:
        return read(source, box).tobytes()
    except (ValueError, OSError) as error:
        return repr(error)


@chains
@pytest.mark.parametrize("seed", range(4))
def test_batches_encode_the_same_bytes(chain, seed, small_batches):
    rng = np.random.default_rng(seed)
    dtype, chunks = pick(rng, ["i4", ">f8", "S12"]), [(3, 2, 4), (1, 1, 9), (1, 9, 9)][seed % 3]
    data = values((7, 9, 18), dtype)[:, ::-1, ::2] if seed % 2 else values((7, 9, 9), dtype)
    data[:3] = fill = np.array(5).astype(dtype)
    data[3:6, :2] = 7
    order = (2, 0, 1) if seed == 3 else None
    arguments = Box.whole(data.shape), data, chunks, Codecs(tuple(chain)), fill, order, seed < 3

    def encoded():
        files = chunked.encode_chunks(*arguments)
        return [(cell, parts and b"".join(map(bytes, parts))) for cell, parts in files]

    with one_at_a_time():
        expected = encoded()
    with only_batches():
        assert encoded() == expected


def stored(path, chain, data, **options):
    spelled = [
        {"name": "crc32c"}
        if config == CRC
        else {
            "name": f"numcodecs.{config['id']}",
            "configuration": {key: value for key, value in config.items() if key != "id"},
        }
        for config in chain
    ]
    zarr.create_array(path, data=data, compressors=spelled, fill_value=5, **options)
    return opened(path)


@chains
@pytest.mark.parametrize("shards", [None, (6, 8)], ids=["files", "shards"])
def test_batches_read_any_box(tmp_path, no_cloud, small_batches, chain, shards):
    rng, data = np.random.default_rng(0), values((11, 15))
    data[:6, :12] = 5
    filters = [codecs.TransposeCodec(order=(1, 0))] * (len(chain) == 2)
    source = stored(tmp_path / "a.zarr", chain, data, chunks=(3, 4), shards=shards, filters=filters)
    with served(tmp_path) as url, only_batches():
        assert_same(read(opened(f"{url}/a.zarr")), data)
        for box in [Box.whole(data.shape), *[some_box(rng, data.shape) for _ in range(8)]]:
            assert_same(read(source, box), box.of(data))


@chains
@pytest.mark.parametrize("shards", [None, (200,)], ids=["files", "shards"])
def test_damage_is_met_alike(tmp_path, chain, shards):
    source = stored(tmp_path, chain, values(400), chunks=(50,), shards=shards)
    rng, path = np.random.default_rng(0), tmp_path / "c/1"
    sound = path.read_bytes()
    damaged = [b"", sound[:3], sound[:-1], sound[1:], sound + b"\0", sound * 9]
    for at in [*range(16), *rng.integers(len(sound), size=16)]:
        damaged.append(sound[:at] + bytes([sound[at] ^ 1 << rng.integers(8)]) + sound[at + 1 :])
    for data in damaged:
        path.write_bytes(data)
        with one_at_a_time():
            expected = outcome(source)
        assert outcome(source) == expected


@pytest.mark.parametrize("chain", [[], CHAINS["zstd"]], ids=["raw", "zstd"])
def test_chunks_are_placed_straight_into_a_part_of_the_result(tmp_path, chain):
    data = values((6, 10, 12))
    stored(tmp_path, chain, data, chunks=(2, 3, 4))
    for arrange in [
        lambda x: np.concatenate([x, x[:, :, 1:9]], axis=2),
        lambda x: np.stack([x[::-1], x[:, ::-1]], axis=1),
        lambda x: np.transpose(x, (1, 0, 2))[1:, 3],
        lambda x: np.broadcast_to(x[:, None], (6, 2, 10, 12)),
        lambda x: x.reshape(6, 5, 2, 12).transpose(2, 0, 1, 3)[..., ::2],
    ]:
        assert_same(arrange(dr.open(tmp_path)).compute(), arrange(data))


def test_a_file_that_cannot_be_opened_is_not_taken_for_absent(tmp_path):
    source = stored(tmp_path, CHAINS["zstd"], values(400), chunks=(50,))
    (tmp_path / "c/1").unlink()
    (tmp_path / "c/1").symlink_to("1")
    before = len(os.listdir("/dev/fd"))
    with pytest.raises(OSError, match="c/1"):
        read(source)
    assert len(os.listdir("/dev/fd")) <= before


def test_hdf5_chunks_that_are_unwritten_or_skip_a_filter(tmp_path):
    data = values((6, 40))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (2, 8), "shuffle": True, "compression": 1, "fillvalue": 3}
        dataset = file.create_dataset("x", data.shape, data.dtype, **options)
        dataset[:4] = data[:4]
        dataset.id.write_direct_chunk((2, 8), data[2:4, 8:16].tobytes(), filter_mask=3)
    data[4:] = 3
    source = opened(tmp_path / "a.h5", "x")
    assert_same(read(source), data)
    with only_batches():
        assert_same(read(source, Box((0, 17), (6, 40))), data[:, 17:])


def test_chunks_go_one_at_a_time_without_the_c_functions(tmp_path, monkeypatch):
    source = stored(tmp_path, CHAINS["zstd"], values(400), chunks=(50,))
    monkeypatch.setattr(batch_codecs, "_works", batch_codecs._works.__wrapped__)
    monkeypatch.setattr(syscalls, "_call_rows", lambda *arguments: 0)
    assert not source.batched(Box.whole(source.shape)).works()
    assert_same(read(source), values(400))


@pytest.mark.parametrize("chunk", [2**4, 2**10, 2**17])
@pytest.mark.parametrize("name", ["raw", "zstd", "shuffled zlib"])
def test_batches_stay_within_the_stated_overhead(tmp_path, name, chunk):
    chain, data = CHAINS[name], values(min(3000 * chunk, 2**19))
    arguments = data, (chunk,), Codecs(tuple(chain)), np.zeros((), "i4")
    source = stored(tmp_path, chain, data[:1], chunks=(chunk,))
    for cell, parts in chunked.encode_chunks(Box.whole(data.shape), *arguments):
        (tmp_path / f"c/{cell.position[0]}").parent.mkdir(exist_ok=True)
        (tmp_path / f"c/{cell.position[0]}").write_bytes(b"".join(map(bytes, parts)))
    source.shape, out, box = data.shape, np.empty_like(data[1:]), Box((1,), data.shape)
    source.read(box, out)
    assert_same(out, data[1:])
    assert peak_bytes(lambda: source.read(box, out)) < source.overhead_bytes(out.nbytes) + 2**15
    if most := chunked.batch_encoding_bytes((chunk,), 4, arguments[2], data.nbytes):
        assert peak_bytes(lambda: all(chunked.encode_batches(*arguments))) < most


def banded(path, data, **settings):
    """Store chunks of four blocks of 64 KiB and a shorter one."""
    compressor = numcodecs.Blosc(blocksize=2**16 if settings.get("cname") else 2**14, **settings)
    zarr.create_array(path, data=data, chunks=(1, 70, 1024), zarr_format=2, compressors=compressor)
    return opened(path)


def with_blocks_reversed(frame):
    """Return the frame as several threads may write it."""
    offsets = np.frombuffer(frame, "<u4", 5, 16)
    edges = [*sorted(offsets.tolist()), len(frame)]
    blocks = [frame[at : edges[edges.index(at) + 1]] for at in offsets[::-1]]
    starts = 36 + np.cumsum([0, *map(len, blocks[:-1])])
    return b"".join([frame[:16], starts[::-1].astype("<u4").tobytes(), *blocks])


@pytest.mark.parametrize("settings", [{}, {"cname": "zstd", "shuffle": 2}], ids=["lz4", "zstd"])
def test_bands_of_blosc_chunks(tmp_path, settings):
    rng, data = np.random.default_rng(0), values((3, 70, 1024))
    data[2] = rng.integers(-(2**31), 2**31, data[2].shape)  # Blosc stores this as it is
    source = banded(tmp_path, data, **settings)
    (tmp_path / "1.0.0").write_bytes(with_blocks_reversed((tmp_path / "1.0.0").read_bytes()))
    rows = [Box((0, a, 3), (3, b, 900)) for a, b in [(0, 1), (15, 17), (16, 32), (66, 70)]]
    with only_batches():
        for box in [*rows, *[some_box(rng, data.shape) for _ in range(20)]]:
            assert_same(read(source, box), box.of(data))
    assert source.traffic(rows[2]).nbytes == 3 * 2**16
    assert source.traffic(rows[1]).nbytes == 3 * 2**17


def test_a_band_needs_only_its_own_blocks(tmp_path):
    data = values((1, 70, 1024))
    source, path = banded(tmp_path, data), tmp_path / "0.0.0"
    path.write_bytes(with_blocks_reversed(path.read_bytes())[:-9])  # cuts the first block short
    box = Box((0, 16, 0), (1, 32, 1024))
    assert_same(read(source, box), box.of(data))
    assert "0.0.0 is truncated or corrupt" in outcome(source)


def test_a_band_of_a_damaged_frame(tmp_path):
    data, box = values((1, 70, 1024)), Box((0, 16, 0), (1, 32, 1024))
    source, path = banded(tmp_path, data), tmp_path / "0.0.0"
    sound = path.read_bytes()
    for word in range(1, 9):
        for value in (0, 1, 17, 2**12, 2**15, len(sound) - 1, 2**20, 2**31 - 1, 2**32 - 1):
            path.write_bytes(
                sound[: 4 * word] + value.to_bytes(4, "little") + sound[4 * word + 4 :]
            )
            found = outcome(source, box)
            assert found == box.of(data).tobytes() or "0.0.0 is truncated or corrupt" in found


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize("level", [1, 3, 9])
def test_zstd_goes_in_batches_with_or_without_imagecodecs(tmp_path, monkeypatch, installed, level):
    if not installed:
        monkeypatch.setitem(sys.modules, "imagecodecs._zstd", None)
    for name in ("_zstd_encoder", "_function", "_works"):
        fresh = functools.cache(getattr(batch_codecs, name).__wrapped__)
        monkeypatch.setattr(batch_codecs, name, fresh)
    data, compressors = values((64, 256)), codecs.ZstdCodec(level=level)
    zarr.create_array(tmp_path / "in.zarr", data=data, chunks=(8, 256), compressors=compressors)
    with only_batches():
        dr.store(dr.open(tmp_path / "in.zarr"), tmp_path / "out.zarr", chunks=(64, 64))
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], data)


WITH_ANOTHER_ZSTD = """
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
import numpy as np, zarr, draster as dr
from draster import _kernels
_kernels.host_kernels(_kernels.COMPILING_BYTES)
x = np.arange(2**20, dtype="f4").reshape(16, 256, 256)
dr.store(x, sys.argv[2], chunks=(1, 64, 64), shards=(8, -1, -1), sync=False)
assert (dr.open(sys.argv[2]).compute() == x).all() and (zarr.open(sys.argv[2])[...] == x).all()
"""


def test_a_process_that_has_loaded_its_own_zstd_does_not_crash(tmp_path):
    if not (library := ctypes.util.find_library("zstd")):
        pytest.skip("needs the system's libzstd")
    command = [sys.executable, "-c", WITH_ANOTHER_ZSTD, library, tmp_path / "a.zarr"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
