"""Seeded random chains of operations, applied alike by NumPy and by draster."""

import math

import numpy as np

import draster as dr


def random_shape(rng, size):
    """A random factorisation of `size`."""
    shape = []
    for _ in range(rng.integers(0, 4)):
        shape.append(int(rng.choice([d for d in range(1, min(size, 200) + 1) if size % d == 0])))
        size //= shape[-1]
    return tuple(rng.permutation([*shape, size]).tolist())


def random_slice(rng, extent):
    a, b = sorted(rng.integers(0, extent, 2).tolist())
    step = int(rng.choice([1, 1, 1, 2, 3, 7]))
    if rng.random() < 0.4:
        return slice(None, None, step if rng.random() < 0.7 else -step)
    return slice(a, b + 1, step) if rng.random() < 0.7 else slice(b, a - 1 if a else None, -step)


def random_step(rng, shape):
    """A description, and a function of (namespace, array) that works for `np` and `dr`."""
    ndim = len(shape)
    axis = int(rng.integers(ndim))
    extent = shape[axis]
    axes = tuple(rng.permutation(ndim).tolist())
    new_shape = random_shape(rng, math.prod(shape))
    key = tuple(random_slice(rng, n) for n in shape)
    count = int(rng.integers(1, 4))
    shift = int(rng.integers(-20, 20))
    widths = rng.integers(0, 7, (ndim, 2)) * (rng.random((ndim, 1)) < 0.5)
    mode = str(rng.choice(["constant", "edge", "reflect", "symmetric", "wrap"]))
    indices = rng.integers(-extent, extent, rng.integers(1, 2 * extent + 1))
    window = int(rng.integers(1, min(extent, 5) + 1))

    def windows(xp, x):
        namespace = np.lib.stride_tricks if xp is np else xp
        return namespace.sliding_window_view(x, window, axis)

    steps = [
        (f"permute {axes}", lambda xp, x: xp.permute_dims(x, axes)),
        (f"reshape {new_shape}", lambda xp, x: xp.reshape(x, new_shape)),
    ] * 4 + [
        (f"slice {key}", lambda xp, x: x[key]),
        (f"slice {key}", lambda xp, x: x[key]),
        (f"flip {axis}", lambda xp, x: xp.flip(x, axis=axis)),
        (f"roll {shift} {axis}", lambda xp, x: xp.roll(x, shift, axis=axis)),
        (f"roll {shift}", lambda xp, x: xp.roll(x, shift)),
        (f"pad {widths.tolist()} {mode}", lambda xp, x: xp.pad(x, widths, mode)),
        (f"tile {count}", lambda xp, x: xp.tile(x, (count,) + (1,) * (ndim - 1 - axis))),
        (f"repeat {count} {axis}", lambda xp, x: xp.repeat(x, count, axis=axis)),
        (f"take {indices.tolist()} {axis}", lambda xp, x: xp.take(x, indices, axis=axis)),
        (f"concat {axis}", lambda xp, x: xp.concat([x, xp.flip(x), x], axis=axis)),
        (f"stack {axis}", lambda xp, x: xp.stack([xp.flip(x), x], axis=axis)),
        (f"windows {window} {axis}", windows),
    ]
    return steps[rng.integers(len(steps))]


def random_chain(seed, *, extent=12, max_size=20_000):
    """A source of distinct values, a function that applies the chain, and NumPy's result."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, extent, rng.integers(1, 5)).tolist())
    while math.prod(shape) > max_size:
        shape = shape[1:]
    source = np.arange(1, math.prod(shape) + 1, dtype="int32").reshape(shape)
    expected, steps = source, []
    for _ in range(rng.integers(2, 9)):
        name, step = random_step(rng, expected.shape)
        result = step(np, expected)
        if result.size <= max_size and result.ndim <= 6:
            expected = result
            steps.append((name, step))

    def chain(x):
        for _, step in steps:
            x = step(dr, x)
        return x

    chain.description = f"seed {seed}: {shape} " + "; ".join(name for name, _ in steps)
    return source, chain, expected
