"""The figures of docs/benchmarks-gpu.md: `python -m benchmarks.gpu [SUITE]...`.

Needs CuPy, PyTorch and JAX for CUDA, nvCOMP, 24 GiB of GPU memory and 16 GiB of host memory.
"""

import os
import time

import click

SUITES = ("standard", "odd", "short", "calls", "stream", "weights", "codecs")


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option("--verbose", is_flag=True, help="Print every case.")
@click.option("--rivals/--no-rivals", default=True, help="Time the rivals of the kernels too.")
def main(suites, verbose, rivals):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import cupy

    from benchmarks import gpu_jobs, gpu_kernels, gpu_storage

    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{card}, {len(os.sched_getaffinity(0))} cores, CuPy {cupy.__version__}")
    for suite in suites or SUITES:
        print(f"\n{suite}")
        start = time.perf_counter()
        if suite in gpu_kernels.GROUPS:
            gpu_kernels.shares(suite, verbose, rivals)
        elif suite in ("weights", "codecs"):
            getattr(gpu_storage, suite)()
        else:
            {"calls": gpu_kernels.calls, "stream": gpu_jobs.stream}[suite]()
        cupy.get_default_memory_pool().free_all_blocks()
        print(f"{suite} took {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
