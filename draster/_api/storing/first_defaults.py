"""The layout that release 0.1 chose by default, with which its unfinished jobs are finished."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from draster._api.storing.chunking import array_specs
from draster._expr.nodes import Expr
from draster._io.folder import Folder
from draster._storage import chains
from draster._storage.codecs import Codecs
from draster._storage.metadata import Metadata
from draster._storage.sink import ArraySpec, Writer
from draster.scheduling.running.journal import Journal, Markers
from draster.scheduling.running.resume import job_digest


def unfinished_writer(
    work: Folder,
    exprs: Mapping[str, Expr],
    specs: Mapping[str, ArraySpec],
    chunk_options: tuple[Any, Any, int | None],
    make_writer: Callable[[Mapping[str, ArraySpec]], Writer],
) -> Writer | None:
    """Return the writer with those defaults, if the journal in `work` was made with it."""
    try:
        journal = Journal.load(work)
        if journal is None or not (journal.sealed or Markers(work).done()):
            return None
        exprs = {name: _as_it_was(expr) for name, expr in exprs.items()}
        old = array_specs(exprs, *chunk_options, first_defaults=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they have been given for the present layout
            writer = make_writer({name: _with_codecs(old[name], specs[name]) for name in specs})
    except (OSError, ValueError):  # the job reports these when it runs
        return None
    return writer if job_digest(writer, list(exprs), list(exprs.values())) == journal.job else None


def _as_it_was(expr: Expr) -> Expr:
    """Leave out what that release did not take from an xarray variable's encoding."""
    return expr.with_metadata(expr.metadata.encoding.get("before_encoding", expr.metadata))


def _with_codecs(old: ArraySpec, spec: ArraySpec) -> ArraySpec:
    """Carry over the compressor alone. Options that the release lacked give another layout."""
    metadata = dataclasses.replace(
        old.metadata,
        compressor=_compressor_alone(old.metadata),
        encoding={**old.metadata.encoding, "first_defaults": True},
    )
    return dataclasses.replace(
        old, metadata=metadata, compressor=spec.compressor, checksum=spec.checksum
    )


def _compressor_alone(metadata: Metadata) -> Codecs | None:
    if metadata.compressor is None:
        return None
    config = chains.compressor_in(metadata.compressor.configs)
    if metadata.zarr_format or (config and config["id"] in ("zlib", "gzip")):
        return Codecs((config,) if config else ())
    return Codecs(({"id": config["id"]},)) if config and config["id"] in ("zstd", "blosc") else None
