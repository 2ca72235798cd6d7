"""Find the module that lowers draster's functions to an array's own framework."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from draster._api.conversion.tracking import constant

_ARRAY_TYPES = [
    ("torch", "Tensor", "torch_ops"),
    ("jax", "Array", "jax_ops"),
    ("jax.core", "Tracer", "jax_ops"),
]


def framework_of(array: Any) -> Any:
    """Return `torch_ops` or `jax_ops`, or None for any other kind of array."""
    name = module_for(type(array))
    return sys.modules[name] if name else None


@constant
def module_for(kind: type) -> str:
    """Import the module for arrays of this type and return its name, or "" if there is none."""
    return _module_for(kind)


@functools.lru_cache(maxsize=256)
def _module_for(kind: type) -> str:
    for library, name, module in _ARRAY_TYPES:
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return importlib.import_module(f"{__package__}.{module}").__name__
    return ""
