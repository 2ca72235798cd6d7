"""What the rest of draster knows of a file format."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from draster._extras import require
from draster._io.folder import Folder
from draster._io.publishing.staging import FindShards, FolderRules
from draster._storage.raw import check_byte_writes
from draster._storage.sink import Writer, WriteRequest
from draster._storage.source import Contents


@dataclass(frozen=True)
class Format:
    """Only a format's own modules may test for its name, suffixes or marker files."""

    name: str
    suffixes: tuple[str, ...]  # in lower case
    recognises: Callable[[Folder, str, bytes], bool]  # given a name there, and its first bytes
    # Takes a `StoredFile`. A format of folders takes a `Folder`, and returns None for another's.
    open: Callable[[Any], Contents | None]
    create: Callable[[WriteRequest], Writer] | None = None  # touches nothing; None if read-only

    options: tuple[str, ...] = ()  # those of `store` that it takes
    one_array: bool = False  # it cannot hold a group
    needs_names: bool = True  # False if it can hold an array outside any group
    typed_attrs: bool = True  # its attributes have dtypes, which JSON's do not
    utf8_only: bool = False  # its variable-length strings cannot hold other bytes
    holds_levels: bool = False  # it can hold an image at several resolutions
    only_images: bool = False  # whatever is stored in it becomes an image
    family: str | None = None  # the name of another format whose files may be joined with its own
    precedence: int = 0  # a folder of sources stands for its files with the lowest of these
    folder_rules: FolderRules | None = None  # set if it is a folder and not a file
    find_shards: FindShards | None = None  # set if it is an index of other files
    # Opens a `Folder` for appends, regions and new members, as an `in_place.ExistingStore`.
    open_existing: Callable[[Folder], Any] | None = None

    def writer(self, request: WriteRequest) -> Writer:
        """Return the writer of a new target. Raise `ValueError` if the format cannot hold it."""
        assert self.create, f"{self.name} is read-only"
        if self.one_array and not self.holds_levels and len(request.arrays) != 1:
            raise ValueError(
                f"a {self.name} file holds one array, not {len(request.arrays)}: "
                "pick one, or store them as .zarr"
            )
        if not self.folder_rules:
            check_byte_writes(request.folder, request.name)
        specs = request.arrays.values()
        given = {
            "chunks": request.chunks_given,
            "shards": request.shards_given,
            "compressor": any(spec.compressor and spec.compressor.configs for spec in specs),
            "checksum": any(spec.checksum for spec in specs),
            "zarr_format": request.zarr_format is not None,
        }
        if lacking := [option for option in given if given[option] and option not in self.options]:
            raise ValueError(
                f"{request.name} is in the {self.name} format, which has no {lacking[0]}; "
                "leave that option out, or use .zarr"
            )
        return self.create(request)


def starts_with(pattern: bytes) -> Callable[[Folder, str, bytes], bool]:
    """Return a `recognises` that matches a regular expression against a file's first bytes."""
    return lambda folder, name, head: re.match(pattern, head, re.DOTALL) is not None


def lazy(path: str, extra: str = "", purpose: str = "") -> Callable[..., Any]:
    """Return the function at "module:name" in this package, to be imported when it is called."""
    module, _, name = f"{__package__}.{path}".partition(":")

    def call(*args: Any, **options: Any) -> Any:
        loaded = require(module, extra, purpose) if extra else importlib.import_module(module)
        return getattr(loaded, name)(*args, **options)

    return call
