"""The array API standard's linear algebra extension."""

from __future__ import annotations

from typing import Any, Literal

from draster._api.namespace import reductions
from draster._api.namespace.dispatch import apply, delegate
from draster._api.namespace.manipulation import matrix_transpose
from draster._api.namespace.products import matmul, tensordot, vecdot
from draster._expr import ops

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


def __dir__() -> list[str]:
    return __all__


def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    """A diagonal of each matrix. It moves values only, so it fuses."""
    return apply(lambda e: ops.diagonal(e, offset, -2, -1), x)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    """The sum of a diagonal of each matrix."""
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def cholesky(x: Any, /, *, upper: bool = False) -> Any:
    """The Cholesky factor of each positive-definite matrix."""
    return delegate("linalg.cholesky", x, upper=upper)


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """The cross product of 3-element vectors."""
    return delegate("linalg.cross", x1, x2, axis=axis)


def det(x: Any, /) -> Any:
    """The determinant of each matrix."""
    return delegate("linalg.det", x)


def eig(x: Any, /) -> Any:
    """The `eigenvalues` and `eigenvectors` of each matrix."""
    return delegate("linalg.eig", x)


def eigh(x: Any, /) -> Any:
    """The `eigenvalues` and `eigenvectors` of each Hermitian matrix."""
    return delegate("linalg.eigh", x)


def eigvals(x: Any, /) -> Any:
    """The eigenvalues of each matrix."""
    return delegate("linalg.eigvals", x)


def eigvalsh(x: Any, /) -> Any:
    """The eigenvalues of each Hermitian matrix."""
    return delegate("linalg.eigvalsh", x)


def inv(x: Any, /) -> Any:
    """The inverse of each matrix."""
    return delegate("linalg.inv", x)


def matrix_norm(
    x: Any, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> Any:
    """The norm of each matrix."""
    return delegate("linalg.matrix_norm", x, keepdims=keepdims, ord=ord)


def matrix_power(x: Any, n: int, /) -> Any:
    """Each matrix to an integer power."""
    return delegate("linalg.matrix_power", x, n)


def matrix_rank(x: Any, /, *, rtol: Any = None) -> Any:
    """The rank of each matrix."""
    return delegate("linalg.matrix_rank", x, rtol=rtol)


def outer(x1: Any, x2: Any, /) -> Any:
    """The outer product of two vectors."""
    return delegate("linalg.outer", x1, x2)


def pinv(x: Any, /, *, rtol: Any = None) -> Any:
    """The pseudo-inverse of each matrix."""
    return delegate("linalg.pinv", x, rtol=rtol)


def qr(x: Any, /, *, mode: Literal["reduced", "complete"] = "reduced") -> Any:
    """The factors `Q` and `R` of each matrix."""
    return delegate("linalg.qr", x, mode=mode)


def slogdet(x: Any, /) -> Any:
    """The `sign` and `logabsdet` of each matrix's determinant."""
    return delegate("linalg.slogdet", x)


def solve(x1: Any, x2: Any, /) -> Any:
    """The solution of `x1 @ result = x2`."""
    return delegate("linalg.solve", x1, x2)


def svd(x: Any, /, *, full_matrices: bool = True) -> Any:
    """The singular value decomposition `U`, `S`, `Vh` of each matrix."""
    return delegate("linalg.svd", x, full_matrices=full_matrices)


def svdvals(x: Any, /) -> Any:
    """The singular values of each matrix."""
    return delegate("linalg.svdvals", x)


def vector_norm(
    x: Any, /, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False, ord: float = 2
) -> Any:
    """The norm of the vectors along the axes."""
    return delegate("linalg.vector_norm", x, axis=axis, keepdims=keepdims, ord=ord)
