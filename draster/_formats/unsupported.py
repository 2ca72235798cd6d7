"""Name the formats that draster knows of and does not read."""

from __future__ import annotations

import re

from draster._io.folder import Folder

_UNPACK = "unpack it first"
_WRAP = "open it with {}, and pass the array to draster.asarray"
_XARRAY = "open it with xarray, and pass the Dataset to draster.store"
# How each starts, its name, and the way out.
_FILES = [
    (rb"\x1f\x8b\x08", "compressed with gzip", _UNPACK),
    (rb"BZh[1-9]1AY", "compressed with bzip2", _UNPACK),
    (rb"\xfd7zXZ\x00", "compressed with xz", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb'\s*\{.*"(refs|(.*/)?\.z(group|array|attrs))"\s*:', "a kerchunk reference file", _XARRAY),
    (rb"\x0e\x03\x13\x01", "an HDF4 file", "convert it with h4toh5, or " + _XARRAY),
    (rb"[\x00-\x7f]{0,128}?BUFR...[\x02-\x04]", "a BUFR file", "it holds reports, not arrays"),
    (rb"PAR1", "a Parquet file", _WRAP.format("pyarrow")),
    (rb"ARROW1", "an Arrow file", _WRAP.format("pyarrow")),
    (rb"GGUF", "a GGUF file", _WRAP.format("gguf")),
    (rb"MATLAB 5\.0 MAT-file", "a MATLAB file", "save it with -v7.3, which is HDF5"),
    (rb"SIMPLE  =", "a FITS file", _WRAP.format("astropy")),
    (rb".{128}DICM", "a DICOM file", _WRAP.format("pydicom")),
    (rb".{344}n[+i]1\x00|.{4}n[+i]2\x00", "a NIfTI file", _WRAP.format("nibabel")),
    (rb"NRRD000", "an NRRD file", _WRAP.format("pynrrd")),
    (rb"ZISRAWFILE", "a Zeiss CZI file", _WRAP.format("bioio")),
    (rb"\xda\xce\xbe\x0a", "a Nikon ND2 file", _WRAP.format("nd2")),
    (rb"\x70\x00\x00\x00....\x2a", "a Leica LIF file", _WRAP.format("bioio")),
    (rb"\x89PNG\r\n", "a PNG image", _WRAP.format("imageio")),
    (rb"\xff\xd8\xff", "a JPEG image", _WRAP.format("imageio")),
    (rb"\x00\x00\x00\x0cjP  ", "a JPEG 2000 image", _WRAP.format("imageio")),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "the download may have failed"),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch its data with `git lfs pull`"),
]


def describe_file(head: bytes) -> str | None:
    """Say what a file is, by its first bytes, and what to do with it."""
    for pattern, name, advice in _FILES:
        if re.match(pattern, head, re.DOTALL):
            return f"{name}, which draster does not read: {advice}"
    return None


def describe_folder(folder: Folder) -> str | None:
    if folder.stat("refs/branch.main/ref.json") or (
        folder.stat("repo") and folder.child("snapshots").exists()
    ):
        return "an Icechunk repository: in Python, pass a session's `store` to draster"
    return None
