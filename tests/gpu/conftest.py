import pytest


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def slowly_set(cupy):
    return cupy.RawKernel(
        """extern "C" __global__ void slowly_set(int* x, int value) {
            for (long long start = clock64(); clock64() - start < 1000000000;) {}
            x[threadIdx.x] = value;
        }""",
        "slowly_set",
    )
