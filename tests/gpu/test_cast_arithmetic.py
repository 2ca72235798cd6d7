"""The GPU's casts, compiled for the CPU, against NumPy and ml_dtypes."""

import ctypes
import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest

from draster._kernels.cuda_plans import conversions
from tests.kernels.test_casts import every_kind_of
from tests.support import ROOT, assert_same

NARROW = ["float8_e4m3fn", "float8_e5m2"]
FLOATS = ["float64", "float32", "float16", "bfloat16", *NARROW]

# Each of the GPU's instructions for a cast rounds to the nearest, as C++ does.
ONE_THREAD = """
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef long long i64;
template <int BYTES> struct UnitOf { typedef u32 type; };
template <> struct UnitOf<1> { typedef u8 type; };
template <> struct UnitOf<2> { typedef u16 type; };
template <class T> T& global(u64 address);
#define memcpy __builtin_memcpy
#define __device__
#define __global__
#define __forceinline__ inline
#define __longlong_as_double(x) __builtin_bit_cast(double, (u64)(x))
#define __double_as_longlong(x) __builtin_bit_cast(i64, x)
#define __uint_as_float(x) __builtin_bit_cast(float, (u32)(x))
#define __float_as_uint(x) __builtin_bit_cast(u32, x)
#define cvt_rn_f16_f32(x) __builtin_bit_cast(u16, (_Float16)(x))
#define cvt_rn_f32_s32(x) __builtin_bit_cast(u32, (float)(x))
#define cvt_f32_f16(x) __builtin_bit_cast(_Float16, x)
#define cvt_f64_f32(x) x
#define cvt_rn_f32_f64(x) __builtin_bit_cast(u32, (float)(x))
#define cvt_rn_f16_f64(x) __builtin_bit_cast(u16, (_Float16)(x))
const struct { int x; } threadIdx = {0}, blockIdx = {0}, blockDim = {1}, gridDim = {1};
"""
PTX = re.compile(r'asm\("(\S+) %0, %1;" : "=."\((\w+)\) : "."\((.+)\)\);')


class Kept(ctypes.Structure):
    _fields_ = [("bounds", ctypes.c_double * 6)]


def test_casts_give_numpys_bits(tmp_path):
    probe = ["g++", "-fsyntax-only", "-xc++", "-"]
    if not shutil.which("g++") or subprocess.run(probe, input=b"_Float16 x;").returncode:
        pytest.skip("needs a g++ that has _Float16")
    folder = ROOT / "draster/_kernels/cuda"
    kernel = (folder / "casts.cuh").read_text() + (folder / "convert.cu").read_text()
    kernel = PTX.sub(lambda m: f"{m[2]} = {m[1].replace('.', '_')}({m[3]});", kernel)
    source, pairs = [ONE_THREAD], []
    for old, new in itertools.product(["uint8", "int16", "int32", *FLOATS], FLOATS):
        if conversion := conversions.cast(np.dtype(old), np.dtype(new)):
            defines = [*conversion.variant[1], ("convert", f"{old}_to_{new}")]
            source += [f"#undef {name}\n#define {name} {value}" for name, value in defines]
            source.append(f"namespace {old}_{new} {{\n{kernel}}}")
            pairs.append((old, new))
    assert {*itertools.permutations(FLOATS[1:], 2)} <= {*pairs}
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "convert.so"]
    subprocess.run(command, input="\n".join(source), text=True, check=True)
    library = ctypes.CDLL(tmp_path / "convert.so")
    for old, new in pairs:
        with np.errstate(all="ignore"):
            x = every_kind_of(old)
            x = x[:: 1 if x.itemsize < 4 else 3].copy()
            if old in FLOATS and new not in NARROW:  # the GPU makes a signalling NaN quiet
                quiet = np.array(np.nan).astype(old).view(f"u{x.itemsize}")
                x.view(quiet.dtype)[x != x] |= quiet
            expected, out = x.astype(new), np.empty(x.shape, new)
        arguments = map(ctypes.c_int64, (x.ctypes.data, out.ctypes.data, x.size, 0))
        getattr(library, f"{old}_to_{new}")(*arguments, Kept())
        assert_same(out, expected)
