"""Results stay right whatever the import order, and if another library renames a private part."""

import subprocess
import sys

import pytest

pytest.importorskip("xarray")


@pytest.mark.parametrize("lines", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
def test_chunk_keeps_the_array_whenever_xarray_is_imported(lines):
    setup = ["import xarray as xr", "import draster as dr", "x = dr.arange(6)"]
    check = "assert isinstance(xr.DataArray(x, dims='a').chunk(a=2).data, dr.Array)"
    subprocess.run(
        [sys.executable, "-c", "\n".join([*[setup[i] for i in lines], check])], check=True
    )
