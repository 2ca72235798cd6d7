"""Paths, globs, folders and raw files, as people have them."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
import safetensors.numpy
import tifffile
import zarr

import draster as dr
from tests.formats.files import draster, write_netcdf
from tests.support import ROOT, arange, assert_same

PLANES = arange(11, 4, 5)


def save_npy(path, values):
    with open(path, "wb") as file:
        np.save(file, values)


def save_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["x"] = values


def save_netcdf3(path, values):
    write_netcdf(path, {"x": (("time", "n"), values)}, format="NETCDF3_CLASSIC")


SAVERS = {
    ".npy": save_npy,
    ".tif": tifffile.imwrite,
    ".h5": save_hdf5,
    ".nc": save_netcdf3,
    ".safetensors": lambda path, values: safetensors.numpy.save_file({"x": values}, path),
    ".zarr": lambda path, values: zarr.create_array(path, data=values),
}


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("suffix", SAVERS)
def test_any_name_opens_and_info_shows_it(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (f"DATA{suffix.upper()}", "no suffix", f"données [1]{suffix}"):
        SAVERS[suffix](tmp_path / name, PLANES[0])
        for typed in (tmp_path / name, f"~/{name}", f"{tmp_path}/{name}/"):
            assert_same(dr.open(typed), PLANES[0])
        assert "int32 (4, 5)" in draster("info", f"~/{name}")


@pytest.mark.parametrize("suffix", [".npy", ".tif", ".zarr", ".h5"])
def test_globs_and_folders_sort_by_number(tmp_path, suffix):
    folder = tmp_path / "scan [1] é"
    folder.mkdir()
    for number, plane in enumerate(PLANES):
        SAVERS[suffix](folder / f"{number}{suffix.upper() if number == 4 else suffix}", plane)
    (folder / f"._3{suffix}").write_bytes(b"what macOS leaves on a USB stick")
    (folder / "notes.txt").write_text("not a plane")
    for source in (folder, f"{folder}/", folder / f"*{suffix}", tmp_path / f"**/*{suffix}"):
        assert_same(dr.open(source), PLANES)
    assert_same(dr.open(folder, concat=-1), np.concatenate(PLANES, -1))


def test_a_list_keeps_its_order_but_a_shell_does_not_decide_it(tmp_path):
    for number, plane in enumerate(PLANES):
        np.save(tmp_path / f"{number}.npy", plane)
    paths = sorted(tmp_path.iterdir())
    assert_same(dr.open(paths), PLANES[[0, 1, 10, *range(2, 10)]])
    assert_same(dr.open(paths[:1]), PLANES[:1])
    draster("copy", *paths, tmp_path / "shell.npy")
    assert_same(np.load(tmp_path / "shell.npy"), PLANES)
    draster("copy", paths[3], paths[0], paths[1], tmp_path / "typed.npy")
    assert_same(np.load(tmp_path / "typed.npy"), PLANES[[2, 0, 1]])


def test_byte_orders_and_memory_orders_mix(tmp_path):
    np.save(tmp_path / "0.npy", PLANES[0])
    np.save(tmp_path / "1.npy", PLANES[1].astype(">i4"))
    np.save(tmp_path / "2.npy", np.asfortranarray(PLANES[2].astype(">i4")))
    assert_same(dr.open(tmp_path), PLANES[:3])


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"No file matches.*\*\.tif"):
        dr.open(tmp_path / "*.tif")
    with pytest.raises(FileNotFoundError, match=r"a\.tif"):
        dr.open(tmp_path / "a.tif")
    with pytest.raises(ValueError, match="holds no file of arrays"):
        dr.open(tmp_path)
    with pytest.raises(ValueError, match="list is empty"):
        dr.open([])
    with pytest.raises(TypeError, match="cannot open this int"):
        dr.open(3)
    save_hdf5(tmp_path / "a.h5", PLANES)
    with pytest.raises(ValueError, match="no array 'y'; it has 'x'"):
        dr.open(tmp_path / "a.h5", "y")
    np.save(tmp_path / "b.npy", PLANES)
    with pytest.raises(ValueError, match="several formats"):
        dr.open(tmp_path)
    with pytest.raises(ValueError, match=r"b\.npy holds one array.*dr\.open"):
        dr.open_group(tmp_path / "b.npy")


def test_an_empty_plane_in_a_folder_is_not_skipped(tmp_path):
    tifffile.imwrite(tmp_path / "0.tif", PLANES[0])
    (tmp_path / "1.tif").touch()
    with pytest.raises(ValueError, match=r"1\.tif is empty"):
        dr.open(tmp_path)


def test_raw_binary_files(tmp_path):
    for number, plane in enumerate(PLANES):
        (tmp_path / f"{number}.raw").write_bytes(b"header" + plane.astype(">i4").tobytes())
    one, expected = tmp_path / "0.raw", PLANES.astype(">i4")
    assert_same(dr.open(one, dtype=">i4", shape=(-1, 5), offset=6), expected[0])
    assert_same(dr.open(tmp_path, dtype=">i4", shape=(4, 5), offset=6), expected)
    flags = "--dtype", ">i4", "--shape", "4x5", "--offset", "6"
    assert json.loads(draster("info", tmp_path, *flags, "--json"))["shape"] == [11, 4, 5]
    draster("copy", tmp_path / "*.raw", tmp_path / "out.npy", *flags)
    assert_same(np.load(tmp_path / "out.npy"), expected)

    with pytest.raises(ValueError, match=r"0\.raw has 86 bytes, but int32 of shape \(4, 5\)"):
        dr.open(one, dtype="i4", shape=(4, 5))
    with pytest.raises(TypeError, match="not understood"):
        dr.open(one, dtype="f4,,", shape=(4, 5))
    with pytest.raises(ValueError, match="both a dtype and a shape"):
        dr.open(one, dtype="i4")
    with pytest.raises(ValueError, match="give its dtype and shape"):
        dr.open(one)


def test_info_lists_files_that_do_not_fit_together(tmp_path):
    np.save(tmp_path / "a.npy", PLANES)
    np.save(tmp_path / "b.npy", np.asfortranarray(PLANES[0]))
    found = json.loads(draster("info", tmp_path, "--json"))
    assert [one["shape"] for one in found] == [[11, 4, 5], [4, 5]]


def test_a_missing_extra_is_named(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PLANES[0])
    save_hdf5(tmp_path / "a.h5", PLANES)
    code = """
import sys
sys.modules.update(tifffile=None, h5py=None)
import draster as dr
for path in sys.argv[1:]:
    try:
        dr.open(path)
    except ImportError as error:
        print(error)
"""
    first, second = run_python(code, tmp_path / "a.tif", tmp_path / "a.h5").splitlines()
    assert "draster[tiff]" in first
    assert "draster[hdf5]" in second


def test_more_files_than_may_be_open_at_once(tmp_path):
    planes = arange(300, 4, 5)
    for number, plane in enumerate(planes):
        tifffile.imwrite(tmp_path / f"{number}.tif", plane, compression="zlib")
        save_hdf5(tmp_path / f"{number}.h5", plane)
    code = """
import resource, sys
import draster as dr
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
for suffix in ("tif", "h5"):
    dr.store(dr.open(f"{sys.argv[1]}/*.{suffix}").T, f"{sys.argv[1]}/{suffix}.npy")
"""
    run_python(code, tmp_path)
    for suffix in ("tif", "h5"):
        assert_same(np.load(tmp_path / f"{suffix}.npy"), planes.T)


def test_a_wrong_name_and_a_path_in_place_of_an_array_are_explained(tmp_path):
    dr.store({"air": np.ones(2)}, tmp_path / "a.zarr")
    with pytest.raises(KeyError, match=r"The group has \['air'\]"):
        dr.open_group(tmp_path / "a.zarr")["t2m"]
    with pytest.raises(ValueError, match=r"use draster\.open"):
        dr.rearrange("a.zarr", "y x -> x y")
