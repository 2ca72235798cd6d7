"""The rearranging functions under JAX's transformations, against NumPy."""

import numpy as np
import pytest

import draster as dr
from tests.frameworks.calls import CALLS, every_call
from tests.support import arange, assert_same

jax = pytest.importorskip("jax")

X = arange(2, 3, 4, dtype="float32")
QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


def test_jit_vmap_and_grad():
    """Compiling takes the time, so one program holds all three, and they share the calls."""
    batched, derived = slice(0, None, 2), slice(1, None, 2)

    def loss(x):
        results = every_call(x, derived)
        return sum((y * y).sum() for y in results), results

    def program(x):
        mapped = jax.vmap(lambda a: every_call(a, batched))(jax.numpy.stack([-x, x]))
        return [y[1] for y in mapped], *jax.grad(loss, has_aux=True)(x)

    mapped, gradient, plain = jax.jit(program, compiler_options=QUICK)(X)
    for part, results in ((batched, mapped), (derived, plain)):
        for name, a, expected in zip([*CALLS][part], results, every_call(X, part), strict=True):
            assert a.tolist() == expected.tolist(), name
    # The loss is quadratic, so a central difference is exact.
    step = np.random.default_rng(0).integers(-1, 2, X.shape) / 4
    assert (np.asarray(gradient) * step).sum() == (loss(X + step)[0] - loss(X - step)[0]) / 2


def test_a_constant_joins_a_traced_operand():
    def program(places, x):
        return dr.take(X, places, axis=2), dr.concat([X, x])

    taken, joined = jax.jit(program)(np.array([3, -4]), -X)
    assert_same(taken, X[..., [3, 0]])
    assert_same(joined, np.concatenate([X, -X]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_array_is_rearranged_by_the_kernels(dtype):
    x = np.random.default_rng(0).random((64, 96, 128)).astype(dtype)
    array = jax.device_put(x)
    expected = x.transpose(2, 0, 1).reshape(128, -1)
    result = dr.rearrange(array, "a b c -> c (a b)")
    assert isinstance(result, jax.Array) and result.device == array.device
    assert_same(result, expected)
    assert_same(jax.jit(lambda: dr.rearrange(array, "a b c -> c (a b)"))(), expected)


def test_a_join_keeps_every_value():
    arrays = [np.array([70_000], "int32"), np.array([0.5], "float16")]
    assert jax.jit(dr.concat)(arrays).tolist() == [70_000, 0.5]


def test_an_eager_result_is_new_and_firmly_typed():
    x = jax.device_put(X)
    for result in (
        dr.permute_dims(x, (0, 1, 2)),
        dr.concat([x]),
        dr.reshape(x, x.shape, copy=True),
    ):
        result.delete()  # as donating it does
        assert_same(x, X)
    assert not dr.matrix_transpose(jax.numpy.full((1, 2), 1.0)).weak_type
    with pytest.raises(OverflowError):
        dr.full_like(x, 300, dtype="uint8")


def test_errors_name_their_cause():
    with pytest.raises(IndexError, match="out of bounds"):
        jax.jit(lambda x: dr.take(x, [4], axis=2))(X)
    with pytest.raises(ValueError, match="does not divide by 2"):
        jax.jit(lambda x: dr.rearrange(x, "a (b d) c -> a b d c", d=2))(X)
    with pytest.raises(TypeError, match="being traced"):
        jax.jit(dr.asarray)(X)


def test_traced_arithmetic_goes_to_jax():
    assert_same(jax.jit(jax.grad(lambda x: dr.sum(dr.multiply(X, x))))(X), X)
