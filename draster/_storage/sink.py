"""The writing side of every format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from draster._io.folder import Folder, Parts
from draster._regions.box import Box, Grid, Shape
from draster._storage.metadata import Metadata
from draster._storage.source import Source, Traffic

if TYPE_CHECKING:
    from draster._storage.chains import Chain, Compressor
    from draster._storage.codecs import Codecs

LONE_NAME = "data"  # of an array that has no name, in a format that needs one


class ChunkEncoding(NamedTuple):
    """How a sink stores a chunk."""

    chunks: Shape
    dtype: np.dtype[Any]
    codecs: Codecs
    unstored: bytes | None  # the item that readers take a chunk to hold if it is left out


class PackedChunks(NamedTuple):
    """Encoded chunks that lie end to end."""

    lengths: np.ndarray
    data: memoryview


class Sink(ABC):
    """An array that is written box by box, from several threads and processes at once.

    Its pickle holds paths and no data. Writing a box again, even while the first write is still
    under way, leaves the same result.
    """

    shape: Shape
    dtype: np.dtype[Any]
    unit: Shape  # boxes are whole multiples of this, or end at the array's edge
    encoding: ChunkEncoding | None = None  # set if it can `write_chunks`
    packs: bool = False  # whether it can `write_packed`
    remote: bool = False
    copies: float = 1  # of a slab that a task holds: more if it makes lower resolutions too
    takes_full_size: bool = True  # False where the space it will take cannot be known

    @abstractmethod
    def write(self, box: Box, data: np.ndarray) -> int | None:
        """Store the C-contiguous `data`. If its folder syncs, it is on disk on return.

        Returns a number, such as the bytes stored, if `lost` needs one to check the files by.
        """

    def write_chunks(self, box: Box, chunks: Callable[[Box], Iterator[tuple[Any, Any]]]) -> int:
        """Do as `write`, given each chunk of a box by position: as encoded bytes, or as values.

        Neighbours in a file may come together: their positions in rows, with `PackedChunks`.
        """
        raise TypeError(f"{type(self).__name__} takes no encoded chunks")

    def write_packed(self, box: Box, pack: Callable[[Iterator[Box]], Parts]) -> None:
        """Do as `write`, given a function that puts parts of the box's values end to end."""
        raise TypeError(f"{type(self).__name__} takes no packed parts")

    def view(self, box: Box) -> Any:
        """Return the memory that holds a box, if it can be filled in place of a `write`."""
        return None

    def lost(self, slabs: Grid, written: Mapping[int, int | None]) -> set[int]:
        """Return those of the `written` slabs whose files are gone, cut short or overwritten.

        Each slab's number comes with what `write` returned, or None if that is not known.
        """
        return set(written)

    def overhead_bytes(self, box_bytes: int) -> int:
        """The most memory that `write` uses besides `data`, for a box of up to `box_bytes`."""
        return box_bytes

    def traffic(self, box: Box) -> Traffic:
        """Estimate what `write(box)` costs, without any I/O."""
        return Traffic(box.size * self.dtype.itemsize, 1)


@dataclass(frozen=True)
class ArraySpec:
    """An array to be written."""

    shape: Shape
    dtype: np.dtype[Any]
    metadata: Metadata  # carried over from the sources
    chunks: Shape  # asked for, or else chosen for the result
    shards: Shape | None
    # What the user has asked for. None leaves it as in `metadata.compressor`.
    compressor: Compressor | None = None
    checksum: bool | None = None
    same_chunks: bool = False  # its sources hold the same values in chunks of the same shape


class Encoding(NamedTuple):
    """How a writer stores an array. `chunks` is None if it is contiguous."""

    chunks: Shape | None
    shards: Shape | None
    codecs: Chain


@dataclass(frozen=True)
class WriteRequest:
    """A new target: `name` inside `folder`. `arrays` and `group_attrs` are named as in Contents."""

    folder: Folder
    name: str
    arrays: Mapping[str, ArraySpec]
    group_attrs: Mapping[str, Mapping[str, Any]]
    # The options that the user gave.
    chunks_given: bool = False
    shards_given: bool = False
    zarr_format: int | None = None
    shard_files: int | str | None = None  # a checkpoint's number of files, or the size of each


def made_of(dtype: np.dtype[Any], kinds: str) -> bool:
    """Return whether the dtype, or each field of a record, is one of NumPy's own of these kinds."""
    if dtype.names is not None:
        return all(made_of(dtype[name].base, kinds) for name in dtype.names)
    return dtype.kind in kinds and dtype.isbuiltin != 2  # 2 is a type from another package


class Writer(ABC):
    """Writes a whole target in one format. Making one checks the request and touches nothing.

    `create` and `seal` may run again after a crash at any point.
    """

    sinks: Mapping[str, Sink]
    # The files or folders that make up the target, inside `folder`, in the order to publish them.
    entries: tuple[str, ...]

    @abstractmethod
    def signature(self) -> Any:
        """Return JSON data that differs whenever the sinks would write different bytes."""

    def encodings(self) -> Mapping[str, Encoding]:
        """Return how each array is stored, if the format has a choice."""
        return {}

    def create(self) -> None:  # noqa: B027
        """Make the files that the sinks need, keeping what an earlier run wrote in them."""

    def hold_writes(self) -> None:  # noqa: B027
        """Learn that the sinks run in this process, and that nothing reads them before `seal`."""

    @abstractmethod
    def written(self) -> Mapping[str, Source]:
        """Return what the sinks have written, so that it can be verified before `seal`."""

    def seal(self) -> None:  # noqa: B027
        """Write the headers or metadata that let readers open the target."""

    def is_sealed(self) -> bool:
        """Return whether `seal` has finished. Only a target in an object store is asked."""
        return False
