"""Driving sources and writers the way the runner does."""

import pickle

import numpy as np

from draster._api.storing.compressors import with_codecs
from draster._expr.build import from_array
from draster._formats.registry import target_format
from draster._io.opening import open_folder
from draster._regions.box import Box, Grid
from draster._storage.metadata import Metadata
from draster._storage.sink import ArraySpec, WriteRequest
from tests.support import assert_same


def read(source, box=None):
    box = box or Box.whole(source.shape)
    out = np.full(box.size * source.dtype.itemsize, 0xA5, np.uint8)
    out = np.ndarray(box.shape, source.dtype, out)
    if box.size:
        source.read(box, out)
    return out


def random_box(rng, shape):
    starts = [int(rng.integers(n)) for n in shape]
    stops = [int(rng.integers(a, n)) + 1 for a, n in zip(starts, shape, strict=True)]
    return Box(tuple(starts), tuple(stops))


def assert_reads(source, expected, boxes=8):
    """The whole array and random boxes of it, after a trip through pickle."""
    source = pickle.loads(pickle.dumps(source))
    if source.axes is not None:
        expected = expected.transpose(np.argsort(source.axes))
    assert_same(read(source), expected)
    rng = np.random.default_rng(0)
    for _ in range(boxes if expected.size else 0):
        box = random_box(rng, source.shape)
        assert_same(read(source, box), expected[(*box.slices, ...)])
        assert source.traffic(box).nbytes >= box.size * source.dtype.itemsize


def fill(sink, data):
    sink = pickle.loads(pickle.dumps(sink))
    for box in Grid(data.shape, tuple(2 * n for n in sink.unit)).boxes():
        sink.write(box, data[(*box.slices, ...)].copy())


def make_writer(path, data, *, chunks=None, shards=None, metadata=None, compressor=None, **options):
    chunks = chunks or tuple(max(n // 2, 1) for n in data.shape)
    spec = ArraySpec(data.shape, data.dtype, metadata or Metadata(), chunks, shards)
    specs = with_codecs({"": spec}, {"": from_array(data)}, compressor, None)
    where = open_folder(path, sync=False).split()
    request = WriteRequest(*where, specs, {}, shards_given=shards is not None, **options)
    return target_format(path).writer(request)


def write(path, data, **options):
    writer = make_writer(path, data, **options)
    writer.create()
    fill(writer.sinks[""], data)
    assert_reads(writer.written()[""], data, boxes=0)
    writer.seal()
    return path


def batch_any_box(monkeypatch, on=True):
    """Let even the smallest boxes take the path of large ones."""
    if on:
        monkeypatch.setattr("draster._storage.chunked._LEAST_BATCHED_BYTES", 0)
