"""An array that cannot be read blocks no other, and `verify` does not trust our own readers."""

import json

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from click.testing import CliRunner

import draster as dr
from draster._cli import commands
from draster._formats.zarr.source import ZarrSource
from draster._storage.raw import RawSource
from tests.support import arange, assert_same

DATA = arange(4, 6)

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")


def hdf5(folder):
    with h5py.File(path := folder / "a.h5", "w") as file:
        file["good"] = DATA
        file.create_dataset("bad", (2,), h5py.ref_dtype)
    return path


def zarr_group(folder):
    group = zarr.create_group(path := folder / "a.zarr")
    group.create_array("good", data=DATA), group.create_array("bad", data=DATA)
    document = json.loads((path / "bad/zarr.json").read_text())
    document["codecs"].append({"name": "example.unknown"})
    (path / "bad/zarr.json").write_text(json.dumps(document))
    return path


def safetensors(folder):
    entries = {
        "good": {"dtype": "I32", "shape": [4, 6], "data_offsets": [0, 96]},
        "bad": {"dtype": "F4", "shape": [2], "data_offsets": [96, 97]},
    }
    header = json.dumps(entries).encode()
    path = folder / "a.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + DATA.tobytes() + b"\0")
    return path


def run(*words):
    return CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)


@pytest.mark.parametrize("make", [hdf5, zarr_group, safetensors])
def test_the_other_arrays_can_be_picked_or_the_bad_one_dropped(tmp_path, make):
    path = make(tmp_path)
    assert_same(dr.open(path, "good"), DATA)
    assert list(dr.open_group(path, drop="b*")) == ["good"]
    with pytest.raises(ValueError, match=r"'bad' in .* cannot be read"):
        dr.open(path, "bad")
    assert "bad: cannot be read" in run("info", path).stdout
    assert "--drop" in run("copy", path, tmp_path / "o.h5").stderr
    for flags in (["--drop", "bad"], ["--name", "good"]):
        assert run("copy", path, tmp_path / "o.h5", "--overwrite", *flags).exit_code == 0
        with h5py.File(tmp_path / "o.h5") as file:
            assert_same(file["good"][...], DATA)


@pytest.mark.parametrize("suffix", [".npy", ".zarr", ".h5", ".safetensors"])
def test_verify_catches_a_reader_that_is_wrong(tmp_path, monkeypatch, suffix):
    paths = [tmp_path / f"{number}{suffix}" for number in range(2)]
    for path in paths:
        dr.store(DATA, path)
    x = dr.stack([dr.open(path).reshape(6, 4) for path in paths]).astype("f4")
    dr.store(x, tmp_path / "right.npy", verify=True)
    kind = ZarrSource if suffix == ".zarr" else RawSource
    read = kind.read

    def misread(source, box, out):
        read(source, box, out)
        out += "draster-work" not in source.label

    monkeypatch.setattr(kind, "read", misread)
    with pytest.raises(OSError, match="verification failed"):
        dr.store(x, tmp_path / "wrong.npy", verify=True)


def test_verify_reads_tiff_planes_through_tifffile(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", DATA, compression="zlib")
    dr.store(dr.open(tmp_path / "a.tif").T, tmp_path / "o.npy", verify=True)
    assert_same(np.load(tmp_path / "o.npy"), DATA.T)
