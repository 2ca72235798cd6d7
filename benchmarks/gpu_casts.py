"""`dr.copyto` between two dtypes on the GPU, as a share of a device copy, beside CuPy."""

import functools

import cupy
import numpy as np

import draster as dr
from benchmarks.gpu_jobs import seconds

PAIRS = [
    ("uint8", "float32"),
    ("float32", "bfloat16"),
    ("bfloat16", "float32"),
    ("float16", "bfloat16"),
    ("bfloat16", "float8_e4m3fn"),
    ("float8_e4m3fn", "float16"),
]
MOVES = {
    "contiguous": ((2**28,), (0,)),
    "transposed": ((2**14, 2**14), (1, 0)),
    "odd sides": ((16_381, 16_387), (1, 0)),
    "RGB to planar": ((256, 512, 512, 3), (0, 3, 1, 2)),
}
REPEATS = 20


def rate(copy, dst, src):
    """Bytes read and written in a second."""
    best = min(seconds(lambda: [copy(dst, src) for _ in range(REPEATS)]) for _ in range(3))
    return REPEATS * (dst.nbytes + src.nbytes) / best


def casts():
    whole = cupy.zeros(4 * np.prod(MOVES["contiguous"][0]), "uint8")
    floor = rate(cupy.copyto, cupy.empty_like(whole), whole)
    for name, (shape, axes) in MOVES.items():
        numbers = cupy.arange(np.prod(shape), dtype="int32").reshape(shape) % 251
        for old, new in PAIRS:
            src = dr.astype(numbers, old).transpose(axes)
            dst = dr.astype(src, new)
            table = np.arange(251).astype(src.dtype).astype(dst.dtype).view(f"u{dst.itemsize}")
            if not (dst.view(table.dtype) == cupy.asarray(table)[numbers.transpose(axes)]).all():
                raise SystemExit(f"a wrong result: {name}, {old} to {new}")
            tools = {"draster": dr} if "float8" in old + new else {"draster": dr, "CuPy": cupy}
            for tool, xp in tools.items():
                share = rate(functools.partial(xp.copyto, casting="unsafe"), dst, src) / floor
                print(f"{name}, {old} to {new}: {tool} {share:.2f}")
