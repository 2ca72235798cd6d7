"""Regions: MNN's own results, random regions against a plain loop, and refusals."""

import itertools
import math

import numpy as np
import pytest
import zarr

import draster as dr
from tests.support import arange, assert_same, shared_cases


def by_loop(sources, regions, shape, fill_value=0):
    """The definition. Returns None if a region writes an element twice."""
    out = np.full(math.prod(shape), fill_value, sources[0].dtype)
    for r in regions:
        index = np.array(list(itertools.product(*map(range, r.size))), int).reshape(-1, len(r.size))
        dst = r.dst.offset + index @ r.dst.strides
        if len(set(dst)) < len(dst):
            return None
        out[dst] = sources[r.origin].ravel()[r.src.offset + index @ r.src.strides]
    return out.reshape(shape)


@pytest.mark.parametrize("case", shared_cases("mnn/raster.jsonl"))
def test_mnn_cases(case):
    sources = [
        arange(*given["shape"], dtype=case["dtype"]) + 1 + 1000 * number
        for number, given in enumerate(case["inputs"])
    ]
    regions = [
        dr.Region(
            r["size"],
            dr.View(r["src_offset"], r["src_stride"]),
            dr.View(r["dst_offset"], r["dst_stride"]),
            r["input"],
        )
        for r in case["regions"]
    ]
    if case["status"] == "unspecified":
        with pytest.raises(ValueError, match=r"region \d+ writes an element twice"):
            dr.raster(sources, regions, case["shape"])
        return
    expected = np.array(case["expected"], case["dtype"]).reshape(case["shape"])
    assert_same(dr.raster(sources, regions, case["shape"]), expected)
    assert_same(dr.raster([*map(dr.asarray, sources)], regions, case["shape"]).compute(), expected)


def random_view(rng, size, limit, strides):
    while True:
        chosen = rng.choice(strides, len(size)) * rng.choice([1, 1, -1], len(size))
        spans = (np.array(size) - 1) * chosen
        low, high = -spans[spans < 0].sum(), limit - spans[spans > 0].sum()
        if low < high:
            return dr.View(rng.integers(low, high), chosen)


@pytest.mark.parametrize("batch", range(3))
def test_random_regions_eager_and_from_chunks(batch):
    refused = 0
    for seed in range(batch * 40, batch * 40 + 40):
        rng = np.random.default_rng(seed)
        sources = [arange(7, 9, 5) + 1, -arange(20, 13) - 1]
        stored = [zarr.create_array({}, data=s, chunks=(4,) * s.ndim) for s in sources]
        regions = []
        for _ in range(rng.integers(1, 4)):
            size = rng.integers(1, 5, rng.integers(1, 5)).tolist()
            src = random_view(rng, size, 260, [0, 1, 2, 5, 13, 45])
            dst = random_view(rng, size, 360, [1, 2, 3, 5, 12, 17, 30, 60, 70])
            regions.append(dr.Region(size, src, dst, rng.integers(2)))
        expected = by_loop(sources, regions, (6, 5, 12), 7)
        if expected is None:
            refused += 1
            with pytest.raises(ValueError, match="twice"):
                dr.raster(sources, regions, (6, 5, 12), 7)
            continue
        assert_same(dr.raster(sources, regions, (6, 5, 12), 7), expected)
        lazy = dr.raster([dr.asarray(stored[0]), sources[1]], regions, (6, 5, 12), fill_value=7)
        assert_same(lazy.T[1::2, :, ::-1].compute(), expected.T[1::2, :, ::-1])
    assert 0 < refused < 30


def test_a_raster_is_stored_in_slabs_with_later_regions_winning(tmp_path):
    x = arange(300, 200)
    zarr.create_array(tmp_path / "in.zarr", data=x, chunks=(30, 50))
    regions = [
        dr.Region((200, 300), dr.View(0, (1, 200)), dr.View(0, (300, 1))),
        dr.Region((90, 70), dr.View(59_999, (-200, -1)), dr.View(1234, (301, 2))),
    ]
    lazy = dr.raster([dr.open(tmp_path / "in.zarr")], regions, (210, 300), fill_value=-1)
    report = dr.store(lazy, tmp_path / "out.npy", memory="150KiB")
    assert report.tasks_run > 2
    assert_same(np.load(tmp_path / "out.npy"), by_loop([x], regions, (210, 300), -1))


def test_offsets_beyond_32_bits():
    huge = dr.broadcast_to(dr.asarray(arange(5)), (2**38, 5))
    region = dr.Region((3,), dr.View(2**40, (1,)), dr.View(2**35, (2**33,)))
    lazy = dr.raster([huge], [region], (2**36,))
    assert lazy[2**35 :: 2**33].compute().tolist() == [*((2**40 + i) % 5 for i in range(3)), 0]


def test_rank_zero_and_no_regions():
    point = dr.Region((), dr.View(4, ()), dr.View(1, ()))
    assert dr.raster([arange(2, 3)], [point], (3,)).tolist() == [0, 4, 0]
    assert dr.raster([np.array([b"ab"])], [], (2,)).tolist() == [b"", b""]


@pytest.mark.parametrize(
    ("region", "message"),
    [
        (dr.Region((7,), dr.View(0, (1,)), dr.View(0, (1,))), "element 6 of its source"),
        (dr.Region((2,), dr.View(0, (-1,)), dr.View(0, (1,))), "element -1 of its source"),
        (dr.Region((2,), dr.View(0, (1,)), dr.View(7, (1,))), "element 8 of its output"),
        (dr.Region((3,), dr.View(0, (2**63,)), dr.View(0, (1,))), "of its source"),
        (dr.Region((2,), dr.View(0, (1,)), dr.View(0, (0,))), "twice"),
        (dr.Region((2,), dr.View(0, (1,)), dr.View(0, (1,)), origin=1), "source 1"),
    ],
)
def test_a_bad_region_is_named(region, message):
    good = dr.Region((1,), dr.View(0, (2**70,)), dr.View(0, (0,)))
    with pytest.raises(ValueError, match=f"region 1 .*{message}"):
        dr.raster([arange(6)], [good, region], (8,))
