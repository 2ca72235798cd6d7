"""Shuffle the rows of a file that is larger than the budget: draster beside `cp`, NumPy and dask.

Each run is a new process, with a warm cache and no wait for the disk. Times leave imports out.
With `--tenfold` it needs 15 GiB of disk.

    python -m benchmarks.shuffle [--mib 512] [--tenfold] [--rows 2048 16] [--peers numpy dask]
"""

import argparse
import json
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.out_of_core import resident_mib

MiB = 2**20
MEMORY = 64 * MiB
GOALS = {2048: 5, 16: 20}  # over the time of `cp`, by the bytes of a row
ENOUGH_SECONDS = 15  # spent on one tool, set-up included, after which it is not repeated
ALWAYS, PEERS = ["draster", "cp"], ["numpy", "dask"]


def rows_of(numbers, row_bytes):
    """Each row starts with its number, and no two words of the file are equal."""
    return numbers[:, None] + (np.arange(row_bytes // 8) << 40)


def make(path, count, row_bytes):
    out = np.lib.format.open_memmap(path, "w+", np.int64, (count, row_bytes // 8))
    with open(path, "r+b") as file:
        file.seek(out.offset)
        for start in range(0, count, step := 8 * MiB // row_bytes):
            rows_of(np.arange(start, min(count, start + step)), row_bytes).tofile(file)


def check(path, x, tool, every):
    """Check one block of the result in `every`: its rows are whole, and in the tool's order."""
    from draster._kernels.permutation import Permutation

    result, row_bytes = np.load(path, "r"), x[0].nbytes
    assert result.shape == x.shape
    seen, order = np.zeros(len(x), bool), indices(x) if tool in ("dask", "indexed") else None
    for start in range(0, len(x), every * (step := 8 * MiB // row_bytes)):
        rows = np.arange(start, min(len(x), start + step))
        numbers = np.array(result[start : start + step, 0])
        assert np.array_equal(result[start : start + step], rows_of(numbers, row_bytes))
        if tool == "draster":
            assert np.array_equal(numbers, Permutation(0, len(x)).apply(rows))
        elif order is not None:
            assert np.array_equal(numbers, order[rows])
        else:
            assert np.count_nonzero(np.abs(np.diff(numbers)) < len(x) // 100) < step / 20
        seen[numbers] = True
    assert every > 1 or seen.all()


def indices(x):
    return np.random.default_rng(0).permutation(len(x))


def cp(source, target):
    return lambda: subprocess.run(["cp", "--reflink=never", source, target], check=True)


def draster(source, target, index=None):
    import draster as dr

    def run(source=source, target=target, index=index):
        x = dr.open(source)
        y = dr.shuffle(x, seed=0) if index is None else x[index]
        dr.store(y, target, memory=MEMORY, sync=False)

    make(small := f"{target}.small.npy", 2**20, 16)
    run(small, f"{target}.first.npy", None)  # loads the libraries
    return run


def indexed(source, target):
    """draster with `x[perm]`. The index is the caller's, and is made beforehand."""
    return draster(source, target, indices(np.load(source, "r")))


def numpy(source, target):
    """Deal each block's rows to random buckets on disk, and then shuffle each bucket in memory."""
    x = np.load(source, "r")
    row, random = np.dtype((np.void, x[0].nbytes)), np.random.default_rng(0)
    step = MEMORY // 3 // (row.itemsize + 8)
    count = -(-len(x) // step)

    def run():
        buckets = [tempfile.TemporaryFile(dir=Path(target).parent) for _ in range(count)]  # noqa: SIM115
        with open(source, "rb") as file, open(target, "wb") as out:
            out.write(file.read(x.offset))
            while len(block := np.fromfile(file, row, step)):
                block = block.take(random.permutation(len(block)))
                edges = np.cumsum(random.multinomial(len(block), [1 / count] * count))
                for bucket, part in zip(buckets, np.split(block, edges[:-1]), strict=True):
                    bucket.write(part.data)
            for bucket in buckets:
                bucket.seek(0)
                block = np.fromfile(bucket, row)
                bucket.close()
                out.write(block.take(random.permutation(len(block))).data)

    return run


def dask(source, target):
    """It holds the whole array, and its index, in memory."""
    import dask.array as da

    x = np.load(source, "r")

    def run():
        lazy = da.from_array(x, chunks=(32 * MiB // x[0].nbytes, -1), name=False)
        out = np.lib.format.open_memmap(target, "w+", x.dtype, x.shape)
        da.store(lazy[indices(x)], out, lock=False)

    return run


TOOLS = {tool.__name__: tool for tool in (draster, cp, numpy, dask, indexed)}


class Figures(NamedTuple):
    seconds: float  # infinite if the tool was stopped
    cpu_seconds: float = math.nan
    peak_mib: float = math.nan
    read_bytes: float = math.nan


def counters():
    read_bytes = int(Path("/proc/self/io").read_text().split()[1])
    cpu_seconds = time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return np.array([time.perf_counter(), cpu_seconds, read_bytes])


def child(tool, source, target, every, limit):
    run, x = TOOLS[tool](source, target), np.load(source, "r")
    os.sync()
    # A virtual machine gives idle pages back to its host, and their next use is far slower.
    np.ones(min(3 * x.nbytes, psutil.virtual_memory().free * 3 // 4), np.uint8)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    resident, before = resident_mib("VmRSS"), counters()
    signal.alarm(int(limit))
    run()
    signal.alarm(0)
    seconds, cpu_seconds, read_bytes = counters() - before
    print(json.dumps([seconds, cpu_seconds, resident_mib("VmHWM") - resident, read_bytes]))
    if int(every) and tool != "cp":
        check(target, x, tool, int(every))


def measure(tool, source, every, limit):
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        words = [tool, str(source), f"{folder}/result.npy", str(every), str(limit)]
        command = [sys.executable, "-m", __spec__.name, "--child", *words]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode == -signal.SIGALRM:
        return Figures(math.inf)
    done.check_returncode()
    return Figures(*json.loads(done.stdout))


def best_runs(options, scale, row_bytes, tools):
    """Return each tool's fastest run, with the highest peak of all. The tools take turns."""
    runs, spent = {tool: [] for tool in tools}, dict.fromkeys(tools, 0)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        make(source := Path(folder, "rows.npy"), scale * options.mib * MiB // row_bytes, row_bytes)
        for turn in range(options.repeat):
            for tool, found in runs.items():
                if spent[tool] < ENOUGH_SECONDS:
                    every = scale * (options.check and not turn)
                    limit = options.limit * (tool in ("dask", "indexed"))
                    start = time.perf_counter()
                    found.append(measure(tool, source, every, limit))
                    spent[tool] += time.perf_counter() - start
    return {
        tool: min(found)._replace(peak_mib=max(run.peak_mib for run in found))
        for tool, found in runs.items()
    }


def print_row(*cells):
    cells = [("" if math.isnan(c) else f"{c:.2f}") if isinstance(c, float) else c for c in cells]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_head(*titles):
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512, help="the size of the file")
    parser.add_argument("--tenfold", action="store_true", help="then draster and cp, on ten times")
    parser.add_argument("--rows", type=int, nargs="+", default=list(GOALS), help="bytes of a row")
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "indexed"], default=PEERS)
    parser.add_argument("--repeat", type=int, default=5, help="the most runs of each tool")
    parser.add_argument("--limit", type=int, default=20, help="seconds, for dask and indexed")
    parser.add_argument("--folder", help="for the temporary files")
    parser.add_argument("--no-check", dest="check", action="store_false")
    options = parser.parse_args()
    print(f"The best runs on {options.mib} MiB. The budget is {MEMORY // MiB} MiB.")
    titles = "Over cp (goal)", "Over draster (goal 1)", "Peak MiB", "Times read (goal 2.6)"
    print_head("Row", "Tool", "Seconds", *titles)
    small = {}
    for row_bytes in options.rows:
        small[row_bytes] = runs = best_runs(options, 1, row_bytes, [*ALWAYS, *options.peers])
        for tool, run in runs.items():
            seconds, over = (options.limit, "over ") if run.seconds == math.inf else (run[0], "")
            bases = 1, runs["cp"].seconds, runs["draster"].seconds
            times = [f"{over}{seconds / base:.2f}" for base in bases]
            times[1] += f" ({GOALS[row_bytes]})" if tool == "draster" and row_bytes in GOALS else ""
            read = "mapped" if tool == "dask" else run.read_bytes / options.mib / MiB
            print_row(row_bytes, tool, *times, run.peak_mib, read)
    if not options.tenfold:
        return
    print(f"\nOn {10 * options.mib} MiB. Growth is for each byte, over that above (goal 1).")
    titles = "Over cp", "Growth of time", "Growth of CPU time", "Peak MiB", "Times read"
    print_head("Row", "Tool", "Seconds", *titles)
    for row_bytes in options.rows:
        runs = best_runs(options, 10, row_bytes, ALWAYS)
        for tool, run in runs.items():
            growth = np.divide(run[:2], small[row_bytes][tool][:2]) / 10
            over_cp, read = run.seconds / runs["cp"].seconds, run.read_bytes / options.mib / MiB
            print_row(row_bytes, tool, run.seconds, over_cp, *growth, run.peak_mib, read / 10)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
