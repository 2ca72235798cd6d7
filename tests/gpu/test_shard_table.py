"""The table of many shards' chunks that the GPU decodes from. None of this needs a GPU."""

import numcodecs
import numpy as np
import pytest
import zarr

import draster as dr
from draster._expr.tree import sources
from draster._formats.zarr.shard_table import shard_table
from draster._regions.box import Box, Grid

BOX = Box((5, 7), (37, 50))


def stored(path, location):
    x = np.arange(1, 2001, dtype="u2").reshape(40, 50)
    x[8:12, 12:18] = 0
    shards = {"shape": (12, 18), "index_location": location}
    zarr.create_array(path, data=x, chunks=(4, 6), shards=shards, fill_value=0)
    (source,) = sources(dr.open(path)._expr)
    return np.pad(x, [(0, 0), (0, 4)]), source


@pytest.mark.parametrize("location", ["start", "end"])
def test_each_row_leads_to_its_chunk(tmp_path, location):
    x, source = stored(tmp_path, location)
    table = shard_table(source.folder, source.layout, BOX)
    grid = Grid(x.shape, (4, 6))
    assert list(map(tuple, table.positions.tolist())) == list(grid.touching(BOX))
    for position, file, start, length in zip(table.positions, *table[2:5], strict=True):
        expected = grid.box(tuple(position.tolist())).of(x)
        if expected.any():
            frame = (tmp_path / table.keys[file]).read_bytes()[start : start + length]
            assert numcodecs.Zstd().decode(frame) == expected.tobytes()
        else:
            assert start == length == -1


@pytest.mark.parametrize("location", ["start", "end"])
@pytest.mark.parametrize("damage", ["flipped", "short", "empty"])
def test_a_damaged_index_names_its_shard(tmp_path, location, damage):
    _, source = stored(tmp_path, location)
    data = bytearray((shard := tmp_path / "c/1/1").read_bytes())
    data[20 if location == "start" else -20] ^= 1
    shard.write_bytes(data[: {"flipped": None, "short": 30, "empty": 0}[damage]])
    with pytest.raises(ValueError, match="c/1/1"):
        source.table(BOX, 100)


def test_an_absent_shard_has_no_chunks(tmp_path):
    _, source = stored(tmp_path, "end")
    assert (source.table(BOX, 100).lengths == -1).sum() == 1
    (tmp_path / "c/1/1").unlink()
    assert (source.table(BOX, 100).lengths == -1).sum() == 10
