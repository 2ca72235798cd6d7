"""The array API standard's linear algebra extension."""

from __future__ import annotations

from typing import Any, Literal

from draster._api.namespace import reductions
from draster._api.namespace.delegated import matmul, tensordot, vecdot
from draster._api.namespace.dispatch import apply, binary, delegate, unary
from draster._api.namespace.lowering import lowered
from draster._api.namespace.manipulation import matrix_transpose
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


@lowered()
def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    """Return a diagonal of each matrix. It only moves values, so it stays lazy."""
    return apply(lambda e: ops.diagonal(e, offset, -2, -1), x)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    """Return the sum of a diagonal of each matrix."""
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def cholesky(x: Any, /, *, upper: bool = False) -> Any:
    """Return the Cholesky factor of each positive-definite matrix."""
    return delegate("linalg.cholesky", x, upper=upper)


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """Return the cross product of 3-element vectors."""
    return delegate("linalg.cross", x1, x2, axis=axis)


def matrix_norm(
    x: Any, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> Any:
    """Return the norm of each matrix."""
    return delegate("linalg.matrix_norm", x, keepdims=keepdims, ord=ord)


def matrix_power(x: Any, n: int, /) -> Any:
    """Raise each matrix to an integer power."""
    return delegate("linalg.matrix_power", x, n)


def matrix_rank(x: Any, /, *, rtol: Any = None) -> Any:
    """Return the rank of each matrix."""
    return delegate("linalg.matrix_rank", x, rtol=rtol)


def pinv(x: Any, /, *, rtol: Any = None) -> Any:
    """Return the pseudo-inverse of each matrix."""
    return delegate("linalg.pinv", x, rtol=rtol)


def qr(x: Any, /, *, mode: Literal["reduced", "complete"] = "reduced") -> Any:
    """Return the factors `Q` and `R` of each matrix."""
    return delegate("linalg.qr", x, mode=mode)


def svd(x: Any, /, *, full_matrices: bool = True) -> Any:
    """Return the singular value decomposition `U`, `S`, `Vh` of each matrix."""
    return delegate("linalg.svd", x, full_matrices=full_matrices)


def vector_norm(
    x: Any, /, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False, ord: float = 2
) -> Any:
    """Return the norm of the vectors along the axes."""
    return delegate("linalg.vector_norm", x, axis=axis, keepdims=keepdims, ord=ord)


det = unary("linalg.det", "Return the determinant of each matrix.")
eig = unary("linalg.eig", "Return the `eigenvalues` and `eigenvectors` of each matrix.")
eigh = unary("linalg.eigh", "Return the `eigenvalues` and `eigenvectors` of each Hermitian matrix.")
eigvals = unary("linalg.eigvals", "Return the eigenvalues of each matrix.")
eigvalsh = unary("linalg.eigvalsh", "Return the eigenvalues of each Hermitian matrix.")
inv = unary("linalg.inv", "Return the inverse of each matrix.")
slogdet = unary("linalg.slogdet", "Return the `sign` and `logabsdet` of each matrix's determinant.")
svdvals = unary("linalg.svdvals", "Return the singular values of each matrix.")
outer = binary("linalg.outer", "Return the outer product of two vectors.")
solve = binary("linalg.solve", "Return the solution of `x1 @ result = x2`.")
