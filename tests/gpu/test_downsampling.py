"""The CUDA kernel that downsamples: on a GPU, and compiled for the host where there is none."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

import draster as dr
from draster._kernels.cuda_plans.downsampling import plan_for, variant_for
from tests.downsampling import DTYPES, by_tensorstore, sample
from tests.scheduling.test_pyramids import DATA, check, pyramid
from tests.support import ROOT, assert_same

CASES = [(dtype, method) for dtype in DTYPES for method in ("mean", "mode")]
FACTORS = [(2, 1, 2, 2), (1, 1, 3, 7), (5, 1, 4, 1)]

HOST = """
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef long long i64;
template <int N> struct UnitOf { typedef u32 type; };
template <> struct UnitOf<1> { typedef u8 type; };
template <> struct UnitOf<2> { typedef u16 type; };
template <class T, class F> T as(F x) { T to; __builtin_memcpy(&to, &x, sizeof to); return to; }
float plus(float a, float b) { return a + b; }
float over(float a, float b) { return a / b; }
float from_half(u16 half) { return as<_Float16>(half); }
u16 to_half(float value) { return as<u16>((_Float16)value); }
float __uint_as_float(u32 x) { return as<float>(x); }
u32 __float_as_uint(float x) { return as<u32>(x); }
double __longlong_as_double(i64 x) { return as<double>(x); }
i64 __double_as_longlong(double x) { return as<i64>(x); }
struct { int x; } gridDim{1}, blockDim{1}, blockIdx{0}, threadIdx{0};
#define __device__
#define __global__
"""
VARIANT = """
namespace variant{number} {{
const int {constants};
#define downsample kernel{number}
#include "{path}"
#undef downsample
extern "C" void run{number}(Word* src, Word* dst, i64 count, Plan* plan) {{
    kernel{number}(src, dst, count, *plan);
}}
}}
"""


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    if not (compiler := shutil.which("g++")):
        pytest.skip("needs g++")
    source, library = HOST, tmp_path_factory.mktemp("kernel") / "downsample.so"
    for number, (dtype, method) in enumerate(CASES):
        constants = ", ".join(f"{k}={v}" for k, v in variant_for(np.dtype(dtype), (), method)[1])
        path = ROOT / "draster/_kernels/cuda/downsample.cu"
        source += VARIANT.format(number=number, constants=constants, path=path)
    command = [compiler, "-shared", "-fPIC", "-w", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source.encode(), check=True)

    def downsample(x, factors, method):
        out = np.empty([-(-n // f) for n, f in zip(x.shape, factors, strict=True)], x.dtype)
        number = [(np.dtype(dtype), name) for dtype, name in CASES].index((x.dtype, method))
        run = getattr(ctypes.CDLL(library), f"run{number}")
        run(x.ctypes, out.ctypes, ctypes.c_int64(out.size), plan_for(x.shape, factors))
        return out

    return downsample


@pytest.mark.parametrize(("dtype", "method"), CASES)
def test_the_arithmetic_equals_tensorstore(on_host, dtype, method):
    x = sample((5, 1, 11, 29), dtype, method)
    for factors in FACTORS:
        assert_same(on_host(x, factors, method), by_tensorstore(x, factors, method))


@pytest.mark.parametrize("method", ["mean", "mode"])
@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f8"])
def test_the_arithmetic_on_special_floats(on_host, dtype, method):
    pool = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -6e-8, 6e4]).astype(dtype)
    x = np.random.default_rng(0).choice(pool, (20, 40))
    results = on_host(x, (2, 2), method), dr.downsample(x, 2, method)
    np.testing.assert_array_equal(*[result.astype("f8") for result in results])


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["mean", "mode", "nearest"])
@pytest.mark.parametrize("dtype", [*(name for name in DTYPES if name != "bfloat16"), "c8"])
def test_cupy_arrays_equal_tensorstore(dtype, method):
    import cupy

    x = sample((5, 1, 11, 29), dtype, method)
    for factors in FACTORS:
        result = dr.downsample(cupy.asarray(x)[:, :, ::-1], factors, method)
        assert_same(result.get(), by_tensorstore(x[:, :, ::-1], factors, method))


@pytest.mark.gpu
def test_a_pyramid_of_an_array_on_the_gpu(tmp_path):
    import cupy

    x = dr.asarray(cupy.asarray(DATA))
    assert_same(dr.downsample(x, 2).compute().get(), by_tensorstore(DATA, 2))
    dr.store(pyramid(x), tmp_path / "p.zarr", chunks=(16, 32, 32), verify=True)
    check(tmp_path / "p.zarr")
