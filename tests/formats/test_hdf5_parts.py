"""HDF5 datasets whose values lie in other files, or cannot be read at all."""

import ctypes
import os
import resource

import h5py
import numpy as np
import psutil
import pytest

import draster as dr
from draster._formats.registry import open_contents
from tests.formats.hdf5_cases import HDF5
from tests.support import arange, assert_same

DATA = arange(6) + 1


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(path, **members):
    with h5py.File(path, "w") as file:
        file.update(members)


def virtual(path, holder, name="x", part=slice(None)):
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    layout[part] = h5py.VirtualSource(holder, name, DATA.shape)[part]
    with h5py.File(path, "w") as file:
        file["good"] = DATA
        file.create_virtual_dataset("x", layout)


def series(count):
    for number in range(count):
        put(f"100%-{number}.h5", x=DATA + number)
    space = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,))
    space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (6,), (6,))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(space, b"100%%-%b.h5", b"x", h5py.h5s.create_simple((6,)))
    with h5py.File("a.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I32LE, space, creation)


def chain():
    """A virtual dataset over a link over a link over a virtual dataset over a raw file."""
    DATA.tofile("5.raw")
    with h5py.File("4.h5", "w") as file:
        file.create_dataset("x", DATA.shape, DATA.dtype, external=[("5.raw", 0, DATA.nbytes)])
    virtual("3.h5", "4.h5")
    put("2.h5", root=h5py.ExternalLink("3.h5", "/"), x=h5py.SoftLink("/root/x"))
    put("1.h5", x=h5py.ExternalLink("/moved/from/here/2.h5", "x"))
    virtual("a.h5", "1.h5")


CHAIN = ["1.h5", "2.h5", "3.h5", "4.h5", "5.raw"]


@pytest.mark.parametrize("name", CHAIN)
def test_every_file_on_the_way_counts(tmp_path, name):
    chain()
    assert_same(dr.open("a.h5", "x"), DATA)
    source = open_contents("a.h5").arrays["x"]
    assert set(source.locations) == {str(tmp_path / name) for name in ["a.h5", *CHAIN]}
    before = source.fingerprint()
    os.utime(name, (1, 1))
    with pytest.raises(OSError, match=f"{name} has changed"):
        source.check_current()
    assert open_contents("a.h5").arrays["x"].fingerprint() != before


@pytest.mark.parametrize("name", CHAIN)
@pytest.mark.parametrize("harm", [os.remove, lambda name: os.truncate(name, 8)])
def test_a_lost_or_cut_file_is_refused_and_those_before_it_stay_protected(tmp_path, name, harm):
    chain()
    harm(name)
    contents = open_contents("a.h5")
    assert name in contents.unreadable["x"]
    assert list(contents.arrays) == ["good"]
    assert set(contents.linked) >= {str(tmp_path / n) for n in CHAIN[: CHAIN.index(name)]}


@pytest.mark.parametrize("part", [slice(None), slice(1, 5)])
@pytest.mark.parametrize("members", [{"y": DATA}, {"x": DATA[:3]}, {"x/y": DATA}])
def test_a_part_that_is_lost_from_its_file_or_too_short(members, part):
    put("part.h5", **members)
    virtual("a.h5", "part.h5", part=part)
    assert "part.h5" in open_contents("a.h5").unreadable["x"]


def test_circles_are_refused():
    virtual("a.h5", "b.h5")
    virtual("b.h5", "a.h5")
    put("c.h5", x=h5py.SoftLink("y"), y=h5py.ExternalLink("c.h5", "x"))
    assert "itself" in open_contents("a.h5").unreadable["x"]
    assert "circle" in open_contents("c.h5").unreadable["x"]


def test_numbered_parts():
    series(3)
    assert_same(dr.open("a.h5"), np.concatenate([DATA, DATA + 1, DATA + 2]))
    assert len(open_contents("a.h5").arrays["x"].locations) == 4
    os.remove("100%-1.h5")
    assert "100%-1.h5" in open_contents("a.h5").unreadable["x"]


def test_a_part_that_was_found_through_the_working_directory_is_not_lost_with_it(tmp_path):
    os.mkdir("inner")
    put("part.h5", x=DATA)
    virtual("inner/a.h5", "part.h5")
    x = dr.open("inner/a.h5", "x")
    assert_same(x, DATA)
    os.chdir("inner")
    with pytest.raises(OSError, match=r"part\.h5|a\.h5"):
        x.compute()


def test_more_parts_than_may_be_open_are_not_read_as_fill():
    layout = h5py.VirtualLayout((100, 6), DATA.dtype)
    for number in range(100):
        put(f"{number}.h5", x=DATA)
        layout[number] = h5py.VirtualSource(f"{number}.h5", "x", DATA.shape)
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    x, limits = dr.open("a.h5"), resource.getrlimit(resource.RLIMIT_NOFILE)
    assert_same(x, np.tile(DATA, (100, 1)))
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, limits[1]))
    try:
        with pytest.raises(OSError, match="open files"):
            x.compute()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_what_cannot_be_read_is_named_and_the_rest_opens():
    with h5py.File("a.h5", "w") as file:
        file["good"] = DATA
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        file.create_dataset("references", (2,), h5py.ref_dtype)
        file["dangling"] = h5py.ExternalLink("a.h5", "/nowhere")
        options = {"chunks": (2,), "compression": 305, "allow_unknown_filter": True}
        file.create_dataset("filtered", (2,), "i4", **options).id.write_direct_chunk((0,), b"??")
        h5py.h5d.create(file.id, b"time", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((2,)))
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_chunk((2,))
        ids = map(ctypes.c_int64, (creation.id, h5py.h5t.STD_I32LE.id))
        assert HDF5.H5Pset_fill_value(*ids, None) >= 0
        for name in (b"no fill", b"no fill or values"):
            space = h5py.h5s.create_simple(DATA.shape)
            h5py.h5d.create(file.id, name, h5py.h5t.STD_I32LE, space, creation)
        file["no fill"][...] = DATA
    unreadable = open_contents("a.h5").unreadable
    odd = {"ragged", "references", "dangling", "filtered", "time", "no fill or values"}
    assert set(unreadable) == odd
    assert "hdf5plugin" in unreadable["filtered"]
    for name in ("good", "no fill"):
        assert_same(dr.open("a.h5", name), DATA)
