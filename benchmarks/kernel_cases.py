"""The cases of the CPU kernel benchmark. Each is a view to copy: a function of a flat buffer."""

import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

CASE_BYTES = 2**27  # far beyond any cache
ITEMSIZES = (1, 2, 4, 8)
STANDARD_CASES = Path(__file__).resolve().parents[2] / "shared" / "cases" / "transposes.json"


class Case(NamedTuple):
    name: str
    itemsize: int
    shape: tuple[int, ...]
    rearrange: Callable[[np.ndarray], np.ndarray]


def permutation(name, itemsize, shape, axes):
    return Case(f"{name} {tuple(shape)}", itemsize, tuple(shape), lambda x: x.transpose(axes))


def standard(path):
    """The 57 transpositions of the HPTT benchmark, from a JSON list of `shape` and `axes`."""
    cases = json.loads(Path(path).read_text())
    return [permutation(tuple(c["axes"]), 4, c["shape"], c["axes"]) for c in cases]


def random_permutations(itemsize, seed, count=10):
    """Ranks 2 to 6 in turn, with odd and uneven sizes."""
    rng, cases = random.Random(f"{seed} {itemsize}"), []
    while len(cases) < count:
        rank = 2 + len(cases) % 5
        weights = [rng.uniform(0.4, 1.6) for _ in range(rank)]
        shape = [int((CASE_BYTES / itemsize) ** (w / sum(weights))) | 1 for w in weights]
        axes = rng.sample(range(rank), rank)
        if axes != sorted(axes) and min(shape) > 1:
            cases.append(permutation(tuple(axes), itemsize, shape, axes))
    return cases


def short_axes(itemsize):
    def batch(*shape):
        return (max(1, CASE_BYTES // itemsize // math.prod(shape)), *shape)

    def case(name, shape, rearrange):
        return Case(f"{name} {shape}", itemsize, shape, rearrange)

    def spread(count):
        return lambda x: np.broadcast_to(x, (*x.shape[:-1], count))

    return [
        permutation("RGB to planar", itemsize, batch(479, 641, 3), (0, 3, 1, 2)),
        permutation("planar to RGB", itemsize, batch(3, 479, 641), (0, 2, 3, 1)),
        permutation("RGBA to planar", itemsize, batch(512, 512, 4), (0, 3, 1, 2)),
        permutation("planar to RGBA", itemsize, batch(4, 512, 512), (0, 2, 3, 1)),
        permutation("RGB transposed", itemsize, batch(1081, 1921, 3), (0, 2, 1, 3)),
        permutation("to patches", itemsize, batch(32, 16, 32, 16, 3), (0, 1, 3, 5, 2, 4)),
        permutation("from patches", itemsize, batch(14, 14, 3, 16, 16), (0, 1, 4, 2, 5, 3)),
        permutation("stack 2 last", itemsize, (2, *batch(2, 1001)[::2]), (1, 2, 0)),
        permutation("stack 7 last", itemsize, (7, *batch(7, 1001)[::2]), (1, 2, 0)),
        case("reversed rows", batch(1001), lambda x: x[:, ::-1]),
        case("RGB to BGR", batch(641, 3), lambda x: x[..., ::-1]),
        case("grey to RGB", (*batch(641, 3)[:2], 1), spread(3)),
        case("column to rows", (batch(1001)[0], 1), spread(1001)),
    ]
