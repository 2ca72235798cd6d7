"""Runs every command and example of the how-tos, in order, on small files."""

import os
import re
import shlex

import numpy as np
import pytest
import safetensors.numpy
import tifffile
import xarray as xr

from benchmarks import checkpoints
from tests.formats import torch_files
from tests.formats.files import draster
from tests.formats.ome_stores import assert_levels, pyramid, read_image
from tests.support import ROOT, arange

_TASK, _TASKS = "${SLURM_ARRAY_TASK_ID}", ["1993", "1991", "1992"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("era5", "incoming", "past", "scan", "stacks", "raw"):
        (tmp_path / name).mkdir()


def follow(page):
    variables = {}
    text = (ROOT / "docs" / page).read_text()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, variables)
        else:
            lines = code.replace("\\\n", "").splitlines()
            # A line that names its place in a job array runs once for each.
            lines = [
                line.replace(_TASK, n)
                for line in lines
                for n in _TASKS[: None if _TASK in line else 1]
            ]
            for program, *arguments in map(shlex.split, lines):
                assert program == "draster"
                draster(*arguments)


def test_climate():
    grid = {"lat": np.arange(90.0, -1, -10), "lon": np.arange(0.0, 360, 10)}

    def saved(folder, *days):
        parts = []
        for day in days:
            time = xr.date_range(day, periods=24, freq="h")
            values = arange(24, 10, 36, dtype="f4") + 10**4 * time[0].day_of_year + time[0].year
            parts.append(xr.Dataset({"t2m": (("time", *grid), values)}, {"time": time, **grid}))
            parts[-1].to_netcdf(f"{folder}/{day}.nc")
        return xr.concat(parts, "time")

    first = saved("era5", "2021-05-30", "2021-05-31")
    later = saved("incoming", "2021-05-31", "2021-06-01", "2021-06-02")
    past = saved("past", "1991-12-31", "1992-01-01", "1992-01-02", "1993-01-01")
    follow("climate.md")

    whole = xr.concat([first, later.isel(time=slice(24, None))], "time")
    for store, expected in {"era5.zarr": whole, "series.zarr": whole, "past.zarr": past}.items():
        xr.testing.assert_equal(xr.open_zarr(store), expected)
    assert xr.open_zarr("series.zarr").t2m.encoding["chunks"] == (96, 8, 8)
    europe = whole.sel(time="2021-06", lat=[70, 60, 50, 40], lon=[350, 0, 10, 20, 30, 40])
    europe = europe.assign_coords(lon=np.arange(-10.0, 41, 10))
    xr.testing.assert_equal(xr.load_dataset("summer.nc"), europe)
    filled = past.where(past.time.dt.year == 1992).assign(celsius=past.t2m - 273.15)
    xr.testing.assert_equal(xr.open_zarr("copy.zarr"), filled)


def test_microscopy(tmp_path, capsys):
    planes = arange(80, 12, 10, dtype="u2")
    for number, plane in enumerate(planes):
        options = {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "\\u00B5m"}}
        tifffile.imwrite(f"scan/{number}.tif", plane, **options)
    raw = arange(2, 64, 48, dtype=">u2")
    for number in range(2):
        stack = planes[40 * number : 40 * number + 40]
        tifffile.imwrite(f"stacks/{number}.ome.tif", stack, metadata={"axes": "ZYX"})
        (tmp_path / f"raw/{number}.bin").write_bytes(bytes(512) + raw[number].tobytes())
    embryo = planes[:12].reshape(2, 2, 3, 12, 10)
    (tmp_path / "planes").mkdir()
    for t, c, z in np.ndindex(embryo.shape[:3]):
        tifffile.imwrite(f"planes/t{t}_c{c}_z{z}.tif", embryo[t, c, z])
    follow("microscopy.md")

    (whole,) = assert_levels("embryo.ome.zarr", [embryo])
    assert whole.scale == {"t": 1, "c": 1, "z": 2, "y": 0.4, "x": 0.4}
    scan = assert_levels("scan.ome.zarr", pyramid(planes.reshape(2, 40, 12, 10), (1, 2, 2, 2)))
    assert scan[0].scale["x"] == 0.5
    assert_levels("deep.ome.zarr", [planes])
    with tifffile.TiffFile("crop.ome.tif") as tiff:
        np.testing.assert_array_equal(tiff.asarray(), embryo[0, :, :, 2:10, 4:10])
        assert 'PhysicalSizeX="0.4"' in tiff.ome_metadata and 'Name="GFP"' in tiff.ome_metadata
    np.testing.assert_array_equal(read_image("raw.ome.zarr")[0].values, raw)
    assert assert_levels("part.zarr", [embryo[:1, 1:, ..., 4:]])[0].offset["x"] == 1.6
    assert "unit='micrometer', scale=0.8, offset=1.6" in capsys.readouterr().out
    preview = embryo[0, :, :, ::2, 4::2]
    assert_levels("preview.ome.zarr", pyramid(preview, (1, 1, 2, 2)))
    assert_levels("segmented.ome.zarr/labels/cells", [(preview[0] > 100).astype("u1")])


def test_weights():
    torch, model = torch_files.pytorch(), checkpoints.tiny_model()
    os.mkdir("SmolLM2-135M")
    checkpoints.save_safetensors(model, "SmolLM2-135M/model.safetensors")
    checkpoints.save_ranks(model, "trained")
    trained = torch_files.save_by_two_processes("step-1000")
    layer = "transformer.h.0.attn"
    fused, rest = arange(4, 12, dtype="f4"), {"transformer.wte.weight": arange(9, 4, dtype="f4")}
    safetensors.numpy.save_file({f"{layer}.c_attn.weight": fused, **rest}, "model.safetensors")
    follow("weights.md")

    checkpoints.check("merged.safetensors", model)
    for rank in range(3):
        checkpoints.check(f"tp/rank{rank}.safetensors", torch.load(f"trained/rank{rank}.pt"))
    converted = {}
    for number in (1, 2):
        converted |= safetensors.numpy.load_file(
            f"converted/model-0000{number}-of-00002.safetensors"
        )
    np.testing.assert_equal(converted, trained)

    split = {f"{layer}.{c}.weight": fused[:, 4 * i : 4 * i + 4].T for i, c in enumerate("qkv")}
    for path, expected in {
        "whole.safetensors": {f"{layer}.c_attn.weight": fused.T, **rest},
        "split/model-00001-of-00001.safetensors": split | rest,
        "fused.safetensors": {f"{layer}.c_attn.weight": fused, **split, **rest},
    }.items():
        np.testing.assert_equal(safetensors.numpy.load_file(path), expected)
