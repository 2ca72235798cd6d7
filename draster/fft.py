"""The array API standard's Fourier transform extension."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from draster._api.lazy.array import Array
from draster._api.namespace import manipulation
from draster._api.namespace.creation import asarray
from draster._api.namespace.dispatch import delegate, published

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

_Norm = Literal["backward", "ortho", "forward"]
_Ints = Sequence[int] | None


def __dir__() -> list[str]:
    return __all__


def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: str | None = None) -> Array:
    """Return the frequencies of `fft`'s result, for `n` samples spaced by `d`."""
    return asarray(np.fft.fftfreq(n, d), dtype=dtype, device=device)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: str | None = None) -> Array:
    """Return the frequencies of `rfft`'s result, for `n` samples spaced by `d`."""
    return asarray(np.fft.rfftfreq(n, d), dtype=dtype, device=device)


def fftshift(x: Any, /, *, axes: int | Sequence[int] | None = None) -> Any:
    """Roll the zero frequency to the centre. It moves values only, so it fuses."""
    return manipulation.fftshift(x, axes, 1)


def ifftshift(x: Any, /, *, axes: int | Sequence[int] | None = None) -> Any:
    """Return the inverse of `fftshift`."""
    return manipulation.fftshift(x, axes, -1)


def _along_one_axis(name: str, doc: str) -> Callable[..., Any]:
    def function(
        x: Any, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward"
    ) -> Any:
        return delegate(name, x, n=n, axis=axis, norm=norm)

    return published(function, name, doc)


def _along_axes(name: str, doc: str) -> Callable[..., Any]:
    def function(
        x: Any, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward"
    ) -> Any:
        return delegate(name, x, s=s, axes=axes, norm=norm)

    return published(function, name, doc)


fft = _along_one_axis("fft.fft", "Return the discrete Fourier transform along an axis.")
ifft = _along_one_axis("fft.ifft", "Return the inverse of `fft`.")
rfft = _along_one_axis(
    "fft.rfft", "Return the transform of real values, without the negative frequencies."
)
irfft = _along_one_axis("fft.irfft", "Return the inverse of `rfft`.")
hfft = _along_one_axis("fft.hfft", "Return the transform of a signal with Hermitian symmetry.")
ihfft = _along_one_axis("fft.ihfft", "Return the inverse of `hfft`.")
fftn = _along_axes("fft.fftn", "Return the discrete Fourier transform along several axes.")
ifftn = _along_axes("fft.ifftn", "Return the inverse of `fftn`.")
rfftn = _along_axes("fft.rfftn", "Return the transform of real values along several axes.")
irfftn = _along_axes("fft.irfftn", "Return the inverse of `rfftn`.")
