"""The rearranging functions inside PyTorch's autograd, compilers and tracers, against NumPy."""

import weakref

import numpy as np
import pytest

import draster as dr
from tests.frameworks.calls import CALLS, every_call
from tests.support import assert_same

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from draster._api.frameworks import torch_kernels  # noqa: E402
from tests.frameworks.transformer import check_training  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)


@pytest.fixture(autouse=True)
def one_thread():
    """PyTorch's idle threads spin, which on small tensors takes more time than the work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def kernels(monkeypatch):
    """Send even the smallest tensor to draster's kernels."""
    for name in ("COPY_ITEMS", "MANY_ITEMS", "FRESH_BYTES"):
        monkeypatch.setattr(torch_kernels, name, 1)


@pytest.fixture(params=["pytorch", "kernels"])
def path(request):
    if request.param == "kernels":
        request.getfixturevalue("kernels")
    return request.param


def tensor(seed=0):
    return torch.tensor(np.random.default_rng(seed).permutation(24).reshape(2, 3, 4), dtype=float)


def check_every_call(results, x, part=slice(None)):
    wanted = every_call(x.detach().numpy(), part)
    for name, result, expected in zip([*CALLS][part], results, wanted, strict=True):
        assert result.tolist() == expected.tolist(), name


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(path, name):
    call, x = CALLS[name], tensor().requires_grad_()
    result, expected = call(x), call(values := x.detach().numpy())
    assert_same(result.detach().numpy(), expected)
    assert torch._C._is_alias_of(result, x) == np.may_share_memory(expected, values)
    assert result.is_contiguous() or not expected.flags.c_contiguous or name == "where"
    forward = path == "kernels"  # which hands forward mode to the other path
    assert torch.autograd.gradcheck(call, x, check_forward_ad=forward, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, x, check_fwd_over_rev=forward, fast_mode=True)


def test_large_tensors_use_the_kernels_and_pytorchs_memory():
    x = torch.arange(2.0**20).reshape(64, 128, 128).requires_grad_()
    y = dr.permute_dims(x, (2, 0, 1))
    assert "Rearrangement" in y.grad_fn.name()
    (gradient,) = torch.autograd.grad(y, x, y.detach())
    assert torch.equal(gradient, x) and gradient.is_contiguous()
    others = dr.stack([x, x], axis=-1), dr.pad(x, 1), dr.raster([x.data], [], 2)
    small = tensor().to(torch.float8_e5m2)
    refused = dr.downsample(tensor(), 2), dr.flip(small), dr.tril(small), dr.roll(small, 1)
    for result in (x, y, gradient, *others, *refused):
        assert result.untyped_storage().resizable()


@pytest.mark.parametrize(
    ("tracer", "part"),
    [
        (lambda f, x: torch.compile(f, backend="eager", fullgraph=True), slice(None)),
        # These three are one tracer with different options, so they share the calls.
        (lambda f, x: torch.export.export(Calling(f), (x,)).module(), slice(0, None, 2)),
        (lambda f, x: make_fx(f)(x), slice(1, None, 4)),
        (lambda f, x: make_fx(f, pre_dispatch=True)(x), slice(3, None, 4)),
        (lambda f, x: torch.jit.trace(f, x, check_trace=False), slice(None)),
        (lambda f, x: torch.func.functionalize(f), slice(None)),
    ],
    ids=["compile", "export", "make_fx", "pre_dispatch", "trace", "functionalize"],
)
def test_a_traced_model_follows_its_input(kernels, tracer, part):
    traced = tracer(lambda x: every_call(x, part), tensor())
    check_every_call(traced(tensor(1)), tensor(1), part)


def test_a_call_that_pytorch_refuses_keeps_no_tensor_alive():
    alive = weakref.ref(x := tensor())
    dr.downsample(x, 2)
    del x
    assert alive() is None


def test_a_symbolic_trace_records_the_call():
    traced = torch.fx.symbolic_trace(lambda x: dr.concat([dr.rearrange(x, "a b c -> c b a")] * 2))
    assert torch.equal(traced(tensor()), tensor().permute(2, 1, 0).repeat(2, 1, 1))


@pytest.mark.parametrize("threads", [1, 3])
def test_the_kernels_run_on_pytorchs_threads(threads):
    torch.set_num_threads(threads)
    x = torch.arange(1500 * 701).reshape(1500, 701)
    order = torch.arange(701).flip(0) - 300
    assert torch.equal(dr.matrix_transpose(x), x.T)
    assert torch.equal(dr.roll(x, (1, 2), axis=(0, 1)), x.roll((1, 2), (0, 1)))
    assert torch.equal(dr.take(x, order, axis=1), x[:, order])
    with pytest.raises(IndexError):
        dr.take_along_axis(x, x, axis=0)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "bool", "float32"])
@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_padding_images_by_more_than_their_channels(path, dtype, mode):
    x, widths = np.arange(90).reshape(5, 6, 3).astype(dtype), ((4, 1), (0, 5), (0, 0))
    for _ in range(2):
        assert_same(dr.pad(torch.tensor(x), widths, mode).numpy(), np.pad(x, widths, mode))


def test_the_batch_size_stays_open(kernels):
    def model(x):
        x = dr.rearrange(x, "b n (h d) -> (b h) n d", h=2)
        x = dr.pad(dr.roll(dr.concat([x, dr.flip(x, axis=1)]), 1, axis=1), 1)
        return dr.tile(dr.reshape(dr.matrix_transpose(x), (x.shape[0], -1)), (1, 2))

    x, other = torch.randn(5, 3, 4), torch.randn(7, 3, 4)
    shapes = [{0: torch.export.Dim("batch", min=2)}]
    for traced in (
        torch.export.export(Calling(model), (x,), dynamic_shapes=shapes, strict=True).module(),
        torch.jit.trace(model, x),
    ):
        assert_same(traced(other).numpy(), model(other.numpy()))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_and_func_grad(kernels):
    batch = torch.stack([tensor(0), tensor(1)])
    check_every_call([y[1] for y in torch.vmap(every_call)(batch)], batch[1])

    def loss(x):
        return sum((y * y).sum() for y in every_call(x))

    x = tensor().requires_grad_()
    assert torch.equal(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0])


def test_the_meta_device(kernels):
    for result, real in zip(every_call(tensor().to("meta")), every_call(tensor()), strict=True):
        assert (result.is_meta, result.shape, result.dtype) == (True, real.shape, real.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_no_dtype(path, dtype):
    with torch.autocast("cpu"):
        results = every_call(tensor().to(dtype))
    check_every_call(results, tensor())
    assert {result.dtype for result in results} == {dtype}


def test_subclasses_and_parameters(kernels):
    class Tagged(torch.Tensor):
        pass

    results = every_call(tensor().as_subclass(Tagged))
    check_every_call(results, tensor())
    assert set(map(type, results)) == {Tagged}
    weight = torch.nn.Parameter(tensor())
    assert all(result.requires_grad for result in every_call(weight))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            check_every_call(every_call(weight), weight)


@pytest.mark.parametrize(
    "write",
    [
        lambda b: dr.copyto(b, torch.full((2, 2), 5.0)),
        lambda b: dr.copyto(b, 5),
        lambda b: dr.copyto(b, np.ones((2, 2))),
        lambda b: dr.copyto(b, dr.zeros((2, 2), dtype="float32")),
        lambda b: dr.reshape(b, 4).mul_(5),
        lambda b: dr.expand_dims(b, 0).mul_(5),
        lambda b: dr.real(b).mul_(5),
    ],
)
def test_a_write_is_seen_by_the_version_check(path, write):
    b = torch.ones(2, 2)
    y = (torch.ones(2, 2, requires_grad=True) * b).sum()
    write(b)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_copyto(path):
    def shifted(x):
        out = x * 2
        dr.copyto(out[:, 1:, :2].mT, out[:, :2, 1:3])
        dr.copyto(out[0], x[None, 1, :1])
        return out

    x = tensor().requires_grad_()
    expected = shifted(tensor().numpy())
    for run in (shifted, torch.compile(shifted, backend="eager", fullgraph=True)):
        assert_same(run(x).detach().numpy(), expected)
    assert_same(shifted(tensor()).numpy(), expected)
    assert_same(torch.vmap(shifted)(tensor()[None])[0].numpy(), expected)
    assert torch.autograd.gradcheck(shifted, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(shifted, x, fast_mode=True)
    with pytest.raises(RuntimeError, match="leaf"):
        dr.copyto(x, tensor())
    for source in (tensor(), 1.5):
        with pytest.raises(TypeError, match="same_kind"):
            dr.copyto(tensor().int(), source)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: dr.permute_dims(x, (0, 0, 1)),
        lambda x: dr.reshape(x, (5, -1)),
        lambda x: dr.reshape(x.mT, -1, copy=False),
        lambda x: dr.squeeze(x, 0),
        lambda x: dr.broadcast_to(x, (-1, 3, 4)),
        lambda x: dr.flip(x, axis=3),
        lambda x: dr.flip(x[0, 0, 0, ...], axis=0),
        lambda x: dr.moveaxis(x[0, 0, 0, ...], 0, -1),
        lambda x: dr.squeeze(x[0, 0, 0, ...], (0,)),
        lambda x: dr.concat([x, x[0]]),
        lambda x: dr.concat([x, x[0, 0, :0]]),
        lambda x: dr.take(x[:0], [3], axis=1),
        lambda x: dr.rearrange(x[:0], "a (b d) c -> a b d c", d=2),
        lambda x: dr.full_like(x, -1, dtype="uint8"),
        lambda x: dr.take(x, [3], axis=1),
        lambda x: dr.take(x, [0.5], axis=1),
        lambda x: dr.take_along_axis(x, [[[-5]]]),
        lambda x: dr.take_along_axis(x, [[[0], [0]]]),
        lambda x: dr.repeat(x, -1),
        lambda x: dr.tile(x, (-1,)),
        lambda x: dr.pad(x, -1),
        lambda x: dr.rearrange(x, "a b c -> c b a", a=3, b=2),
        lambda x: dr.rearrange(x, "a (b d) c -> a b d c", d=2),
        lambda x: dr.rearrange(x, "a b -> b a"),
    ],
)
def test_errors_are_those_of_numpy_arrays(path, call):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as expected:
        call(tensor().numpy())
    for x in (tensor(), tensor().requires_grad_()):
        with pytest.raises(expected.type):
            call(x)


def test_other_operands_join_a_tracked_tensor():
    x = torch.ones(2, requires_grad=True)
    for arrays in ([x, np.zeros(1)], [np.zeros(1), x], [torch.zeros(1, dtype=torch.int64), x]):
        joined = dr.concat(arrays)
        assert joined.dtype == torch.float64  # as NumPy promotes
        assert torch.autograd.grad(joined.sum(), x)[0].tolist() == [1, 1]


def test_a_python_scalar_keeps_the_precision():
    x = tensor().float()
    assert_same(dr.where(x > 7, x, 1j).numpy(), np.where(x.numpy() > 7, x.numpy(), 1j))


def test_arithmetic_never_becomes_a_constant():
    x = tensor()
    for trace in (lambda f: torch.jit.trace(f, x), lambda f: make_fx(f)(x), torch.vmap):
        with pytest.raises(TypeError, match="being traced"):
            trace(lambda a: dr.sum(a))(x)
    with pytest.raises(TypeError, match="being traced"):
        torch.func.jvp(dr.sum, (x,), (x,))
    compiled = torch.compile(lambda a: dr.sum(a + 1, axis=0) * 2, backend="eager")
    for x in (tensor(0), tensor(1)):
        assert torch.equal(compiled(x), (x + 1).sum(0) * 2)


@pytest.mark.parametrize("old", ["uint8", "float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "new", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int32"]
)
def test_casts_give_pytorchs_values(path, old, new):
    edges = [1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30, 448, 464, 465, 500, 7e4, 1e-7, 0, 255]
    x = torch.tensor([edges, [-value for value in edges]], dtype=torch.float64)
    x = x.to(getattr(torch, old)).T
    expected = x.to(getattr(torch, new))
    dr.copyto(copied := torch.empty(x.shape, dtype=expected.dtype), x, "unsafe")
    for result in (dr.astype(x, new), dr.astype(x, expected.dtype), copied):
        assert result.dtype == expected.dtype and result.is_contiguous()
        assert torch.equal(result.double(), expected.double())


@pytest.mark.parametrize("new", sorted(torch_kernels._CAST_TO, key=str), ids=str)
def test_the_kernels_cast_every_short_item_as_pytorch_does(kernels, new):
    for old in torch_kernels._CAST_FROM:
        side = 1024 if old.itemsize == 4 else 256
        bits = torch.arange(side**2, dtype=torch.int32).reshape(side, side).T
        x = bits << 12 if old.itemsize == 4 else bits.to(torch.int16)
        x = (x.to(torch.int8) if old.itemsize == 1 else x).view(old)
        result, expected = dr.astype(x, new).float(), x.to(new).float()
        assert torch.equal(result.isnan(), expected.isnan()), old
        assert torch.equal(result.nan_to_num(), expected.nan_to_num()), old


def test_a_cast_has_a_gradient(path):
    x = tensor().float().requires_grad_()
    y = dr.astype(x.mT, "bfloat16")
    assert torch.equal(torch.autograd.grad(y, x, y.detach())[0], x)


@pytest.mark.parametrize("how", ["eager", "kernels", "compiled"])
def test_a_transformer_trains_as_with_einops(request, how):
    if how == "kernels":
        request.getfixturevalue("kernels")
    check_training("cpu", "aot_eager" if how == "compiled" else None)


def test_the_compiler_keeps_an_integer_scale_constant():
    """Inductor, which is too slow to run here, traces attention again in just this way."""
    from torch._functorch.aot_autograd import aot_function

    def backend(graph, inputs):
        with (mode := torch._guards.detect_fake_mode()), torch._guards.tracing(None):
            traced = aot_function(lambda a, scale: a * float(1.0 / scale), lambda g, _: g)
            traced(mode.from_tensor(x), 7)
        return graph

    x = tensor()
    compiled = torch.compile(lambda a: dr.matrix_transpose(a), backend=backend, fullgraph=True)
    assert torch.equal(compiled(x), x.mT)
