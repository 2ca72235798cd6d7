"""safetensors: a header's length, the header in JSON, then each tensor's little-endian bytes.

The safetensors library neither tells offsets nor writes in parts, so the header is handled here.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from draster._formats.protocol import Format, lazy, starts_with

LENGTH_BYTES = 8
METADATA = "__metadata__"
INDEX_SUFFIX = ".safetensors.index.json"

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * n}": np.dtype(f"<{kind}{n}") for kind in "ui" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}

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
