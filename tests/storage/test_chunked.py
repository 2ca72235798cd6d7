"""What the chunked formats share: the walk over a box, codecs, and access to encoded chunks."""

import itertools

import h5py
import numcodecs
import numpy as np
import pytest
import zarr

from draster._formats.registry import open_contents
from draster._regions.box import Box, Grid
from draster._storage.chunked import cells
from draster._storage.codecs import Codecs
from tests.support import arange, assert_same


@pytest.mark.parametrize("shape", [(), (300,), (5, 300), (300, 5), (3, 150, 140)], ids=str)
def test_cells_come_in_row_major_order(shape):
    grid, box = Grid(shape, (2,) * len(shape)), Box((1,) * len(shape), shape)
    assert [cell.position for cell in cells(box, grid.cell)] == list(grid.touching(box))


def test_hdf5_chunks_are_zarr_chunks_when_their_codecs_are_equal(tmp_path):
    data, chunks = arange(6, 8), (3, 4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=data, chunks=chunks, shuffle=True, compression=4)
    array = zarr.create_array(
        tmp_path / "a.zarr",
        shape=data.shape,
        dtype=data.dtype,
        chunks=chunks,
        zarr_format=2,
        filters=[numcodecs.Shuffle(4)],
        compressors=numcodecs.Zlib(4),
    )
    source = open_contents(tmp_path / "a.h5").arrays["x"]
    assert {source.codecs} == {open_contents(tmp_path / "a.zarr").arrays[""].codecs}
    for chunk, encoded in source.encoded_chunks(Box.whole(data.shape)):
        (tmp_path / "a.zarr" / ".".join(map(str, chunk.cell.position))).write_bytes(encoded)
    assert_same(array[...], data)


@pytest.mark.parametrize(
    ("itemsize", "name"), list(itertools.product([1, 2, 4], ["zlib", "gzip", "zstd", "fletcher32"]))
)
def test_codecs_agree_with_numcodecs(itemsize, name):
    data, configs = arange(100), ({"id": "shuffle", "elementsize": itemsize}, {"id": name})
    codecs, (shuffle, last) = Codecs(configs), map(numcodecs.get_codec, configs)
    assert bytes(shuffle.decode(last.decode(codecs.encode(data)))) == data.tobytes()
    assert_same(codecs.decode(bytes(last.encode(shuffle.encode(data))), np.empty_like(data)), data)


def test_the_checksum_of_an_old_hdf5_is_accepted():
    data, codecs = arange(100), Codecs(({"id": "fletcher32"},))
    *body, a, b, c, d = codecs.encode(data)
    assert_same(codecs.decode(bytes([*body, b, a, d, c]), np.empty_like(data)), data)
    with pytest.raises(RuntimeError, match="checksum"):
        codecs.decode(bytes([*body, a ^ 1, b, c, d]), np.empty_like(data))
