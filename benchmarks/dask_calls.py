"""draster's functions beside dask's own, on a dask array that is persisted on threads.

python -m benchmarks.dask_calls [CALL ...] [--mib 256]

A time covers the call, which builds a graph, and `persist`. Both results are compared. The two
take turns, and a figure is the median of the rounds' ratios. With `--lazy`, the array is the result
of an addition that has yet to run.
"""

import argparse
import gc
import time

import dask.array as da
import numpy as np

import draster as dr

MAP = (256, 256)


def rechunk(xp, x, chunks):
    return dr.rechunk(x, chunks) if xp is dr else x.rechunk(chunks)


def permuted(xp, x, axes):
    return dr.permute_dims(x, axes) if xp is dr else x.transpose(axes)


def joined(xp, arrays, axis):
    return (dr.concat if xp is dr else da.concatenate)(arrays, axis=axis)


def patches(xp, x):
    if xp is dr:
        return dr.rearrange(x, "t (h p) (w q) -> (t h w) p q", p=16, q=16)
    return x.reshape(-1, 16, 16, 16, 16).transpose(0, 1, 3, 2, 4).reshape(-1, 16, 16)


CALLS = {
    "permute_dims": lambda xp, x: permuted(xp, x, (2, 1, 0)),
    "moveaxis": lambda xp, x: xp.moveaxis(x, 0, -1),
    "flip": lambda xp, x: xp.flip(x, axis=1),
    "expand_dims": lambda xp, x: xp.expand_dims(x, axis=1),
    "broadcast_to": lambda xp, x: xp.broadcast_to(x, (2, *x.shape)),
    "merge axes": lambda xp, x: xp.reshape(x, (-1, MAP[1])),
    "split an axis": lambda xp, x: xp.reshape(x, (len(x), 16, 16, MAP[1])),
    "concat": lambda xp, x: joined(xp, [x, x], 0),
    "stack": lambda xp, x: xp.stack([x, x], axis=1),
    "tile": lambda xp, x: xp.tile(x, (2, 1, 1)),
    "roll across chunks": lambda xp, x: xp.roll(x, 3, axis=0),
    "roll in chunks": lambda xp, x: xp.roll(x, 3, axis=2),
    "pad across chunks": lambda xp, x: xp.pad(x, ((1, 1), (0, 0), (0, 0))),
    "pad in chunks": lambda xp, x: xp.pad(x, ((0, 0), (2, 2), (2, 2))),
    "repeat": lambda xp, x: xp.repeat(x, 2, axis=1),
    "take in order": lambda xp, x: xp.take(x, np.arange(0, len(x), 3), axis=0),
    "take shuffled": lambda xp, x: xp.take(x, np.random.default_rng(0).permutation(len(x)), axis=0),
    "take columns": lambda xp, x: xp.take(x, np.arange(MAP[1]) * 7 % MAP[1], axis=2),
    "tril": lambda xp, x: xp.tril(x),
    "patches": patches,
    "rechunk: same": lambda xp, x: rechunk(xp, x, x.chunks),
    "rechunk: split": lambda xp, x: rechunk(xp, x, {1: 128}),
    "rechunk: merge": lambda xp, x: rechunk(xp, x, {0: 4 * x.chunksize[0]}),
    "rechunk: turn": lambda xp, x: rechunk(xp, x, (-1, 32, 32)),
    "between sums": lambda xp, x: permuted(xp, x + 1, (0, 2, 1)).sum(axis=(1, 2)),
}


def seconds(call, x, repeat):
    times = {dr: [], da: []}
    for round_ in range(repeat):
        for xp in (dr, da) if round_ % 2 else (da, dr):
            gc.collect()  # or a full collection falls to whoever comes next
            start = time.perf_counter()
            result = call(xp, x).persist()
            times[xp].append(time.perf_counter() - start)
            del result
    return np.array(times[dr]), np.array(times[da])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", metavar="CALL")
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--repeat", type=int, default=9)
    parser.add_argument("--lazy", action="store_true")
    options = parser.parse_args()
    values = np.random.default_rng(0).integers(0, 100, (4 * options.mib, *MAP)).astype("f4")
    arrays = [da.from_array(values, (n, *MAP), name=f"maps-{n}").persist() for n in (32, 2)]
    arrays = [x + 1 for x in arrays] if options.lazy else arrays
    print("| Call | Chunks of 8 MiB: draster, ms | over dask | Of 512 KiB: ms | over dask |")
    print("|---|---|---|---|---|")
    gc.freeze()  # so that collections are quick
    for name in options.calls or CALLS:
        cells = []
        for x in arrays:
            assert np.array_equal(*[CALLS[name](xp, x).compute() for xp in (dr, da)]), name
            ours, theirs = seconds(CALLS[name], x, options.repeat)
            cells += [f"{np.median(ours) * 1e3:.1f}", f"{np.median(ours / theirs):.2f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
