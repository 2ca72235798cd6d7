"""The reading side of every format."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from draster._io.folder import Traffic
from draster._kernels import Device
from draster._regions.box import Box, Grid, Shape
from draster._storage.metadata import Metadata


def digest(*facts: object) -> str:
    """Return a fingerprint of values whose `repr` is the same in every process."""
    return digest_of_repr(repr(facts))


def digest_of_repr(text: str) -> str:
    """Do as `digest`, given the `repr` of the tuple of its values."""
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


class StaleSourceError(OSError):
    """What was read from a header no longer describes the file."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.location = location

    def __str__(self) -> str:
        return f"{self.location} has changed since it was opened; open it again"


class Source(ABC):
    """An array that can be read box by box, from several threads at once.

    A source pickles small, holding paths and not handles, and keeps no file open between reads.
    """

    label: str  # names it in messages; never holds a secret
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape  # the stored unit, at least 1 on each axis; the whole array if it has none
    metadata: Metadata = Metadata()

    # Set if the user's array is the stored one transposed by these axes, as in Fortran order.
    # `metadata` describes the user's array; everything else describes the stored one.
    axes: Shape | None = None
    # A worker reads a "stored" source itself, and is handed the values of the others.
    kind: Literal["stored", "memory", "dask"] = "stored"
    device: Device = "cpu"  # where the values are; storage counts as the host
    ranged: bool = False  # part of a chunk can be read without the rest
    fills_in_place: bool = False  # a slab that is one chunk is read with no block buffer
    compressed: bool = False
    remote: bool = False
    locations: tuple[str, ...] = ()  # absolute paths or URLs, which no target may touch
    opened_as: str | None = None  # its name in its file, if that was opened by its header
    members: tuple[Source, ...] = ()  # the sources that it joins, if it is made of several
    # Those that it is computed from, without conversions: each after its own `inputs`.
    inputs: tuple[Source, ...] = ()
    # Opens another array of the same group by name, where an array can be opened without its group.
    open_sibling: Callable[[str], Source | None] | None = None

    @abstractmethod
    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill the C-contiguous `out` with a non-empty `box`. Errors name the file."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest that changes when the stored values do.

        Raises if they cannot be reached, or are no longer laid out as when they were opened.
        """

    def first_fingerprint(self) -> str | None:
        """Return what release 0.1 took as the `fingerprint`, if that was something else."""
        return None

    def fingerprint_given(self, known: dict[Source, str]) -> str:
        """Do as `fingerprint`, knowing those of its `inputs`."""
        return self.fingerprint()

    def check_current(self) -> None:  # noqa: B027
        """Raise, without listing or hashing, if it is no longer laid out as when it was opened."""

    def reached(self) -> tuple[str, ...]:
        """Return the files that another library reads for this source, as far as can be seen."""
        return ()

    def layout_token(self) -> object:
        """Return what the header says of where values lie: offsets, order and chunk index.

        A changed file is still read if opening it again gives an equal token, other than None.
        """
        return None

    def reference(self) -> Source:
        """The same values, read by the format's own library if it is installed, for `verify`."""
        return self

    def probe(self) -> None:
        """Raise, quickly, if this process cannot reach the source."""
        self.check_current()

    def overhead_bytes(self, box_bytes: int) -> int:
        """Return the most memory that `read` uses besides `out`, for a box of up to `box_bytes`."""
        return 2 * math.prod(self.chunks) * self.dtype.itemsize

    def traffic(self, box: Box) -> Traffic:
        """Estimate what `read(box)` costs, without I/O: the planner asks thousands of times."""
        count = self.parts(box)
        return Traffic(count * math.prod(self.chunks) * self.dtype.itemsize, count)

    def parts(self, box: Box) -> int:
        """Count the chunks or files `read(box)` visits."""
        return math.prod(map(len, Grid(self.shape, self.chunks).spans(box)))

    def runs(self, box: Box) -> list[tuple[str, int, Box]] | None:
        """Return the path, offset and box of each part of `box`, if each is one local run."""
        return None

    def reshaped(self, shape: Shape) -> Source | None:
        """Return the same bytes under another shape, if they lie in one row-major run."""
        return None


@dataclass(frozen=True)
class Contents:
    """What one file or store holds. A lone array has the name ""; nested names hold "/"."""

    format: str  # for display only
    arrays: Mapping[str, Source]
    # The attributes of each group by its path; the root's path is "".
    group_attrs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # For each array that cannot be read, why not. It is not in `arrays`.
    unreadable: Mapping[str, str] = field(default_factory=dict)
    # Other files that this one refers to, beyond the arrays' `locations`. No target may touch them.
    linked: tuple[str, ...] = ()
    encoding: Mapping[str, Any] = field(default_factory=dict)  # added to each array's own
    spans_files: bool = False  # opening any one of the files that its arrays lie in opens them all
    may_be_shard: bool = False  # other files may hold the other arrays of the same data set
    # The array that holds each image's full resolution, by the image's path. "" is the main one.
    images: Mapping[str, str] = field(default_factory=dict)
    lazy: bool = False  # its arrays are opened on first use, and lie inside its own folder
