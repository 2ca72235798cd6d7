"""What a new process and a new install wait for. Every run starts from bytecode, as installed."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

ROUNDS = 3
MAKE_FILES = """
import numpy as np, xarray as xr
x = np.arange(60000, dtype="f4").reshape(20, 30, 100)
np.save("x.npy", x)
xr.Dataset({"x": (("t", "y", "z"), x)}).to_netcdf("x.nc")
xr.Dataset({"x": (("t", "y", "z"), x)}).to_zarr("x.zarr", consolidated=False)
"""


def measure():
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}

        def python(*arguments, cache=None):
            """What a process prints. Its kernel cache is empty unless one is named."""
            own = settings | {"NUMBA_CACHE_DIR": cache or tempfile.mkdtemp(dir=folder)}
            return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=own)

        def statement(setup, code, cache=None):
            timed = f"t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
            return float(python("-c", f"import time; {setup}; {timed}", cache=cache))

        def transpose(side, cache=None):
            setup = f"import numpy, draster; x = numpy.ones(({side}, {side}))"
            return statement(setup, "draster.permute_dims(x, (1, 0))", cache)

        def copy(suffix, *options):
            start = time.perf_counter()
            names = f"x.{suffix}", f"out.{suffix}"
            python("-m", "draster", "copy", *names, "--overwrite", "--quiet", *options)
            return time.perf_counter() - start

        def show(label, function, *arguments):
            best = np.min([function(*arguments) for _ in range(ROUNDS)])
            print(f"| {label} | {best:.3f} |")

        python("-c", MAKE_FILES)
        print("\n| Start | seconds |\n|---|---|")
        for module in ("numpy", "draster"):
            show(f"`import {module}`", statement, "0", f"import {module}")
        for suffix in ("npy", "zarr", "nc"):
            label = f"`draster copy` of a 240 kB `.{suffix}`, on a new install"
            show(label, copy, suffix)
            show("the same, transposed", copy, suffix, "--pattern", "t y z -> z y t")
        show("first call, on 80 kB, on a new install", transpose, 100)
        show("first call, on 141 MB, on a new install", transpose, 4200)
        show("first call, on 141 MB, in a later process", transpose, 4200, folder)
