import os
import subprocess
import sys

import pytest

from tests.support import ROOT


def test_scipy_and_scikit_learn_in_array_api_mode():
    pytest.importorskip("sklearn")
    # The mode is chosen when SciPy is first imported, so it takes a process of its own.
    done = subprocess.run(
        [sys.executable, "-m", "tests.interop.array_api_mode"],
        cwd=ROOT,
        env=os.environ | {"SCIPY_ARRAY_API": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert {"softmax", "PCA"} <= set(done.stdout.split())
