"""The lazy array: a handle on an immutable expression."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from draster._api import delegation
from draster._api.conversion import dlpack, values
from draster._api.conversion.array_conversion import key_on_host
from draster._api.conversion.dtypes import as_dtype
from draster._api.handle import Handle
from draster._api.lazy import assignment, display, xarray_patches
from draster._api.lazy.casting import astype, cast
from draster._api.lazy.operators import arithmetic, binary, reduction, unary
from draster._api.numpy_protocols import array_function, array_ufunc
from draster._expr import build, indexing, ops
from draster._expr.materialize import device_of, on_gpu_of
from draster._expr.nodes import Expr
from draster._expr.tree import walk
from draster._kernels import checked_device
from draster._storage.axes import Axis
from draster._storage.axis_attrs import attrs_with_axes

if TYPE_CHECKING:
    import dask.array

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class Array(Handle):
    """A lazy array. Rearranging it reads nothing; `compute` and `draster.store` do the work.

    Make one with `draster.asarray` or `draster.open`. Assigning to it changes this array alone,
    never its source nor the arrays made from it.
    """

    __module__ = "draster"
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, expr: Expr, /) -> None:
        if not isinstance(expr, Expr):
            raise TypeError("make a draster.Array with draster.asarray or draster.open")
        self._node = expr
        if "xarray" in sys.modules:
            xarray_patches.install(Array)

    @property
    def shape(self) -> tuple[int, ...]:
        # xarray may have been imported after this array was made. It has no hook for the arrays
        # that it wraps, but asks each for its shape.
        if "xarray" in sys.modules:
            xarray_patches.install(Array)
        return self._node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._node.nbytes

    @property
    def device(self) -> str:
        """Return where the data is: "cpu", which includes storage, or "cuda"."""
        return device_of(self._node)

    @property
    def chunks(self) -> tuple[tuple[int, ...], ...]:
        """Return the chunk lengths on each axis, in dask's form. They follow the source's."""
        cell = self._node.metadata.chunks or self.shape
        return tuple(
            (c,) * (n // c) + (n % c,) * bool(n % c) if n else (0,)
            for n, c in zip(self.shape, cell, strict=True)
        )

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Return each axis's `name` and `unit`, and its `scale` and `offset` or its `labels`.

        They follow the data through selections, transposes and joins. What is not known is None.
        """
        return self._node.metadata.named_axes(self.ndim)

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Return the source's attributes, read-only."""
        from draster._api.storing.descriptions import true_attrs

        x = self._expr
        return MappingProxyType(attrs_with_axes(replace(x.metadata, attrs=true_attrs(x)[0])))

    # Rearranging

    @property
    def T(self) -> Array:
        return Array(build.permute(self._expr, range(self.ndim)[::-1]))

    @property
    def mT(self) -> Array:
        return Array(ops.matrix_transpose(self._expr))

    def __getitem__(self, key: Any, /) -> Array:
        return Array(indexing.index(self._expr, key_on_host(key)))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.copy().__getitem__, range(len(self)))

    def __contains__(self, value: Any, /) -> bool:
        return bool(np.any(self == value))

    def transpose(self, *axes: int | Sequence[int] | None) -> Array:
        order: Any = axes[0] if len(axes) == 1 else axes or None
        return self.T if order is None else Array(ops.permute_dims(self._expr, order))

    def reshape(self, *shape: int | Sequence[int], order: str = "C") -> Array:
        extents = ops.as_shape(shape[0] if len(shape) == 1 else shape)
        if order == "F":
            return self.T.reshape(extents[::-1]).T
        if order not in ("C", "A"):
            raise ValueError(f"order must be 'C' or 'F', not {order!r}")
        return Array(ops.reshape(self._expr, extents))

    def ravel(self, order: str = "C") -> Array:
        return self.reshape(-1, order="C" if order == "K" else order)

    flatten = ravel

    def squeeze(self, axis: int | Sequence[int] | None = None) -> Array:
        return Array(ops.squeeze(self._expr, axis))

    def swapaxes(self, axis1: int, axis2: int, /) -> Array:
        first, second = np.lib.array_utils.normalize_axis_tuple(
            (axis1, axis2), self.ndim, allow_duplicate=True
        )
        order = list(range(self.ndim))
        order[first], order[second] = second, first
        return self.transpose(order)

    def astype(self, dtype: Any, *, casting: Any = "unsafe", copy: bool = True) -> Array:
        """Cast to `dtype` lazily, as each block is read."""
        _check_casting(self.dtype, as_dtype(dtype), casting)
        return astype(Array, self, dtype, copy=copy)

    def copy(self) -> Array:
        """Return an array that can be assigned to separately. No values are copied."""
        return Array(self._expr)._with_formula(self._formula)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_nodes, (walk(self._expr),)

    # Assigning

    def __setitem__(self, key: Any, value: Any, /) -> None:
        assignment.assign(Array, self, key, value)

    def _become(self, result: Handle) -> Self:
        """Take the values of an in-place operator's result."""
        if result._node.shape != self.shape:
            raise ValueError(f"a result of shape {result._node.shape} cannot replace {self.shape}")
        _check_casting(result._node.dtype, self.dtype, "same_kind")
        result = astype(Handle, result, self.dtype, copy=False)
        self._node, self._formula, self._unshared = result._expr, result._formula, None
        return self

    # Operators

    __abs__ = unary("abs")
    __neg__ = unary("negative")
    __pos__ = unary("positive")
    __invert__ = unary("bitwise_invert")

    __eq__ = binary("equal")  # type: ignore[assignment]
    __ne__ = binary("not_equal")  # type: ignore[assignment]
    __lt__ = binary("less")
    __le__ = binary("less_equal")
    __gt__ = binary("greater")
    __ge__ = binary("greater_equal")

    __add__, __radd__, __iadd__ = arithmetic("add")
    __sub__, __rsub__, __isub__ = arithmetic("subtract")
    __mul__, __rmul__, __imul__ = arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = arithmetic("pow")
    __matmul__, __rmatmul__, __imatmul__ = arithmetic("matmul")
    __and__, __rand__, __iand__ = arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = arithmetic("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = arithmetic("bitwise_right_shift")

    def _call(self, name: str, *operands: Any) -> Any:
        return delegation.call_by_name(Array, name, operands, {})

    # NumPy's methods that compute. They take NumPy's arguments.

    all = reduction(np.all)
    any = reduction(np.any)
    max = reduction(np.max)
    mean = reduction(np.mean)
    min = reduction(np.min)
    std = reduction(np.std)
    sum = reduction(np.sum)

    @property
    def real(self) -> Array:
        return np.real(self) if self.dtype.kind == "c" else self.copy()  # type: ignore[return-value]

    @property
    def imag(self) -> Array:
        return np.imag(self)  # type: ignore[return-value]

    def argsort(self, axis: Any = -1, **options: Any) -> Array:
        return np.argsort(self, axis, **options)  # type: ignore[return-value]

    def conj(self) -> Array:
        return np.conjugate(self)  # type: ignore[return-value]

    def round(self, decimals: int = 0, **options: Any) -> Array:
        return np.round(self, decimals, **options)  # type: ignore[return-value]

    # Getting the values

    def compute(
        self, *, memory: int | str | None = None, scheduler: Any = None, device: str | None = None
    ) -> Any:
        """Return the values, as a new NumPy array, or a CuPy array on the GPU.

        `memory` includes the result. The arguments are those of `draster.store`.
        """
        from draster.scheduling.running.compute import compute

        with on_gpu_of([self._expr]):
            return compute(self._expr, memory=memory, scheduler=scheduler, device=device)

    def to_dask(self, chunks: Any = "auto", *, device: str | None = None) -> dask.array.Array:
        """Return the same values as a lazy dask array, with one fused task for each chunk."""
        return values.to_dask(self._expr, chunks, device)

    def to_device(self, device: str, /, *, stream: Any = None) -> Array:
        """Move the values to `device` at once, or return this array if it is there."""
        if stream is not None:
            raise ValueError("`stream` is not supported: the copy runs on the current stream")
        chosen = checked_device(device)
        if chosen in (None, self.device):
            return self
        return Array(build.from_array(values.load(self._expr, "moving this array", chosen)))

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        return values.load(self._node, "reading one value", "cpu").item()

    def tolist(self) -> Any:
        return values.load(self._node, "making a list of this array", "cpu").tolist()

    def _scalar(self) -> Any:
        if self.ndim:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        return values.load(self._node, "reading one value", "cpu")[()]

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"the truth value of an array of {self.size} elements is ambiguous; "
                "use x.any() or x.all()"
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"an array of {self.dtype} cannot be used as an integer")
        return operator.index(self._scalar())

    # Other libraries' protocols

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"array API version {api_version!r} is not one of {API_VERSIONS}")
        return sys.modules["draster"]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        expr = self._expr
        if copy is False:
            if not isinstance(view := values.view_of(expr), np.ndarray):
                raise ValueError("this lazy array cannot become a NumPy array without a copy")
            return np.asarray(view, dtype, copy=False)
        if dtype is not None and np.dtype(dtype).kind in "biufc":
            expr = cast(expr, np.dtype(dtype))
        return np.asarray(values.load_copy(expr, "turning this array into NumPy", "cpu"), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return array_function(Array, function, types, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return array_ufunc(Array, ufunc, method, args, kwargs)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        array = None if copy else values.view_of(self._expr)
        if array is None or not dlpack.is_shareable(array, strictly=copy is None):
            if copy is False:
                raise BufferError("this lazy array cannot be exported without a copy")
            array = values.load_copy(self._expr, "exporting this array")
        copy = None if copy else copy  # one that was asked for has been made
        options = {"max_version": max_version, "dl_device": dl_device, "copy": copy}
        given = {name: value for name, value in options.items() if value is not None}
        return dlpack.capsule(array, stream=stream, **given)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device == "cpu":
            return dlpack.CPU, 0
        return dlpack.CUDA, sys.modules["cupy"].cuda.get_device_id()

    # Showing

    def __repr__(self) -> str:
        return display.text(self._node)

    def __format__(self, spec: str) -> str:
        return format(self._scalar(), spec) if spec else repr(self)

    def _repr_html_(self) -> str:
        return display.table(self._node)

    def _repr_inline_(self, max_width: int) -> str:
        return display.inline(self._node)[:max_width]


def _check_casting(old: np.dtype[Any], new: Any, casting: Any) -> None:
    if not np.can_cast(old, new, casting):
        raise TypeError(f"cannot cast {old} to {np.dtype(new)} by the rule {casting!r}")


def _from_nodes(nodes: list[Expr]) -> Array:
    return Array(nodes[-1])
