import numpy as np
import pytest

from draster._io.opening import open_folder
from draster._regions.box import Box, Grid
from draster._storage import scratch as module
from draster._storage.scratch import Intermediate
from tests.storage.boxes import assert_reads, fill, read
from tests.support import arange


@pytest.mark.parametrize("seed", range(25))
def test_any_box_reads_back(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 14, seed % 4).tolist())
    slab, tile = (tuple(int(rng.integers(n // 3, n + 1)) + 1 for n in shape) for _ in range(2))
    data = arange(*shape, dtype=["u2", "f8", "S3"][seed % 3])
    scratch = Intermediate(open_folder(tmp_path, sync=False), shape, data.dtype, slab, tile)
    fill(scratch.sink, data)
    assert_reads(scratch.source, data)
    assert len(list(tmp_path.iterdir())) == Grid(shape, slab).size
    for box in Grid(shape, tile).boxes():
        files = len(list(Grid(shape, slab).touching(box)))
        assert scratch.source.traffic(box) == (box.size * data.itemsize, files)


def test_pieces_lie_in_the_order_of_the_tiles(tmp_path):
    data = arange(600, 900)
    scratch = Intermediate(open_folder(tmp_path), data.shape, data.dtype, (600, 900), (500, 400))
    scratch.sink.write(Box.whole(data.shape), data)
    tiles = [data[box.slices].tobytes() for box in Grid(data.shape, (500, 400)).boxes()]
    assert (tmp_path / "0.0").read_bytes() == b"".join(tiles)


def test_a_missing_or_short_file_is_an_error(tmp_path):
    data = arange(4, 6)
    scratch = Intermediate(open_folder(tmp_path), data.shape, data.dtype, (2, 6), (4, 2))
    fill(scratch.sink, data)
    (tmp_path / "1.0").write_bytes(b"short")
    with pytest.raises(ValueError, match=r"1\.0 is truncated"):
        read(scratch.source)
    (tmp_path / "1.0").unlink()
    with pytest.raises(FileNotFoundError, match=r"1\.0"):
        read(scratch.source)


@pytest.mark.parametrize("seed", range(40))
def test_any_box_reads_back_from_compressed_frames(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(module, "FRAME_BYTES", int(rng.choice([1, 24, 100, 2**19])))
    shape = tuple(rng.integers(1, 12, seed % 4).tolist())
    slab, tile = (tuple(int(rng.integers(n // 3, n + 1)) + 1 for n in shape) for _ in range(2))
    data = arange(*shape, dtype=["u2", ">f8", "S3", "M8[s]", "?"][seed % 5])
    folder = open_folder(tmp_path, sync=False)
    scratch = Intermediate(folder, shape, data.dtype, slab, tile, compressed=True)
    fill(scratch.sink, data)
    assert_reads(scratch.source, data)
    for box in Grid(shape, tile).boxes():
        assert scratch.source.traffic(box).nbytes == box.size * data.itemsize


def test_a_compressed_file_that_is_missing_or_short_is_lost_and_an_error(tmp_path):
    data, slabs = arange(400, 600), Grid((400, 600), (100, 600))
    layout = data.shape, data.dtype, slabs.cell, (400, 200)
    scratch = Intermediate(open_folder(tmp_path, sync=False), *layout, compressed=True)
    written = {n: scratch.sink.write(box, box.of(data)) for n, box in enumerate(slabs.boxes())}
    assert sum(written.values()) < data.nbytes / 4
    assert scratch.sink.lost(slabs, written) == set()
    assert scratch.sink.lost(slabs, {**written, 3: None}) == {3}
    whole = (tmp_path / "1.0").read_bytes()
    for length in (0, 5, len(whole) // 2, len(whole) - 8, len(whole) - 1):
        (tmp_path / "1.0").write_bytes(whole[:length])
        assert scratch.sink.lost(slabs, written) == {1}
        with pytest.raises(ValueError, match=r"1\.0 is truncated"):
            read(scratch.source)
    (tmp_path / "1.0").unlink()
    assert scratch.sink.lost(slabs, written) == {1}
    with pytest.raises(FileNotFoundError, match=r"1\.0"):
        read(scratch.source)
