"""The rearranging functions inside PyTorch and JAX on a GPU, against NumPy."""

import numpy as np
import pytest

import draster as dr
from tests.frameworks.calls import CALLS, every_call
from tests.support import arange, assert_same

torch = pytest.importorskip("torch")

from draster._api.frameworks import torch_kernels  # noqa: E402
from tests.frameworks.transformer import check_training  # noqa: E402

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with CUDA"),
]

X = np.random.default_rng(0).permutation(24).reshape(2, 3, 4).astype("float64")
# These upload indices or values from the host, which no CUDA graph can capture.
UPLOADING = {"repeat by counts", "take", "take negative", "take_along_axis", "shuffle"}


@pytest.fixture(params=["pytorch", "kernels"])
def path(request, monkeypatch):
    if request.param == "kernels":
        for name in ("COPY_ITEMS", "GPU_COPY_BYTES"):
            monkeypatch.setattr(torch_kernels, name, 1)


def tensor(values=X):
    return torch.tensor(values, device="cuda")


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(path, name):
    call, x = CALLS[name], tensor().requires_grad_()
    assert_same(call(x).numpy(force=True), call(X))
    assert_same(call(x.detach()).numpy(force=True), call(X))
    options = {"fast_mode": True, "nondet_tol": 1e-12}  # a GPU adds repeated places in any order
    assert torch.autograd.gradcheck(call, x, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(call, x, **options)


@pytest.mark.parametrize("name", [name for name in CALLS if name not in UPLOADING])
def test_a_cuda_graph_follows_its_input(path, name):
    call, x = CALLS[name], tensor(0 * X)
    call(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call(x)
    x.copy_(tensor())
    graph.replay()
    assert_same(result.cpu(), call(X))


def test_a_cuda_graph_follows_its_indices():
    x, places = tensor(), tensor(np.zeros((2, 3, 2), int))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        along, taken = dr.take_along_axis(x, places), dr.take(x, places[0, 0], axis=2)
    places.copy_(tensor(new := arange(2, 3, 2, dtype="int64") % 7 - 3))
    graph.replay()
    assert_same(along.cpu(), np.take_along_axis(X, new, -1))
    assert_same(taken.cpu(), X[..., new[0, 0]])


@pytest.mark.parametrize("count", [3, 20_000])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("take", [dr.take, dr.take_along_axis])
def test_indices_are_checked_before_they_reach_the_gpu(take, device, count):
    places = np.arange(count).reshape(1, 1, -1) % 4
    for last in 3, -4, 4, -5:
        places[..., -1] = last
        given = torch.tensor(places, device=device)
        if -4 <= last < 4:
            assert_same(take(tensor(), given, axis=2).cpu(), take(X, places, axis=2))
        else:
            with pytest.raises(IndexError):
                take(tensor(), given, axis=2)


def test_vmap_and_compile(path):
    mapped = [y[1] for y in torch.vmap(every_call)(tensor(np.stack([-X, X])))]
    compiled = torch.compile(every_call, backend="eager", fullgraph=True)(tensor())
    for name, *results, expected in zip(CALLS, mapped, compiled, every_call(X), strict=True):
        assert [y.tolist() for y in results] == [expected.tolist()] * 2, name


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_a_transformer_trains_as_with_einops(backend, monkeypatch):
    for name in ("COPY_ITEMS", "GPU_COPY_BYTES"):
        monkeypatch.setattr(torch_kernels, name, 1)
    check_training("cuda", backend)


def test_a_large_tensor_waits_its_turn_on_the_stream():
    x = torch.zeros((8192, 8200), device="cuda", requires_grad=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # the first round compiles
            torch.cuda._sleep(10**8)
            x.data.normal_()
            y = dr.matrix_transpose(x)
            torch.cuda._sleep(10**8)
            (gradient,) = torch.autograd.grad(y, x, y.detach() * 2)
            assert "Rearrangement" in y.grad_fn.name() and y.untyped_storage().resizable()
            assert torch.equal(y, x.mT) and torch.equal(gradient, x * 2)


def test_jax_jit_and_grad():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")

    def loss(x):
        results = every_call(x)
        return sum((y * y).sum() for y in results), results

    x = X.astype("float32")
    gradient, results = jax.jit(jax.grad(loss, has_aux=True))(x)
    for name, result, expected in zip(CALLS, results, every_call(x), strict=True):
        assert result.tolist() == expected.tolist(), name
    step = np.random.default_rng(0).integers(-1, 2, X.shape) / 4  # exact for a quadratic loss
    assert (np.asarray(gradient) * step).sum() == (loss(X + step)[0] - loss(X - step)[0]) / 2
