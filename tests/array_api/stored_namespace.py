"""draster, except that the arrays it makes are stored in tiny chunks: see docs/array-api.md."""

import functools

import dask

import draster
from draster import *  # noqa: F403
from draster._api import delegation
from draster._api.conversion import values
from tests.array_api.tiny_chunks import stored

__version__ = draster.__version__


def _storing(function):
    @functools.wraps(function)
    def make(*args, **kwargs):
        made = function(*args, **kwargs)
        given = args and isinstance(args[0], draster.Array)
        return stored(made) if values.in_memory(made._expr) and not given else made

    return make


def _to_tiny_dask(expr, chunks="auto", device=None, to_dask=values.to_dask):
    """Left to choose, `to_dask` would make one chunk of so small an array."""
    if chunks == "auto":
        chunks = [chunks] * expr.ndim
    pairs = zip(chunks, draster.Array(expr).chunks, strict=True)
    return to_dask(expr, tuple(own if given == "auto" else given for given, own in pairs), device)


def _computed_once(result):
    """The suite reads a result one element at a time, which would run dask's graph for each."""
    return stored(result.compute() if hasattr(result, "compute") else result)._expr


delegation._result_expr = _computed_once
values.to_dask = _to_tiny_dask
dask.config.set(scheduler="synchronous")
for _name in ("arange", "asarray", "empty", "eye", "full", "linspace", "ones", "zeros"):
    globals()[_name] = _storing(getattr(draster, _name))
