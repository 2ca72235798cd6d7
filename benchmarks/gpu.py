"""Every figure and check that needs a GPU: `python -m benchmarks.gpu [SUITE]...`.

Needs CuPy, PyTorch and JAX for CUDA, nvCOMP, dask-cuda, compute-sanitizer, 48 GiB of GPU memory
and 16 GiB of host memory. Each suite has its own process, so one that fails stops no other.
"""

import os
import subprocess
import sys
import time

import click

PYTHON = [sys.executable, "-u", "-m"]
SANITIZED = [
    *("pytest", "-q", "tests/gpu/test_cuda_kernels.py", "tests/gpu/test_cuda_casts.py"),
    *("-k", "test_join or gather or interleaves or tables or random_views"),
]
COMMANDS = {
    "tests": [*PYTHON, "pytest", "-q", "-rs", "-m", "gpu", "tests"],
    "exchange": [*PYTHON, "benchmarks.gpu_exchange", "--rivals"],
    "models": [*PYTHON, "benchmarks.frameworks", "--device", "cuda"],
    "tensors": [*PYTHON, "benchmarks.calls", "--size", "4KiB"],
    **{
        tool: ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *PYTHON, *SANITIZED]
        for tool in ("memcheck", "initcheck", "racecheck")
    },
}
SUITES = ("standard", "odd", "short", "casts", "calls", "stream", "weights", "codecs", *COMMANDS)


def measure(suite, verbose, rivals):
    import cupy

    from benchmarks import gpu_casts, gpu_jobs, gpu_kernels, gpu_storage

    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{card}, {len(os.sched_getaffinity(0))} cores, CuPy {cupy.__version__}")
    if suite in gpu_kernels.GROUPS:
        gpu_kernels.shares(suite, verbose, rivals)
    else:
        modules = {"casts": gpu_casts, "calls": gpu_kernels, "stream": gpu_jobs}
        getattr(modules.get(suite, gpu_storage), suite)()


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option("--verbose", is_flag=True, help="Print every case.")
@click.option("--rivals/--no-rivals", default=True, help="Time the rivals of the kernels too.")
def main(suites, verbose, rivals):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if len(suites) == 1 and suites[0] not in COMMANDS:
        measure(suites[0], verbose, rivals)
        return
    alone = [*PYTHON, "benchmarks.gpu", *["--verbose"] * verbose, *["--no-rivals"] * (not rivals)]
    failed = []
    for suite in suites or SUITES:
        print(f"\n{suite}", flush=True)
        start = time.perf_counter()
        try:
            subprocess.run(COMMANDS.get(suite, [*alone, suite]), check=True)
        except (subprocess.CalledProcessError, FileNotFoundError) as error:
            print(error)
            failed.append(suite)
        print(f"{suite} took {time.perf_counter() - start:.0f} s")
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
