"""Remote sources are asked together."""

import threading

import numpy as np

from draster._storage.converted import fingerprints
from draster._storage.joined import JoinedSource
from draster._storage.source import Source


class File(Source):
    """Answers only once as many are waiting as its barrier needs."""

    shape, chunks, dtype = (2,), (2,), np.dtype("u1")

    def __init__(self, number, barrier, remote):
        self.label, self.barrier, self.remote = str(number), barrier, remote
        self.locations = (self.label,)

    def read(self, box, out):
        raise AssertionError("a fingerprint reads no values")

    def fingerprint(self):
        self.barrier.wait(30)
        return self.label


def test_remote_files_are_fingerprinted_together_and_as_local_ones_are():
    def states(at_once, remote):
        barrier = threading.Barrier(at_once)
        files = [File(number, barrier, remote) for number in range(16)]
        return fingerprints([JoinedSource(files[:8], stacked=True), *files[8:]])

    assert states(8, remote=True) == states(1, remote=False)
