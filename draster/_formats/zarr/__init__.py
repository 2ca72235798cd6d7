"""Zarr 2 and 3. Chunks are read, coded and written in the calling thread, so memory is bounded."""

MARKERS = ("zarr.json", ".zarray", ".zgroup")  # any one makes a folder an array or a group
METADATA_NAMES = (*MARKERS, ".zattrs", ".zmetadata")
