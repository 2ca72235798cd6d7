"""Chunks that are shuffled as they are gathered are the very frames that Blosc makes."""

import numpy as np
import pytest

from draster._regions.box import Box
from draster._storage.blosc_gathering import Shuffling
from draster._storage.chunked import encode_chunks
from draster._storage.codecs import Codecs


@pytest.mark.parametrize(
    ("dtype", "chunks", "cname", "fill", "shuffled"),
    [
        ("u2", (16, 128, 128), "lz4", 0, True),
        (">f4", (1, 512, 512), "lz4", 0, True),
        ("i2", (2, 512, 256), "zstd", -1, True),
        ("u2", (16, 128, 128), "lz4", 7, False),
        ("u2", (17, 128, 128), "lz4", 0, False),
    ],
)
def test_frames_are_those_of_blosc(monkeypatch, dtype, chunks, cname, fill, shuffled):
    rng, width, marks, mark = np.random.default_rng(0), chunks[2], [], Shuffling.mark
    monkeypatch.setattr(Shuffling, "mark", lambda *args: marks.append(mark(*args)) or marks[-1])
    data = rng.integers(0, 300, (*chunks[:2], 12 * width + 5), "i2").astype(dtype)
    data[..., width : 2 * width] = fill
    noise = data[..., 9 * width : 10 * width]  # which Blosc stores as it is
    noise[...] = np.frombuffer(rng.bytes(noise.nbytes), dtype).reshape(chunks)
    codecs = Codecs(({"id": "blosc", "cname": cname, "clevel": 5, "shuffle": 1},))
    found = encode_chunks(Box.whole(data.shape), data, chunks, codecs, np.array(fill), sparse=True)
    for number, (cell, parts) in enumerate(found):
        chunk, values = np.full(chunks, fill, dtype), data[cell.in_box]
        chunk[..., : values.shape[2]] = values
        assert parts is None if number == 1 else b"".join(parts) == bytes(codecs.encode(chunk))
    assert set(marks) == ({True, False} if shuffled else set())
