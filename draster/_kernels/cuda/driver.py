"""Import CuPy, or raise `ImportError` if it or a GPU is missing. Import it only from here."""

_INSTALL = 'pip install "draster[cuda13]", or "draster[cuda12]" for a CUDA 12 driver'

try:
    import cupy
except ImportError as error:
    raise ImportError(
        f'device="cuda" needs CuPy, which cannot be imported, and an NVIDIA GPU: {_INSTALL}'
    ) from error

try:
    DEVICE_COUNT: int = cupy.cuda.runtime.getDeviceCount()
except RuntimeError as error:
    raise ImportError(
        f'device="cuda" needs an NVIDIA GPU, and CuPy finds none ({error}). Install the NVIDIA '
        f"driver and the CuPy that matches it: {_INSTALL}"
    ) from error

__all__ = ["DEVICE_COUNT", "cupy"]
