"""A format as another package would add it: a signature, one line of JSON, then the arrays."""

import json
import math

from draster.formats import file_format, raw_array

SIGNATURE = b"JRAW\n"


def read_header(file):
    file.seek(len(SIGNATURE))
    entries = json.loads(file.readline())
    start = file.tell()
    return {
        name: raw_array(start + entry["at"], entry["shape"], entry["dtype"], dims=entry["dims"])
        for name, entry in entries.items()
    }


def make_header(arrays):
    entries, at = {}, 0
    for name, x in arrays.items():
        entries[name] = {"at": at, "shape": x.shape, "dtype": x.dtype.str, "dims": x.dims}
        at += math.prod(x.shape) * x.dtype.itemsize
    header = SIGNATURE + json.dumps(entries).encode() + b"\n"
    return header, {name: len(header) + entry["at"] for name, entry in entries.items()}


FORMAT = file_format(
    "JRAW",
    [".jraw"],
    recognises=lambda head: head.startswith(SIGNATURE),
    open=read_header,
    create=make_header,
)
