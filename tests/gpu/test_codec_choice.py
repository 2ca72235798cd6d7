"""Which codecs a job gives to the GPU. The choice needs none."""

import numcodecs
import pytest
import zarr

import draster as dr
from draster._expr.tree import sources
from draster._formats.zarr.sink import ZarrSink
from draster._regions.box import Box
from draster._storage import gpu_codecs
from draster._storage.gpu_codecs import Spare
from draster.scheduling.planning.budget import Budget
from draster.scheduling.running.gpu import for_gpu_codecs

ZSTD, SHUFFLE, GPU = numcodecs.Zstd(1), numcodecs.Shuffle(4), ("zstd", False, 2**18, 256)
LARGE, SHORT = "the chunks are large", "device_memory is short"


def choices(path, compressor=ZSTD, filters=None, side=256, rows=256, spare=2**31):
    layout = {"shape": (rows, side, side), "chunks": (1, side, side), "dtype": "f4"}
    zarr.create_array(path, **layout, zarr_format=2, compressors=compressor, filters=filters)
    (source,) = sources(dr.open(path)._expr)
    box, spare = Box.whole(source.shape), Spare(spare, 16)
    decoding = gpu_codecs.for_decoding(source, box, spare, 2**24)
    sink = ZarrSink(source.folder, source.layout, new=True)
    return decoding, gpu_codecs.for_encoding(sink, box, spare)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (GPU, GPU)),
        ({"filters": [SHUFFLE]}, (("zstd", True, 2**18, 256),) * 2),
        ({"compressor": numcodecs.Zstd(9)}, (GPU, "the GPU has no level 9")),
        ({"compressor": numcodecs.GZip(1)}, ("the GPU does not have gzip", ("gzip", *GPU[1:]))),
        ({"compressor": numcodecs.Blosc()}, ("the GPU does not have blosc",) * 2),
        ({"compressor": numcodecs.Zstd(1, True)}, ("the GPU does not have zstd's checksum",) * 2),
        ({"filters": [numcodecs.Shuffle(2)]}, ("the GPU does not have shuffle with zstd",) * 2),
        ({"side": 2048}, (LARGE, LARGE)),
        ({"rows": 8}, ("a task has few chunks",) * 2),
        ({"spare": 2**24}, (SHORT, SHORT)),
        ({"spare": 2**28}, ((*GPU[:3], 64), SHORT)),
    ],
)
def test_the_faster_codec_is_chosen(tmp_path, monkeypatch, options, expected):
    monkeypatch.setattr(gpu_codecs, "has_nvcomp", lambda: True)
    assert choices(tmp_path / "x.zarr", **options) == expected


def test_larger_batches_leave_the_encoder_its_room():
    spares = [Spare(mib * 2**20) for mib in range(1200 + 7 * 128, 5000)]
    assert min(spare.scratch_bytes for spare in spares) >= 1200 * 2**20
    assert (spares[0].batch_bytes, spares[-1].batch_bytes) == (2**27, 2**28)


def test_without_nvcomp_the_cpu_does_it(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_codecs, "has_nvcomp", lambda: False)
    assert choices(tmp_path / "x.zarr") == ("nvCOMP is not installed",) * 2


@pytest.mark.parametrize(
    ("read", "written", "memory", "threads"),
    [
        ([ZSTD], None, 2**32, 8),
        ([ZSTD], ZSTD, 2**32, 8),
        ([ZSTD], ZSTD, 2**29, 32),
        ([ZSTD], numcodecs.Blosc(), 2**32, 32),
        ([numcodecs.Blosc()], ZSTD, 2**32, 32),
        ([ZSTD, None], None, 2**32, 32),
    ],
)
def test_the_host_keeps_its_threads_if_it_has_work(
    tmp_path, monkeypatch, read, written, memory, threads
):
    monkeypatch.setattr(gpu_codecs, "has_nvcomp", lambda: True)
    for number, compressor in enumerate([*read, written]):
        choices(tmp_path / f"{number}.zarr", compressor)
    *exprs, target = [dr.open(tmp_path / f"{n}.zarr")._expr for n in range(len(read) + 1)]
    sinks = [ZarrSink(target.source.folder, target.source.layout, new=True)] if written else []
    budget = Budget(memory, 32, device="cuda", device_memory=2**35)
    assert for_gpu_codecs(budget, exprs, sinks).threads == threads
