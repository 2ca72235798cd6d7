"""The public functions on CuPy, PyTorch and JAX arrays on the GPU, against NumPy and MNN."""

import os

import ml_dtypes
import numpy as np
import pytest

import draster as dr
from tests.api.test_eager_routes import (
    check_refusals,
    check_repeated_blocks,
    check_repeated_calls,
    check_takes_and_repeats,
)
from tests.api.test_raster import by_loop, random_view
from tests.chains import random_chain
from tests.support import arange, assert_same, shared_cases
from tests.test_mnn import packed_by_index, run_op

pytestmark = pytest.mark.gpu
both_kinds = pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def put(cupy, lazy):
    return lambda x: dr.asarray(cupy.asarray(x)) if lazy else cupy.asarray(x)


@pytest.fixture
def get(cupy, lazy):
    def get(result):
        assert isinstance(result, dr.Array) == lazy
        values = result.compute() if lazy else result
        assert type(values) is cupy.ndarray
        return values.get()

    return get


def inputs_of(case):
    return [
        arange(*given["shape"], dtype=case["dtype"]) + 1 + 1000 * number
        for number, given in enumerate(case["inputs"])
    ]


@both_kinds
@pytest.mark.parametrize("case", shared_cases("mnn/raster.jsonl"))
def test_mnn_rasters(case, put, get):
    sources = [*map(put, inputs_of(case))]
    regions = [
        dr.mnn.region(
            [r["src_offset"], *r["src_stride"], r["dst_offset"], *r["dst_stride"], *r["size"]],
            r["input"],
        )
        for r in case["regions"]
    ]
    if case["status"] == "unspecified":
        with pytest.raises(ValueError, match="writes an element twice"):
            dr.raster(sources, regions, case["shape"])
        return
    expected = np.array(case["expected"], case["dtype"]).reshape(case["shape"])
    assert_same(get(dr.raster(sources, regions, case["shape"])), expected)


@both_kinds
@pytest.mark.parametrize("case", shared_cases("mnn/ops.jsonl"))
def test_mnn_operations(case, put, get):
    inputs = [
        dr.mnn.unpack(put(packed_by_index(x, 4, "block")), x.shape[1])
        if given["format"] == "NC4HW4"
        else put(x)
        for x, given in zip(inputs_of(case), case["inputs"], strict=True)
    ]
    results = run_op(case["op"], inputs, case["inputs"][0]["format"], case["params"])
    results = results if isinstance(results, list | tuple) else [results]
    for result, expected in zip(results, case["expected"], strict=True):
        assert_same(
            get(result), np.array(expected["data"], case["dtype"]).reshape(expected["shape"])
        )
        if "packed" in expected:
            assert get(dr.mnn.pack(result)).ravel().tolist() == expected["packed"]


@both_kinds
def test_random_rasters(put, get):
    rng, source = np.random.default_rng(0), arange(20, 30)
    for _ in range(40):
        regions = []
        for _ in range(rng.integers(1, 25)):
            size = rng.integers(1, 6, 3)
            src, dst = (random_view(rng, size, 600, [1, 2, 5, 11, 30, 47]) for _ in range(2))
            if by_loop([source], [region := dr.Region(size, src, dst)], (600,)) is not None:
                regions.append(region)
        result = dr.raster([put(source)], regions, (600,), fill_value=-1)
        assert_same(get(result), by_loop([source], regions, (600,), -1))


@both_kinds
@pytest.mark.parametrize("batch", range(4))
def test_random_chains(batch, put, get):
    for seed in range(batch * 50, batch * 50 + 50):
        large = {"extent": 120, "max_size": 1_000_000} if seed % 5 == 0 else {}
        source, chain, expected = random_chain(seed, **large)
        print(chain.description)
        assert_same(get(chain(put(source))), expected)


CALLS = {
    "matrix_transpose": lambda xp, x: xp.matrix_transpose(x),
    "moveaxis": lambda xp, x: xp.moveaxis(x, 0, -1),
    "reshape": lambda xp, x: xp.reshape(xp.flip(x, axis=1), (5, -1)),
    "unstack": lambda xp, x: xp.unstack(x, axis=1)[2],
    "stack": lambda xp, x: xp.stack([x, xp.flip(x)], axis=-1),
    "concat": lambda xp, x: xp.concat([x, x], axis=None),
    "block": lambda xp, x: xp.block([[x, x], [x, x]]),
    "roll": lambda xp, x: xp.roll(x, 2, axis=2),
    "pad": lambda xp, x: xp.pad(x, 2),
    "repeat": lambda xp, x: xp.repeat(x, [1, 0, 3], axis=0),
    "take": lambda xp, x: xp.take(x, np.array([4, -1, 0]), axis=2),
    "broadcast_to": lambda xp, x: xp.broadcast_to(xp.expand_dims(x, axis=1), (3, 2, 4, 5)),
    "empty": lambda xp, x: xp.tile(x, (0, 1, 1)),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@both_kinds
@every_call
@pytest.mark.parametrize("dtype", ["bool", "float16", ml_dtypes.bfloat16, "complex128"])
def test_functions_and_dtypes(call, dtype, put, get):
    x = (arange(3, 4, 5) % 53).astype(dtype)
    assert_same(get(call(dr, put(x))), call(np, x))


@pytest.mark.parametrize("side", [6, 900])
def test_repeated_calls_follow_their_input_and_arguments(cupy, side):
    check_repeated_calls(side, cupy.asarray, cupy.asnumpy)


def test_repeated_blocks_follow_each_input(cupy):
    check_repeated_blocks(cupy.asarray, cupy.asnumpy)


@pytest.mark.parametrize("seed", range(4))
def test_random_takes_and_repeats(cupy, seed):
    for put_indices in np.asarray, cupy.asarray:
        check_takes_and_repeats(seed, cupy.asarray, put_indices, cupy.asnumpy)


def test_many_counts_on_the_gpu(cupy):
    x, counts = arange(50_000), np.random.default_rng(0).integers(4, size=50_000, dtype="int8")
    assert_same(dr.repeat(cupy.asarray(x), cupy.asarray(counts)).get(), x.repeat(counts))
    counts[777] = -1
    with pytest.raises(ValueError, match="negative"):
        dr.repeat(cupy.asarray(x), cupy.asarray(counts))


def test_bad_indices_and_counts(cupy):
    for put_indices in np.asarray, cupy.asarray:
        check_refusals(cupy.asarray, put_indices, cupy.asnumpy)


def test_copyto_overlapping_broadcast_and_lazy(cupy):
    x = arange(600, 600)
    gpu = cupy.asarray(x)
    dr.copyto(gpu, gpu.T)
    assert_same(gpu.get(), x.T)
    dr.copyto(gpu, cupy.asarray(x[0]))
    assert_same(gpu.get(), np.tile(x[0], (600, 1)))
    dr.copyto(gpu[::-1], dr.asarray(x))
    assert_same(gpu.get(), x[::-1])


def test_indices_on_the_gpu(cupy):
    x, rows = arange(50, 7), np.array([49, 3, 3, 0])
    assert_same(dr.take(cupy.asarray(x), cupy.asarray(rows)[::-2], axis=0).get(), x[rows[::-2]])
    assert_same(dr.take(x, cupy.asarray(rows), axis=0), x[rows])


def test_arrays_of_two_devices_are_refused(cupy):
    with pytest.raises(TypeError, match="some of the arrays are on the GPU"):
        dr.concat([cupy.asarray(arange(3)), arange(3)])


def test_lazy_arrays_stay_on_the_gpu(cupy):
    x = arange(30, 40)
    lazy = dr.asarray(x, device="cuda")
    for result, expected in [
        (lazy.T[::2], x.T[::2]),
        (dr.astype(lazy.T, dr.float64), x.T.astype("f8")),
        (lazy.T + 1, x.T + 1),
        (dr.max(lazy, axis=0), x.max(axis=0)),
    ]:
        assert result.device == "cuda"
        assert_same(result.compute().get(), expected)
        assert_same(result.compute(device="cpu"), expected)
        assert_same(np.asarray(result.to_device("cpu")), expected)


def test_no_room_names_device_memory(cupy):
    with pytest.raises(MemoryError, match="device_memory"):
        dr.tile(cupy.asarray(arange(1024)), 2**30)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


@every_call
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_pytorch(torch, call, dtype):
    x = arange(3, 4, 5, dtype="float32")
    tensor = torch.tensor(x, device="cuda").to(getattr(torch, dtype))
    result = call(dr, tensor)
    assert (result.device, result.dtype) == (tensor.device, tensor.dtype)
    assert_same(result.float().cpu(), call(np, tensor.float().cpu().numpy()))


def test_pytorch_indices(torch):
    x, rows = torch.rand((50, 7), device="cuda"), torch.tensor([49, 3, -3, 0], device="cuda")
    assert torch.equal(dr.take(x, rows, axis=0), x[rows])
    assert torch.equal(dr.repeat(x[:4], rows.abs(), axis=0), x[:4].repeat_interleave(rows.abs(), 0))


def test_pytorch_work_is_on_its_stream(torch):
    """A CUDA graph captures only its own stream, and refuses any synchronisation."""
    src, dst = (torch.zeros(shape, device="cuda") for shape in [(700, 500), (500, 700)])
    dr.copyto(dst, src.T)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dr.copyto(dst, src.T)
    src.normal_()
    assert not dst.any()
    graph.replay()
    assert torch.equal(dst, src.T)


@every_call
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(call, dtype):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    array = jax.numpy.asarray(arange(3, 4, 5), dtype)
    result = call(dr, array)
    assert isinstance(result, jax.Array) and result.device == array.device
    assert_same(result, call(np, np.asarray(array)))
