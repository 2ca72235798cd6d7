"""HDF5 and NetCDF 4, through h5py. The other modules import h5py, so they load on first use."""

from dataclasses import replace
from functools import partial

from draster._formats.protocol import Format, lazy, starts_with
from draster._io.folder import Folder, Span

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def _follows_long_user_block(folder: Folder, name: str, head: bytes) -> bool:
    """Look for the signature at each power of two beyond the `head`."""
    size_bytes = folder.require(name).size_bytes if len(head) > 4096 else 0
    offsets = (2**power for power in range(13, (size_bytes - 1).bit_length()))
    return _SIGNATURE in folder.read_many(Span(name, at, at + len(_SIGNATURE)) for at in offsets)


_create = lazy("hdf5.writer:Hdf5Writer", "hdf5", "HDF5")
FORMAT = Format(
    "HDF5",
    (".h5", ".hdf5"),
    starts_with(rb"(|.{512}|.{1024}|.{2048}|.{4096})" + _SIGNATURE),
    lazy("hdf5.contents:open_hdf5", "hdf5", "HDF5"),
    _create,
    options=("chunks", "compressor", "checksum"),
    family="NetCDF",  # a NetCDF 4 file with no suffix starts like any HDF5 file
)
NETCDF4 = replace(
    FORMAT, name="NetCDF", suffixes=(".nc", ".nc4"), create=partial(_create, netcdf=True)
)
# This takes more reads, so it is tried after the other formats.
AFTER_LONG_USER_BLOCK = replace(FORMAT, recognises=_follows_long_user_block, create=None)
