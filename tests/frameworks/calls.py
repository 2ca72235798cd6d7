"""Calls of every rearranging function, on an array of shape (2, 3, 4)."""

import draster as dr

REGIONS = [
    dr.Region((3, 2), dr.View(23, (-1, -4)), dr.View(1, (2, 1))),
    dr.Region((3,), dr.View(5, (0,)), dr.View(5, (1,)), origin=1),
]
PLACES = [[[3, -1], [0, 0], [2, -4]]]

CALLS = {
    "permute_dims": lambda x: dr.permute_dims(x, (2, 0, -2)),
    "permute_dims that moves nothing": lambda x: dr.permute_dims(x, [0, 1, 2]),
    "matrix_transpose": dr.matrix_transpose,
    "moveaxis": lambda x: dr.moveaxis(x, (0, 1), (-1, 0)),
    "flip": dr.flip,
    "flip one axis": lambda x: dr.flip(x, axis=-2),
    "reshape": lambda x: dr.reshape(x, (-1, 4)),
    "reshape strided": lambda x: dr.reshape(x.mT, -1),
    "reshape copy": lambda x: dr.reshape(x, [6, 4], copy=True),
    "squeeze": lambda x: dr.squeeze(x[:, :1], 1),
    "expand_dims": lambda x: dr.expand_dims(x, (-1, 1)),
    "broadcast_to": lambda x: dr.broadcast_to(x[:, :1], (2, 2, 3, 4)),
    "broadcast_arrays": lambda x: dr.broadcast_arrays(x, x[0])[1],
    "sliding_window_view": lambda x: dr.sliding_window_view(x, (2, 2, 2), (-1, 1, 2)),
    "concat": lambda x: dr.concat([x, x[:, :1]], axis=1),
    "concat flat": lambda x: dr.concat((x.mT, x[0]), axis=None),
    "stack": lambda x: dr.stack([x[0], x[1], x[0]], axis=-1),
    "unstack": lambda x: dr.unstack(x, axis=2)[1],
    "block": lambda x: dr.block([[x[0], x[1]], [x[0, 0], x[1, 1]]]),
    "roll": lambda x: dr.roll(x, (1, -5), axis=(1, 2)),
    "roll flat": lambda x: dr.roll(x.mT, 5),
    "fftshift": dr.fft.fftshift,
    "ifftshift": lambda x: dr.fft.ifftshift(x, axes=1),
    "tile": lambda x: dr.tile(x[0], (2, 1, 2)),
    "repeat": lambda x: dr.repeat(x, 2, axis=1),
    "repeat by counts": lambda x: dr.repeat(x, [2, 0, 1], axis=1),
    "take": lambda x: dr.take(x, [2, 0, 2], axis=1),
    "take negative": lambda x: dr.take(x, [[-1, 5], [0, -24]]),
    "take_along_axis": lambda x: dr.take_along_axis(x, PLACES),
    "pad": lambda x: dr.pad(x, [(0, 0), (1, 0), (1, 2)], constant_values=7),
    "pad each side": lambda x: dr.pad(x[0], 1, constant_values=((1, 2), (3, 4))),
    "pad edge": lambda x: dr.pad(x, {2: (1, 2)}, "edge"),
    "pad reflect": lambda x: dr.pad(x[0], (2, 1), "reflect"),
    "pad reflect far": lambda x: dr.pad(x[0, 0], (7, 9), mode="reflect"),
    "pad symmetric": lambda x: dr.pad(array=x[0, 0], pad_width=(9, 5), mode="symmetric"),
    "pad wrap": lambda x: dr.pad(x[0], ((4,), (1,)), "wrap"),
    "rearrange": lambda x: dr.rearrange(x, "... (c d) -> d (c ...)", d=2),
    "rearrange repeats": lambda x: dr.rearrange(x, "a b c -> (c r) 1 a (2 b)", r=2),
    "rearrange a list": lambda x: dr.rearrange([x[1], x[0]], "n b c -> b (c n)"),
    "meshgrid": lambda x: dr.meshgrid(x[0, 0], x[1, :, 0])[1],
    "diagonal": lambda x: dr.linalg.diagonal(x, offset=1),
    "tril": lambda x: dr.tril(x, k=1),
    "triu": dr.triu,
    "where": lambda x: dr.where(x > 7.5, x[0], 2.0),
    "astype": lambda x: dr.astype(x.mT, x.dtype),
    "real": dr.real,
    "ones_like": lambda x: dr.ones_like(x) * x,
    "raster": lambda x: dr.raster([x, x.mT], REGIONS, (3, 3), fill_value=9),
    "downsample": lambda x: dr.downsample(x, (1, 2, 2)),
    "downsample nearest": lambda x: dr.downsample(x, 2, "nearest"),
    "shuffle": lambda x: dr.shuffle(x, seed=1, axis=-1),
    "mnn.pack": dr.mnn.pack,
    "mnn.unpack": lambda x: dr.mnn.unpack(x, 7),
    "mnn.reshape": lambda x: dr.mnn.reshape(x, (0, 2, -1), "NHWC"),
}


def every_call(x, part=slice(None)):
    return [call(x) for call in [*CALLS.values()][part]]
