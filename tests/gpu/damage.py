"""Seeded chunks, whole and damaged, for the checks that stand before nvCOMP."""

import numcodecs
import numpy as np


def sample(seed, nbytes):
    """Return bytes of one of several kinds, which between them use every part of a format."""
    rng, count = np.random.default_rng(seed), nbytes // 2
    smooth = np.sin(np.arange(count) / 300) * 50 + 280 + rng.normal(0, 0.3, count)
    words = [rng.bytes(n) for n in rng.integers(1, 30, 200)]
    kinds = [
        lambda: (smooth.astype("f4").view("u4") & 0xFFFFF000).tobytes(),
        lambda: rng.poisson(smooth).astype("u2").tobytes(),
        lambda: b"".join([words[i] for i in rng.zipf(1.3, count) % 200]).ljust(nbytes),
        lambda: np.repeat(rng.integers(0, 9, 99, "u1"), rng.integers(1, nbytes, 99)).tobytes(),
        lambda: rng.integers(0, 5, nbytes, "u1").tobytes(),
        lambda: np.arange(count, dtype="u4").tobytes(),
        lambda: rng.bytes(nbytes),
    ]
    return kinds[seed % len(kinds)]()[:nbytes]


def codec_for(name, seed):
    return numcodecs.LZ4() if name == "lz4" else numcodecs.Zstd([1, 3, -3, 9, 16][seed % 5])


def damaged(frame, seed):
    rng, data = np.random.default_rng(seed), bytearray(frame)
    near = min(len(data), 80)  # headers and tables lie at the ends
    at = [rng.integers(len(data)), rng.integers(near), len(data) - 1 - rng.integers(near)][seed % 3]
    kind = rng.integers(8)
    if kind < 4:
        data[at] ^= 1 << rng.integers(8)
    elif kind < 6:
        count = len(data[at : at + 16])
        data[at : at + count] = rng.bytes(count) if kind == 4 else bytes(count)
    else:
        data[at:] = b"" if kind == 6 else rng.bytes(3) + data[at:]
    return bytes(data)
