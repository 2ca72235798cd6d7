"""Large index arrays and masks, which are looked up a part at a time."""

import pickle
import tracemalloc

import numpy as np
import pytest

import draster as dr
from draster._expr import index_tables, tree
from draster._expr.blocks import Limits
from draster._expr.estimate import estimate
from draster._regions.box import Box
from tests.support import arange, assert_same

DATA = arange(30, 20, 10)
RANDOM = np.random.default_rng(0)
ROWS, COLUMNS = RANDOM.integers(-30, 30, 40), RANDOM.integers(20, size=25, dtype=np.uint8)
MASK = RANDOM.random(DATA.shape) < 0.3
KEYS = {
    "rows": ROWS,
    "strided": ROWS[::-3],
    "fortran": ROWS.reshape(5, 8).T,
    "a range": np.arange(28, 1, -2),
    "outer": np.ix_(ROWS, COLUMNS, [3, 1]),
    "broadcast": (np.broadcast_to(ROWS[:25], (3, 25)), COLUMNS),
    "apart": (ROWS[:25], slice(None), COLUMNS % 10),
    "mask": MASK,
    "strided mask": (slice(None), MASK[0]),
    "mask and array": (MASK[:, :, 0], np.array([[1], [4]])),
    "mask and True": (True, MASK[:, 0, 0]),
}


@pytest.fixture
def borrowing(monkeypatch):
    for name, value in {"TABLE_BYTES": 0, "COPIED_BYTES": 0, "_SEGMENT": 16, "_BATCH": 8}.items():
        monkeypatch.setattr(index_tables, name, value)


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_values_and_identity_are_those_of_a_whole_table(request, key):
    whole = tree.fingerprint(dr.asarray(DATA)[key]._expr)
    request.getfixturevalue("borrowing")
    y = dr.asarray(DATA)[key]
    assert tree.fingerprint(y._expr) == whole  # so that older jobs resume
    assert_same(y, DATA[key])
    assert_same(y[[3, 0, 3] if len(y) > 3 else 0], DATA[key][[3, 0, 3] if len(y) > 3 else 0])


@pytest.mark.parametrize("key", [ROWS, MASK])
def test_a_borrowed_index_may_change(borrowing, tmp_path, key):
    np.save(tmp_path / "in.npy", DATA)
    index = key.copy()
    held, stored = dr.asarray(DATA)[index], dr.open(tmp_path / "in.npy")[index]
    sent, parted, graph = dr.asarray(DATA)[index], dr.asarray(DATA)[index], stored.to_dask()
    index[:] = index[::-1].copy()
    assert_same(pickle.loads(pickle.dumps(sent)), DATA[key])
    assert_same(parted[[1, 0, 1]], DATA[key][[1, 0, 1]])
    assert_same(np.asarray(held), DATA[key])
    dr.store(stored, tmp_path / "out.npy")
    assert_same(np.load(tmp_path / "out.npy"), DATA[key])
    assert_same(graph.compute(), DATA[key])


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("copied_bytes", [0, DATA.size], ids=["borrowed", "narrowed"])
def test_take_along_axis_of_an_array_in_memory(borrowing, monkeypatch, axis, copied_bytes):
    monkeypatch.setattr(index_tables, "COPIED_BYTES", copied_bytes)
    x = DATA[::-1]
    indices = RANDOM.integers(-x.shape[axis], x.shape[axis], x.shape)
    for chosen in (indices, indices[:1], indices.take([2, 0], axis)):
        y, expected = (xp.take_along_axis(xp.asarray(x), chosen, axis=axis) for xp in (dr, np))
        assert_same(y, expected)
        assert_same(y[..., 1:], expected[..., 1:])


@pytest.mark.parametrize("dtype", ["i8", ">i8", "i4", "u4"])
@pytest.mark.parametrize("extent", [30, 127, 128])
def test_narrowing_hides_no_bad_index(borrowing, monkeypatch, dtype, extent):
    monkeypatch.setattr(index_tables, "COPIED_BYTES", 2000)
    x, limits = arange(2, extent), np.iinfo(dtype)
    index = RANDOM.integers(max(-extent, limits.min), extent, 1000).astype(dtype)
    assert_same(dr.asarray(x)[:, index], x[:, index])
    for bad in extent, -extent - 1, 2**16 + 1, 1 - 2**16, limits.max, limits.min or extent:
        if bad >= limits.min:
            index[700] = bad
            with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 1"):
                dr.asarray(x)[:, index]


@pytest.mark.parametrize("dtype", ["i1", ">i2"])
def test_negative_indices_of_a_type_that_is_narrower_than_the_axis(borrowing, dtype):
    x, index = arange(2**16 + 9), np.array([5, -1, 3, -128, 127], dtype)
    assert_same(dr.asarray(x)[index], x[index])


def test_an_index_of_a_few_mib_may_still_change():
    index = RANDOM.integers(30, size=2**20)
    y, expected = dr.asarray(DATA[:, 0, 0])[index], DATA[index, 0, 0]
    index[:] = 0
    assert_same(y, expected)


@pytest.mark.parametrize("kind", ["mask", "along"])
def test_a_middling_array_in_memory_needs_no_table(tmp_path, kind):
    x = arange(300, 400)
    index = x % 3 > 0 if kind == "mask" else RANDOM.integers(-400, 400, x.shape, np.int16)

    def indexed(xp, array):
        return array[index] if kind == "mask" else xp.take_along_axis(array, index, axis=1)

    expected = indexed(np, x)
    tracemalloc.start()
    try:
        y = indexed(dr, dr.asarray(x))
        assert tracemalloc.get_traced_memory()[1] < 8 * expected.size
    finally:
        tracemalloc.stop()
    index[:] = 0
    assert_same(y, expected)
    assert_same(y[::-7], expected[::-7])
    assert_same(y.to_dask(100 if kind == "along" else 9000).compute(), expected)
    dr.store(y, tmp_path / "out.npy")
    assert_same(np.load(tmp_path / "out.npy"), expected)


@pytest.mark.parametrize("kind", ["rows", "take", "mask", "outer"])
def test_indexing_and_pricing_build_no_table(tmp_path, kind):
    with open(tmp_path / "in.bin", "wb") as file:
        file.truncate(2**26)
    x = dr.open(tmp_path / "in.bin", dtype="u1", shape=(-1, 16))
    rows = RANDOM.integers(len(x), size=len(x), dtype=np.int32)
    mask = np.resize(rows % 2 == 0, x.shape) if kind == "mask" else None
    tracemalloc.start()
    try:
        if kind == "take":
            y = dr.take(x, rows, axis=0)
        else:
            y = x[{"rows": rows, "mask": mask, "outer": np.ix_(rows, [3, 1, 2])}[kind]]
        estimate(y._expr, Box.whole(y.shape), Limits())
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
