"""safetensors: a header's length, the header in JSON, then each tensor's little-endian bytes.

The safetensors library neither tells offsets nor writes in parts, so the header is handled here.
"""

from __future__ import annotations

from dataclasses import replace

from draster._formats.protocol import Format, lazy, starts_with

LENGTH_BYTES = 8
METADATA = "__metadata__"
INDEX_SUFFIX = ".safetensors.index.json"

FORMAT = Format(
    "safetensors",
    (".safetensors",),
    starts_with(rb'.{8}\{\s*["}]'),
    lazy("safetensors.contents:open_safetensors"),
    lazy("safetensors.writer:create"),
    options=("shards",),
)
INDEX = replace(
    FORMAT,
    suffixes=(INDEX_SUFFIX,),
    recognises=starts_with(rb'(\xef\xbb\xbf)?\s*\{\s*"(metadata|weight_map)"'),
    open=lazy("safetensors.contents:open_index"),
    find_shards=lazy("safetensors.contents:find_shards"),
)
