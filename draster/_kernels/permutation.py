"""Compute any part of a seeded permutation, or of its inverse, without a table of it.

Users' data sets depend on every value, so nothing here may ever change its results.

SHAKE-128 of the seed and the length gives the random bits. A short permutation sorts 64 of them for
each position, which makes all orders equally likely. A long one is a Feistel network: a position
is split into a low and a high part, and each round adds a keyed hash of one part to the other,
modulo that part's range. The two ranges cover a little more than the length, so a result beyond
the end goes through the network again ("cycle walking").
"""

from __future__ import annotations

import hashlib

import numpy as np

from draster._kernels import Int64s, host_kernels, kernels_for, reference

_SORTED_LENGTH = 2**12  # up to here, the parts would be too narrow to mix well
_ROUNDS = 12  # even; with four, tests of pairs of positions still fail
_POSITION_BYTES = 256  # are copied in the time that NumPy takes for one position
_BATCH = 2**13  # positions, so that NumPy's temporaries stay small and in the cache


class Permutation:
    """A pseudorandom order of `range(length)` that depends only on the seed and the length."""

    def __init__(self, seed: int, length: int) -> None:
        self.seed, self.length = seed, length
        bits = hashlib.shake_128(f"draster shuffle {seed:x} {length:x}".encode())
        if length <= _SORTED_LENGTH:
            order = np.argsort(np.frombuffer(bits.digest(8 * length), "<u8"), kind="stable")
            self._tables = order, np.argsort(order)
            return
        self._low_bits = (length - 1).bit_length() // 2
        rounds = np.empty((_ROUNDS, 3), np.uint32)  # two keys and a modulus
        rounds[:, :2] = np.frombuffer(bits.digest(8 * _ROUNDS), "<u4").reshape(-1, 2)
        rounds[::2, 2], rounds[1::2, 2] = 1 << self._low_bits, ((length - 1) >> self._low_bits) + 1
        self._rounds = rounds, rounds[::-1].copy()

    def apply(self, positions: Int64s, *, inverse: bool = False) -> Int64s:
        """Return `order[positions]` for a vector of valid positions, or where they went."""
        if self.length <= _SORTED_LENGTH:
            return self._tables[inverse][positions]
        values = self._network(positions, inverse)
        beyond = np.flatnonzero(values >= self.length)
        while len(beyond):
            values[beyond] = again = self._network(values[beyond], inverse)
            beyond = beyond[again >= self.length]
        return values

    def _network(self, positions: Int64s, inverse: bool) -> Int64s:
        count, rounds = len(positions), self._rounds[inverse]
        if count and _is_compiled(count):
            from draster._kernels.cpu import address, feistel, library

            values = np.empty(count + -count % feistel.LANES, np.int64)
            values[:count], values[count:] = positions, 0
            arguments = len(values), address(rounds), len(rounds), self._low_bits, inverse
            library().feistel(address(values), *arguments)
            return values[:count]
        values = np.empty(count, np.int64)
        for start in range(0, count, _BATCH):
            batch = slice(start, start + _BATCH)
            values[batch] = _network_in_numpy(positions[batch], rounds, self._low_bits, inverse)
        return values


def _is_compiled(count: int) -> bool:
    plain: object = reference
    return kernels_for("cpu") is not plain and host_kernels(count * _POSITION_BYTES) is not plain


def _network_in_numpy(values: Int64s, rounds: np.ndarray, low_bits: int, inverse: bool) -> Int64s:
    low = (values & ((1 << low_bits) - 1)).astype(np.uint32)
    high = (values >> low_bits).astype(np.uint32)
    changed, hashed = (high, low) if inverse else (low, high)
    for key, other_key, modulus in rounds:
        mixed = (hashed ^ key) * np.uint32(0x7FEB352D)
        mixed = ((mixed ^ (mixed >> 15)) + other_key) * np.uint32(0x846CA68B)
        mixed = (mixed ^ (mixed >> 16)) * np.uint32(0x9E3779B1)
        step = (mixed * np.uint64(modulus) >> 32).astype(np.uint32)
        total = changed + (modulus - step if inverse else step)
        # Below the modulus, the difference wraps round to a huge number.
        changed, hashed = hashed, np.minimum(total, total - modulus)
    high, low = (changed, hashed) if inverse else (hashed, changed)
    return high.astype(np.int64) << low_bits | low
