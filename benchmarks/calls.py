"""Ordinary calls in memory, on NumPy arrays and on tensors, beside NumPy and PyTorch.

Run `python -m benchmarks.calls`. Every result is compared with NumPy's. Both draster and PyTorch
may use every core. Where there is a GPU, the calls are also timed on tensors there.

The libraries take turns, and a figure is the median of the rounds' ratios. Best times do not
compare: at 16 MiB the same call varies by half, with other users of the cache and with whether
malloc gives its result the same memory each time.
"""

import ctypes
import sys
import time

import click
import numpy as np
import torch

from benchmarks.call_cases import CALLS, Inputs
from draster import _kernels
from draster._kernels.cores import usable_cores

SIDES = {"4KiB": 32, "1MiB": 512, "16MiB": 2048}
LARGE_LIMIT, FUSED_LIMIT, SMALL_LIMIT = 1.2, 0.7, 3
_IDLE_SECONDS = 0.02  # after its work, PyTorch's threads spin for a while on the other cores


def keep_freed_memory():
    """Make glibc reuse results' pages. Otherwise who pays for fresh ones is a matter of luck."""
    if sys.platform == "linux":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def as_tensor(array, device):
    bits = torch.from_numpy(array.view(f"u{array.itemsize}")).clone()
    return bits.view(getattr(torch, array.dtype.name)).to(device)


def bits_of(result):
    if isinstance(result, torch.Tensor):
        data = result.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
        return tuple(result.shape), result.is_contiguous(), data
    return result.shape, result.flags.c_contiguous, result.tobytes()


def seconds(function, inputs, budget, wait):
    """The least time of a call, over batches that are long enough for the clock."""
    best, count, deadline = np.inf, 1, time.perf_counter() + budget
    for _ in range(2):
        function(inputs)
    while True:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            function(inputs)
        wait()
        stop = time.perf_counter()
        best = min(best, (stop - start) / count)
        count = max(1, int(3e-4 / best))
        if stop > deadline:
            return best


def measure(call, contenders, expected, rounds, budget, wait=lambda: None):
    """Return each contender's time in each round. Of several ways, its best counts."""
    ways = [
        (name, way, inputs)
        for name, (given, inputs) in contenders.items()
        for way in (given if isinstance(given, tuple) else [given])
    ]
    for name, way, inputs in ways:
        inputs.out[...] = 0
        if bits_of(way(inputs)) != expected:
            raise SystemExit(f"{call.name}: {name} gave a wrong result")
    times, rng = np.empty((len(ways), rounds)), np.random.default_rng(0)
    for round_ in range(rounds):
        for number in rng.permutation(len(ways)):
            _, way, inputs = ways[number]
            times[number, round_] = seconds(way, inputs, budget, wait)
            if len(inputs.x) > SIDES["4KiB"]:
                time.sleep(_IDLE_SECONDS)
    owners = np.array([name for name, _, _ in ways])
    return {name: min(times[owners == name], key=np.median) for name in contenders}


def limit_of(call, size, kind):
    """The most that draster may take, or None. A lazy chain has no target for its overhead."""
    if size == "16MiB" and kind != "GPU":
        return FUSED_LIMIT if call.fused else LARGE_LIMIT
    return SMALL_LIMIT if size == "4KiB" and kind != "arrays" and not call.lazy else None


@click.command()
@click.option(
    "--size", "sizes", multiple=True, type=click.Choice(list(SIDES)), help="Default: all."
)
@click.option("--only", multiple=True, help="Run the calls whose names hold this text.")
@click.option(
    "--rounds", type=int, help="Turns that each library gets. Default: 5, or 31 at 16MiB."
)
@click.option("--budget", default=0.01, help="Seconds of each turn.")
def main(sizes, only, rounds, budget):
    keep_freed_memory()
    torch.set_num_threads(usable_cores())
    _kernels.host_kernels(_kernels.COMPILING_BYTES)  # as in a process that has been working
    calls = [call for call in CALLS if not only or any(text in call.name for text in only)]
    gpu, misses = torch.cuda.is_available(), []
    for size in sizes or SIDES:
        arrays = Inputs(SIDES[size])
        tensors = Inputs(SIDES[size], lambda x: as_tensor(x, "cpu"))
        on_gpu = Inputs(SIDES[size], lambda x: as_tensor(x, "cuda")) if gpu else None
        turns = rounds or (31 if size == "16MiB" else 5)
        peer = "PyTorch" if size == "4KiB" else "the faster"
        print(f"\n### {size}, {usable_cores()} threads\n")
        print(
            f"Microseconds; then draster's time over the faster's on arrays, {peer}'s on tensors.\n"
        )
        kinds = ["arrays", "tensors", *["GPU"] * gpu]
        print(
            f"| {'Call':30} |    NumPy |  PyTorch | " + " | ".join(f"{k:>7}" for k in kinds) + " |"
        )
        print("|---" * (3 + len(kinds)) + "|")
        for call in calls:
            expected = bits_of((call.numpy if callable(call.numpy) else call.numpy[0])(arrays))
            contenders = {
                "NumPy": (call.numpy, arrays),
                "arrays": (call.draster, arrays),
                "PyTorch": (call.torch, tensors),
                "tensors": (call.draster, tensors),
            }
            best = measure(call, contenders, expected, turns, budget)
            faster = min(best["NumPy"], best["PyTorch"], key=np.median)
            ratios = {
                "arrays": np.median(best["arrays"] / faster),
                "tensors": np.median(best["tensors"] / best.get(peer, faster)),
            }
            if gpu and not call.lazy:
                contenders = {"PyTorch": (call.torch, on_gpu), "GPU": (call.draster, on_gpu)}
                there = measure(call, contenders, expected, turns, budget, torch.cuda.synchronize)
                ratios["GPU"] = np.median(there["GPU"] / there["PyTorch"])
            cells = [f"{np.median(best[name]) * 1e6:8.1f}" for name in ("NumPy", "PyTorch")]
            cells += [f"{ratios[kind]:7.2f}" if kind in ratios else " " * 7 for kind in kinds]
            print(f"| {call.name:30} | {' | '.join(cells)} |", flush=True)
            for kind, ratio in ratios.items():
                if (limit := limit_of(call, size, kind)) and ratio > limit:
                    misses.append(f"{call.name}, {size}, {kind}: {ratio:.2f}, over {limit}")
    print("\nMissed targets:", *misses or ["none"], sep="\n- ")


if __name__ == "__main__":
    main()
