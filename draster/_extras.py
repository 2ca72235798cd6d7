"""Libraries that may be absent, or slow to import."""

from __future__ import annotations

import importlib
import sys
from typing import Any


def is_instance(obj: Any, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: an object of a class implies that its module is loaded."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra has what it lacks."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'{purpose} needs {error.name}: pip install "draster[{extra}]"', name=error.name
        ) from error
