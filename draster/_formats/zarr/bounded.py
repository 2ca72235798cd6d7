"""A codec that holds zarr-python, in the chains that it runs for us, to our limits on size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numcodecs
from zarr.abc.codec import BytesBytesCodec
from zarr.registry import register_codec

from draster._formats.zarr.inflating import inflate


@dataclass(frozen=True)
class Bounded(BytesBytesCodec):
    """Decodes as the numcodecs compressor `id` does, up to `limit_bytes`. It never encodes."""

    id: str
    settings: Any
    limit_bytes: int
    is_fixed_size = False

    def __hash__(self) -> int:
        return hash((self.id, self.limit_bytes))

    @classmethod
    def from_dict(cls, data: Any) -> Bounded:
        return cls(**data["configuration"])

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        codec = numcodecs.get_codec({**self.settings, "id": self.id})
        decoded = inflate(codec, chunk_data.as_numpy_array().data, self.limit_bytes)
        return chunk_spec.prototype.buffer.from_bytes(decoded)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError


register_codec("draster.bounded", Bounded)
