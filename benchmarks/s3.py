"""A corner turn with source, scratch and target on S3: requests and bytes beside dask and cubed.

It starts SeaweedFS (`weed` must be on PATH: see .ci/install-s3) and counts at a relay in front
of it. Each tool runs in a new process. The least possible is to read the source once and to write
the target once.

    python -m benchmarks.s3 [WORKLOAD] [--tools draster,dask,cubed]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

from benchmarks.out_of_core import resident_mib
from benchmarks.workloads import WORKLOADS, MiB
from tests import s3_server as server


def bucket(port, prefix):
    return zarr.storage.ObjectStore(server.reference_store(port, prefix))


def empty_target(workload, port):
    return zarr.create_array(
        bucket(port, "out/result.zarr"),
        shape=workload.shape,
        dtype=workload.dtype,
        chunks=workload.target_chunks,
        compressors=workload.compressors,
    )


def draster(workload, port, scratch=None):
    import draster as dr

    options = {"storage_options": server.storage_options(port)}
    x = dr.open(f"s3://{server.BUCKET}/source.zarr", **options)
    target = f"s3://{server.BUCKET}/out/result.zarr"
    options |= {"chunks": workload.target_chunks, "memory": workload.memory, "scratch": scratch}
    dr.store(x, target, progress=False, **options)


def draster_local_scratch(workload, port):
    with tempfile.TemporaryDirectory() as scratch:
        draster(workload, port, scratch)


def dask(workload, port):
    """With blocks of 64 MiB that are whole chunks. It holds the whole array in memory."""
    import dask.array as da

    rows = workload.parts(64 * MiB, workload.chunks[0])[0][1]
    source = zarr.open_array(bucket(port, "source.zarr"), mode="r")
    x, out = da.from_zarr(source, chunks=(rows, *workload.shape[1:])), empty_target(workload, port)
    da.store(x.rechunk((*out.chunks[:-1], -1)), out, lock=False)


def cubed(workload, port):
    """With its intermediates compressed, which is its default and moves the fewest bytes."""
    import cubed

    spec = cubed.Spec(
        intermediate_store=bucket(port, "out/work"),
        allowed_mem=workload.memory,
        reserved_mem=0,
    )
    x = cubed.from_zarr(bucket(port, "source.zarr"), spec=spec)
    cubed.store(x.rechunk(workload.target_chunks), empty_target(workload, port))


TOOLS = {tool.__name__: tool for tool in (draster, draster_local_scratch, dask, cubed)}


def child(name, tool, port):
    before, start = resident_mib("VmRSS"), time.perf_counter()
    TOOLS[tool](WORKLOADS[name], int(port))
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "peak": resident_mib("VmHWM") - before}))


def check(workload, port):
    result = zarr.open_array(bucket(port, "out/result.zarr"), mode="r")
    expected = workload.values(0, workload.shape[0])
    for y in range(0, workload.shape[1], 128):
        if not np.array_equal(result[:, y : y + 128], expected[:, y : y + 128]):
            raise SystemExit(f"the result is wrong from row {y}")


def main():
    rechunks = [name for name, load in WORKLOADS.items() if load.pattern == "t y x -> t y x"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="W1z", choices=rechunks)
    parser.add_argument("--tools", default=",".join(TOOLS))
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    with (
        tempfile.TemporaryDirectory() as folder,
        server.s3_server(Path(folder)) as port,
        server.Relay(port) as relay,
    ):
        workload.make(bucket(port, "source.zarr"))
        files = server.reference_store(port)

        def size_of(prefix):
            return sum(file["size"] for file in files.list(prefix).collect())

        stored_bytes = size_of("source.zarr")
        print(f"{workload.nbytes // MiB} MiB, stored in {stored_bytes // MiB} MiB.\n")
        print("| Tool | Requests | Read, MiB | Written, MiB | Of the least | Seconds | Peak, MiB |")
        print("|---" * 7 + "|")
        for tool in options.tools.split(","):
            relay.reset()
            command = ["-m", __spec__.name, "--child", options.workload, tool, str(relay.port)]
            done = subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, check=True)
            run = json.loads(done.stdout)
            check(workload, port)
            traffic = relay.requests, relay.received_bytes // MiB, relay.sent_bytes // MiB
            least_bytes = stored_bytes + size_of("out/result.zarr")
            ratio = (relay.received_bytes + relay.sent_bytes) / least_bytes
            row = [tool, *map("{:,}".format, traffic), f"{ratio:.2f}"]
            row += [f"{run['seconds']:.0f}", int(run["peak"])]
            print("| " + " | ".join(map(str, row)) + " |", flush=True)
            files.delete([file["path"] for file in files.list("out").collect()])


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
