"""What every format promises, a plug-in included."""

import os
import tracemalloc

import mrcfile
import numpy as np
import pytest
import tifffile

import draster as dr
from draster._formats import binary, registry
from draster._io.opening import open_parent
from draster._regions.box import Box
from draster._storage.source import StaleSourceError
from draster.scheduling.running.journal import Markers
from tests.formats import plug_in, torch_files
from tests.formats.files import write_n5, write_netcdf, write_zipped_zarr
from tests.storage.boxes import assert_reads, make_writer
from tests.support import arange, assert_same

DATA = arange(16, 128, 256, dtype="f4") + 1
OBJECT_BYTES = 2**17  # for Python's own objects, which no budget counts one by one
# Raw binary has no header by which to be recognised or checked.
FORMATS = [one for one in [*registry.BUILT_IN, plug_in.FORMAT] if one is not binary.FORMAT]
PACKED = {"chunks": (2, 64, 64), "compressor": "gzip"}
TARGETS = {f"a{one.suffixes[0]}": {} for one in FORMATS if one.create}
TARGETS |= {
    f"gzip{one.suffixes[0]}": PACKED
    for one in FORMATS
    if one.create and "compressor" in one.options
}
TARGETS |= {name: {"chunks": (1, 64, 64)} for name in ("a.tif", "a.ome.tif")}  # for tiny budgets
OTHERS = {
    "a.zarr.zip": write_zipped_zarr,
    "a.mrc": lambda path, x: mrcfile.write(path, x.astype("f4"), overwrite=True),
    "a.n5": write_n5,
    "plain.tif": lambda path, x: tifffile.imwrite(path, x),
    "tiles.tif": lambda path, x: tifffile.imwrite(path, x, tile=(64, 64), compression="zlib"),
    "a.npz": lambda path, x: np.savez(path, x=x),
    "deflated.npz": lambda path, x: np.savez_compressed(path, x=x),
    "a.pt": torch_files.save_one,
    "old.pt": lambda path, x: torch_files.save_one(path, x, _use_new_zipfile_serialization=False),
    "strided.pt": torch_files.save_with_gaps,
    "a.bin.index.json": torch_files.save_indexed,
    "a.dcp": torch_files.save_in_tiles,
    "classic.nc": lambda path, x: write_netcdf(
        path, {"x": (tuple("abc"), x)}, format="NETCDF3_CLASSIC"
    ),
}
every_source = pytest.mark.parametrize("name", [*TARGETS, *OTHERS])
every_target = pytest.mark.parametrize("name", TARGETS)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(registry, "_plug_ins", lambda: [plug_in.FORMAT])


def save(path, data=DATA):
    if path.name in OTHERS:
        OTHERS[path.name](path, data)
    else:
        dr.store(data, path, overwrite=True, sync=False, **TARGETS[path.name])
    return path


def source_of(path):
    contents = registry.open_contents(path)
    (source,) = [contents.arrays[name] for name in contents.images.values() or contents.arrays]
    return source


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=os.path.getsize)


def peak_bytes(function, *args):
    function(*args)  # imports and compiles
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_every_format_is_covered():
    grib = "a.grib"  # it holds only maps of floats: see test_other_sources.py
    assert {registry.by_suffix(name).name for name in [*TARGETS, *OTHERS, grib]} == {
        one.name for one in FORMATS
    }


@every_source
def test_it_is_recognised_and_read_under_any_name(tmp_path, name):
    path = save(tmp_path / name).rename(tmp_path / "unnamed")
    head = path.read_bytes()[:4104] if path.is_file() else b""
    assert any(one.recognises(*open_parent(path), head) for one in FORMATS)
    source = source_of(path)
    assert_reads(source, DATA)
    assert_reads(source.reference(), DATA, boxes=2)


@every_source
def test_a_change_shows_in_the_fingerprint_and_an_old_header_is_not_used(tmp_path, name):
    path = save(tmp_path / name)
    before, x = source_of(path).fingerprint(), dr.open(path)
    assert source_of(path).fingerprint() == before
    save(path, DATA[1:, ::2].astype("f8"))
    assert source_of(path).fingerprint() != before
    with pytest.raises(StaleSourceError):
        np.asarray(x)
    with pytest.raises(StaleSourceError):
        dr.store(x, tmp_path / "out.npy")


@every_source
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, name):
    save(tmp_path / name)
    file = largest_file(tmp_path)
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises((ValueError, OSError), match=str(tmp_path)):
        np.asarray(dr.open(tmp_path / name))


@every_source
def test_reading_stays_within_the_stated_overhead(tmp_path, name):
    source = source_of(save(tmp_path / name))
    for box in (Box.whole(DATA.shape), Box((1, 3, 5), (15, 100, 200))):
        out = np.empty(box.shape, source.dtype)
        assert peak_bytes(source.read, box, out) <= source.overhead_bytes(out.nbytes) + OBJECT_BYTES


@every_target
def test_writing_stays_within_the_stated_overhead_and_opens_only_when_sealed(tmp_path, name):
    writer = make_writer(tmp_path / name, DATA, **TARGETS[name])
    writer.create()
    sink = writer.sinks[""]
    peak = peak_bytes(sink.write, Box.whole(DATA.shape), DATA)
    assert peak <= sink.overhead_bytes(DATA.nbytes) + OBJECT_BYTES
    assert_reads(writer.written()[""], DATA, boxes=2)
    with pytest.raises((ValueError, FileNotFoundError)):
        dr.open(tmp_path / name)
    writer.seal()
    assert_same(dr.open(tmp_path / name), DATA)


@every_target
def test_a_stopped_job_resumes_verifies_and_overwrites_only_if_asked(tmp_path, monkeypatch, name):
    target, add = tmp_path / name, Markers.add
    options = {"memory": "3MiB", "scheduler": "synchronous", "sync": False, "verify": True}
    options |= TARGETS[name]
    data = np.tile(DATA, (3, 1, 1)).cumsum(0, dtype="i4")

    def add_and_stop(*args):
        add(*args)
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Markers, "add", add_and_stop)
        dr.store(data, target, **options)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        dr.open(target)
    assert dr.store(data, target, **options).tasks_skipped == 1
    with pytest.raises(FileExistsError):
        dr.store(DATA, target, **options)
    assert_same(dr.open(target), data)
    dr.store(DATA, target, overwrite=True, **options)
    assert_same(dr.open(target), DATA)
    assert not list(tmp_path.glob("*.draster-work"))


@every_source
def test_a_dask_array_has_the_same_name_at_each_opening(tmp_path, name):
    """A job that stores what dask computes from it could not resume otherwise."""
    path = save(tmp_path / name, DATA[:2])
    assert dr.open(path).to_dask().name == dr.open(path).to_dask().name
