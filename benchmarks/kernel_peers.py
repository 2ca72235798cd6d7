"""The same copy by `memcpy`, PyTorch and MNN, each on the threads that draster uses."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import MNN.expr as mnn
import numpy as np
import torch

from draster._kernels.cores import usable_cores

THREADS = usable_cores()
_MNN_TYPES = {1: mnn.uint8, 4: mnn.int}  # it has no tensors of 2 or 8-byte items
_pool = ThreadPoolExecutor(THREADS)
torch.set_num_threads(THREADS)
mnn.set_thread_number(THREADS)


def memcpy(dst, src):
    """Fill the contiguous `dst` from the start of `src`, an equal part on each thread."""
    edges = [dst.nbytes * k // THREADS for k in range(THREADS + 1)]
    to, start = dst.ctypes.data, src.ctypes.data
    first, *rest = [(to + a, start + a, b - a) for a, b in itertools.pairwise(edges)]
    others = [_pool.submit(ctypes.memmove, *part) for part in rest]
    ctypes.memmove(*first)
    for other in others:
        other.result()
    return dst


def torch_copy(dst, base, view):
    """A function that copies `view` of the array `base` into `dst`, and returns the result."""
    reversed_axes = [axis for axis, stride in enumerate(view.strides) if stride < 0]
    strides = [abs(stride) // view.itemsize for stride in view.strides]
    source, target = torch.from_numpy(base).as_strided(view.shape, strides), torch.from_numpy(dst)
    if reversed_axes:  # PyTorch has no negative strides, and `flip` makes its own output
        return lambda: source.flip(reversed_axes).numpy()
    return lambda: target.copy_(source).numpy()


def mnn_copy(base, view):
    """Likewise by MNN's raster, which makes its own output. None if it lacks the item size."""
    if view.itemsize not in _MNN_TYPES:
        return None
    source = mnn.const(base.ravel(), [base.size], mnn.NCHW, _MNN_TYPES[view.itemsize])
    axes, dst_stride = [], 1  # size, src stride, dst stride; innermost first
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        stride //= view.itemsize
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1][0] *= size
        else:
            axes.append([size, stride, dst_stride])
        dst_stride *= size
    # A region has three axes: keep both inner ones, so that MNN can use its transpose.
    axes[1:] = sorted(axes[1:], key=lambda axis: (abs(axis[1]) != 1, -axis[0]))
    size, src_strides, dst_strides = np.array([*axes, [1, 0, 0], [1, 0, 0]][2::-1]).T.tolist()
    start, ints = (view.ctypes.data - base.ctypes.data) // view.itemsize, []
    for index in itertools.product(*(range(axis[0]) for axis in axes[3:])):
        src, dst = (sum(i * a[k] for i, a in zip(index, axes[3:], strict=True)) for k in (1, 2))
        ints += [start + src, *src_strides, dst, *dst_strides, *size]
    sources, alive = [source] * (len(ints) // 11), []

    def run():
        alive.clear()
        alive.append(mnn.raster(sources, ints, [view.size]))
        return alive[0].read().reshape(view.shape)

    return run
