"""Random HDF5 and NetCDF files, as their libraries write them, and how to compare a reader."""

import contextlib
import ctypes
import math
import os
import pickle

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from draster._regions.box import Box

SEEDS = range(int(os.environ.get("DRASTER_SEEDS", 24)))
HDF5 = ctypes.PyDLL(h5py.defs.__file__)
WORDS = [b"", b"a", b"two words", "größe".encode(), b"Z\xfcrich", b"x" * 40]
NUMBERS = [order + code for order in "<>" for code in ("i1", "u2", "i4", "u8", "f2", "f4", "f8")]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "OS":
        words = [pick(rng, WORDS) for _ in range(math.prod(shape))]
        return np.array(words, dtype).reshape(shape)
    if dtype.names:
        values = np.zeros(shape, dtype)
        for name in dtype.names:
            values[name] = random_values(rng, shape, dtype[name])
        return values
    if dtype.subdtype:
        return random_values(rng, shape + dtype.shape, dtype.base)
    if dtype.kind == "V":
        return np.frombuffer(rng.bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 100, shape)).astype(dtype)


def random_box(rng, shape):
    starts = [int(rng.integers(n)) for n in shape]
    return tuple(slice(a, int(rng.integers(a, n)) + 1) for a, n in zip(starts, shape, strict=True))


def as_text(values):
    """Variable-length strings as draster shows them."""
    items = np.asarray(values, object)
    words = [w if isinstance(w, str) else w.decode(errors="surrogateescape") for w in items.flat]
    return np.array(words, str).reshape(items.shape)


def assert_equal(actual, expected):
    if expected.dtype.kind != "U":
        assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual, expected.astype(actual.dtype), strict=True)
    assert actual.dtype.itemsize >= expected.dtype.itemsize


def assert_source_reads(rng, source, expected):
    """Whole and in random boxes, into dirty memory, by the source and by its reference."""
    source = pickle.loads(pickle.dumps(source))
    for reader in (source, source.reference()):
        assert (reader.shape, reader.dtype) == (expected.shape, source.dtype)
        if not expected.size:
            continue
        whole = tuple(slice(0, n) for n in expected.shape)
        for part in (whole, random_box(rng, expected.shape), random_box(rng, expected.shape)):
            box = Box(tuple(s.start for s in part), tuple(s.stop for s in part))
            out = np.empty(box.shape, source.dtype)
            out.reshape(-1).view("u1")[:] = 1
            reader.read(box, out)
            assert_equal(out, expected[(*part, ...)])


def random_type(rng):
    """An HDF5 type, and whether it is a plain number."""
    kind = rng.integers(10)
    if kind < 5:
        return h5t.py_create(np.dtype(pick(rng, NUMBERS))), True
    if kind == 5:  # fewer bits than its bytes hold
        made = pick(rng, [h5t.STD_I32LE, h5t.STD_U16BE, h5t.STD_I64BE]).copy()
        made.set_precision(4 * made.get_size() + int(rng.integers(1, 5)))
        made.set_offset(int(rng.integers(4)))
        made.set_pad(*(pick(rng, [h5t.PAD_ZERO, h5t.PAD_ONE]) for _ in range(2)))
        return made, False
    if kind == 6:
        made = h5t.C_S1.copy()
        made.set_size(int(rng.integers(1, 9)))
        made.set_strpad(pick(rng, [h5t.STR_NULLTERM, h5t.STR_NULLPAD, h5t.STR_SPACEPAD]))
        made.set_cset(pick(rng, [h5t.CSET_ASCII, h5t.CSET_UTF8]))
        return made, False
    fields = [("a", "u1"), ("b", ">f8"), ("c", h5py.string_dtype("utf-8", 3)), ("d", "i2", 2)]
    others = ["?", "c8", ">c16", "g", "V3", "(2,3)i2", fields, np.dtype(fields, align=True)]
    others += [h5py.string_dtype(), h5py.string_dtype("ascii"), (h5py.string_dtype(), 2)]
    others += [h5py.enum_dtype({str(n): n for n in range(100)}, "i2")]
    others += [h5py.opaque_dtype(np.dtype("M8[s]")), h5py.opaque_dtype(np.dtype("m8[ms]"))]
    return pick(
        rng, [*(h5t.py_create(np.dtype(d), logical=True) for d in others), h5t.STD_B8LE]
    ), False


def _add_filters(rng, creation, kind, plain, chunks):
    if kind.dtype.base.kind == "O":
        if rng.random() < 0.5:
            creation.set_deflate(1)
        return
    if plain and kind.dtype.kind in "iu" and rng.random() < 0.15:
        creation.set_scaleoffset(h5py.h5z.SO_INT, 0)
    elif isinstance(kind, h5t.TypeIntegerID) and rng.random() < 0.2:
        creation.set_filter(h5py.h5z.FILTER_NBIT)
    elif plain and math.prod(chunks) >= 8 and rng.random() < 0.1:
        creation.set_szip(h5py.h5z.SZIP_NN_OPTION_MASK, 8)
    steps = [
        creation.set_shuffle,
        creation.set_fletcher32,
        lambda: creation.set_deflate(int(rng.integers(10))),
        lambda: creation.set_filter(h5py.h5z.FILTER_LZF, h5py.h5z.FLAG_OPTIONAL),
        lambda: creation.set_filter(305, h5py.h5z.FLAG_OPTIONAL),  # absent, and so skipped
    ]
    for step in rng.permutation(len(steps)):
        if rng.random() < (0.05 if step == 4 else 0.35):
            steps[step]()


def add_random_dataset(rng, file, name, folder):
    """Make a dataset of any layout, and write some of it."""
    kind, plain = random_type(rng)
    text = kind.dtype.base.kind == "O"
    shape = tuple(int(n) for n in rng.integers(1, 9, rng.integers(4)))
    creation, most = h5p.create(h5p.DATASET_CREATE), shape
    layout = pick(rng, ["contiguous", "compact", "external", *["chunked"] * 6])
    if layout == "chunked" and shape:
        most = tuple(pick(rng, [n, n, n + 5, h5s.UNLIMITED]) for n in shape)
        chunks = tuple(int(rng.integers(1, min(m, 8) + 1)) for m in most)
        if plain and most[-1] == h5s.UNLIMITED and rng.random() < 0.2:
            chunks = (*chunks[:-1], 2**14 // math.prod(chunks[:-1]) + 1)
        creation.set_chunk(chunks)
        _add_filters(rng, creation, kind, plain, chunks)
        if rng.random() < 0.15:
            assert HDF5.H5Pset_chunk_opts(ctypes.c_int64(creation.id), 2) >= 0
    elif layout == "compact":
        creation.set_layout(h5d.COMPACT)
    elif layout == "external" and shape and not text:
        size_bytes = math.prod(shape) * kind.get_size()
        for number, room in enumerate([size_bytes // 2 + 1, size_bytes]):
            (raw := folder / f"{name}{number}.raw").write_bytes(bytes(size_bytes + 9))
            creation.set_external(bytes(raw), 7 * number, room)
    if layout != "compact":
        creation.set_alloc_time(pick(rng, [h5d.ALLOC_TIME_DEFAULT] * 3 + [h5d.ALLOC_TIME_EARLY]))
    if plain and rng.random() < 0.4:
        creation.set_fill_value(np.array(7, kind.dtype))
    never = not text and rng.random() < 0.2
    creation.set_fill_time(h5d.FILL_TIME_NEVER if never else h5d.FILL_TIME_IFSET)
    space = h5s.create_simple(shape, most)
    dataset = h5py.Dataset(h5d.create(file.id, name.encode(), kind, space, creation))
    for _ in range(rng.integers(4)):
        part = random_box(rng, shape) if rng.random() < 0.7 else (slice(None),) * len(shape)
        values = random_values(rng, np.empty(shape)[part].shape, dataset.dtype)
        memory, stored = h5s.create_simple(values.shape[: len(shape)]), dataset.id.get_space()
        if shape:
            stored.select_hyperslab(tuple(s.start or 0 for s in part), memory.shape)
        dataset.id.write(memory, stored, values.copy(), h5t.py_create(dataset.dtype))
    if dataset.chunks and rng.random() < 0.3:
        with contextlib.suppress(RuntimeError):  # HDF5 cannot shrink every layout
            dataset.resize([int(rng.integers(0, min(m, 10) + 1)) for m in most])
    return dataset
