"""Every format read from a real S3 server on loopback, by glob and by folder."""

import numpy as np
import pytest
import tifffile

import draster as dr
from tests import s3_server as server
from tests.formats.files import month, write_netcdf
from tests.support import arange, assert_same


def test_files_on_an_object_store(tmp_path, port, no_cloud):
    planes = arange(4, 3, 70, 90, dtype="u2")
    for folder in ("scan", "era5"):
        (tmp_path / folder).mkdir()
    for number, stack in zip((1, 2, 10, 11), planes, strict=True):
        options = {"compression": "zlib" if number > 2 else None, "photometric": "minisblack"}
        tifffile.imwrite(tmp_path / f"scan/{number}.tif", stack, **options)
    write_netcdf(tmp_path / "era5/1.nc", month(0), format="NETCDF3_CLASSIC")
    write_netcdf(tmp_path / "era5/2.nc", month(3), zlib=True)
    write_netcdf(tmp_path / "era5/3.nc", month(6, days=40))
    dr.store(
        {"a": planes[0], "b": planes[1]}, tmp_path / "model/m.safetensors.index.json", shards=2
    )
    bucket = server.reference_store(port)
    for path in tmp_path.glob("*/*"):
        bucket.put(str(path.relative_to(tmp_path)), path.read_bytes())

    url, options = f"s3://{server.BUCKET}", {"storage_options": server.storage_options(port)}
    for source in ("scan/*.tif", "scan/", "s*/1*.tif"):
        expected = planes[[0, 2, 3]] if source.startswith("s*") else planes
        assert_same(dr.open(f"{url}/{source}", **options), expected)
    assert_same(dr.open(url + "/scan/{t:s}.tif", **options), planes)
    with pytest.raises(FileNotFoundError, match=r"scan/3\.tif"):
        dr.open(url + "/scan/{t}.tif", **options)
    group = dr.open_group(f"{url}/era5/*.nc", concat="time", **options)
    assert_same(group["t"], arange(46, 2, 4, dtype="f4"))
    assert_same(dr.open(f"{url}/model", "b", **options).T, planes[1].T)
    with pytest.raises(ValueError, match="object store"):
        dr.store(np.zeros(3), f"{url}/out.h5", **options)
