"""Samples for downsampling, and TensorStore's results for them."""

import ml_dtypes  # noqa: F401  (names bfloat16)
import numpy as np
import tensorstore as ts

DTYPES = ["bool", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "bfloat16", "f4", "f8"]


def sample(shape, dtype, method="mean", seed=0):
    """Values from the whole range of the dtype; for a mode so few that many are tied."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        ends = np.iinfo(dtype)
        pool = rng.integers(ends.min, ends.max, 200, dtype, endpoint=True)
        pool[:2] = pool[100::2], pool[101::2] = ends.min, ends.max
    else:
        pool = rng.normal(0, 100, 200) + (1j * rng.normal(size=200) if dtype.kind == "c" else 0)
        pool = (pool > 0 if dtype.kind == "b" else pool).astype(dtype)
    return rng.choice(pool[:5] if method == "mode" else pool, shape)


def by_tensorstore(x, factors, method="mean"):
    factors = np.broadcast_to(factors, x.ndim).tolist()
    view = ts.downsample(ts.array(x), factors, method.replace("nearest", "stride"))
    return view.read().result().view(x.dtype)
