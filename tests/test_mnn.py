"""`draster.mnn`, and MNN's shape operations against outputs of MNN itself."""

import math

import numpy as np
import pytest

import draster as dr
from draster._kernels import cpu
from tests.support import arange, assert_same, shared_cases

both_kinds = pytest.mark.parametrize("wrap", [np.asarray, dr.asarray], ids=["eager", "lazy"])
both_orders = pytest.mark.parametrize("order", ["block", "batch"])


def packed_by_index(x, lanes, order):
    """Packing as it is defined, one channel at a time."""
    batch, channels, *space = x.shape
    packed = np.zeros((-(-channels // lanes), batch, *space, lanes), x.dtype)
    for channel in range(channels):
        packed[channel // lanes, ..., channel % lanes] = x[:, channel]
    return packed if order == "block" else packed.swapaxes(0, 1).copy()


def strided_slice(x, begin, end, strides, begin_mask, end_mask, shrink_axis_mask):
    key = [
        start
        if shrink_axis_mask >> k & 1
        else slice(None if begin_mask >> k & 1 else start, None if end_mask >> k & 1 else stop, by)
        for k, (start, stop, by) in enumerate(zip(begin, end, strides, strict=True))
    ]
    return sliced(x, tuple(key))


def sliced(x, key):
    """Indexing by draster, whichever kind `x` is."""
    result = dr.asarray(x)[key]
    return result if isinstance(x, dr.Array) else result.compute()


def split(x, sizes, axis):
    sizes = [x.shape[axis] // sizes[0]] * sizes[0] if len(sizes) == 1 else sizes
    before = (slice(None),) * (axis % x.ndim)
    stops = np.cumsum(sizes).tolist()
    return [sliced(x, (*before, slice(b - n, b))) for n, b in zip(sizes, stops, strict=True)]


def on_space(op, x, params):
    """The operations on H and W, for `x` in NCHW order."""
    p, q = params.get("block_shape") or [params["block_size"]] * 2
    if op == "space_to_depth":
        return dr.rearrange(x, "n c (h p) (w q) -> n (p q c) h w", p=p, q=q)
    if op == "depth_to_space":
        return dr.rearrange(x, "n (p q c) h w -> n c (h p) (w q)", p=p, q=q)
    if op == "space_to_batch_nd":
        x = dr.pad(x, [(0, 0), (0, 0), *params["paddings"]])
        return dr.rearrange(x, "n c (h p) (w q) -> (p q n) c h w", p=p, q=q)
    x = dr.rearrange(x, "(p q n) c h w -> n c (h p) (w q)", p=p, q=q)
    crops = zip(params["crops"], x.shape[2:], strict=True)
    return sliced(x, (..., *(slice(low, n - high) for (low, high), n in crops)))


def run_op(op, inputs, layout, params):
    x = inputs[0]
    match op:
        case "convert":
            moves = (layout == "NHWC", params["format"] == "NHWC")
            return dr.moveaxis(
                x, *{(True, False): (-1, 1), (False, True): (1, -1)}.get(moves, (0, 0))
            )
        case "reshape":  # MNN heeds dim_type only for packed tensors
            dim_type = params["dim_type"] if layout == "NC4HW4" else "NCHW"
            return dr.mnn.reshape(x, params["shape"], dim_type)
        case "transpose":
            return dr.permute_dims(x, params["perm"])
        case "concat" | "stack":
            return getattr(dr, op)(inputs, axis=params["axis"])
        case "unstack":
            return dr.unstack(x, axis=params["axis"])
        case "split":
            return split(x, **params)
        case "slice":
            bounds = zip(params["starts"], params["sizes"], strict=True)
            return sliced(x, tuple(slice(a, None if n < 0 else a + n) for a, n in bounds))
        case "strided_slice":
            return strided_slice(x, **params)
        case "squeeze":
            return dr.squeeze(x, tuple(params["axes"]) or None)
        case "unsqueeze":
            return dr.expand_dims(x, tuple(params["axes"]))
        case "tile":
            return dr.tile(x, params["multiples"])
        case "pad":
            return dr.pad(x, params["paddings"], params["mode"])
        case "broadcast_to":
            return dr.broadcast_to(x, params["shape"])
    if layout == "NHWC":
        return dr.moveaxis(on_space(op, dr.moveaxis(x, -1, 1), params), 1, -1)
    return on_space(op, x, params)


@both_kinds
@pytest.mark.parametrize("case", shared_cases("mnn/ops.jsonl"))
def test_operations_equal_mnns(case, wrap):
    inputs = []
    for number, given in enumerate(case["inputs"]):
        x = arange(*given["shape"], dtype=case["dtype"]) + 1 + 1000 * number
        if given["format"] == "NC4HW4":
            inputs.append(dr.mnn.unpack(wrap(packed_by_index(x, 4, "block")), x.shape[1]))
        else:
            inputs.append(wrap(x))
    results = run_op(case["op"], inputs, case["inputs"][0]["format"], case["params"])
    results = results if isinstance(results, list | tuple) else [results]
    for result, expected in zip(results, case["expected"], strict=True):
        assert type(result) is type(inputs[0])
        values = np.array(expected["data"], case["dtype"]).reshape(expected["shape"])
        assert_same(result, values)
        if expected["format"] == "NC4HW4" and values.ndim > 1:
            assert_same(dr.mnn.pack(result), packed_by_index(values, 4, "block"))
        if "packed" in expected:
            assert np.asarray(dr.mnn.pack(result)).ravel().tolist() == expected["packed"]


def test_the_two_orders():
    x = arange(2, 5, 1, 1) + 1
    block = [1, 2, 3, 4, 6, 7, 8, 9, 5, 0, 0, 0, 10, 0, 0, 0]
    batch = [1, 2, 3, 4, 5, 0, 0, 0, 6, 7, 8, 9, 10, 0, 0, 0]
    assert dr.mnn.pack(x).ravel().tolist() == block
    assert dr.mnn.pack(x, order="batch").ravel().tolist() == batch


@both_kinds
@both_orders
@pytest.mark.parametrize("lanes", [1, 3, 4, 8, 16])
@pytest.mark.parametrize("dtype", ["u1", "f2", ">i4", "f8", "c16", "S3"])
def test_pack_and_unpack(wrap, order, lanes, dtype):
    rng = np.random.default_rng(lanes)
    shapes = [
        (2, 3),
        (3, 16, 5),
        (2, 19, 3, 2, 3),
        (0, 5, 2),
        (2, 0, 2),
        (2, 2 * lanes + 3, 251, 67),
    ]
    for shape in shapes:
        x = np.frombuffer(rng.bytes(math.prod(shape) * np.dtype(dtype).itemsize), dtype)
        x = x.reshape(shape)
        expected = packed_by_index(x, lanes, order)
        assert_same(dr.mnn.pack(wrap(x), lanes, order), expected)
        assert_same(dr.mnn.unpack(wrap(expected), shape[1], order), x)


@both_orders
def test_strided_input_and_stale_spare_lanes(order):
    x = arange(301, 299, 14, 2).T[::-1, ::2]
    packed = dr.mnn.pack(x, order=order)
    assert packed.flags.c_contiguous
    assert_same(packed, packed_by_index(x, 4, order))
    stale = np.asfortranarray(np.where(packed == 0, -1, packed))
    assert_same(dr.mnn.unpack(stale, 7, order), np.where(x == 0, -1, x))


def test_other_kinds_of_array_come_back():
    import dask.array as da

    x = arange(2, 6, 5)
    packed = dr.mnn.pack(da.from_array(x, chunks=(1, 3, 2)))
    assert isinstance(packed, da.Array)
    assert_same(dr.mnn.unpack(packed, 6).compute(), x)
    torch = pytest.importorskip("torch")
    packed = dr.mnn.pack(torch.from_numpy(x))
    assert isinstance(packed, torch.Tensor)
    assert_same(dr.mnn.unpack(packed, 6).numpy(), x)


@pytest.mark.gpu
@both_orders
@pytest.mark.parametrize("channels", [3, 8, 11])
def test_on_the_gpu(order, channels):
    import cupy

    x = arange(2, channels, 33, 17, dtype="float32") + 1
    packed = dr.mnn.pack(cupy.asarray(x), order=order)
    assert_same(packed.get(), packed_by_index(x, 4, order))
    assert_same(dr.mnn.unpack(packed, channels, order).get(), x)


def channel_slice(packed, shape, first, count):
    """Channels `first` to `first + count`, by a raster between packed tensors."""
    batch, channels, area = shape[0], shape[1], math.prod(shape[2:])
    ints = [first * area, channels * area, area, 1, 0, count * area, area, 1, batch, count, area]
    x = dr.mnn.unpack(dr.asarray(packed), channels)
    return dr.mnn.pack(dr.raster([x], [dr.mnn.region(ints)], (batch, count, *shape[2:])))


@pytest.mark.parametrize(("first", "count"), [(4, 8), (0, 12), (4, 6), (3, 8), (8, 7)])
def test_a_packed_raster_is_one_pass_of_whole_lanes(monkeypatch, first, count):
    x = arange(3, 15, 6, 7) + 1
    packed, copied = packed_by_index(x, 4, "block"), []
    run_table = cpu.run_table

    def record(table, *args, **options):
        copied.extend(table.tolist())
        run_table(table, *args, **options)

    monkeypatch.setattr(cpu, "run_table", record)
    result = channel_slice(packed, x.shape, first, count).compute()
    assert_same(result, packed_by_index(x[:, first : first + count], 4, "block"))  # no spill

    whole_lanes = items = 0
    for src, dst, *rest in copied:
        size, src_strides, dst_strides = np.reshape(rest, (3, -1)).tolist()
        items += math.prod(size)
        assert 0 <= dst - cpu.address(result) < result.nbytes
        assert 0 <= src - cpu.address(packed) < packed.nbytes or not any(src_strides)
        axes = zip(size, src_strides, dst_strides, strict=True)
        if any(n % 4 == 0 and a == b == x.itemsize for n, a, b in axes):
            whole_lanes += math.prod(size)
    assert items == result.size
    if first % 4 == 0:
        assert whole_lanes == x[:, : count // 4 * 4].size


def test_region():
    region = dr.mnn.region(np.array([0, 0, 1, 3, 0, 0, 2, 1, 1, 3, 2], np.int32), origin=1)
    assert region == dr.Region((1, 3, 2), dr.View(0, (0, 1, 3)), dr.View(0, (0, 2, 1)), 1)
    x = arange(2, 3)
    assert_same(dr.raster([-x, x], [region], (3, 2)), x.T)


@both_kinds
def test_reshape(wrap):
    x = arange(2, 6, 3, 4)
    assert_same(dr.mnn.reshape(wrap(x), (0, -1, 0)), x.reshape(2, 24, 3))
    channels_last = x.transpose(0, 2, 3, 1)
    expected = channels_last.reshape(2, 2, 9, 4).transpose(0, 3, 1, 2)
    assert_same(dr.mnn.reshape(wrap(x), (0, 4, -1, 9), "NHWC"), expected)
    assert_same(dr.mnn.reshape(wrap(x), (0, -1), "NHWC"), channels_last.reshape(2, -1))


@both_kinds
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dr.mnn.pack(x, 0), "lanes must be at least 1"),
        (lambda x: dr.mnn.pack(x, order="NC4HW4"), "order must be"),
        (lambda x: dr.mnn.pack(x[0, 0]), r"shape \(N, C, ...\)"),
        (lambda x: dr.mnn.unpack(x, 9), "9 channels do not make 2 blocks of 4 lanes"),
        (lambda x: dr.mnn.unpack(x, 4), "4 channels do not make 2 blocks"),
        (lambda x: dr.mnn.unpack(x[0], 4), "blocks, a batch and lanes"),
        (lambda x: dr.mnn.reshape(x, (2, 3, 4, 0)), "keeps an extent"),
        (lambda x: dr.mnn.reshape(x, (5, -1), "NHWC"), "reshape"),
        (lambda x: dr.mnn.reshape(x, (-1,), "nhwc"), "dim_type must be"),
        (lambda x: dr.mnn.region(range(10)), "11 integers, not 10"),
    ],
)
def test_bad_arguments(wrap, call, message):
    with pytest.raises(ValueError, match=message):
        call(wrap(arange(2, 3, 4)))
