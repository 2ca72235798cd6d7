"""draster, except that the arrays it makes are stored in tiny chunks: see docs/array-api.md."""

import functools

import dask

import draster
from draster import *  # noqa: F403
from draster._api import values
from tests.array_api.tiny_chunks import stored

__version__ = draster.__version__


def _storing(function):
    @functools.wraps(function)
    def make(*args, **kwargs):
        made = function(*args, **kwargs)
        given = args and isinstance(args[0], draster.Array)
        return stored(made) if values.in_memory(made._expr) and not given else made

    return make


dask.config.set(scheduler="synchronous")
for _name in ("arange", "asarray", "empty", "eye", "full", "linspace", "ones", "zeros"):
    globals()[_name] = _storing(getattr(draster, _name))
