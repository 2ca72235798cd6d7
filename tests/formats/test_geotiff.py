"""A raster stays where it is on Earth. rasterio and rioxarray are the judges."""

import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr
from rasterio import Affine
from rasterio.crs import CRS

import draster as dr
from draster._formats import crs as crs_module
from tests.formats.files import draster
from tests.support import arange

pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul")
BANDS = arange(3, 20, 30, dtype="i2")
NORTH_UP = Affine(30, 0, 5e5, 0, -30, 6e6)
SINUSOIDAL = "+proj=sinu +R=6371007.181 +units=m"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path="in.tif", transform=NORTH_UP, crs="EPSG:32633", scales=(0.01,) * 3, **tags):
    layout = {"width": 30, "height": 20, "count": 3, "dtype": "int16", "nodata": -9999}
    with rasterio.open(path, "w", crs=crs, transform=transform, **layout) as file:
        file.update_tags(**tags)
        file.write(BANDS)
        file.scales, file.offsets, file.descriptions = scales, (273.15,) * 3, ("r<", "g&", "b")
    return path


def assert_placed(values, transform, old=NORTH_UP):
    """Each value of the first band tells which pixel of the source it was."""
    rows, columns = np.indices(values.shape) + 0.5
    old_rows, old_columns = np.add(divmod(values, 30), 0.5)
    expected = old * (old_columns, old_rows)
    np.testing.assert_allclose(transform * (columns, rows), expected, rtol=1e-12)


def opened(path):
    return xr.open_dataset(path, decode_coords="all", mask_and_scale=False)["data"]


@pytest.mark.parametrize("middle", ["a.zarr", "a.nc", "a.tif"])
@pytest.mark.parametrize(
    ("transform", "crs", "tags"),
    [
        (NORTH_UP, "EPSG:32633", {}),
        (Affine(0.1, 0, 10, 0, -0.1, 50), "EPSG:4326", {"AREA_OR_POINT": "Point"}),
        (NORTH_UP * Affine.rotation(20), SINUSOIDAL, {}),
    ],
)
def test_a_raster_keeps_its_place_there_and_back(middle, transform, crs, tags):
    draster("copy", write("in.tif", transform, crs, **tags), middle, "--select", "y=::-1,x=3::2")
    if middle != "a.tif":
        x = opened(middle)
        assert x.rio.crs == CRS.from_user_input(crs) and x.rio.nodata == -9999
        assert (x.scale_factor, x.add_offset) == (0.01, 273.15)
        assert_placed(x.values[..., 0], x.rio.transform(), transform)
    draster("copy", middle, "out.tif", "--select", "y=2:17:3,x=::-1", "--compressor", "zstd")
    with rasterio.open("out.tif") as file:
        np.testing.assert_array_equal(file.read(), BANDS[:, ::-1, 3::2][:, 2:17:3, ::-1])
        assert_placed(file.read(1), file.transform, transform)
        assert (file.crs, file.nodata) == (CRS.from_user_input(crs), -9999)
        assert (file.scales, file.offsets) == ((0.01,) * 3, (273.15,) * 3)
        assert file.descriptions == ("r<", "g&", "b")


def test_a_transposed_raster_and_its_overviews():
    dr.store(dr.open(write()).T, "out.tif", levels=2)
    with rasterio.open("out.tif") as file:
        assert_placed(file.read(1), file.transform)
        assert file.overviews(1) == [2]


@pytest.mark.parametrize("cut", [("--select", "x=4::3,y=5:"), ("--sel", "x=500100:500400")])
def test_the_geotransform_of_rioxarray_follows_a_selection(cut):
    rioxarray.open_rasterio(write()).drop_attrs(deep=False).rename(
        "data"
    ).rio.write_grid_mapping().to_netcdf("in.nc")
    draster("copy", "in.nc", "a.zarr", *cut)
    x = opened("a.zarr")
    assert x.sizes["x"] < 30
    assert_placed(x.values[0], Affine.from_gdal(*map(float, x.spatial_ref.GeoTransform.split())))


def test_a_slice_made_by_xarray_becomes_a_geotiff():
    dr.store(rioxarray.open_rasterio(write())[:, 3:, ::2].rename("data"), "out.tif")
    with rasterio.open("out.tif") as file:
        assert file.crs == "EPSG:32633" and file.count == 3
        assert_placed(file.read(1), file.transform)


def test_an_uneven_selection_drops_the_transform():
    draster("copy", write(), "a.nc")
    group = dr.open_group("a.nc")
    group["data"], group["x"] = group["data"][:, [0, 1, 5]], group["x"][[0, 1, 5]]
    with pytest.warns(UserWarning, match="GeoTransform"):
        dr.store(group, "a.zarr")
    assert "GeoTransform" not in opened("a.zarr").spatial_ref.attrs


def test_the_stored_array_can_be_cropped_again_and_written_into():
    dr.store(dr.open(write()), "a.zarr")
    dr.store(dr.open("a.zarr")[2:, ::3], "b.zarr")
    x = opened("b.zarr")
    assert x.rio.crs == "EPSG:32633"
    assert_placed(x.values[..., 0], x.rio.transform())
    dr.store(np.full((1, 30, 3), 7, "i2"), "a.zarr", region=np.s_[:1, :, :])
    assert opened("a.zarr").values[:2, 0, 0].tolist() == [7, 30]


def test_each_band_keeps_its_scale():
    x = dr.open(write(scales=(1, 2, 3)))
    dr.store(x[..., ::-2], "two.tif")
    dr.store(x[..., 1], "one.zarr")
    with rasterio.open("two.tif") as file:
        assert (file.scales, file.descriptions) == ((3, 1), ("b", "r<"))
    assert opened("one.zarr").scale_factor == 2


def test_neighbours_join_and_other_places_are_not_stacked_silently():
    scenes = [write("0.tif"), write("1.tif", NORTH_UP * Affine.translation(30, 0))]
    dr.store(dr.open(scenes, concat="x"), "wide.zarr")
    assert opened("wide.zarr").rio.bounds() == (5e5, 6e6 - 600, 5e5 + 1800, 6e6)
    dr.store(dr.open([scenes[0]] * 2), "same.zarr")
    assert opened("same.zarr").rio.transform() == NORTH_UP
    for other in (scenes[1], write("2.tif", crs="EPSG:32634")):
        with pytest.warns(UserWarning, match=rf"0\.tif and .*{other} are scenes of different"):
            assert dr.open([scenes[0], other]).axes[2].offset is None


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:4326", SINUSOIDAL])
@pytest.mark.filterwarnings("ignore:the CRS has no EPSG code")
def test_the_crs_survives_without_rasterio(monkeypatch, crs):
    monkeypatch.setattr(crs_module, "find_spec", lambda name: None)
    monkeypatch.setattr(crs_module, "_rasterio", None)
    monkeypatch.setattr("draster._formats.tiff.geo.crs_of", crs_module.crs_of.__wrapped__)
    dr.store(dr.open(write(crs=crs)), "a.zarr")
    dr.store(dr.open("a.zarr"), "out.tif")
    with rasterio.open("out.tif") as file:
        assert (file.crs, file.transform) == (CRS.from_user_input(crs), NORTH_UP)


def test_an_array_that_must_stay_alone_keeps_its_place():
    for name in ("first.tif", "second.tif"):
        dr.store(dr.open(write(name))[None], "a.zarr", append=0)
    with pytest.raises(ValueError, match="another place"):
        dr.store(
            dr.open(write("b.tif", NORTH_UP * Affine.translation(9, 0)))[None], "a.zarr", append=0
        )
    dr.store(dr.open("a.zarr")[1, 4:], "out.tif")
    with rasterio.open("out.tif") as file:
        assert_placed(file.read(1), file.transform)
