"""Calls inside a model: the overhead on small tensors, and forward and backward on large ones.

Run `python -m benchmarks.frameworks`. Every result and gradient is compared with PyTorch's. Where
there is a GPU, it is timed too.
"""

import functools
import time

import click
import torch
import torch.nn.functional as F

import draster as dr
from draster import _kernels

SMALL_LIMIT, LARGE_SPEEDUP = 3, 1.5
MEBIBYTES = {"cpu": [256], "cuda": [256, 1024]}

# Each has a shape for 1 MiB of float32, whose first axis grows, and the permutation.
PERMUTATIONS = {
    "matrix transpose": ((64, 4096), (1, 0)),
    "transpose of a batch": ((1, 512, 512), (0, 2, 1)),
    "NCHW to NHWC": ((1, 64, 64, 64), (0, 2, 3, 1)),
    "NHWC to NCHW": ((1, 64, 64, 64), (0, 3, 1, 2)),
    "swap heads and tokens": ((1, 256, 16, 64), (0, 2, 1, 3)),
    "reverse four axes": ((1, 64, 64, 64), (3, 2, 1, 0)),
}


def small_calls(device):
    """Return draster's and PyTorch's spelling of each call."""
    x, other, out = (torch.randn(32, 32, device=device) for _ in range(3))
    order, many = torch.randperm(32, device=device), list(torch.randn(2000, 64, device=device))
    orders, weight = x.argsort(), torch.nn.Parameter(x.clone())
    return {
        "permute_dims": (lambda: dr.permute_dims(x, (1, 0)), lambda: x.permute(1, 0).contiguous()),
        "permute_dims of a Parameter": (
            lambda: dr.permute_dims(weight, (1, 0)),
            lambda: weight.permute(1, 0).contiguous(),
        ),
        "rearrange": (
            lambda: dr.rearrange(x, "n (h d) -> h (n d)", h=4),
            lambda: x.view(32, 4, 8).permute(1, 0, 2).reshape(4, 256),
        ),
        "reshape": (lambda: dr.reshape(x, (16, 64)), lambda: x.reshape(16, 64)),
        "expand_dims": (lambda: dr.expand_dims(x, 1), lambda: x.unsqueeze(1)),
        "broadcast_to": (lambda: dr.broadcast_to(x, (2, 32, 32)), lambda: x.expand(2, 32, 32)),
        "flip": (lambda: dr.flip(x, axis=1), lambda: x.flip(1)),
        "roll": (lambda: dr.roll(x, 3, axis=1), lambda: x.roll(3, 1)),
        "pad": (lambda: dr.pad(x, 2), lambda: F.pad(x, (2, 2, 2, 2))),
        "tile": (lambda: dr.tile(x, (2, 2)), lambda: x.tile(2, 2)),
        "concat": (lambda: dr.concat([x, x]), lambda: torch.cat([x, x])),
        "stack of 2,000": (lambda: dr.stack(many), lambda: torch.stack(many)),
        "take": (lambda: dr.take(x, order, axis=0), lambda: x.index_select(0, order)),
        "take_along_axis": (lambda: dr.take_along_axis(x, orders), lambda: x.gather(1, orders)),
        "tril": (lambda: dr.tril(x), lambda: x.tril()),
        "astype": (lambda: dr.astype(x, torch.bfloat16), lambda: x.to(torch.bfloat16)),
        "copyto": (lambda: dr.copyto(out, other) or out, lambda: out.copy_(other)),
    }


def race(functions, device, rounds, count):
    """Return each function's least time for a call, taking turns."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for number, function in enumerate(functions):
            wait()
            start = time.perf_counter()
            for _ in range(count):
                function()
            wait()
            best[number] = min(best[number], (time.perf_counter() - start) / count)
    return best


def time_small(device, rounds):
    print(f"\n### Small tensors on {device}\n\n| Call | draster, µs | PyTorch, µs | Ratio |")
    print("|---|---|---|---|")
    for name, pair in small_calls(device).items():
        if not torch.equal(pair[0]().clone(), pair[1]()):
            raise SystemExit(f"{name} gave a wrong result")
        ours, theirs = race(pair, device, 4 * rounds, 3 if "2,000" in name else 100)
        print(f"| {name} | {ours * 1e6:.1f} | {theirs * 1e6:.1f} | {ours / theirs:.2f} |")
        if ours > SMALL_LIMIT * theirs:
            yield f"{name} on {device}: {ours / theirs:.2f} times PyTorch's time"


def pytorch_permute(x, axes):
    return x.permute(axes).contiguous()


def step(permute, x, axes, gradient):
    x.grad = None
    (y := permute(x, axes)).backward(gradient)
    return y, x.grad


def time_large(device, mebibytes, rounds):
    print(f"\n### Forward and backward through {mebibytes} MiB on {device}\n")
    print("| Permutation | draster, ms | PyTorch, ms | Speed-up |\n|---|---|---|---|")
    for name, ((first, *rest), axes) in PERMUTATIONS.items():
        x = torch.randn(first * mebibytes, *rest, device=device, requires_grad=True)
        gradient = torch.randn([x.shape[axis] for axis in axes], device=device)

        ways = dr.permute_dims, pytorch_permute
        pair = [functools.partial(step, way, x, axes, gradient) for way in ways]
        if not all(map(torch.equal, pair[0](), pair[1]())):
            raise SystemExit(f"{name} gave a wrong result")
        ours, theirs = race(pair, device, rounds, 10 if device == "cuda" else 1)
        print(f"| {name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.2f} |")
        if theirs < LARGE_SPEEDUP * ours:
            yield f"{name}, {mebibytes} MiB on {device}: {theirs / ours:.2f} times PyTorch's speed"


@click.command()
@click.option("--device", "devices", multiple=True, type=click.Choice(list(MEBIBYTES)))
@click.option("--mebibytes", "sizes", multiple=True, type=int, help="The size of a large tensor.")
@click.option("--rounds", default=5, help="Turns that each library gets.")
def main(devices, sizes, rounds):
    _kernels.host_kernels(_kernels.COMPILING_BYTES)  # as in a process that has been working
    misses = []
    for device in devices or ["cpu", *["cuda"] * torch.cuda.is_available()]:
        misses += time_small(device, rounds)
        for mebibytes in sizes or MEBIBYTES[device]:
            misses += time_large(device, mebibytes, rounds)
    print("\nMissed targets:", *misses or ["none"], sep="\n- ")


if __name__ == "__main__":
    main()
