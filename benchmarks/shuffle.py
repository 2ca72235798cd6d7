"""Shuffle the rows of a file that is larger than the budget: draster beside `cp`, NumPy and dask.

Each run is a new process, with a warm cache and no wait for the disk. Times leave imports out.

    python -m benchmarks.shuffle [--mib 512] [--tenfold] [--rows 2048 16] [--tools draster cp]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.out_of_core import resident_mib, touch_free_memory

MiB = 2**20
MEMORY = 64 * MiB
GOALS = {2048: 5, 16: 20}  # over the time of `cp`, by the bytes of a row


def rows_of(numbers, row_bytes):
    """Each row starts with its number, and no two words of the file are equal."""
    return numbers[:, None] + (np.arange(row_bytes // 8) << 40)


def make(path, count, row_bytes):
    out = np.lib.format.open_memmap(path, "w+", np.int64, (count, row_bytes // 8))
    with open(path, "r+b") as file:
        file.seek(out.offset)
        for start in range(0, count, step := 8 * MiB // row_bytes):
            rows_of(np.arange(start, min(count, start + step)), row_bytes).tofile(file)


def check(path, count, row_bytes, expected):
    """Every row is there once, whole, and in the `expected` order or else in a mixed one."""
    result, seen, near = np.load(path, "r"), np.zeros(count, bool), 0
    for start in range(0, count, step := 8 * MiB // row_bytes):
        numbers = np.array(result[start : start + step, 0])
        assert np.array_equal(result[start : start + step], rows_of(numbers, row_bytes))
        assert expected is None or np.array_equal(numbers, expected[start : start + step])
        seen[numbers] = True
        near += np.count_nonzero(np.abs(np.diff(numbers)) < count // 100)
    assert len(result) == count
    assert seen.all()
    assert near < count / 20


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
    return draster(source, target, np.random.default_rng(0).permutation(len(np.load(source, "r"))))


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
        order = np.random.default_rng(0).permutation(len(x))
        out = np.lib.format.open_memmap(target, "w+", x.dtype, x.shape)
        da.store(lazy[order], out, lock=False)

    return run


TOOLS = {tool.__name__: tool for tool in (draster, cp, numpy, dask, indexed)}


def read_bytes():
    return int(Path("/proc/self/io").read_text().split()[1])


def child(tool, source, target, checked):
    run, x = TOOLS[tool](source, target), np.load(source, "r")
    touch_free_memory(3 * x.nbytes, Path(target).parent)
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, read, start = resident_mib("VmRSS"), read_bytes(), time.perf_counter()
    run()
    figures = time.perf_counter() - start, resident_mib("VmHWM") - before, read_bytes() - read
    if checked == "True" and tool != "cp":
        expected = None
        if tool == "draster":
            from draster._expr.shuffling import order

            expected = np.asarray(order(0, len(x)))[:, 0]
        elif tool == "indexed":
            expected = np.random.default_rng(0).permutation(len(x))
        check(target, len(x), x[0].nbytes, expected)
    print(json.dumps(figures))


def measure(tool, source, checked):
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        words = [tool, str(source), f"{folder}/result.npy", str(checked)]
        command = [sys.executable, "-m", __spec__.name, "--child", *words]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512, help="the size of the file")
    parser.add_argument("--tenfold", action="store_true", help="then draster and cp, on ten times")
    parser.add_argument("--rows", type=int, nargs="+", default=list(GOALS), help="bytes of a row")
    parser.add_argument("--tools", nargs="+", choices=list(TOOLS), default=list(TOOLS))
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--folder", help="for the temporary files")
    parser.add_argument("--no-check", dest="check", action="store_false")
    options = parser.parse_args()
    print(f"The best of {options.repeat} runs. The budget is {MEMORY // MiB} MiB.\n")
    print("| MiB | Row | Tool | Seconds | For each GiB | Over cp | Goal | Peak MiB | Times read |")
    print("|---" * 9 + "|")
    sizes = [(options.mib, options.tools), (10 * options.mib, ["draster", "cp"])]
    for mib, tools in sizes[: 1 + options.tenfold]:
        for row_bytes in options.rows:
            runs = {tool: [] for tool in tools}
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                make(source := Path(folder, "rows.npy"), mib * MiB // row_bytes, row_bytes)
                for turn in range(options.repeat):
                    for tool in tools:
                        runs[tool].append(measure(tool, source, options.check and not turn))
            for tool, figures in runs.items():
                seconds, _, read = min(figures)
                cells = [mib, row_bytes, tool, f"{seconds:.2f}", f"{seconds * 1024 / mib:.2f}"]
                cells.append(f"{seconds / min(runs['cp'])[0]:.1f}" if "cp" in runs else "")
                cells.append(GOALS.get(row_bytes, "") if tool == "draster" else "")
                cells.append(f"{max(peak for _, peak, _ in figures):.0f}")
                cells.append(
                    "" if tool == "dask" else f"{read / mib / MiB:.2f}"
                )  # it maps the file
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
