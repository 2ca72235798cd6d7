"""Libraries that come with an extra."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra has what it lacks."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'{purpose} needs {error.name}: pip install "draster[{extra}]"', name=error.name
        ) from error
