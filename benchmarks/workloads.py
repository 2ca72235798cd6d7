"""The out-of-core workloads: their data, and the check of a result."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import einops
import numpy as np
import zarr

MiB = 2**20


@dataclass(frozen=True)
class Workload:
    shape: tuple
    dtype: str
    chunks: tuple | None  # None for a .npy file
    pattern: str  # its first axis must stay outermost in whatever axis it ends up in
    target_chunks: tuple | None
    sizes: dict = field(default_factory=dict)
    zstd: bool = False
    memory: int = 512 * MiB
    goal: float = 2.0  # times the floor

    @property
    def nbytes(self):
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def touched_bytes(self):
        """The memory that a run may use: for the result, for scratch if compressed, and its own."""
        return self.nbytes * (1 + self.zstd) + self.memory

    @property
    def suffix(self):
        return ".zarr" if self.chunks else ".npy"

    @property
    def compressors(self):
        return "auto" if self.zstd else None

    def values(self, start, stop, band=slice(None)):
        """Noise with 12 bits an item, so that it compresses alike in any chunking."""
        rng = np.random.default_rng(0)
        plane = rng.integers(0, 2**16, self.shape[1:], "uint16")[band]
        series = rng.permutation(2**16).astype("uint16")[np.arange(start, stop) % 2**16]
        out = np.empty((stop - start, *plane.shape), self.dtype)
        for row, offset in zip(out, series, strict=True):
            np.copyto(row, (plane + offset) >> 4, "unsafe")
        return out

    def parts(self, nbytes, multiple=1):
        step = max(1, nbytes * self.shape[0] // self.nbytes // multiple) * multiple
        return [(a, min(a + step, self.shape[0])) for a in range(0, self.shape[0], step)]

    def make(self, path):
        """Write the source with NumPy or zarr-python."""
        if self.chunks:
            array = zarr.create_array(
                path,
                shape=self.shape,
                dtype=self.dtype,
                chunks=self.chunks,
                compressors=self.compressors,
            )
            for start, stop in self.parts(128 * MiB, self.chunks[0]):
                array[start:stop] = self.values(start, stop)
            return
        with open(path, "wb") as file:
            header = {
                "descr": np.dtype(self.dtype).str,
                "fortran_order": False,
                "shape": self.shape,
            }
            np.lib.format.write_array_header_1_0(file, header)
            for part in self.parts(128 * MiB):
                self.values(*part).tofile(file)

    def check(self, path):
        """Compare every value with einops on NumPy."""
        result = zarr.open_array(path, mode="r") if Path(path).is_dir() else np.load(path, "r")
        if self.chunks and result.chunks != self.target_chunks:
            raise SystemExit(f"{path} has chunks {result.chunks}")
        if self.pattern == W1.pattern:  # by bands, so that each chunk is read once
            for row in range(0, self.shape[1], self.target_chunks[1]):
                band = slice(row, row + self.target_chunks[1])
                if not np.array_equal(result[:, band], self.values(0, self.shape[0], band)):
                    raise SystemExit(f"{path} is wrong in rows {band}")
            return
        one = einops.rearrange(self.values(0, 1), self.pattern, **self.sizes).shape
        (axis,) = [a for a, extent in enumerate(one) if extent != result.shape[a]]
        for start, stop in self.parts(2048 * MiB):
            expected = einops.rearrange(self.values(start, stop), self.pattern, **self.sizes)
            where = (slice(None),) * axis + (slice(start * one[axis], stop * one[axis]),)
            if not np.array_equal(result[where], expected):
                raise SystemExit(f"{path} is wrong in {where}")


W1 = Workload((512, 1024, 1024), "float32", (1, 1024, 1024), "t y x -> t y x", (512, 32, 32))
W1Z = replace(W1, zstd=True, goal=1.3)
W2 = Workload((16384, 32768), "float32", None, "a b -> b a", None, goal=2.5)
W3 = Workload(
    (2048, 512, 512, 3),
    "uint8",
    (16, 512, 512, 3),
    "n (h p) (w q) c -> (n h w) c p q",
    (16384, 3, 16, 16),
    {"p": 16, "q": 16},
)
_TURNED = {"pattern": "t y x -> y x t", "target_chunks": (32, 32, 512)}
_ODD = {"shape": (509, 1021, 1031), "chunks": (1, 1021, 1031), "target_chunks": (509, 31, 37)}
_HALF = {"shape": (256, 1024, 1024), "target_chunks": (256, 32, 32), "memory": 256 * MiB}

WORKLOADS = {
    "W1": W1,
    "W1z": W1Z,
    "W2": W2,
    "W3": W3,
    "W1-turned": replace(W1, **_TURNED),
    "W1z-turned": replace(W1Z, **_TURNED),
    "W1-odd": replace(W1, **_ODD),
    "W1z-odd": replace(W1Z, **_ODD),
    "W2-odd": replace(W2, shape=(16381, 32771)),
    "W3-odd": replace(
        W3,
        shape=(2039, 481, 533, 3),
        chunks=(17, 481, 533, 3),
        sizes={"p": 13, "q": 13},
        target_chunks=(24007, 3, 13, 13),
    ),
    "W1-half": replace(W1, **_HALF),
    "W1z-half": replace(W1Z, **_HALF),
    "W2-half": replace(W2, shape=(16384, 16384), memory=256 * MiB),
    "W3-half": replace(W3, shape=(1366, 512, 512, 3), memory=256 * MiB),
    "W1-tenfold-long": replace(W1, shape=(5120, 1024, 1024)),
    "W1-tenfold": replace(W1, shape=(5120, 1024, 1024), target_chunks=(5120, 32, 32)),
}
