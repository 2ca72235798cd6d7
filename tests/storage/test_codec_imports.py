"""The threads of a fresh worker reach the codecs' libraries at the same time."""

import subprocess
import sys

from tests.support import ROOT

RACE = """
import sys, threading, time
from draster._storage import batch_codecs

class Pause:  # in the package's import, before it reaches the module that the other thread wants
    def find_spec(self, name, *args):
        if name == "numcodecs.zlib":
            other.start()
            time.sleep(0.2)

found = []
other = threading.Thread(target=lambda: found.append(batch_codecs._function("ZSTD_isError")))
sys.meta_path.insert(0, Pause())
import numcodecs
other.join()
assert found and numcodecs.Zstd
"""


def test_two_threads_import_numcodecs_at_once():
    result = subprocess.run([sys.executable, "-c", RACE], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
