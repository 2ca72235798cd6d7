import functools
import os
import shutil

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


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    """The port of an S3 server on loopback."""
    from tests.s3_server import s3_server

    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH: see .ci/install-s3")
    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port
