"""Change the metadata of several arrays together, for which Zarr has no single step.

The new files are logged first, so that the next job can finish what a killed one began.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

from draster._formats.zarr.enclosing import consolidated
from draster._formats.zarr.nodes import Node, read_node
from draster._io.folder import Folder, Span, checked_key
from draster._io.local import Pending
from draster._io.ranges import MAX_IN_FLIGHT
from draster._storage.source import digest

_LOG = "commit.json"

Batches = Sequence[Mapping[str, bytes]]  # files by key; each batch is written before the next


def commit(
    top: Folder, jobs: Folder, batches: Batches, nodes: Mapping[str, Node], pending: Pending
) -> None:
    """Write the files, and restate `nodes` in consolidated metadata. Paths count from `top`.

    The chunks that are `pending` reach the disk first, together with the log.
    """
    finish_commit(top, jobs)
    keys = [key for batch in batches for key in batch]
    listings = consolidated(top, nodes)
    if logged := len(keys) > 1 or (bool(keys) and list(nodes) != [""]):
        log = {
            "before": dict(zip(keys, _digests(top, keys), strict=True)),
            "batches": [{k: base64.b64encode(v).decode() for k, v in b.items()} for b in batches],
            "paths": list(nodes),
            "listings": {key: digest(data) for key, data in listings.items()},
        }
        pending.holding(jobs).write(_LOG, [json.dumps(log).encode()])
        pending.new_folders.add(jobs.location)
    for batch in [*batches[:-1], {**batches[-1], **listings}]:
        pending.next_step()
        _write(pending.holding(top), [batch])
    pending.place()
    if logged:
        jobs.delete([_LOG])


def parsed(text: bytes | None) -> Any:
    """Return a job's record, or an empty one if a power cut has spoilt it before its flush."""
    try:
        return json.loads(text or b"")
    except ValueError:
        return {}


def is_committing(jobs: Folder) -> bool:
    return jobs.stat(_LOG) is not None


def finish_commit(top: Folder, jobs: Folder) -> None:
    """Finish a logged change if it had begun, unless another program has written there since."""
    if (text := jobs.read(_LOG)) is None:
        return
    if log := parsed(text):
        batches = [
            {checked_key(key): base64.b64decode(data) for key, data in batch.items()}
            for batch in log["batches"]
        ]
        after = {key: digest(data) for batch in batches for key, data in batch.items()}
        now = dict(zip(after, _digests(top, list(after)), strict=True))
        ours = all(now[key] in (log["before"][key], after[key]) for key in now)
        # Consolidated metadata may have been the first to change. If nothing has, the chunks may
        # not have reached the disk.
        listed = set(_digests(top, list(log["listings"]))) & set(log["listings"].values())
        if ours and (now != log["before"] or listed):
            _write(top, batches)
        _write(top, [_outdated(top, log["paths"])])
    jobs.delete([_LOG])


def _outdated(top: Folder, paths: Sequence[str]) -> dict[str, bytes]:
    nodes = {path: read_node(top.child(path)) for path in paths}
    return consolidated(top, {path: node for path, node in nodes.items() if node})


def _digests(top: Folder, keys: Sequence[str]) -> list[str]:
    return list(map(digest, top.read_many(map(Span, keys), MAX_IN_FLIGHT)))


def _write(top: Folder, batches: Batches) -> None:
    for batch in filter(None, batches):
        top.write_many(((key, [data]) for key, data in batch.items()), MAX_IN_FLIGHT)
