"""Rearrange arrays of any size at the speed of a plain copy. Also an array API namespace."""

from typing import TYPE_CHECKING, Any

# `name as name` tells type checkers that a name is exported.
# ruff: noqa: I001 (it would give each name a statement of its own)
from numpy import e as e, inf as inf, nan as nan, newaxis as newaxis, pi as pi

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
from draster._api.namespace.dtypes import (
    bool as bool,
    can_cast as can_cast,
    complex64 as complex64,
    complex128 as complex128,
    finfo as finfo,
    float32 as float32,
    float64 as float64,
    iinfo as iinfo,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    isdtype as isdtype,
    result_type as result_type,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from draster._api.namespace.elementwise import (
    abs as abs,
    acos as acos,
    acosh as acosh,
    add as add,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    ceil as ceil,
    clip as clip,
    conj as conj,
    copysign as copysign,
    cos as cos,
    cosh as cosh,
    divide as divide,
    equal as equal,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    greater as greater,
    greater_equal as greater_equal,
    hypot as hypot,
    imag as imag,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    nextafter as nextafter,
    not_equal as not_equal,
    positive as positive,
    pow as pow,
    real as real,
    reciprocal as reciprocal,
    remainder as remainder,
    round as round,
    sign as sign,
    signbit as signbit,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    where as where,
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
from draster._api.namespace.products import (
    matmul as matmul,
    tensordot as tensordot,
    tril as tril,
    triu as triu,
    vecdot as vecdot,
)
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
from draster._api.namespace.searching import (
    argsort as argsort,
    isin as isin,
    nonzero as nonzero,
    searchsorted as searchsorted,
    sort as sort,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
)
from draster._api.storing.store import plan as plan, store as store
from draster._errors import MemoryBudgetError as MemoryBudgetError
from draster._regions.region import Region as Region, View as View

__version__ = "0.1.0"
__array_api_version__ = "2025.12"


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
