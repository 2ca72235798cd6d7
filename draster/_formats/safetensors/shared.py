"""Find the shards that belong to more than one checkpoint in a folder."""

from __future__ import annotations

import contextlib
import glob
import json
from pathlib import Path


def shards_of_others(folder: str, index: str) -> set[str]:
    """Return the names of the files that any index in `folder` lists, other than `index`."""
    found: set[str] = set()
    for name in set(glob.glob("*.index.json", root_dir=folder)) - {index}:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            found.update(json.loads(Path(folder, name).read_bytes())["weight_map"].values())
    return found
