"""The kernels that check frames for nvCOMP, compiled for the CPU, against numcodecs' decoders."""

import ctypes
import functools
import shutil
import subprocess

import numpy as np
import pytest

from tests.gpu.damage import codec_for, damaged, sample
from tests.support import ROOT

ONE_THREAD = """
#include <algorithm>
using std::min;
typedef unsigned char u8; typedef unsigned u32; typedef unsigned long long u64;
#define __device__
#define __global__
#define __shared__
#define __constant__ const
#define __forceinline__ inline
#define __syncwarp(mask)
#define __shfl_sync(mask, value, lane, width) value
#define LANES 1
#define __all_sync(mask, value) value
#define atomicOr(address, value) *(address) |= value
struct { int x; } threadIdx = {0}, blockIdx;
int __clz(u32 x) { return x ? __builtin_clz(x) : 32; }
u32 __funnelshift_r(u32 low, u32 high, u32 by) { return ((u64)high << 32 | low) >> (by & 31); }
extern "C" void run_as(int block) { blockIdx.x = block; }
"""


@pytest.fixture(scope="module", params=["zstd", "lz4"])
def check(request, tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    name, path = request.param, tmp_path_factory.mktemp("check") / "check.so"
    source = ONE_THREAD + (ROOT / f"draster/_kernels/cuda/check_{name}.cu").read_text()
    command = ["g++", "-O1", "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return name, functools.partial(accepts, ctypes.CDLL(path), name)


def accepts(library, name, frame, size):
    start = len(frame) % 4
    data = np.frombuffer(b"\xff" * start + bytes(frame) + b"\xff" * 8, "u1").copy()
    address, length = ctypes.c_uint64(data.ctypes.data + start), ctypes.c_uint64(len(frame))
    refused, at = ctypes.c_uint32(), ctypes.byref
    for block in range(2 if name == "zstd" else 1):
        library.run_as(block)
        getattr(library, f"check_{name}")(at(address), at(length), 1, size, at(refused))
    return not refused.value


def test_whole_frames_pass_at_their_own_size_only(check):
    name, passes = check
    for seed in range(35):
        size = [100, 5000, 300_000][seed % 3]
        frame = codec_for(name, seed).encode(sample(seed, size))
        assert [passes(frame, size + more) for more in (-1, 0, 1)] == [False, True, False], seed


def test_a_damaged_frame_passes_only_if_the_cpu_decodes_it(check):
    name, passes = check
    verdicts = []
    for seed in range(35):
        size, codec = [600, 20_000, 150_000][seed % 3], codec_for(name, seed)
        frame = codec.encode(sample(seed, size))
        for trial in range(40):
            broken = damaged(frame, 100 * seed + trial)
            verdicts.append(passes(broken, size))
            assert not verdicts[-1] or len(codec.decode(broken)) == size
    assert 0.02 < np.mean(verdicts) < 0.7
