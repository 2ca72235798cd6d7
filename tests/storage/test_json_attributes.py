"""Attributes, names and text that JSON or UTF-8 cannot hold, in Zarr and safetensors targets."""

import datetime
import json

import numpy as np
import pytest
import safetensors
import tensorstore
import xarray as xr
import zarr

import draster as dr
from draster._formats.registry import open_contents
from draster._storage.metadata import Metadata
from tests.formats.files import write_netcdf
from tests.storage.boxes import make_writer, write
from tests.support import arange, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

NAN, INF = float("nan"), float("inf")
LATIN = b"Z\xfcrich".decode(errors="surrogateescape")
LOOP = []
LOOP.append(LOOP)
KEPT = {
    "bytes": (b"caf\xc3\xa9", "café"),
    "records": (np.array([(1, b"a")], "i2,S1"), [[1, "a"]]),
    "times": (np.array(["2000-01-02"], "M8[D]"), ["2000-01-02"]),
    "keys": ({1: 2, (3, 4): 5, np.int8(6): 7, None: 8}, {"1": 2, "[3, 4]": 5, "6": 7, "null": 8}),
    "set": ({1}, [1]),
    "long": (np.longdouble(2), 2.0),
}
CHANGED = {
    "complex": (np.array([1 + 2j], np.clongdouble), ["(1+2j)"]),
    "nan": ({"a": [NAN, -INF, 1]}, {"a": ["NaN", "-Infinity", 1]}),
    "date": ([datetime.date(2000, 1, 2)], ["2000-01-02"]),
    "latin": (LATIN, r"Z\xfcrich"),
    "binary": (b"\xff", r"\xff"),
}
DROPPED = {"object": object(), "loop": LOOP, "clash": {1: 1, "1": 2}}


def assert_strict_json(path):
    for file in [*path.rglob("zarr.json"), *path.rglob(".z*")]:
        document = json.loads(file.read_bytes(), parse_constant=pytest.fail)
        json.dumps(document, ensure_ascii=False).encode()


@pytest.mark.parametrize("target", [2, 3, "safetensors"])
def test_an_odd_attribute_is_kept_or_warned_of(tmp_path, target):
    attrs = {key: value for key, (value, _) in (KEPT | CHANGED).items()} | DROPPED
    expected = {key: value for key, (_, value) in (KEPT | CHANGED).items()}
    path = tmp_path / ("a.safetensors" if target == "safetensors" else "a.zarr")
    options = {} if target == "safetensors" else {"zarr_format": target}
    with pytest.warns(UserWarning, match="the attribute") as caught:
        write(path, arange(3), metadata=Metadata(attrs=attrs), **options)
    assert {str(warning.message).split("'")[1] for warning in caught} == {*CHANGED, *DROPPED}
    if options:
        assert_strict_json(path)
        assert zarr.open_array(path).attrs.asdict() == expected
    else:
        with safetensors.safe_open(path, "numpy") as file:
            texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in expected.items()}
            assert file.metadata() == texts


@pytest.mark.filterwarnings("ignore:the attribute", "ignore:variable 'v' has multiple")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "attrs",
    [
        {"_FillValue": NAN},
        {"_FillValue": -INF},
        {"missing_value": NAN},
        {"missing_value": NAN, "_FillValue": -9.0},
        {"missing_value": [NAN, -9.0]},
        {"missing_value": -INF},
        {"missing_value": -INF, "_FillValue": NAN},
        {"valid_range": [-INF, 5.0], "actual_range": [NAN, NAN]},
        {"valid_min": NAN},
    ],
    ids=str,
)
def test_missing_data_stays_missing_without_bare_nan(tmp_path, attrs, zarr_format):
    values, path = np.array([0, 1, NAN, -9, -INF]), tmp_path / "a.zarr"
    source = write_netcdf(tmp_path / "a.nc", {"v": (("x",), values, attrs)}, attrs={"n": NAN})
    dr.store(dr.open_group(source), path, zarr_format=zarr_format)
    assert_strict_json(path)
    with xr.open_dataset(source) as expected:
        copied = xr.open_dataset(path, engine="zarr")
        xr.testing.assert_equal(copied, expected)
    assert copied.v.attrs.get("valid_max") == (5 if "valid_range" in attrs else None)
    assert not {"valid_range", "valid_min"} & copied.v.attrs.keys()
    copied.to_netcdf(tmp_path / "back.nc", engine="netcdf4")
    spec = {"driver": "zarr3" if zarr_format == 3 else "zarr", "kvstore": f"file://{path}/v"}
    assert_same(tensorstore.open(spec).result().read().result(), values)


@pytest.mark.filterwarnings("ignore:the attribute")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_a_store_with_bare_nan_opens_and_is_copied_without(tmp_path, dtype, zarr_format):
    data, attrs = arange(3, dtype=dtype), {"_FillValue": NAN, "a": INF}
    zarr.create_array(tmp_path / "a.zarr", data=data, attributes=attrs, zarr_format=zarr_format)
    assert open_contents(tmp_path / "a.zarr").arrays[""].metadata.attrs["a"] == INF
    dr.store(dr.open(tmp_path / "a.zarr"), tmp_path / "b.zarr")
    assert_strict_json(tmp_path / "b.zarr")
    assert_same(zarr.open_array(tmp_path / "b.zarr")[...], data)


def test_an_attribute_that_is_not_utf8_is_read_with_its_bytes(tmp_path):
    zarr.create_array(tmp_path, data=arange(3), zarr_format=2)
    (tmp_path / ".zattrs").write_bytes(b'{"city": "Z\xfcrich"}')
    assert open_contents(tmp_path).arrays[""].metadata.attrs == {"city": LATIN}


@pytest.mark.parametrize("name", ["a.zarr", "a.safetensors"])
def test_a_name_that_is_not_utf8_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="rich' is not UTF-8"):
        dr.store({LATIN: arange(3)}, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_text_that_is_not_utf8_is_never_replaced(tmp_path):
    path = tmp_path / "a.zarr"
    with pytest.raises(ValueError, match=r"a\.zarr holds text that is not UTF-8"):
        write(path, np.array(["a", LATIN]), metadata=Metadata(encoding={"text": True}))
    with pytest.raises(ValueError, match=r"field names .* not UTF-8"):
        make_writer(path, np.zeros(2, [(LATIN, "i4")]))
    with pytest.warns(UserWarning, match=r"dimension names .* not UTF-8"):
        write(path, arange(3), metadata=Metadata(dims=(LATIN,)))
    assert_strict_json(path)
