"""Corner turns of arrays that are persisted on workers."""

import pickle

import dask.array as da
import distributed
import numpy as np
import pytest
import zarr

import draster as dr
from draster.scheduling.graphs import bundles, shuffle
from draster.scheduling.graphs.task_blocks import Bundle
from tests.support import arange, assert_same

VALUES = arange(23, 20, 22)
MAPS, SERIES = ((1, 0, *[1] * 20, 2), (20,), (22,)), (-1, 3, 5)


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(shuffle, "_GROUP_BYTES", (4096, 4096))


def persisted(client, array):
    array = client.persist(array)
    for future in distributed.futures_of(array):
        future.exception()  # waits
    return array


def layers(array, kind):
    return [
        layer for name, layer in array.dask.layers.items() if name.startswith(f"draster-{kind}")
    ]


def bytes_sent(dask_worker):
    return dask_worker.transfer_outgoing_bytes_total


@pytest.mark.parametrize(
    "step",
    [
        lambda xp, x: x,
        lambda xp, x: xp.permute_dims(x[::-1, 1:], (0, 2, 1)),
        lambda xp, x: xp.pad(x, ((1, 2), (0, 3), (2, 0))),
        lambda xp, x: xp.concat([x, x[::2]], axis=0),
    ],
)
@pytest.mark.parametrize("dtype", ["S7", ">f8", "M8[s]"])
def test_bundles_hold_the_right_values(workers, step, dtype):
    values = VALUES.astype(dtype)
    x = persisted(workers, da.from_array(values, MAPS).map_blocks(np.asfortranarray, dtype=dtype))
    turned = step(dr, dr.asarray(x)).to_dask(SERIES)
    assert layers(turned, "bundle")
    result = workers.compute(turned).result()
    assert np.array_equal(result, step(np, values))


def test_only_fragments_cross_between_workers(workers, monkeypatch):
    monkeypatch.setattr(shuffle, "_GROUP_BYTES", (2**20, 2**20))
    values = np.arange(2**22, dtype="i4").reshape(64, 256, 256)
    x = persisted(workers, da.arange(values.size, chunks=2**16, dtype="i4").reshape(values.shape))
    before = sum(workers.run(bytes_sent).values())
    turned = dr.asarray(x).to_dask((-1, 16, 256))
    assert len(*layers(turned, "bundle")) <= 2 * 16
    turned = persisted(workers, turned)
    assert sum(workers.run(bytes_sent).values()) - before <= values.nbytes
    assert_same(workers.compute(turned).result(), values)


def test_a_chunk_that_lies_in_one_bundle_is_an_array(workers):
    values = arange(80, 512)
    x = persisted(workers, da.from_array(values, ((1,) * 64 + (16,), -1)))
    turned = dr.asarray(x).to_dask(((64, 16), 16))
    assert layers(turned, "bundle")
    assert_same(workers.compute(turned).result(), values)


def test_an_array_that_was_persisted_here_is_turned_on_workers(workers, monkeypatch):
    monkeypatch.setattr(shuffle, "_VIEW_BYTES", 8)
    turned = dr.asarray(da.from_array(VALUES, MAPS).persist(scheduler="sync")).to_dask(SERIES)
    assert layers(turned, "split")
    assert_same(workers.compute(turned).result(), VALUES)


def test_storing(workers, tmp_path):
    x = persisted(workers, da.from_array(VALUES, MAPS))
    dr.store(x, tmp_path / "out.zarr", chunks=SERIES, memory="128KiB", scheduler=workers)
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], VALUES)


def test_workers_without_room_cut_fragments(workers, monkeypatch):
    monkeypatch.setattr(bundles, "_MEMORY_SHARE", 1e-6)
    turned = dr.asarray(persisted(workers, da.from_array(VALUES, MAPS))).to_dask(SERIES)
    assert layers(turned, "split")
    assert_same(workers.compute(turned).result(), VALUES)


def test_a_block_of_the_wrong_shape_is_refused(workers):
    x = da.from_array(VALUES, MAPS).map_blocks(np.tile, (1, 2, 1), meta=VALUES, chunks=MAPS)
    turned = dr.asarray(persisted(workers, x)).to_dask(SERIES)
    with pytest.raises(ValueError, match="where its `chunks` say"):
        workers.compute(turned).result()


def test_a_bundle_is_sent_without_the_rest_of_its_blocks():
    fragments = {7: VALUES[:, 2:5, ::2], 3: VALUES.T[:4]}
    sent = pickle.dumps(Bundle(fragments))
    assert len(sent) < 500 + fragments[7].nbytes + fragments[3].nbytes
    received = pickle.loads(sent).fragments
    for number, fragment in fragments.items():
        assert np.array_equal(received[number], fragment)
