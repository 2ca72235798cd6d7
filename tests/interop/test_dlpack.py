"""PyTorch and JAX arrays go in and come out."""

import ml_dtypes
import numpy as np
import pytest

import draster as dr
from tests.array_api.tiny_chunks import stored
from tests.support import arange, assert_same

DTYPES = ["bool", "uint8", "int32", "float16", "bfloat16", "float8_e4m3fn", "complex64"]
CALLS = [
    lambda x: dr.permute_dims(x, (1, 0)),
    dr.flip,
    lambda x: dr.reshape(x, (2, -1)),
    lambda x: dr.broadcast_to(x, (2, 3, 4)),
    lambda x: dr.sliding_window_view(x, 2, 1),
    lambda x: dr.stack([x, x], axis=-1),
    lambda x: dr.unstack(x, axis=1)[2],
    lambda x: dr.unstack(dr.unstack(x)[1])[2],
    lambda x: dr.pad(x, 1, constant_values=1),
    lambda x: dr.rearrange(x, "a (b c) -> c (b a)", c=2),
    lambda x: dr.raster([x], [dr.Region((4,), dr.View(3, (2,)), dr.View(1, (1,)))], (6,)),
    dr.ones_like,
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jnp():
    config = pytest.importorskip("jax").config
    config.update("jax_disable_most_optimizations", True)  # compiling is what takes the time
    yield pytest.importorskip("jax.numpy")
    config.update("jax_disable_most_optimizations", False)


def values(dtype):
    return arange(3, 4).astype(getattr(ml_dtypes, dtype, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_comes_out_as_a_tensor(torch, dtype):
    tensor = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype))
    for call in CALLS:
        for given in (tensor, tensor.T.contiguous().T):
            result, expected = call(given), call(values(dtype))
            assert isinstance(result, torch.Tensor)
            assert result.dtype == tensor.dtype
            assert result.to(torch.complex64).tolist() == expected.astype("complex64").tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_jax_array_comes_out_as_a_jax_array(jnp, dtype):
    array = jnp.asarray(values(dtype))
    # JAX compiles each call for each dtype, so the dtypes share the calls.
    for call in CALLS[DTYPES.index(dtype) :: len(DTYPES)]:
        result = call(array)
        assert isinstance(result, jnp.ndarray)
        assert result.device == array.device
        assert_same(result, call(values(dtype)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_memory_is_shared_both_ways(torch, dtype):
    tensor = torch.zeros(3, 4, dtype=getattr(torch, dtype))
    assert dr.reshape(tensor, (12,)).data_ptr() == tensor.data_ptr()
    wrapped = dr.from_dlpack(tensor)
    assert torch.from_dlpack(wrapped.T).data_ptr() == tensor.data_ptr()
    dr.copyto(tensor.T, values(dtype).T)
    assert_same(wrapped, values(dtype))


@pytest.mark.parametrize("dtype", ["int32", "bfloat16"])
@pytest.mark.parametrize("make", [dr.asarray, stored])
def test_lazy_arrays_are_exported(torch, jnp, make, dtype):
    x, expected = make(values(dtype))[::-1].T, values(dtype)[::-1].T
    assert torch.from_dlpack(x).float().tolist() == expected.astype("float32").tolist()
    assert_same(jnp.from_dlpack(x), expected)
    assert_same(jnp.from_dlpack(make(values(dtype))[:, ::2]), values(dtype)[:, ::2])


def test_an_export_copies_only_as_allowed():
    array = arange(3, 4)
    assert np.shares_memory(np.from_dlpack(dr.asarray(array)[1:], copy=False), array)
    assert not np.shares_memory(np.from_dlpack(dr.asarray(array), copy=True), array)
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(stored(array), copy=False)


def test_a_tensor_is_refused_where_its_gradient_would_be_lost(torch):
    weight = torch.nn.Parameter(torch.ones(3, 4))
    for call in [dr.asarray, dr.from_dlpack, dr.sum, lambda x: dr.copyto(np.ones((3, 4)), x)]:
        with pytest.raises(TypeError, match="requires gradients"):
            call(weight)
        with torch.no_grad():
            call(weight)
    with pytest.raises(TypeError, match="lazy array cannot be combined"):
        dr.concat([dr.ones((3, 4)), weight])


def test_conjugated_and_negated_views_have_their_own_values(torch):
    tensor = torch.tensor([[1 + 2j, 3 - 4j]])
    assert dr.matrix_transpose(tensor.conj()).tolist() == [[1 - 2j], [3 + 4j]]
    assert dr.flip(tensor.conj().imag).tolist() == [[4, -2]]
    dr.copyto(tensor.conj(), tensor)
    assert tensor.tolist() == [[1 - 2j, 3 + 4j]]


def test_a_jax_array_is_never_written_to(jnp):
    with pytest.raises(ValueError, match="immutable"):
        dr.copyto(jnp.zeros(3), np.ones(3, "float32"))


def test_items_of_less_than_a_byte_are_refused(jnp):
    with pytest.raises(TypeError, match="int4"):
        dr.flip(jnp.ones(3, jnp.int4))


def test_tensors_are_indices_and_operands(torch):
    tensor = torch.arange(12.0).reshape(3, 4)
    assert torch.equal(dr.take(tensor, torch.tensor([2, 0]), axis=0), tensor[[2, 0]])
    assert torch.equal(dr.sum(tensor), tensor.sum())
    assert torch.equal(dr.astype(tensor, ml_dtypes.bfloat16), tensor.bfloat16())
    assert (stored(arange(3, 4))[torch.tensor([1])] + tensor[0]).tolist() == [[4, 6, 8, 10]]


def test_a_bfloat16_tensor_is_stored_bit_for_bit(torch, tmp_path):
    tensor = torch.randn(5, 7).bfloat16()
    dr.store({"w": tensor.T}, tmp_path / "w.safetensors", sync=False)
    assert torch.equal(torch.from_dlpack(dr.open(tmp_path / "w.safetensors", "w")), tensor.T)
