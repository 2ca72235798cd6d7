"""Rearrange arrays of any size at the speed of a plain copy. Also an array API namespace."""

from typing import TYPE_CHECKING, Any

# `name as name` tells type checkers that a name is exported.
# ruff: noqa: I001 (it would give each name a statement of its own)
from numpy import dtype as _dtype, e as e, inf as inf, nan as nan, newaxis as newaxis, pi as pi

from draster import fft as fft, linalg as linalg, mnn as mnn
from draster._api.datasets.opening import open as open, open_group as open_group
from draster._api.lazy.array import Array as Array
from draster._api.namespace import numpy_functions as _numpy_functions  # noqa: F401 (registers)
from draster._api.namespace.copying import copyto as copyto, raster as raster
from draster._api.namespace.creation import (
    arange as arange,
    asarray as asarray,
    astype as astype,
    empty as empty,
    empty_like as empty_like,
    eye as eye,
    from_dlpack as from_dlpack,
    full as full,
    full_like as full_like,
    linspace as linspace,
    meshgrid as meshgrid,
    ones as ones,
    ones_like as ones_like,
    zeros as zeros,
    zeros_like as zeros_like,
)
from draster._api.namespace.delegated import (
    argsort as argsort,
    clip as clip,
    isin as isin,
    matmul as matmul,
    nonzero as nonzero,
    searchsorted as searchsorted,
    sort as sort,
    tensordot as tensordot,
    tril as tril,
    triu as triu,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
    vecdot as vecdot,
    where as where,
)
from draster._api.namespace.dispatch import binary as _binary, unary as _unary
from draster._api.namespace.downsampling import downsample as downsample
from draster._api.namespace.dtypes import (
    can_cast as can_cast,
    finfo as finfo,
    iinfo as iinfo,
    isdtype as isdtype,
    result_type as result_type,
)
from draster._api.namespace.inspection import __array_namespace_info__ as __array_namespace_info__
from draster._api.namespace.manipulation import (
    block as block,
    broadcast_arrays as broadcast_arrays,
    broadcast_shapes as broadcast_shapes,
    broadcast_to as broadcast_to,
    concat as concat,
    expand_dims as expand_dims,
    flip as flip,
    matrix_transpose as matrix_transpose,
    moveaxis as moveaxis,
    pad as pad,
    permute_dims as permute_dims,
    rearrange as rearrange,
    repeat as repeat,
    reshape as reshape,
    roll as roll,
    sliding_window_view as sliding_window_view,
    squeeze as squeeze,
    stack as stack,
    take as take,
    take_along_axis as take_along_axis,
    tile as tile,
    unstack as unstack,
)
from draster._api.namespace.rechunking import rechunk as rechunk
from draster._api.namespace.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    count_nonzero as count_nonzero,
    cumulative_prod as cumulative_prod,
    cumulative_sum as cumulative_sum,
    diff as diff,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    std as std,
    sum as sum,
    var as var,
)
from draster._api.namespace.shuffling import shuffle as shuffle
from draster._api.storing.computing import compute as compute
from draster._api.storing.store import plan as plan, store as store
from draster._errors import MemoryBudgetError as MemoryBudgetError
from draster._regions.region import Region as Region, View as View

__version__ = "0.2.0"
__array_api_version__ = "2025.12"

bool = _dtype("bool")
int8 = _dtype("int8")
int16 = _dtype("int16")
int32 = _dtype("int32")
int64 = _dtype("int64")
uint8 = _dtype("uint8")
uint16 = _dtype("uint16")
uint32 = _dtype("uint32")
uint64 = _dtype("uint64")
float32 = _dtype("float32")
float64 = _dtype("float64")
complex64 = _dtype("complex64")
complex128 = _dtype("complex128")

abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_invert = _unary("bitwise_invert")
ceil = _unary("ceil")
conj = _unary("conj")
cos = _unary("cos")
cosh = _unary("cosh")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
imag = _unary("imag")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
log = _unary("log")
log10 = _unary("log10")
log1p = _unary("log1p")
log2 = _unary("log2")
logical_not = _unary("logical_not")
negative = _unary("negative")
positive = _unary("positive")
real = _unary("real")
reciprocal = _unary("reciprocal")
round = _unary("round")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
square = _unary("square")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
copysign = _binary("copysign")
divide = _binary("divide")
equal = _binary("equal")
floor_divide = _binary("floor_divide")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
less = _binary("less")
less_equal = _binary("less_equal")
logaddexp = _binary("logaddexp")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
pow = _binary("pow")
remainder = _binary("remainder")
subtract = _binary("subtract")


if not TYPE_CHECKING:  # so that a misspelt name is still an error to a type checker
    _NOT_EXPORTED = {"Any", "TYPE_CHECKING", "scheduling"}
    __all__ = [name for name in dir() if not name.startswith("_") and name not in _NOT_EXPORTED]
    __all__ += ["__array_api_version__", "__array_namespace_info__"]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

    def __getattr__(name: str) -> Any:
        """Return NumPy's names that xarray expects of any namespace. They are not public."""
        if name in (
            "cross",
            "cumprod",
            "cumsum",
            "einsum",
            "gradient",
            "lib",
            "median",
            "quantile",
            "transpose",
        ):
            import numpy

            return getattr(numpy, name)
        raise AttributeError(f"module 'draster' has no attribute {name!r}")
