"""The CPU kernels as a share of `memcpy` on the same threads, beside NumPy, PyTorch and MNN.

Run `python -m benchmarks.kernels [SUITE]...`. Every result is compared with NumPy's.
"""

import functools
import math
import os
import time
import timeit
from statistics import geometric_mean

import click
import numpy as np
import torch

import draster as dr
from benchmarks import kernel_cases as cases
from benchmarks import kernel_peers as peers
from benchmarks import kernel_start
from draster import _kernels

SUITES = ("standard", "random", "short", "pack", "join", "small", "start")
TOOLS = ("draster", "NumPy", "PyTorch", "MNN")
ROUNDS = 7
BUFFER_BYTES = 2**28


@functools.cache
def buffers():
    """Random bytes to read, and touched memory to write."""
    noise = np.random.default_rng(0).integers(2**63, size=BUFFER_BYTES // 8)
    return noise.view(np.uint8), np.ones(BUFFER_BYTES, np.uint8)


def shaped(buffer, shape, itemsize):
    dtype = "u1" if itemsize == 1 else f"i{itemsize}"
    return buffer[: math.prod(shape) * itemsize].view(dtype).reshape(shape)


def seconds(function):
    start = time.perf_counter()
    result = function()
    elapsed = time.perf_counter() - start
    del result  # freeing it is not timed
    return elapsed


def shares(floor, contenders, expected, spoil=lambda: None):
    """Each contender's best speed as a share of `floor`'s. The floor and draster take turns."""
    best = {}
    for name, function in contenders.items():
        if function:
            spoil()
            start = time.perf_counter()
            result = function()
            best[name] = time.perf_counter() - start
            if not np.array_equal(result, expected):
                raise SystemExit(f"{name} gave a wrong result")
            del result
            if name != "draster":  # the peers are slow, and get one more try
                best[name] = min(best[name], seconds(function))
    turns = [(seconds(floor), seconds(contenders["draster"])) for _ in range(ROUNDS)]
    limit, best["draster"] = np.min(turns, axis=0)
    return {name: limit / best[name] for name in contenders if name in best}, limit


def measure_copy(case, tools):
    src, dst = buffers()
    base = shaped(src, case.shape, case.itemsize)
    view = case.rearrange(base)
    out = shaped(dst, view.shape, case.itemsize)
    makers = {
        "draster": lambda: lambda: dr.copyto(out, view) or out,
        "NumPy": lambda: lambda: np.copyto(out, view) or out,
        "PyTorch": lambda: peers.torch_copy(out, base, view),
        "MNN": lambda: peers.mnn_copy(base, view),
    }
    contenders = {name: makers[name]() for name in tools}
    result, limit = shares(
        lambda: peers.memcpy(out, src), contenders, view.copy(), lambda: out.fill(0)
    )
    show(f"{case.name}; memcpy {2 * out.nbytes / limit / 1e9:.0f} GB/s", result)
    return result


def measure_packing(itemsize, lanes, channels, order, tools):
    """These return new arrays, so their floor is `memcpy` into a new array."""
    src, dst = buffers()
    blocks = -(-channels // lanes)
    batch = max(1, cases.CASE_BYTES // (itemsize * blocks * lanes * 113 * 113))
    x = shaped(src, (batch, channels, 113, 113), itemsize)
    axes = (1, 0, 3, 4, 2) if order == "block" else (0, 1, 3, 4, 2)
    split, spare = (batch, blocks, lanes, 113, 113), -channels % lanes
    back = np.argsort(axes).tolist()

    def numpy_pack():
        padded = np.pad(x, [(0, 0), (0, spare), (0, 0), (0, 0)]) if spare else x
        return np.ascontiguousarray(padded.reshape(split).transpose(axes))

    def torch_pack():
        tensor = torch.from_numpy(x)
        padded = torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, spare)) if spare else tensor
        return padded.reshape(split).permute(axes).contiguous().numpy()

    def planes(array):
        return array.reshape(batch, -1, 113, 113)[:, :channels]

    packed = numpy_pack()
    packers = {
        "draster": lambda: dr.mnn.pack(x, lanes, order),
        "NumPy": numpy_pack,
        "PyTorch": torch_pack,
    }
    unpackers = {
        "draster": lambda: dr.mnn.unpack(packed, channels, order),
        "NumPy": lambda: np.ascontiguousarray(planes(packed.transpose(back))),
        "PyTorch": lambda: planes(torch.from_numpy(packed).permute(back)).contiguous().numpy(),
    }
    results = []
    for name, functions, expected in (("pack", packers, packed), ("unpack", unpackers, x)):
        contenders = {tool: functions.get(tool) for tool in tools}
        result, limit = shares(
            lambda e=expected: peers.memcpy(np.empty_like(e), src), contenders, expected
        )
        touched = min(
            seconds(lambda e=expected: peers.memcpy(dst[: e.nbytes], src)) for _ in range(3)
        )
        label = f"{name} {x.shape}, {itemsize}-byte, {lanes} lanes, {order}"
        show(f"{label}; new pages cost memcpy x{limit / touched:.1f}", result)
        results.append(result)
    return results


def show(label, result):
    print(*(f"{result[t]:7.2f}" if t in result else f"{'-':>7}" for t in TOOLS), label, sep="  ")


def summarise(groups):
    print("\n| Share of memcpy: geometric mean (worst) |", " | ".join(TOOLS), "|")
    print("|---" * (1 + len(TOOLS)) + "|")
    for title, results in groups.items():
        columns = [[result[tool] for result in results if tool in result] for tool in TOOLS]
        cells = [f"{geometric_mean(c):.2f} ({min(c):.2f})" if c else "" for c in columns]
        print(f"| {title} |", " | ".join(cells), "|")


def draw(groups, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "draster", "font.size": 10})
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    colours = ("#1b6ec2", "#9aa5b1", "#e08a3c", "#5b9c6b")
    for number, (tool, colour) in enumerate(zip(TOOLS, colours, strict=True)):
        bars = {
            place + (number - 1.5) * 0.21: geometric_mean(r[tool] for r in results)
            for place, results in enumerate(groups.values())
            if tool in results[0]
        }
        drawn = axes.bar(list(bars), list(bars.values()), 0.2, color=colour, label=tool)
        if tool == "draster":
            axes.bar_label(drawn, fmt="%.2f", bbox={"color": "white", "pad": 0}, padding=2)
    axes.axhline(1, color="#444444", linewidth=0.8, linestyle="--", label="memcpy", zorder=0)
    axes.set_xticks(range(len(groups)), [title.replace(", ", "\n") for title in groups], size=8)
    axes.set_ylabel(f"share of memcpy's speed ({peers.THREADS} threads)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def best_of_turns(functions, rounds, number=1):
    turns = [[timeit.timeit(f, number=number) / number for f in functions] for _ in range(rounds)]
    return np.min(turns, axis=0)


def measure_joins():
    print("\n| 4,096 float32 arrays, ms | draster | NumPy | PyTorch |\n|---|---|---|---|")
    rng = np.random.default_rng(0)
    for shape in [(16,), (8, 8), (33, 31), (128, 128)]:
        arrays = [rng.random(shape, np.float32) for _ in range(4096)]
        tensors = [torch.from_numpy(array) for array in arrays]
        for name, axis in [("stack", 0), ("stack", -1), ("concat", 0), ("concat", -1)]:
            calls = [
                functools.partial(getattr(library, name), inputs, axis=axis)
                for library, inputs in ((dr, arrays), (np, arrays), (torch, tensors))
            ]
            expected = calls[1]()
            if not all(np.array_equal(calls[k](), expected) for k in (0, 2)):
                raise SystemExit(f"{name} gave a wrong result")
            times = best_of_turns(calls, 2 if expected.nbytes > 2**26 else 9)
            print(f"| {name} {shape}, axis {axis} |", *(f"{t * 1e3:.2f} |" for t in times))


def measure_small():
    print("\n| `permute_dims`, µs | dtype | draster | NumPy | share of 1.2 NumPy + 5 |")
    print("|---|---|---|---|---|")
    sides = (4, 7, 16, 33, 64, 100, 181, 256, 513, 1024)
    shapes = [(n, n) for n in sides] + [(n, 3) for n in (100, 3000, 10**5)]
    shapes += [(2, n) for n in (100, 3000, 10**5)] + [(1, n) for n in (10**4, 10**5, 10**6)]
    for shape in [*shapes, (5, 6, 7), (3, 5, 7, 9, 11), (2,) * 12]:
        rows = []
        for dtype in ("uint8", "int16", "float32", "float64", "complex128"):
            x = np.arange(math.prod(shape)).astype(dtype).reshape(shape)
            axes = tuple(range(x.ndim))[::-1]
            if not np.array_equal(dr.permute_dims(x, axes), x.T):
                raise SystemExit("permute_dims gave a wrong result")
            # `ascontiguousarray` would return a single row as it is; draster always copies.
            theirs = np.ndarray.copy if 1 in shape else np.ascontiguousarray
            calls = [lambda x=x, a=axes: dr.permute_dims(x, a), lambda x=x, f=theirs: f(x.T)]
            ours, numpy = best_of_turns(calls, 7, max(1, 10**6 // (x.size + 5000))) * 1e6
            rows.append((ours / (1.2 * numpy + 5), dtype, ours, numpy))
        share, dtype, ours, numpy = max(rows)  # the worst dtype
        print(f"| {shape} | {dtype} | {ours:.1f} | {numpy:.1f} | {share:.2f} |")


@click.command(help=__doc__)
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option("--cases", "path", default=cases.STANDARD_CASES, help="The standard cases, as JSON.")
@click.option("--seed", default=0, help="Of the random permutations.")
@click.option("--alone", is_flag=True, help="Leave the peers out of the copies.")
@click.option("--chart", type=click.Path(), help="Draw the shares of memcpy to this file.")
def main(suites, path, seed, alone, chart):
    _kernels.host_kernels(_kernels.COMPILING_BYTES)  # or small calls would start with NumPy
    tools, groups = TOOLS[:1] if alone else TOOLS, {}
    if not suites:
        suites = SUITES if os.path.exists(path) else SUITES[1:]
    print(f"{peers.THREADS} threads; suites: {', '.join(suites)}")
    print(*(f"{tool:>7}" for tool in TOOLS), sep="  ")
    if "standard" in suites:
        groups["57 standard, 4 bytes"] = [measure_copy(c, tools) for c in cases.standard(path)]
    for size in cases.ITEMSIZES if "random" in suites else ():
        chosen = cases.random_permutations(size, seed)
        groups[f"random, {size} byte{'s' * (size > 1)}"] = [measure_copy(c, tools) for c in chosen]
    for size in cases.ITEMSIZES if "short" in suites else ():
        chosen = cases.short_axes(size)
        groups[f"short axes, {size} byte{'s' * (size > 1)}"] = [
            measure_copy(c, tools) for c in chosen
        ]
    if "pack" in suites:
        layouts = [(4, 64, "block"), (4, 3, "block"), (8, 67, "batch"), (16, 64, "block")]
        pairs = [measure_packing(n, *layout, tools) for n in (1, 2, 4) for layout in layouts]
        groups["pack"], groups["unpack"] = zip(*pairs, strict=True)
    if groups:
        summarise(groups)
    if groups and chart:
        draw(groups, chart)
    others = {"join": measure_joins, "small": measure_small, "start": kernel_start.measure}
    for suite, run in others.items():
        if suite in suites:
            run()


if __name__ == "__main__":
    main()
