"""Every CPU kernel against the plain reference, on seeded random regions."""

import ctypes
import itertools
import math
import mmap
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from draster._kernels import cpu, reference
from draster._kernels.cpu import dispatch, layout, parallel, strip_program
from draster._kernels.cpu.program import make_program
from draster._kernels.cpu.tiling import Axis
from tests.support import arange, assert_same

ROUNDS = 600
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
    monkeypatch.setattr(parallel, "THREAD_BYTES", 4096)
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


def microkernel_cases():
    """Views that between them reach every microkernel."""
    for itemsize in (1, 2, 3, 4, 6, 8, 12, 16, 40):
        for short in (2, 3, 4, 5, 6, 7, 8, 11, 15, 16, 67):
            noise = np.ndarray(3 * short * 231, f"V{itemsize}", NOISE, 3)
            yield noise.reshape(3, 231, short).transpose(0, 2, 1)
            yield noise.reshape(3, short, 231).transpose(0, 2, 1)
            yield noise.reshape(-1, short)[:, ::-1]


@pytest.mark.parametrize("route", ["tiled", "streamed"], indirect=True)
def test_every_microkernel(route):
    rng, reached = random.Random(0), set()
    for src, gap in itertools.product(microkernel_cases(), (1, 2)):
        strides = [gap * stride for stride in np.empty(src.shape, src.dtype).strides]

        def run(kernels, start, src=src, strides=strides):
            kernels.copy(reference._view(start, src.shape, strides, src.itemsize), src)

        assert compare(rng, gap * src.nbytes, run), (src.shape, src.strides, strides)
        axes = list(map(Axis, src.shape, src.strides, strides))
        program = make_program(axes, src.itemsize, stream=True)
        reached.add(layout.MICROKERNELS[program.words[layout.MICROKERNEL]])
    assert reached == set(layout.MICROKERNELS)


@pytest.fixture
def whole_lines(request, monkeypatch):
    """Have strips transposed in registers of a cache line, or in narrower ones."""
    if getattr(request, "param", False) > cpu.library().permutes_lines:
        pytest.skip("needs AVX-512 VBMI")
    monkeypatch.setattr(cpu.library(), "permutes_lines", getattr(request, "param", False))
    dispatch._program.cache_clear()
    yield
    dispatch._program.cache_clear()


@pytest.mark.parametrize("route", ["streamed"], indirect=True)
@pytest.mark.parametrize(
    ("itemsize", "whole_lines"),
    [(n, False) for n in layout.TRANSPOSE_ITEMSIZES] + [(n, True) for n in layout.LINE_ITEMSIZES],
    indirect=["whole_lines"],
)
def test_strips_match_the_reference(route, fenced, monkeypatch, itemsize, whole_lines):
    """Runs of every length and alignment, from one strip and a bit to several tiles."""
    monkeypatch.setattr(strip_program, "MIN_RUN_BYTES", 150)
    monkeypatch.setattr(strip_program, "MIN_COLUMNS", 8)
    rng, reached = random.Random(itemsize), 0
    for _ in range(ROUNDS // 4):
        size = [rng.choice([3, 5, 16, 33, 67, 151, 192, 1201]) for _ in range(rng.randint(2, 5))]
        while math.prod(size) * itemsize > 2**19:
            size[rng.randrange(len(size))] //= 2
            size = [max(n, 2) for n in size]
        src_strides, src_first, src_bytes = random_layout(rng, size, itemsize, source=True)
        dst_strides, dst_first, dst_bytes = random_layout(rng, size, itemsize, source=False)
        axes = list(map(Axis, size, src_strides, dst_strides))
        if src_bytes > len(NOISE) or not strip_program.make_strip_program(axes, itemsize):
            continue
        reached += 1
        count, threads = rng.randint(1, 2), rng.randint(1, 3)
        sources = [place_source(rng, fenced, src_bytes) + src_first for _ in range(count)]
        targets = dst_first + np.arange(count) * dst_bytes

        def run(
            kernels, start, region=(size, src_strides, dst_strides, sources), to=targets, n=threads
        ):
            kernels.gather(*region, start + to, itemsize, n)

        assert compare(rng, count * dst_bytes, run), axes
    assert reached >= 15


@pytest.mark.parametrize("route", ["streamed"], indirect=True)
@pytest.mark.parametrize("itemsize", layout.TRANSPOSE_ITEMSIZES)
def test_skewed_strips_match_the_reference(route, fenced, monkeypatch, itemsize, whole_lines):
    """Runs an even number of lines apart, over few strips and squares, whole or not."""
    monkeypatch.setattr(strip_program, "MIN_COLUMNS", 8)
    rng, side = random.Random(itemsize), layout.LINE_BYTES // itemsize
    for run_bytes, columns in itertools.product(
        (72, 128, 136, 192, 200, 256, 328), (side, side + 1, 2 * side, 3 * side - 1, 5 * side)
    ):
        monkeypatch.setattr(strip_program, "MIN_RUN_BYTES", run_bytes)
        size, pitch = (run_bytes // itemsize, columns), (columns + 2 * side + 1) * itemsize
        src_strides, dst_strides = (pitch, itemsize), (itemsize, 384)
        axes = list(map(Axis, size, src_strides, dst_strides))
        assert strip_program.make_strip_program(axes, itemsize).words[layout.SKEW]
        source = place_source(rng, fenced, (size[0] - 1) * pitch + columns * itemsize)

        def run(kernels, start, region=(size, src_strides, dst_strides), source=source):
            kernels.gather(*region, np.array([source]), np.array([start]), itemsize, 1)

        assert compare(rng, columns * 384, run), axes


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_a_large_reversal_of_short_axes_goes_by_strips(dtype):
    shape = (31, 15, 9, 7, 5, 120 // np.dtype(dtype).itemsize + 1)
    x = np.resize(NOISE[: 10**6 + 8].view(dtype), shape).T
    expected = x.copy()
    spec = dispatch.spec_of(x.shape, x.strides, expected.strides, x.itemsize)
    assert spec.dst_span >= layout.CACHE_BYTES
    assert dispatch._program(spec, None, True).kernel == "run_strips"
    assert_same(cpu.contiguous(x), expected)


@pytest.mark.parametrize("route", ["tiled", "streamed"], indirect=True)
@pytest.mark.parametrize(("itemsize", "short"), [(1, 9), (1, 13), (1, 15), (2, 5), (2, 7)])
def test_a_short_source_axis_is_not_read_past_its_end(route, fenced, itemsize, short):
    rng, size = random.Random(short), (short, 301)
    nbytes = math.prod(size) * itemsize
    for start, sign in itertools.product((0, len(NOISE) - nbytes), (1, -1)):
        first = fenced[0] + start + (sign < 0) * (short - 1) * itemsize
        src = reference._view(first, size, (sign * itemsize, short * itemsize), itemsize)

        def run(kernels, start, src=src):
            kernels.copy(reference._view(start, size, (301 * itemsize, itemsize), itemsize), src)

        assert compare(rng, nbytes, run)


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_reversed_rows_are_not_read_past_their_ends(fenced, itemsize):
    for row_bytes, at_end in itertools.product((56, 64, 72, 200), (False, True)):
        size, nbytes = (3, row_bytes // itemsize), 3 * row_bytes
        first = fenced[0] + at_end * (len(NOISE) - nbytes)
        src = reference._view(first, size, (row_bytes, itemsize), itemsize)[:, ::-1]

        def run(kernels, start, src=src, strides=(row_bytes, itemsize)):
            kernels.copy(reference._view(start, src.shape, strides, itemsize), src)

        assert compare(random.Random(row_bytes), nbytes, run)


def test_scratch_and_programs_stay_small():
    rng = random.Random(1)
    for _ in range(400):
        itemsize = rng.choice([*ITEMSIZES, 2000, 10**6])
        size = [n * rng.choice([1, 1, 16]) for n in random_size(rng, 2**40 // itemsize // 2**18)]
        src, dst = (random_layout(rng, size, itemsize, source=s)[0] for s in (True, False))
        axes = list(map(Axis, size, src, dst))
        if axes and rng.random() < 0.3:
            axes[0] = Axis(size[0], 0, abs(dst[0]), source=1)
        strips = strip_program.make_strip_program(axes, itemsize)
        for program in filter(None, [make_program(axes, itemsize, stream=True), strips]):
            assert max(program.scratch_bytes, program.words.nbytes) < 2**20, (axes, itemsize)


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "c16", "S3"])
@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (3, 1, 2), (37, 41)])
def test_join(route, dtype, shape):
    rng = random.Random(0)
    for count, stack, mixed in itertools.product((1, 3, 70), (False, True), (False, True)):
        for axis in range(-len(shape) - stack, len(shape) + stack):
            arrays = []
            for number in range(count):
                own = list(shape)
                if mixed and not stack:
                    own[axis] = rng.choice([0, 1, 4, shape[axis]])
                array = np.ndarray(own, dtype, NOISE, 1001 * number)
                arrays.append(array[::-1] if mixed and shape and number % 2 else array)
            expected = (np.stack if stack else np.concatenate)(arrays, axis, dtype=dtype)
            assert_same(cpu.join(arrays, axis, stack=stack), expected)


@pytest.mark.parametrize("kernels", [cpu, reference])
@pytest.mark.parametrize("stack", [False, True])
def test_join_declines_what_does_not_fit(kernels, stack):
    x = arange(2, 3)
    others = [x.T, x[0], x.astype("f4"), x.astype(">i4"), np.ma.array(x), x.tolist(), None, 7]
    for other in others:
        assert kernels.join([x, other], 0, stack=stack) is None
        assert kernels.join([other, x], 0, stack=stack) is None
    for arrays, axis in ([], 0), ([x], 2 + stack), ([x], -3 - stack), ([x.astype(object)], 0):
        assert kernels.join(arrays, axis, stack=stack) is None


def test_mismatched_arguments_never_reach_compiled_code():
    x = arange(2, 3)
    for dst in (x.T.copy(), x.astype("i8"), x[0]):
        with pytest.raises(ValueError, match="one shape and item size"):
            cpu.copy(dst, x)
    for call in (lambda: cpu.copy(x, memoryview(x)), lambda: cpu.contiguous(x[0, 0])):
        with pytest.raises(TypeError, match="NumPy array"):
            call()


def test_the_highest_rank(route):
    x = arange(*[2] * 14, *[1] * 50).T
    assert_same(cpu.contiguous(x), x.copy())


def test_large_copies_with_the_default_settings():
    x = np.resize(NOISE[: 10**6 + 3], (1031, 4099, 4))
    for view in (x, x.T, x[::-1, :, :3], x.view("u4").T, x[:512, :4096].copy().swapaxes(0, 1)):
        assert_same(cpu.contiguous(view), view.copy())


def test_over_2_to_the_32_items():
    psutil = pytest.importorskip("psutil")
    if psutil.virtual_memory().available < 6 * 2**30:
        pytest.skip("needs 6 GiB of free memory")
    side = 2**16 + 1
    # Overlapping rows: item (i, j) of this source is NOISE[17 * j + i], in little memory.
    src = np.lib.stride_tricks.as_strided(NOISE, (side, side), (1, 17))
    out = cpu.contiguous(src)
    assert out.size > 2**32
    for lines in ([0, 1, 2**15, 2**15 + 1, side - 2, side - 1], slice(None, None, 997)):
        assert_same(out[lines], src[lines])
        assert_same(out[:, lines], src[:, lines])
    for far_apart in (out[::251].T, out[-3:, :50], out[::-4099, ::4099]):
        assert_same(cpu.contiguous(far_apart), far_apart.copy())


def transposes_correctly(seed):
    x = np.ndarray((301 + seed, 1025), "u2", NOISE, seed)
    return all(np.array_equal(cpu.contiguous(x.T, 3), x.T) for _ in range(10))


@pytest.mark.parametrize("route", ["direct", "streamed"], indirect=True)
def test_calls_from_several_threads(route):
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(transposes_correctly, [0, 0, 0, 1, 2, 3] * 3))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("route", ["streamed"], indirect=True)
def test_calls_after_a_fork_in_the_middle_of_one(route):
    assert transposes_correctly(0)
    busy = threading.Thread(target=lambda: [transposes_correctly(1) for _ in range(10)])
    busy.start()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            os._exit(0 if transposes_correctly(2) else 1)
        finally:
            os._exit(2)
    busy.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_destination_that_overlaps_itself_stays_in_bounds(route):
    """Against the contract, but `copyto` may be given one. Any of the values may win."""
    rng = random.Random(route)
    for _ in range(ROUNDS // 10):
        itemsize = rng.choice(ITEMSIZES)
        size = random_size(rng, 2**16 // itemsize)
        strides, first, nbytes = random_layout(rng, size, itemsize, source=True)
        sevens = np.ndarray(size, f"V{itemsize}", bytes([7] * 2**16))

        def run(kernels, start, src=sevens, strides=strides, first=first):
            kernels.copy(reference._view(start + first, src.shape, strides, src.itemsize), src)

        assert compare(rng, nbytes, run), (size, strides, itemsize)
