import functools
import os

import pytest

from draster import _kernels


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """Load the compiled kernels, which arrays as small as the tests' would leave to NumPy."""
    _kernels.host_kernels(_kernels.COMPILING_BYTES)


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs CuPy and a GPU")


@pytest.fixture
def no_cloud(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
