"""The array API standard's Fourier transform extension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from draster._api.lazy.array import Array
from draster._api.namespace import manipulation
from draster._api.namespace.creation import asarray
from draster._api.namespace.dispatch import delegate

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


def __dir__() -> list[str]:
    return __all__


def fft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Any:
    """Return the discrete Fourier transform along an axis."""
    return delegate("fft.fft", x, n=n, axis=axis, norm=norm)


def ifft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Any:
    """Return the inverse of `fft`."""
    return delegate("fft.ifft", x, n=n, axis=axis, norm=norm)


def fftn(
    x: Any,
    /,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: _Norm = "backward",
) -> Any:
    """Return the discrete Fourier transform along several axes."""
    return delegate("fft.fftn", x, s=s, axes=axes, norm=norm)


def ifftn(
    x: Any,
    /,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: _Norm = "backward",
) -> Any:
    """Return the inverse of `fftn`."""
    return delegate("fft.ifftn", x, s=s, axes=axes, norm=norm)


def rfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Any:
    """Return the transform of real values, without the negative frequencies."""
    return delegate("fft.rfft", x, n=n, axis=axis, norm=norm)


def irfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Any:
    """Return the inverse of `rfft`."""
    return delegate("fft.irfft", x, n=n, axis=axis, norm=norm)


def rfftn(
    x: Any,
    /,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: _Norm = "backward",
) -> Any:
    """Return the transform of real values along several axes."""
    return delegate("fft.rfftn", x, s=s, axes=axes, norm=norm)


def irfftn(
    x: Any,
    /,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: _Norm = "backward",
) -> Any:
    """Return the inverse of `rfftn`."""
    return delegate("fft.irfftn", x, s=s, axes=axes, norm=norm)


def hfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Any:
    """Return the transform of a signal with Hermitian symmetry."""
    return delegate("fft.hfft", x, n=n, axis=axis, norm=norm)


def ihfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Any:
    """Return the inverse of `hfft`."""
    return delegate("fft.ihfft", x, n=n, axis=axis, norm=norm)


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
