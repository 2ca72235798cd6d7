"""Small files as other tools write them, and the command line as a user runs it."""

import netCDF4
import numpy as np
import zarr
from click.testing import CliRunner


def draster(*arguments, fails=False):
    from draster._cli import commands

    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code != 0) == fails, result.output
    return result.stderr if fails else result.stdout


def write_netcdf(path, variables, *, format="NETCDF4", unlimited="time", attrs=None, **options):
    """`variables` maps names to `(dims, stored values)` or `(dims, stored values, attrs)`."""
    with netCDF4.Dataset(path, "w", format=format) as dataset:
        dataset.setncatts(attrs or {})
        for name, (dims, values, *rest) in variables.items():
            values, own = np.asarray(values), dict(*rest)
            for dim, length in zip(dims, values.shape, strict=True):
                if dim not in dataset.dimensions:
                    dataset.createDimension(dim, None if dim == unlimited else length)
            text = values.dtype.kind == "U"
            variable = dataset.createVariable(
                name,
                str if text else values.dtype,
                dims,
                fill_value=own.pop("_FillValue", None),
                **({} if text else options),
            )
            variable.set_auto_maskandscale(False)
            variable.setncatts(own)
            variable[...] = values.astype(object) if text else values
    return path


def month(first_day=0, days=3, **changes):
    """The variables of a small climate file. A change of None leaves that variable out."""
    time = np.arange(first_day, first_day + days)
    variables = {
        "time": (("time",), time.astype("f8"), {"units": "days since 2000-01-01"}),
        "lat": (("lat",), [10.0, 20.0], {"units": "degrees_north"}),
        "lon": (("lon",), [0.0, 1.0, 2.0, 3.0]),
        "land": (("lat", "lon"), np.arange(8, dtype="i1").reshape(2, 4)),
        "t": (
            ("time", "lat", "lon"),
            (8 * time[:, None, None] + np.arange(8).reshape(2, 4)).astype("f4"),
            {"units": "K"},
        ),
    }
    return {name: value for name, value in (variables | changes).items() if value is not None}


def write_n5(path, values, **attrs):
    """N5 lists its axes from the fastest to the slowest."""
    import tensorstore

    metadata = {"blockSize": [64] * values.ndim, "compression": {"type": "gzip"}, **attrs}
    spec = {"driver": "n5", "kvstore": f"file://{path}/", "metadata": metadata}
    options = {"dtype": values.dtype, "shape": values.T.shape, "delete_existing": True}
    tensorstore.open(spec, create=True, **options).result().write(values.T).result()


def write_zipped_zarr(path, x):
    with zarr.storage.ZipStore(path, mode="w") as store:
        zarr.create_array(store, data=x, chunks=(2, 64, 64))
