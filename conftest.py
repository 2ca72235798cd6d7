import pytest

from draster import _kernels


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """Load the compiled kernels, which arrays as small as the tests' would leave to NumPy."""
    _kernels.host_kernels(_kernels.COMPILING_BYTES)
