"""Every CPU kernel against the plain reference, on seeded random regions."""

import ctypes
import math
import mmap
import random

import numpy as np
import pytest

from draster._kernels import cpu, reference
from draster._kernels.cpu import dispatch, jobs, layout
from draster._kernels.cpu.program import make_program
from draster._kernels.cpu.tiling import Axis

GUARD_BYTES = 192
ITEMSIZES = [1, 1, 1, 2, 2, 4, 4, 8, 8, 3, 5, 6, 12, 16, 24, 40, 100]
SIZES = [1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 32, 33, 64, 100, 129, 256, 1031, 4096]
NOISE = np.frombuffer(np.random.default_rng(0).bytes(2**22), np.uint8)


@pytest.fixture(params=["direct", "tiled", "streamed", "default"])
def route(request, monkeypatch):
    """Send regions of any size down one route."""
    if request.param != "default":
        monkeypatch.setattr(cpu, "DIRECT_MOVES", 0)
        monkeypatch.setattr(dispatch, "DIRECT_MOVES", 0)
        monkeypatch.setattr(
            dispatch, "PLANNING_MOVES", math.inf if request.param == "direct" else 0
        )
        monkeypatch.setattr(dispatch, "NEEDS_THREADS", None)
    if request.param == "streamed":
        monkeypatch.setattr(dispatch, "CACHE_BYTES", 0)
    monkeypatch.setattr(jobs, "THREAD_BYTES", 4096)
    return request.param


@pytest.fixture(scope="module")
def fenced():
    """Noise between two pages that fault, so that a read past either end is a crash."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, len(NOISE) + 2 * page), np.uint8)
    memory[page:-page] = NOISE
    for fence in (memory[:page], memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    return reference.address(memory) + page, memory


def random_size(rng, most_items):
    size = [rng.choice(SIZES) for _ in range(rng.randint(0, 6))]
    while math.prod(size) > most_items:
        k = rng.randrange(len(size))
        size[k] = -(-size[k] // 2)
    return size


def random_layout(rng, size, itemsize, *, source):
    """Strides, the offset of the first item and the bytes spanned."""
    strides, step, plain = [0] * len(size), itemsize, rng.random() < 0.5
    for k in rng.sample(range(len(size)), len(size)):
        twist = 1 if plain else rng.random()
        if twist < 0.1 and source:
            strides[k] = rng.choice([0, 0, itemsize, 1])  # broadcast, or sliding windows
            continue
        if twist < 0.25 and step * size[k] < 2**19:
            step = rng.choice([step * 2, step + itemsize, step + 1, step + 70])
        strides[k] = -step if not plain and rng.random() < 0.25 else step
        step *= size[k]
    reach = [(n - 1) * stride for n, stride in zip(size, strides, strict=True)]
    return strides, -sum(r for r in reach if r < 0), sum(map(abs, reach)) + itemsize


def place_source(rng, fenced, nbytes):
    spare = len(NOISE) - nbytes
    assert spare >= 0
    return fenced[0] + rng.choice([0, spare, rng.randint(0, spare)])


def compare(rng, nbytes, run):
    """`run(kernels, address)` writes the same bytes as the reference, and none around them."""
    start, results = GUARD_BYTES + rng.randrange(64), []
    for kernels in (reference, cpu):
        results.append(np.full(start + nbytes + GUARD_BYTES, 0xA5, np.uint8))
        run(kernels, reference.address(results[-1]) + start)
    return np.array_equal(*results)


def check_copy(rng, fenced, most_bytes):
    itemsize, threads = rng.choice(ITEMSIZES), rng.randint(1, 3)
    size = random_size(rng, most_bytes // itemsize)
    src_strides, src_first, src_bytes = random_layout(rng, size, itemsize, source=True)
    dst_strides, dst_first, dst_bytes = random_layout(rng, size, itemsize, source=False)
    if src_bytes > len(NOISE):
        return
    src = reference._view(
        place_source(rng, fenced, src_bytes) + src_first, size, src_strides, itemsize
    )

    def run(kernels, start):
        kernels.copy(reference._view(start + dst_first, size, dst_strides, itemsize), src, threads)

    assert compare(rng, dst_bytes, run), (size, src_strides, dst_strides, itemsize)


def test_copy_matches_the_reference(route, fenced):
    rng = random.Random(route)
    for _ in range(ROUNDS):
        check_copy(rng, fenced, rng.choice([2**10, 2**15, 2**18]))


def test_gather_matches_the_reference(route, fenced):
    rng = random.Random(route)
    for _ in range(ROUNDS // 3):
        check_gather(rng, fenced)


def check_gather(rng, fenced):
    itemsize, count = rng.choice(ITEMSIZES), rng.choice([1, 2, 3, 4, 5, 16, 37, 150])
    size, threads = random_size(rng, 2**17 // itemsize // count), rng.randint(1, 3)
    src_strides, src_first, src_bytes = random_layout(rng, size, itemsize, source=True)
    (*dst_strides, step), first, dst_bytes = random_layout(
        rng, [*size, count], itemsize, source=False
    )
    if src_bytes > len(NOISE):
        return
    sources = np.array([place_source(rng, fenced, src_bytes) + src_first for _ in range(count)])
    order = np.array(rng.sample(range(count), count) if rng.random() < 0.3 else range(count))

    def run(kernels, start):
        targets = start + first + order * step
        kernels.gather(size, src_strides, dst_strides, sources, targets, itemsize, threads)

    assert compare(rng, dst_bytes, run), (size, src_strides, dst_strides, step, count, itemsize)


@pytest.mark.parametrize("ordered", [False, True])
def test_table_matches_the_reference(route, fenced, ordered):
    rng = random.Random(route)
    for _ in range(ROUNDS // 20):
        check_table(rng, fenced, ordered)


def check_table(rng, fenced, ordered):
    itemsize, rows, end = rng.choice(ITEMSIZES), [], 0
    for _ in range(rng.randint(1, 6)):
        size = random_size(rng, rng.choice([2**8, 2**15]) // itemsize)
        size += [rng.choice([1] * 20 + [0]) for _ in range(6 - len(size))]
        nonempty = [max(n, 1) for n in size]
        src_strides, src_first, src_bytes = random_layout(rng, nonempty, itemsize, source=True)
        dst_strides, dst_first, dst_bytes = random_layout(rng, nonempty, itemsize, source=False)
        for _ in range(rng.randint(1, 3)):
            src = place_source(rng, fenced, src_bytes) + src_first
            dst = rng.randint(0, end) if ordered else end
            rows.append([src, dst + dst_first, *size, *src_strides, *dst_strides])
            end = max(end, dst + dst_bytes)

    def run(kernels, start):
        table = np.array(rows)
        table[:, 1] += start
        kernels.run_table(table, itemsize, ordered=ordered, threads=3)

    assert compare(rng, end, run), rows


ROUNDS = 600
