"""CuPy chunks between workers: `python -m benchmarks.gpu_exchange [--workers N] [--rivals]`.

A 4 GiB square is turned from rows into columns. The time includes building the graph.
"""

import time
from statistics import median

import click
import cupy
import dask.array as da
import distributed
import numpy as np

import draster as dr
from draster.scheduling.running.cluster import local_cluster

SIDE = 32_768


def numbered(rows, columns):
    """Distinct values: each is its own position in the square."""
    return cupy.arange(*rows, dtype="int32")[:, None] * SIDE + cupy.arange(*columns, dtype="int32")


def made(block_info=None):
    return numbered(*block_info[None]["array-location"])


def is_right(block, block_info=None):
    expected = numbered(*block_info[0]["array-location"])
    wrong = cupy.zeros(1, "int32")
    # Not `all`, which each thread of each worker would spend ten seconds compiling.
    cupy.ElementwiseKernel("T a, T b", "raw T wrong", "if (a != b) wrong[0] = 1")(
        block, expected, wrong
    )
    return np.full((1, 1), not wrong.get()[0])


def wait_for_gpu():
    cupy.cuda.Device().synchronize()


def lend(allowed):
    from draster.scheduling.graphs import gpu_exchange

    gpu_exchange._LEAST_LENT_BYTES = 2**20 if allowed else float("inf")


def by_draster(x, chunks):
    return dr.asarray(x).to_dask(chunks)


def by_dask(x, chunks):
    return x.rechunk(chunks, method="tasks")


def seconds(client, rechunk, rows, chunks):
    kept, start = set(client.who_has()), time.perf_counter()
    columns = client.persist(rechunk(rows, chunks))
    distributed.wait(columns)
    client.run(wait_for_gpu)
    elapsed = time.perf_counter() - start
    checks = columns.map_blocks(is_right, chunks=(1, 1), meta=np.empty((0, 0), bool))
    if not checks.compute(scheduler=client).all():
        raise SystemExit("a wrong turn")
    del columns, checks
    while not kept.issuperset(client.who_has()):  # or the next run reuses them
        time.sleep(0.02)
    return elapsed


def turns(client, rivals):
    def report(name, rechunk, rows, rounds):
        times = [seconds(client, rechunk, rows, rows.chunksize[::-1]) for _ in range(rounds)]
        first, middle, best = (rows.nbytes / t / 1e9 for t in (times[0], median(times), min(times)))
        print(
            f"{rows.npartitions} chunks, {name}: median {middle:.1f} GB/s of {rounds} runs, "
            f"best {best:.1f}, first {first:.1f}"
        )

    for count in 32, 128:
        chunks = ((SIDE // count,) * count, (SIDE,))
        lazy = da.map_blocks(made, chunks=chunks, meta=cupy.empty((0, 0), "int32"))
        distributed.wait(rows := client.persist(lazy))
        report("draster", by_draster, rows, 7)
        if rivals:
            client.run(lend, False)
            report("draster through the host", by_draster, rows, 1)
            client.run(lend, True)
            report("dask's rechunk", by_dask, rows, 1)
        del rows
        report("draster, not persisted", by_draster, lazy, 3)


@click.command()
@click.option("--workers", default=2)
@click.option("--rivals", is_flag=True, help="Time the path through the host too, and dask.")
def main(workers, rivals):
    with local_cluster(workers, "cuda") as started, distributed.Client(started.cluster) as client:
        turns(client, rivals)


if __name__ == "__main__":
    main()
