"""Copy a table of regions in a few launches: the large ones singly, the rest together."""

from __future__ import annotations

import functools
import struct
from collections.abc import Hashable, Sequence

import numpy as np

from draster._kernels import Int64s
from draster._kernels.cuda.driver import cupy
from draster._kernels.cuda.launching import copy_region, gather, kernel_of
from draster._kernels.cuda_plans.loops import MAX_LAUNCH_BYTES, VECTOR_BYTES
from draster._kernels.cuda_plans.tables import DST, MAX_BASES, ORIGIN, SRC, THREADS, table_launch
from draster._kernels.movable import MovableTable

# Up to this many launches cost the host less than preparing and uploading a table.
FEW_REGIONS = 6
# Regions get a launch of their own if they hold this many bytes and this share of the table's.
LARGE_BYTES = 2**21
LARGE_SHARE = 1 / 16

_NO_BASES = np.void(bytes(8 * MAX_BASES))


def run_table(
    table: Int64s, itemsize: int, *, ordered: bool = False, threads: int | None = None
) -> None:
    rank = (table.shape[1] - 2) // 3
    if len(table) <= (FEW_REGIONS if ordered else 1):
        _one_by_one(table, rank, itemsize)
        return
    region_bytes = table[:, 2 : 2 + rank].prod(axis=1) * itemsize
    if not region_bytes.all():
        table, region_bytes = table[region_bytes > 0], region_bytes[region_bytes > 0]
    total_bytes = int(region_bytes.sum())
    large_bytes = min(max(LARGE_BYTES, total_bytes * LARGE_SHARE), MAX_LAUNCH_BYTES)
    if ordered:
        start = 0
        for row in np.flatnonzero(region_bytes >= large_bytes).tolist():
            _together(table[start:row], rank, itemsize, ordered=True)
            _one_by_one(table[row : row + 1], rank, itemsize)
            start = row + 1
        _together(table[start:], rank, itemsize, ordered=True)
    elif total_bytes and (table[:, 2:] == table[0, 2:]).all():
        _alike(table, rank, itemsize)
    elif total_bytes >= large_bytes:
        left = np.ones(len(table), bool)
        for rows in _large_groups(table, region_bytes, large_bytes):
            _alike(table[rows], rank, itemsize)
            left[rows] = False
        _together(table[left], rank, itemsize, ordered=False)
    else:
        _together(table, rank, itemsize, ordered=False)


class UploadedTable(MovableTable):
    """Keeps a small table on the GPU, so that running it is one launch."""

    device = "cuda"

    def __init__(
        self, table: Int64s, itemsize: int, origins: Sequence[int], bases: Sequence[int]
    ) -> None:
        super().__init__(table, itemsize, origins, bases)
        self._words = None
        if self.nbytes < LARGE_BYTES and len(bases) <= MAX_BASES:
            variant, blocks, rank, words = table_launch(table, itemsize, ordered=False)
            rows = words[1:].reshape(len(table), -1)
            rows[:, ORIGIN], rows[:, SRC : DST + 1] = origins, self._table[:, :2]
            self._words = cupy.asarray(words)
            self._launch = functools.partial(kernel_of(variant), (blocks,), (THREADS,))
            self._arguments = self._words.data.ptr, len(table), rank
            self._pack = struct.Struct(f"{len(bases)}q{8 * (MAX_BASES - len(bases))}x").pack

    @staticmethod
    def cache_key(addresses: Sequence[int]) -> Hashable:
        alignments = [address % VECTOR_BYTES for address in addresses]
        return cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr, *alignments

    def run(self, bases: Sequence[int]) -> None:
        if self._words is None:
            super().run(bases)
        else:
            self._launch((*self._arguments, np.void(self._pack(*bases))))


def _large_groups(table: Int64s, region_bytes: Int64s, large_bytes: float) -> list[Int64s]:
    """Group the rows by size and strides, and return the groups of `large_bytes` or more."""
    sizes, size_of = np.unique(region_bytes, return_inverse=True)  # quick, and rules out most
    (rows,) = (np.bincount(size_of) * sizes >= large_bytes)[size_of].nonzero()
    forms = table[rows, 2:]
    forms = np.ascontiguousarray(forms).view(f"V{8 * forms.shape[1]}").ravel()
    form_of = np.unique(forms, return_inverse=True)[1]
    large = np.flatnonzero(np.bincount(form_of, region_bytes[rows]) >= large_bytes)
    return [rows[form_of == form] for form in large]


def _one_by_one(table: Int64s, rank: int, itemsize: int) -> None:
    for row in map(tuple, table.tolist()):
        size, src_strides, dst_strides = (row[2 + k * rank :][:rank] for k in range(3))
        copy_region(size, src_strides, dst_strides, itemsize, row[0], row[1])


def _alike(table: Int64s, rank: int, itemsize: int) -> None:
    size, src_strides, dst_strides = table[0, 2:].reshape(3, rank).tolist()
    gather(size, src_strides, dst_strides, table[:, 0], table[:, 1], itemsize)


def _together(table: Int64s, rank: int, itemsize: int, *, ordered: bool) -> None:
    if len(table) <= FEW_REGIONS:
        _one_by_one(table, rank, itemsize)
        return
    launch = table_launch(table, itemsize, ordered=ordered)
    words = cupy.asarray(launch.words)
    arguments = words.data.ptr, len(table), launch.rank, _NO_BASES
    kernel_of(launch.variant)((launch.blocks,), (THREADS,), arguments)
