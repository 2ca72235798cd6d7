"""What can be checked anywhere: that every kernel compiles, and the message for a missing GPU."""

import contextlib
import ctypes
import functools
import importlib.metadata
import itertools
import math
import random
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes  # noqa: F401  (names bfloat16)
import numpy as np
import pytest

from draster._kernels import on_gpu_holding
from draster._kernels.cuda_plans import conversions, downsampling, tiled
from draster._kernels.cuda_plans.launches import launches_for
from draster._kernels.cuda_plans.loops import MAX_LAUNCH_BYTES, Variant, divisor
from draster._kernels.cuda_plans.sources import options_of, source_of
from draster._regions.box import c_strides
from tests.support import ROOT

UNITS = [1, 2, 4, 8, 16]


def every_variant():
    for name in "check_zstd", "check_lz4", "pack", "differs", "digest":
        yield Variant(name, ())
    for old, new in ("f8", "f2"), ("f2", "bfloat16"), ("i2", "f4"), ("i8", "u1"), ("f4", "f8"):
        yield conversions.cast(np.dtype(old), np.dtype(new)).variant
    for old, new in ("f4", "float8_e4m3fn"), ("float8_e5m2", "bfloat16"):
        yield conversions.cast(np.dtype(old), np.dtype(new)).variant
    yield conversions.rounding(np.dtype("f4"), 12, (), None, None).variant
    for name, method in ("u2", "mean"), ("i8", "mean"), ("f2", "mean"), ("bfloat16", "mode"):
        yield downsampling.variant_for(np.dtype(name), (2, 2), method)
    for old, new, copying in [
        ("u1", "f4", tiled.store_for(1, 1, 4, 4, overlapped=True).variant),
        ("f4", "float8_e4m3fn", tiled.store_for(4, 16, 1, 1, overlapped=False).variant),
        ("f8", "f2", Variant("runs", (("FILL", 0),))),
        ("f2", "bfloat16", Variant("strided", (("UNIT", 16),))),
    ]:
        yield conversions.cast(np.dtype(old), np.dtype(new)).fused(copying)
    for name in "strided", "take", "joined":
        yield from (Variant(name, (("UNIT", unit),)) for unit in UNITS)
    yield from (Variant("runs", (("FILL", fill),)) for fill in [0, *UNITS[:-1]])
    yield from (Variant("table", (("ORDERED", ordered),)) for ordered in (0, 1))
    for unit, aligned_to, overlapped in itertools.product(UNITS, UNITS, [False, True]):
        if aligned_to >= unit and not (overlapped and unit == 16):
            for side_rows in 1, 4:
                store = tiled.store_for(
                    unit, aligned_to, side_rows, side_rows, overlapped=overlapped
                )
                yield store.variant


VARIANTS = sorted(set(every_variant()))


@functools.cache
def nvrtc():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs NVRTC, which the test extra installs on Linux")
    libraries = sorted(str(f.locate()) for f in files if ".so" in f.name and ".alt" not in f.name)
    return [ctypes.CDLL(path) for path in libraries][-1]  # the built-ins sort first


def machine_code_bytes(source, options):
    library, program, size = nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    assert not library.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), None, 0, None, None
    )
    flags = (ctypes.c_char_p * len(options))(*[option.encode() for option in options])
    failed = library.nvrtcCompileProgram(program, len(options), flags)
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    library.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    library.nvrtcGetCUBINSize(program, ctypes.byref(size))
    library.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed and not log.value, log.value.decode()
    return size.value


def name_of(variant):
    return "-".join([variant.name, *(str(value) for _, value in variant.constants)])


@pytest.mark.parametrize("variant", VARIANTS, ids=name_of)
def test_every_kernel_compiles(variant):
    assert machine_code_bytes(source_of(variant), [*options_of(variant), "-arch=sm_90"]) > 0


def test_every_file_is_a_kernel_that_is_compiled():
    files = {path.stem for path in (ROOT / "draster/_kernels/cuda").glob("*.cu")}
    assert files == {variant.name for variant in VARIANTS}


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
@pytest.mark.parametrize(
    ("name", "src_strides"), [("strided", (0, 4096)), ("runs", (4004, 4)), ("tiled", (4, 4000))]
)
def test_plans_fit_their_structs_on_old_and_new_gpus(arch, name, src_strides):
    (launch,) = launches_for(
        (1000, 1000), src_strides, (4000, 8 if name == "strided" else 4), 4, 0, 0
    )
    assert launch.variant.name == name
    source = source_of(launch.variant) + f"static_assert(sizeof(Plan) == {len(launch.plan)});"
    assert machine_code_bytes(source, [*options_of(launch.variant), f"-arch={arch}"]) > 0


def test_large_transpositions_take_a_fast_kernel_within_the_limits():
    rng = random.Random(0)
    for _ in range(300):
        itemsize, rank = rng.choice([1, 2, 3, 4, 8]), rng.randint(2, 7)
        total = 2 ** rng.uniform(22, 32)
        weights = [rng.random() for _ in range(rank)]
        shape = [max(2, round(total ** (w / sum(weights)))) for w in weights]
        axes = rng.sample(range(rank), rank)
        size, strides = [shape[k] for k in axes], c_strides(shape, itemsize)
        launches = launches_for(
            size, [strides[k] for k in axes], c_strides(size, itemsize), itemsize, 0, 0
        )
        assert len(launches) >= math.prod(shape) * itemsize / MAX_LAUNCH_BYTES
        for launch in launches:
            assert launch.variant in VARIANTS
            if launch.variant.name == "strided" and launch.blocks > 1:
                assert launch.variant.constants == (("UNIT", 16),)
            assert 0 < launch.blocks < 2**31
            assert launch.shared_bytes <= 48 * 1024


def test_division_by_multiplying():
    numbers = np.array([*range(300), *range(2**31 - 300, 2**31)], np.uint64)
    for value in [*range(1, 300), 65_537, 2**30 - 1, 2**30]:
        _, magic, shift = divisor(value)
        assert magic < 2**32
        assert (((numbers * magic >> 32) + numbers) >> shift == numbers // value).all()


WITHOUT_CUPY = """
import sys; sys.modules["cupy"] = None
import ml_dtypes  # noqa: F401  (names bfloat16)
import numpy as np, draster as dr
x = dr.asarray(np.arange(6))
for call in (
    lambda: x.compute(device="cuda"),
    lambda: x.to_dask(device="cuda"),
    lambda: x.to_device("cuda"),
    lambda: dr.store(x, "out.npy", device="cuda"),
):
    try:
        call()
    except ImportError as error:
        print(error)
np.save("in.npy", np.arange(6))
from draster._cli import main
sys.argv[1:] = ["copy", "in.npy", "out.npy", "--device", "cuda", "--workers", "2"]
main()
"""


def test_one_message_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    command = [sys.executable, "-c", WITHOUT_CUPY]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    message, *others = result.stdout.splitlines()
    assert 'pip install "draster[cuda13]"' in message
    assert others == [message] * 3
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.npy"]


def test_a_call_runs_on_the_gpu_that_holds_its_array(monkeypatch):
    class OnGpu:
        def __init__(self, gpu):
            self.data = SimpleNamespace(device_id=gpu)

    cuda = SimpleNamespace(Device=contextlib.nullcontext, runtime=SimpleNamespace(getDevice=int))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=OnGpu, cuda=cuda))
    for arrays, selected in ([np.ones(1), OnGpu(3), OnGpu(2)], 3), ([OnGpu(0)], None), ([], None):
        with on_gpu_holding(arrays) as gpu:
            assert gpu == selected
