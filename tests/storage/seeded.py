"""Random cases for the tests of Zarr and `.npy`, and a web server to read them from."""

import contextlib
import functools
import http.server
import math
import os
import threading

import numpy as np

SEEDS = range(int(os.environ.get("DRASTER_SEEDS", "24")))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_values(rng, shape, dtype):
    """Any bits at all, except where the type does not allow them."""
    if dtype.kind in "UOT":
        words = np.array(["", "a", "é温", "a b", "\0x", "longer than most"], object)
        return np.array(words[rng.integers(len(words), size=shape)], dtype)
    if dtype.kind == "b":
        return np.array(rng.integers(2, size=shape), dtype)
    return np.ndarray(shape, dtype, bytearray(rng.bytes(math.prod(shape) * dtype.itemsize + 1)))


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):  # a reader may stop early
            super().handle()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def served(folder):
    handler = functools.partial(_Quiet, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
