"""Zarr 2 and 3. Chunks are read, coded and written in the calling thread, so memory is bounded."""

from draster._formats.protocol import Format, lazy
from draster._io.publishing.staging import FolderRules

MARKERS = ("zarr.json", ".zarray", ".zgroup")  # any one makes a folder an array or a group
METADATA_NAMES = (*MARKERS, ".zattrs", ".zmetadata")
_OPENERS = (*MARKERS, ".zmetadata")
_is_zipped = lazy("zarr.zipped:recognises")


def _rank(key: str) -> int:
    """Order chunks and attributes first, then the members' metadata, and the root's last."""
    if key in _OPENERS:
        return 3 if key in MARKERS else 2
    name = key.rpartition("/")[2]
    return int(name in METADATA_NAMES and name != ".zattrs")


FORMAT = Format(
    "Zarr",
    (".zarr",),
    lambda folder, name, head: any(map(folder.child(name).stat, MARKERS)),
    lazy("zarr.reader:open_zarr"),
    lazy("ome.writer:OmeWriter"),
    options=("chunks", "shards", "compressor", "checksum", "zarr_format"),
    needs_names=False,
    typed_attrs=False,
    utf8_only=True,
    holds_levels=True,
    folder_rules=FolderRules(MARKERS, _OPENERS, _rank, lazy("zarr.stray:why_not_replaceable")),
    open_existing=lazy("zarr.region:Changeable"),
)
ZIPPED = Format(
    "zipped Zarr",
    (".zarr.zip",),
    lambda folder, name, head: head.startswith(b"PK") and _is_zipped(folder, name, head),
    lazy("zarr.zipped:open_zipped"),
    family="Zarr",
)
