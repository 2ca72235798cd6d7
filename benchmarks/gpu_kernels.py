"""`dr.copyto` on the GPU as a share of a device copy, beside XLA, PyTorch and CuPy."""

import functools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean, median

import cupy
import jax
import numpy as np
import torch

import draster as dr
from benchmarks import kernel_cases as cases

TOOLS = ("draster", "XLA", "PyTorch", "CuPy")
# Each timing goes round several copies of a case, this many bytes in all, to defeat the cache.
ROUND_BYTES = 384 * 2**20
BUFFER_BYTES = 2**30


def standard(itemsize):
    return [case._replace(itemsize=itemsize) for case in cases.standard(cases.STANDARD_CASES)]


def short(itemsize):
    square = cases.permutation("RGB to planar", itemsize, (256, 512, 512, 3), (0, 3, 1, 2))
    moves = [case for case in cases.short_axes(itemsize) if case.shape[-1] > 1]
    return [square, *moves] if itemsize == 1 else moves


def odd(itemsize):
    return [
        cases.permutation((1, 0), itemsize, (8191, 8193), (1, 0)),
        *cases.random_permutations(itemsize, 0),
    ]


GROUPS = {"standard": (standard, (4, 2, 1)), "odd": (odd, (4, 2, 1)), "short": (short, (4, 2, 1))}


@functools.cache
def buffers():
    noise = cupy.random.default_rng(0).integers(2**62, size=BUFFER_BYTES // 8)
    return noise.view("uint8"), cupy.ones(BUFFER_BYTES, "uint8")


def dtype_of(case):
    return np.dtype("uint8" if case.itemsize == 1 else f"int{8 * case.itemsize}")


def copies_of(case):
    return -(-ROUND_BYTES // (math.prod(case.shape) * case.itemsize))


def carved(buffer, case, shape):
    nbytes = math.prod(shape) * case.itemsize
    starts = [number * (nbytes + -nbytes % 512) for number in range(copies_of(case))]
    return [buffer[at : at + nbytes].view(dtype_of(case)).reshape(shape) for at in starts]


def compiled_by_xla(case):
    inputs = [jax.ShapeDtypeStruct(case.shape, dtype_of(case))] * copies_of(case)
    return jax.jit(lambda arrays: [*map(case.rearrange, arrays)]).lower(inputs).compile()


def device_seconds(copy, pairs, rounds):
    """The GPU's time for one round. The work queues behind a wait, so the host's is left out."""
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    torch.cuda._sleep(150_000 * rounds * len(pairs))
    start.record()
    for dst, src in pairs * rounds:
        copy(dst, src)
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / 1000 / rounds


def xla_seconds(program, inputs, rounds=16):
    """XLA's stream is its own, so it is timed from the host, over many rounds."""
    start = time.perf_counter()
    for _ in range(rounds):
        outputs = program(inputs)
    jax.block_until_ready(outputs)
    return (time.perf_counter() - start) / rounds


def device_copy(dst, src):
    dst.data.copy_from_device_async(src.data, dst.nbytes)


def measure(case, program):
    """Each tool's share of a device copy, and the copy's rate. With no `program`, draster's."""
    bases = carved(buffers()[0], case, case.shape)
    views = [*map(case.rearrange, bases)]
    outs = carved(buffers()[1], case, views[0].shape)
    pairs = [*zip(outs, views, strict=True)]
    inputs = [*map(jax.numpy.from_dlpack, bases)] if program else []
    outs[0].fill(0)
    dr.copyto(*pairs[0])
    for result in [outs[0], cupy.from_dlpack(program(inputs)[0])] if program else outs[:1]:
        if not (result == views[0]).all():
            raise SystemExit(f"a wrong result for {case.name}")

    plain = [*zip(outs, bases, strict=True)]
    turns = [
        (device_seconds(device_copy, plain, 4), device_seconds(dr.copyto, pairs, 4))
        for _ in range(3)
    ]
    floor, ours = np.min(turns, axis=0)
    rate = 2 * len(outs) * outs[0].nbytes / floor
    if not program:
        return {"draster": floor / ours}, rate
    seconds = {"draster": ours, "XLA": min(xla_seconds(program, inputs) for _ in range(3))}
    seconds["CuPy"] = min(device_seconds(cupy.copyto, pairs, 1) for _ in range(2))
    if min(views[0].strides) > 0:  # PyTorch has no reversed views
        tensors = [tuple(map(torch.from_dlpack, pair)) for pair in pairs]
        seconds["PyTorch"] = min(device_seconds(torch.Tensor.copy_, tensors, 1) for _ in range(2))
    return {tool: floor / seconds[tool] for tool in TOOLS if tool in seconds}, rate


def shares(suite, verbose, rivals):
    (make, itemsizes), tools = GROUPS[suite], TOOLS if rivals else TOOLS[:1]
    print(f"{'':<44}" + "".join(f"{tool:<13}" for tool in tools) + "geometric mean (worst)")
    for itemsize in itemsizes:
        group = make(itemsize)
        with ThreadPoolExecutor() as pool:
            programs = list(pool.map(compiled_by_xla, group)) if rivals else [None] * len(group)
        rows, rates = zip(*map(measure, group, programs), strict=True)
        for case, row in zip(group, rows, strict=True):
            if verbose or suite == "short":
                cells = [f"{row[tool]:.2f}" if tool in row else "-" for tool in tools]
                print(f"  {case.name[:41]:<42}" + "".join(f"{cell:<13}" for cell in cells))
        columns = [[row[tool] for row in rows if tool in row] for tool in tools]
        wins = sum(row["draster"] > row.get("XLA", 0) for row in rows)
        print(
            f"{f'{itemsize}-byte items, copy {median(rates) / 1e12:.2f} TB/s':<44}"
            + "".join(f"{geometric_mean(c):.3f} ({min(c):.2f}) " for c in columns)
            + f"ahead of XLA in {wins} of {len(rows)}" * rivals
        )


def microseconds(contenders, number):
    """The best time of each, finished on the GPU. They take turns."""

    def timed(function):
        start = time.perf_counter()
        for _ in range(number):
            function()
        cupy.cuda.Device().synchronize()
        return (time.perf_counter() - start) / number * 1e6

    turns = [[*map(timed, contenders.values())] for _ in range(15)]
    best = zip(contenders, np.min(turns, axis=0), strict=True)
    return ", ".join(f"{name} {value:,.1f} us" for name, value in best)


def join_many(name, shapes, joins, axes):
    rng = cupy.random.default_rng(0)
    arrays = [rng.random(shape, "float32") for shape in shapes]
    del arrays[::1025]  # so that they are not evenly spaced in memory
    inputs = arrays, [*map(torch.from_dlpack, arrays)], arrays
    for axis in axes:
        contenders = {
            tool: functools.partial(join, given, axis=axis)
            for tool, join, given in zip(("draster", "PyTorch", "CuPy"), joins, inputs, strict=True)
        }
        if not (contenders["draster"]() == contenders["CuPy"]()).all():
            raise SystemExit(f"a wrong {name}")
        print(f"{name}, {len(arrays):,} on axis {axis}: {microseconds(contenders, 1)}")


def calls():
    stacks, concats = (dr.stack, torch.stack, cupy.stack), (dr.concat, torch.cat, cupy.concatenate)
    for shape in (128, 128), (3, 8, 8):
        join_many(f"stack of {shape}", [shape] * 4100, stacks, (0, -1))
    lengths = [1 + number % 37 for number in range(4100)]
    join_many("concat of (1 to 37, 128)", [(n, 128) for n in lengths], concats, [0])
    join_many("concat of (128, 1 to 37)", [(128, n) for n in lengths], concats, [1])

    rng = cupy.random.default_rng(0)
    indices, counts = np.random.default_rng(0).integers(32, size=20), np.arange(32) % 4
    gpu_indices, gpu_counts = cupy.asarray(indices), cupy.asarray(counts)
    x, out = rng.random((32, 32), "float32"), cupy.empty((32, 32), "float32")
    strip = rng.random((32, 5), "float32")
    for name, ours, theirs in [
        ("permute_dims", lambda: dr.permute_dims(x, (1, 0)), lambda: x.transpose(1, 0).copy()),
        ("copyto", lambda: dr.copyto(out, x.T), lambda: cupy.copyto(out, x.T)),
        ("flip", lambda: dr.flip(x, axis=1), lambda: cupy.flip(x, 1).copy()),
        ("concat", lambda: dr.concat([x, out], axis=1), lambda: cupy.concatenate([x, out], 1)),
        (
            "concat, unequal",
            lambda: dr.concat([x, strip], axis=1),
            lambda: cupy.concatenate([x, strip], 1),
        ),
        (
            "block",
            lambda: dr.block([[x, strip], [strip, out]]),
            lambda: cupy.vstack([cupy.hstack([x, strip]), cupy.hstack([strip, out])]),
        ),
        ("stack", lambda: dr.stack([x, out, x]), lambda: cupy.stack([x, out, x])),
        ("roll", lambda: dr.roll(x, 3, axis=1), lambda: cupy.roll(x, 3, 1)),
        ("pad", lambda: dr.pad(x, 2), lambda: cupy.pad(x, 2)),
        ("tile", lambda: dr.tile(x, (2, 2)), lambda: cupy.tile(x, (2, 2))),
        ("repeat", lambda: dr.repeat(x, 2, axis=0), lambda: cupy.repeat(x, 2, 0)),
        (
            "repeat, host counts",
            lambda: dr.repeat(x, counts, axis=0),
            lambda: cupy.repeat(x, counts.tolist(), 0),
        ),
        (
            "repeat, GPU counts",
            lambda: dr.repeat(x, gpu_counts, axis=0),
            lambda: cupy.repeat(x, gpu_counts, 0),
        ),
        (
            "take, host indices",
            lambda: dr.take(x, indices, axis=0),
            lambda: cupy.take(x, indices, 0),
        ),
        (
            "take, GPU indices",
            lambda: dr.take(x, gpu_indices, axis=0),
            lambda: cupy.take(x, gpu_indices, 0),
        ),
        (
            "rearrange",
            lambda: dr.rearrange(x, "(h p) w -> p (w h)", p=4),
            lambda: x.reshape(8, 4, 32).transpose(1, 2, 0).reshape(4, 256),
        ),
    ]:
        if name != "copyto" and not cupy.array_equal(ours(), theirs()):
            raise SystemExit(f"a wrong {name}")
        print(f"{name} of (32, 32): {microseconds({'draster': ours, 'CuPy': theirs}, 50)}")
