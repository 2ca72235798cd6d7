"""Register a codec with which zarr-python decompresses chunks within our limits on size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from zarr.abc.codec import BytesBytesCodec
from zarr.registry import register_codec

from draster._storage.decompress import decompress


@dataclass(frozen=True)
class Bounded(BytesBytesCodec):
    """Decodes as the numcodecs compressor `config` does, up to `limit_bytes`. It never encodes."""

    config: Any
    limit_bytes: int
    is_fixed_size = False

    def __hash__(self) -> int:
        return hash(self.limit_bytes)

    @classmethod
    def from_dict(cls, data: Any) -> Bounded:
        return cls(**data["configuration"])

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        decoded = decompress(self.config, chunk_data.as_numpy_array().data, self.limit_bytes)
        return chunk_spec.prototype.buffer.from_bytes(decoded)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError


register_codec("draster.bounded", Bounded)
