"""Decide what a rerun may trust of an earlier run: its journal, its markers and its files."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

from draster._expr import tree
from draster._expr.nodes import Expr
from draster._io.flushing import flush_tree
from draster._io.folder import Folder
from draster._io.publishing.staging import Staging
from draster._storage.raw import intact
from draster._storage.sink import Writer
from draster._storage.source import digest
from draster.scheduling.planning.passes import Pass
from draster.scheduling.running.journal import Journal, Markers, Slab
from draster.scheduling.running.sources import SourceState


def job_digest(writer: Writer, names: Sequence[str], exprs: Sequence[Expr]) -> str:
    """Return what tells a job from any that would write other bytes from the same sources."""
    layout = json.dumps(writer.signature(), sort_keys=True)
    return digest(layout, list(names), tree.fingerprints(exprs))


def check_same_job(earlier: Journal, job: str, state: SourceState, target: str) -> None:
    """Raise `FileExistsError` unless a journal is of this job, on these sources."""
    if earlier.job != job:
        change = "the job has changed: it rearranges differently, or has other options"
    elif not state.matches(earlier.sources):
        change = "its sources have changed since"
        if earlier.host is None and state.has_own_dask_arrays():  # 0.1 recorded no host
            change += (
                ", or draster 0.1 began it. That release cut and named its dask arrays otherwise, "
                "so only it can finish such a job"
            )
    else:
        return
    raise FileExistsError(f"{target} was left unfinished, and {change}")


def only_publishing_remains(
    earlier: Journal, staging: Staging, writer: Writer, passes: Sequence[Pass]
) -> bool:
    """Tell whether an earlier run wrote and sealed the whole target, and began to publish it."""
    if not writer.entries:  # it was changed in place, where others may have written since
        return False
    sealed = earlier.sealed
    if not sealed and staging.work.remote and writer.is_sealed():
        # In an object store, sealing publishes, and a kill may come before the journal's word.
        done = Markers(staging.work).done()
        sealed = all(len(done.get(n, ())) == pass_.grid.size for n, pass_ in enumerate(passes))
    # Until then, what was sealed may lose files, so it is checked and sealed again.
    return sealed and staging.publishing_began(writer.entries)


def start_journal(
    journal: Journal, staging: Staging, scratch: Folder, changed: Sequence[str], *, cluster: bool
) -> None:
    """Flush or forget what an earlier run left unflushed, and record how this one will flush.

    `changed` lists the paths outside the work folder that the earlier run may have written.
    """
    work, markers = staging.work, Markers(staging.work)
    # Only this process's page cache is sure to live as long as the job, and be ours to flush.
    postpones = not work.remote and not (work.sync and cluster)
    if journal.cache_is_lost():
        markers.keep_only(journal.flushed or {})
    elif work.sync and journal.unsynced_since_boot:
        paths = [*(part.folder.location for part in staging.parts), markers.folder.location]
        if not postpones and not scratch.remote:
            paths.append(scratch.location)
        if journal.flushed is None:
            paths += changed
        try:
            for path in paths:
                flush_tree(path)
        except OSError:
            markers.keep_only(journal.flushed or {})
            journal.sealed = False
            journal.save(work)
            raise
    if postpones or not scratch.sync:
        journal.rely_on_cache(sync=postpones and work.sync)
    else:
        journal.unsynced_since_boot = journal.flushed = journal.host = None
    journal.save(work)


def still_done(
    passes: Sequence[Pass], markers: Markers, *, verify: bool, keep_scratch: bool
) -> dict[int, set[int]]:
    """Return the finished slabs, less those whose files are needed and are gone or cut short."""
    done = markers.done()
    if not keep_scratch:
        done = {n: slabs for n, slabs in done.items() if not passes[n].intermediate}
    needless: dict[int, set[int]] = {}
    for number in reversed(range(len(passes) if done else 0)):
        pass_ = passes[number]
        later = range(number + 1, number + pass_.reader + 1)  # any of these may read it
        read = all(n in needless or len(done.get(n, ())) == passes[n].grid.size for n in later)
        if pass_.intermediate and read and not verify:
            needless[number] = set(range(pass_.grid.size))  # a restart takes its markers
        elif number in done and (lost := lost_slabs(pass_, number, done[number], markers)):
            done[number].difference_update(slab for _, slab in lost)
            markers.forget(lost)
    markers.keep_only(done)
    return markers.done() | needless


def lost_slabs(pass_: Pass, number: int, slabs: Collection[int], markers: Markers) -> list[Slab]:
    """Return those of a pass's finished slabs whose files are not as they were written."""
    return [(number, slab) for slab in pass_.sink.lost(pass_.grid, markers.sizes(number, slabs))]


def check_nothing_lost(passes: Sequence[Pass], markers: Markers, folder: Folder) -> None:
    """Raise `OSError` if the target lacks files. A job can outlast a purge of old files."""
    whole = intact([pass_.sink for pass_ in passes])
    lost = [
        slab
        for number, pass_ in enumerate(passes)
        if not pass_.intermediate and pass_.sink not in whole
        for slab in lost_slabs(pass_, number, range(pass_.grid.size), markers)
    ]
    if lost:
        markers.forget(lost)
        raise OSError(
            f"files in {folder.location} were deleted or cut short while the job ran; "
            "nothing was published"
        )
