"""Every CUDA kernel against the plain reference, byte for byte, guard bytes included."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from draster._expr import build
from draster._kernels import kernels_for, reference
from draster._kernels.cuda_plans import launches, loops
from draster._regions.box import Box
from tests.support import arange, assert_same

pytestmark = pytest.mark.gpu

ITEMSIZES = [1, 1, 2, 3, 4, 4, 8, 12, 16]
ALIGNED_SIZES = [2, 4, 16, 32, 48, 64, 112, 128, 1024]
ODD_SIZES = [1, 2, 3, 5, 17, 33, 64, 131, 701, 2001]


@pytest.fixture
def cuda():
    return kernels_for("cuda")


@pytest.fixture(autouse=True)
def fast_kernels_at_any_size(monkeypatch, cuda):
    monkeypatch.setattr(launches, "SMALL_UNITS", 2)
    cuda.launching._prepare.cache_clear()
    yield
    cuda.launching._prepare.cache_clear()


def random_size(rng, sizes, limit):
    while True:
        size = [rng.choice(sizes) for _ in range(rng.randint(1, 5))]
        if math.prod(size) <= limit:
            return size


def random_layout(rng, size, itemsize, *, plain, repeats=False):
    """Strides, the offset of the first item, and the bytes needed, for a view of this size."""
    strides, offset, reach = [0] * len(size), 0, itemsize
    for axis in rng.sample(range(len(size)), len(size)):
        step = 1 if plain else rng.choice([1, 1, 1, 1, 1, -1, 2, 0 if repeats else 1])
        strides[axis] = step * reach
        offset -= min(0, (size[axis] - 1) * strides[axis])
        reach *= max(1, abs(step) * size[axis] + (0 if plain else rng.choice([0, 0, 0, 3])))
    start = 64 if plain else 64 + rng.choice([0, 1, itemsize, 3 * itemsize])
    return strides, start + offset, start + reach + 64


def check(cupy, cuda, src_bytes, dst_bytes, call):
    """`call(kernels, src_address, dst_address)` must leave the same bytes on both back ends."""
    src, dst = (
        np.random.default_rng(n).integers(0, 256, n, np.uint8) for n in (src_bytes, dst_bytes + 1)
    )
    gpu_src, gpu_dst = cupy.asarray(src), cupy.asarray(dst)
    call(reference, reference.address(src), reference.address(dst))
    call(cuda, cuda.address(gpu_src), cuda.address(gpu_dst))
    assert_same(gpu_dst.get(), dst)


@pytest.mark.parametrize("seed", range(12))
def test_random_regions(cupy, cuda, seed):
    rng = random.Random(seed)
    for _ in range(60):
        itemsize = rng.choice(ITEMSIZES)
        size = random_size(rng, rng.choice([ALIGNED_SIZES, ODD_SIZES]), 300_000 // itemsize)
        plain = rng.random() < 0.6
        src_strides, src, src_bytes = random_layout(rng, size, itemsize, plain=plain, repeats=True)
        dst_strides, dst, dst_bytes = random_layout(rng, size, itemsize, plain=rng.random() < 0.7)
        row = np.array([[src, dst, *size, *src_strides, *dst_strides]])
        check(cupy, cuda, src_bytes, dst_bytes, table_call(row, itemsize))


def table_call(table, itemsize, ordered=False):
    def call(kernels, src, dst):
        placed = table.copy()
        placed[:, :2] += src, dst
        kernels.run_table(placed, itemsize, ordered=ordered)

    return call


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16, 6])
@pytest.mark.parametrize("start", [0, 1, 2])
def test_fill(cupy, cuda, itemsize, start):
    row = np.array([[0, start * itemsize, 7, 1001, 0, 0, 1003 * itemsize, itemsize]])
    check(cupy, cuda, itemsize, 8000 * itemsize, table_call(row, itemsize))


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_random_tables(cupy, cuda, seed, ordered):
    rng = random.Random(seed)
    itemsize = [1, 4, 6, 16][seed]
    rows, src_end, dst_end = [], 0, 0
    for number in range(150):
        size = [rng.choice([0, 1, 2, 3, 4, 8, 16, 21]) for _ in range(3)]
        if number == 70:
            size = [3, 2**20 // itemsize // 700 + 1, 700]
        src_strides, src, src_bytes = random_layout(rng, size, itemsize, plain=False, repeats=True)
        dst_strides, dst, dst_bytes = random_layout(rng, size, itemsize, plain=number % 2)
        place = rng.randrange(100) * 16 if ordered else dst_end
        rows.append([src + 16 * number, dst + place, *size, *src_strides, *dst_strides])
        src_end = max(src_end, src_bytes + 16 * number)
        dst_end = max(dst_end, place + dst_bytes)
    check(cupy, cuda, src_end, dst_end, table_call(np.array(rows), itemsize, ordered))


def test_a_table_of_a_few_large_forms_and_many_small(cupy, cuda):
    forms = [[300, 500, 4, 1200, 2000, 4], [500, 300, 4, 2000, 1200, 4]] * 5
    forms += [[n, 3, 12, 4, 12, 4] for n in range(1, 30)]
    ends = np.cumsum([0] + [4 * form[0] * form[1] for form in forms])
    table = np.column_stack([ends[:-1], ends[:-1], forms])
    check(cupy, cuda, ends[-1], ends[-1], table_call(table, 4))


def test_the_last_of_thousands_of_regions_wins(cupy, cuda):
    rows = [[4 * n, 0, 3000 - n, 0, 4] for n in range(3000)]
    check(cupy, cuda, 12000, 12000, table_call(np.array(rows), 4, ordered=True))


@pytest.mark.parametrize("seed", range(6))
def test_gather(cupy, cuda, seed):
    rng = random.Random(seed)
    for _ in range(25):
        itemsize, count = rng.choice(ITEMSIZES), rng.choice([1, 2, 3, 40])
        size = random_size(rng, ALIGNED_SIZES + ODD_SIZES, 3000)[: rng.randint(0, 3)]
        src_strides, src, src_bytes = random_layout(rng, size, itemsize, plain=rng.random() < 0.7)
        (step, *dst_strides), dst, dst_bytes = random_layout(
            rng, [count, *size], itemsize, plain=rng.random() < 0.7
        )
        gap = rng.choice([itemsize, 16])
        sources = src + gap * np.array([rng.randrange(100) for _ in range(count)])
        targets = dst + step * np.array(rng.choice([range(count), rng.sample(range(count), count)]))

        def call(kernels, src, dst, region=(size, src_strides, dst_strides)):
            kernels.gather(*region, src + sources, dst + targets, itemsize)  # noqa: B023

        check(cupy, cuda, src_bytes + 100 * gap, dst_bytes, call)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
@pytest.mark.parametrize("shape", [(3, 100_003), (100_003, 3), (2, 7, 70_001), (2, 70_000, 4)])
def test_interleaves(cupy, cuda, shape, dtype):
    x = (arange(*shape) % 251).astype(dtype)
    assert_same(cuda.contiguous(cupy.asarray(x).mT).get(), x.mT)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("seed", range(3))
def test_odd_permutations_of_narrow_items(cupy, cuda, seed, dtype):
    rng = random.Random(seed)
    for _ in range(25):
        shape = random_size(rng, [2, 3, 5, 7, 13, 21, 35, 65, 99, 131, 339, 1127], 1_000_000)
        x = np.random.default_rng(seed).integers(2**16, size=shape).astype(dtype)
        axes = rng.sample(range(x.ndim), x.ndim)
        assert_same(cuda.contiguous(cupy.asarray(x).transpose(axes)).get(), x.transpose(axes))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_long_rows_from_short_ones(cupy, cuda, dtype):
    x = np.random.default_rng(0).integers(2**16, size=(2, 70_001, 131)).astype(dtype)
    assert_same(cuda.contiguous(cupy.asarray(x).mT).get(), x.mT)


def test_rank_20(cupy, cuda):
    x = arange(*[2] * 20)
    axes = random.Random(0).sample(range(20), 20)
    assert_same(cuda.contiguous(cupy.asarray(x).transpose(axes)).get(), x.transpose(axes))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)])
def test_empty_and_single(cupy, cuda, shape):
    x = arange(*shape) + 7
    assert_same(cuda.contiguous(cupy.asarray(x)).get(), x)


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "complex128"])
def test_join(cupy, cuda, stack, axis, dtype):
    join = np.stack if stack else np.concatenate
    for shape in (32, 16), (7, 11):
        whole = arange(70, *shape, dtype=dtype)
        order = random.Random(0).sample(range(70), 70)
        gpu_whole = cupy.asarray(whole)
        for arrays in (
            [cupy.asarray(whole[n]) for n in order],
            [gpu_whole[n] for n in order],
            [gpu_whole[n, :: (-1) ** n] for n in order],
            [gpu_whole[n] for n in range(3)],
            [gpu_whole[n] for n in range(9)],
        ):
            expected = join([x.get() for x in arrays], axis)
            assert_same(cuda.join(arrays, axis, stack=stack).get(), expected)


def test_long_lists_are_read_from_the_structs_as_python_reads_them(cupy, cuda):
    whole = cupy.asarray(arange(200, 6, 8))
    arrays = [whole[n, n % 4 :, :: (-1) ** n] for n in range(200)]
    rows = cuda.fields._from_structs(tuple(arrays), cuda.fields._layout())
    assert rows.tolist() == [[x.data.ptr, *x.shape, *x.strides] for x in arrays]
    expected = np.concatenate([x.get() for x in arrays])
    assert_same(cuda.join(arrays, 0, stack=False).get(), expected)
    for other in whole[0, 0], whole[0].view("float32"), arange(6, 8):
        assert cuda.join([*arrays, other], 0, stack=False) is None
    scalars = [whole[n, 0, 0] for n in range(200)]
    assert_same(cuda.join(scalars, 0, stack=True).get(), whole.get()[:, 0, 0])


@pytest.mark.parametrize("count", [2, 5, 7, 40, 333])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "complex128"])
def test_concat_of_unequal_lengths(cupy, cuda, count, dtype):
    rng = random.Random(count)
    for _ in range(12):
        shape = [rng.choice([1, 3, 4, 16]) for _ in range(rng.randint(1, 3))]
        axis, skipped, step = rng.randrange(len(shape)), rng.choice([0, 1]), rng.choice([1, 1, -1])
        arrays = []
        for number in range(count):
            shape[axis] = rng.choice([0, 1, 2, 8, 19])
            flat = cupy.asarray((arange(math.prod(shape) + skipped) + 7 * number).astype(dtype))
            arrays.append(flat[skipped:].reshape(shape)[:: step if number == count // 2 else 1])
        expected = np.concatenate([x.get() for x in arrays], axis)
        assert_same(cuda.join(arrays, axis, stack=False).get(), expected)
        if len(shape) > 1:
            shape[axis - 1] += 1
            assert cuda.join([*arrays, cupy.empty(shape, dtype)], axis, stack=False) is None


def test_take_in_several_launches(cupy, cuda, monkeypatch):
    monkeypatch.setattr(loops, "MAX_LAUNCH_BYTES", 64)
    cuda.taking._prepare.cache_clear()
    x, indices = arange(9, 11)[::-1], np.random.default_rng(0).integers(-9, 9, 50)
    for axis in 0, 1:
        taken = cuda.take(cupy.asarray(x[::-1])[::-1], cupy.asarray(indices), axis)
        assert_same(taken.get(), x.take(indices, axis))
    cuda.taking._prepare.cache_clear()


def test_join_leaves_other_inputs_to_the_general_route(cupy, cuda):
    x = cupy.asarray(arange(2, 3))
    for other in x.T, x[0], cupy.asarray(arange(2, 3, dtype="float32")), arange(2, 3), 1:
        assert cuda.join([x, other], 0, stack=True) is None
        assert cuda.join([x, other], 0, stack=False) is None
    assert cuda.join([x, x], 2, stack=False) is None
    assert cuda.join([], 0, stack=True) is None


def test_over_2_to_the_32_items(cupy, cuda):
    rows, columns = 65_537, 65_539
    if cupy.cuda.runtime.memGetInfo()[0] < 4 * rows * columns:
        pytest.skip("needs 16 GiB of GPU memory")
    down = (cupy.arange(rows) % 251).astype("uint8")
    across = (cupy.arange(columns) * 7 % 241).astype("uint8")
    x = down[:, None] + across
    assert (cuda.contiguous(x.T) == across[:, None] + down).all()
    assert (cuda.contiguous(x[::-1, 1:]) == down[::-1, None] + across[1:]).all()
    del x
    cupy.get_default_memory_pool().free_all_blocks()


def test_a_task_waits_for_arrays_that_are_still_arriving(cupy, slowly_set):
    """As they are on a worker that has just unpickled a plan."""
    from draster._expr.evaluate_cuda import GpuStream, Spare, memory

    x, out = cupy.zeros((2, 1024), "int32")
    for value in 1, 2:  # the first round compiles
        slowly_set((1,), (1024,), (x, np.int32(value)))
        task = GpuStream(None, threading.Event(), Spare(0), memory.SharedScratch(0, pooled=True))
        task.fill_each([(build.from_array(x), Box.whole(x.shape), out)])
        assert_same(out.get(), np.full(1024, value, "int32"))


def test_work_waits_its_turn_on_the_stream_and_the_host_does_not(cupy, cuda, slowly_set):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros((32, 32), "int32")
        for value in 1, 2:  # the first round compiles, and fills CuPy's pools
            slowly_set((1,), (1024,), (x, np.int32(value)))
            results = [
                cuda.contiguous(x.T),
                cuda.join([x[3], x[0], x[9]], 1, stack=True),
                cuda.join([x[:n] for n in range(20)], 0, stack=False),
                cuda.take(x, np.array([5, 0, 5]), 1),
                cuda.repeat(x, np.arange(32), 0),
                cuda.repeat(x, np.arange(32) * 100, 0),
            ]
            was_done = stream.done
            assert all((result == value).all() for result in results)
            del results
        assert not was_done


def test_threads_with_their_own_streams(cupy, cuda):
    def transposed(n):
        with cupy.cuda.Stream(non_blocking=True):
            return cuda.contiguous(cupy.asarray(arange(300 + n, 200)).T).get()

    with ThreadPoolExecutor(4) as pool:
        for n, result in enumerate(pool.map(transposed, range(16))):
            assert_same(result, arange(300 + n, 200).T)


def test_tiles_do_not_read_the_gaps_between_inputs(cuda):
    through, addresses = cuda.launching.Addresses.through, 4096 + 512 * np.arange(9)
    assert [through(addresses, n).listed is None for n in (512, 500, 481, 480)] == [
        True,
        False,
        False,
        True,
    ]
