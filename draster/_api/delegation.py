"""Delegate arithmetic to NumPy, CuPy or dask.array, depending on where the data is."""

from __future__ import annotations

import enum
import functools
import importlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from draster._api import accumulation, formulas
from draster._api.conversion import values
from draster._api.conversion.array_conversion import (
    common_device,
    from_buffer,
    is_dask,
    is_lazy,
    on_host,
    to_buffer,
    to_expr,
)
from draster._api.formulas import Formula, Term
from draster._api.handle import Handle
from draster._expr import build, ops
from draster._expr.dask_source import reads_dask
from draster._expr.materialize import device_of
from draster._expr.nodes import Affine, Expr
from draster._kernels import Device

Finder = Callable[[str], Callable[..., Any]]  # a function, given "numpy", "cupy" or "dask.array"


class Strategy(enum.Enum):
    """Says how a function runs on stored data. Data in memory always goes to NumPy or CuPy."""

    FUSED = enum.auto()  # joins the fused pass if it has one array operand; else as DASK
    DASK = enum.auto()
    DASK_WHOLE_AXES = enum.auto()  # the axes that it works along are not cut into chunks
    LOADED = enum.auto()  # dask.array lacks it: the operands are loaded, if they fit


_TABLE = {
    Strategy.FUSED: """
        abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert
        bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos
        cosh divide equal exp expm1 floor floor_divide greater greater_equal hypot imag isfinite
        isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and logical_not
        logical_or logical_xor maximum minimum multiply negative nextafter not_equal positive pow
        real reciprocal remainder round sign signbit sin sinh sqrt square subtract tan tanh trunc
        where""",
    Strategy.DASK: """
        all any argmax argmin count_nonzero cumulative_prod cumulative_sum diff isin matmul max
        mean min prod std sum tensordot tril triu var vecdot linalg.outer linalg.vector_norm""",
    Strategy.DASK_WHOLE_AXES: """
        argsort sort fft.fft fft.fftn fft.hfft fft.ifft fft.ifftn fft.ihfft fft.irfft fft.irfftn
        fft.rfft fft.rfftn""",
    Strategy.LOADED: """
        nonzero searchsorted unique_all unique_counts unique_inverse unique_values
        linalg.cholesky linalg.cross linalg.det linalg.eig linalg.eigh linalg.eigvals
        linalg.eigvalsh linalg.inv linalg.matrix_norm linalg.matrix_power linalg.matrix_rank
        linalg.pinv linalg.qr linalg.slogdet linalg.solve linalg.svd linalg.svdvals""",
}
_LIBRARIES = {"cpu": "numpy", "cuda": "cupy"}
_WIDENED_BY_DASK = {"dot", "einsum", "matmul", "tensordot", "vecdot"}  # it sums int32 as int64
_PLANNED_REDUCTIONS = {"all", "any", "max", "mean", "min", "prod", "std", "sum", "var"}
STRATEGIES = {name: strategy for strategy, names in _TABLE.items() for name in names.split()}


@functools.cache
def _standard_function(name: str, library: str) -> Callable[..., Any]:
    return operator.attrgetter(name)(importlib.import_module(f"array_api_compat.{library}"))


def call_by_name(
    array_type: type[Handle], name: str, args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Call the standard's function `name`, and return the kind of array that came in."""

    def find(library: str) -> Callable[..., Any]:
        # By name, because a formula goes to workers, and compat's wrappers cannot be pickled.
        return functools.partial(_call_standard, name, library)

    return call(array_type, name, find, STRATEGIES[name], args, options)


def _call_standard(name: str, library: str, /, *args: Any, **options: Any) -> Any:
    result = _standard_function(name, library)(*args, **options)
    if library == "cupy" and name in ("tril", "triu", "where"):  # which make bfloat16 float32
        return result.astype(np.result_type(*args[name == "where" :]), copy=False)
    return result


def call(
    array_type: type[Handle],
    name: str,
    find: Finder,
    strategy: Strategy,
    args: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """Call a function where its operands are. A lazy result is made with `array_type`."""
    arrays: list[Any] = []
    _each_array(arrays.append, (*args, *options.values()))

    def run(library: str, operand: Callable[[Any], Any], result: Callable[[Any], Any]) -> Any:
        if library == "cupy" and any("float8" in str(getattr(x, "dtype", "")) for x in arrays):
            from draster._kernels.cuda.memory import uploaded  # CuPy cannot compute with these

            return run(
                "numpy", lambda x: on_host(operand(x)), lambda y: result(uploaded(np.asarray(y)))
            )
        keywords = {key: _each_array(operand, value) for key, value in options.items()}
        function = find(library)
        if library == "dask.array" and _query_planning():
            on_gpu = any(device_of(to_expr(array)) == "cuda" for array in arrays)
            function = _planned(name, find, strategy, "cuda" if on_gpu else "cpu")
        if accumulation.accumulates(name):
            function = functools.partial(_accumulated, name, library, function)
        return _each_result(result, function(*_each_array(operand, args), **keywords))

    if not any(map(is_lazy, arrays)):
        device: Device = common_device(list(map(to_buffer, arrays)))
        like = arrays[0] if arrays else None
        return run(_LIBRARIES[device], to_buffer, lambda result: from_buffer(result, like))

    exprs = {id(array): to_expr(array) for array in arrays if not is_dask(array)}
    wrapped = any(is_lazy(array) and not is_dask(array) for array in arrays)
    stored = any(map(is_dask, arrays)) or not all(map(values.fits_in_memory, exprs.values()))
    if any(map(_holds_objects, args)):
        strategy = Strategy.LOADED
    fusible = (
        strategy is Strategy.FUSED
        and wrapped
        and (stored or all(map(_repeats_one, exprs.values())))
    )
    if fusible and (fused := _fused(array_type, find, args, options)) is not None:
        return fused
    if stored and strategy is not Strategy.LOADED:
        axes = options.get("axes", (options.get("axis"),))  # None stands for all of them
        whole = axes if strategy is Strategy.DASK_WHOLE_AXES else ()

        def chunked(result: Any) -> Any:
            if name.rpartition(".")[2] in _WIDENED_BY_DASK and "dtype" not in options:
                result = result.astype(np.result_type(*[to_expr(a).dtype for a in arrays]))
            return array_type(_result_expr(result)) if wrapped else result

        try:
            return run("dask.array", lambda array: _as_dask(array, whole), chunked)
        except NotImplementedError:
            pass
        except (AttributeError, TypeError, ValueError) as error:
            # dask's versions of NumPy's functions take only some of NumPy's arguments.
            if not name.startswith("numpy.") or isinstance(error, np.exceptions.AxisError):
                raise
            if not values.fits(sum([to_expr(array).nbytes for array in arrays])):
                raise

    exprs |= {id(array): to_expr(array) for array in arrays if is_dask(array)}
    if stored:
        if strategy is not Strategy.LOADED and _query_planning():
            purpose = f"{name}, which dask lacks while its array.query-planning setting is on,"
        else:
            purpose = name
        values.check_fits(sum([expr.nbytes for expr in exprs.values()]), purpose)
    device = "cuda" if "cuda" in map(device_of, exprs.values()) else "cpu"

    def loaded(array: Any) -> Any:
        if not is_lazy(array) and device == "cpu":
            return to_buffer(array)
        return _read_only(values.load(exprs[id(array)], name, device))

    wrap = array_type if wrapped else values.to_dask
    return run(_LIBRARIES[device], loaded, lambda result: wrap(_result_expr(result)))


def _query_planning() -> bool:
    return importlib.import_module("dask.array").array_expr_enabled()


def _planned(name: str, find: Finder, strategy: Strategy, device: Device) -> Callable[..., Any]:
    """Return the function for dask arrays while dask's `array.query-planning` is on.

    That mode has few functions, and its elementwise ones make float32 * 2 a float64. Calling the
    result raises `NotImplementedError` for all but elementwise functions and common reductions.
    """
    import dask.array as da
    from dask.array.core import elemwise

    from draster.scheduling.graphs.query_planning import as_graph_array, as_user_array

    def planned(*args: Any, **options: Any) -> Any:
        if any(map(_is_array, options.values())) or not any(map(is_dask, args)):
            raise NotImplementedError(name)
        if strategy is Strategy.FUSED:
            on_chunks = functools.partial(find(_LIBRARIES[device]), **options)
            operands = [as_graph_array(x) if is_dask(x) else x for x in args]
            return as_user_array(elemwise(on_chunks, *operands))
        if (short := name.removeprefix("numpy.")).removeprefix("nan") not in _PLANNED_REDUCTIONS:
            raise NotImplementedError(name)
        function = find("dask.array") if short == name else getattr(da, short)
        first, *rest = args
        result = function(as_user_array(first), *rest, **options)
        # Over all axes, that mode declares the maximum of int32 to be int64.
        sample = find("numpy")(np.ones((2,) * first.ndim, first.dtype), *rest, **options)
        return result.astype(sample.dtype)

    return planned


def _accumulated(
    name: str, library: str, function: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    """Call `function`, in float32 if its result is narrower, and round only at the end."""
    arrays: list[Any] = []
    _each_array(arrays.append, (args[:1] if name.endswith("reduceat") else args, *options.values()))
    dtype = accumulation.narrow_result(name, library, [x.dtype for x in arrays], options)
    if dtype is None:
        return function(*args, **options)
    wide = {key: _each_array(accumulation.widened, value) for key, value in options.items()}
    if wide.get("dtype") is not None:
        wide["dtype"] = np.float32
    found = function(*_each_array(accumulation.widened, args), **wide)
    return _each_result(lambda result: accumulation.rounded(result, dtype), found)


def _each_array(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_each_array(function, item) for item in value])
    return function(value) if _is_array(value) and not _holds_objects(value) else value


def _is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") or is_lazy(value)


def _holds_objects(value: Any) -> bool:
    """Detect an object array, which NumPy can compare with although draster cannot hold it."""
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def _each_result(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_each_result(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    plain = hasattr(value, "shape") and isinstance(getattr(value, "dtype", None), np.dtype)
    return function(value) if plain and not value.dtype.hasobject else value


def _result_expr(result: Any) -> Expr:
    if is_dask(result) and math.isnan(result.size):
        result = result.compute_chunk_sizes()
    return to_expr(result)


def _read_only(array: Any) -> Any:
    """Return a read-only view, so that a function that works in place cannot change a source."""
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def _as_dask(array: Any, whole_axes: Sequence[int] | None = ()) -> Any:
    if not is_lazy(array):
        return to_buffer(array)
    if whole_axes is None:
        whole_axes = range(array.ndim)
    whole = np.lib.array_utils.normalize_axis_tuple(whole_axes, array.ndim, allow_duplicate=True)
    chunks = tuple([-1 if axis in whole else "auto" for axis in range(array.ndim)])
    if is_dask(array):
        return array.rechunk(chunks) if whole else array
    return values.to_dask(to_expr(array), chunks if whole else "auto")


def _fused(
    array_type: type[Handle], find: Finder, args: Sequence[Any], options: Mapping[str, Any]
) -> Handle | None:
    """Return a formula, or None unless each operand is a constant or a formula of one array."""
    named: list[Any] = []
    _each_array(named.append, list(options.values()))
    if named or any(isinstance(arg, list | tuple) or is_dask(arg) for arg in args):
        return None
    exprs = {place: to_expr(arg) for place, arg in enumerate(args) if _is_array(arg)}
    if any(device_of(expr) != "cpu" or reads_dask(expr) for expr in exprs.values()):
        return None  # blocks that dask or a GPU holds are better computed on there
    shape = np.broadcast_shapes(*[expr.shape for expr in exprs.values()])
    operands, varying = list(args), {}
    for place, expr in exprs.items():
        one = expr.children[0] if _repeats_one(expr) else expr
        if one.size == 1 and values.in_memory(one):
            operands[place] = values.load_copy(build.reshape(one, ()), "a constant")
        else:
            varying[place] = Formula(expr)
    if not varying:
        constant = build.from_array(np.asarray(find("numpy")(*operands, **options)))
        like = next((expr for expr in exprs.values() if expr.shape == shape), constant)
        return array_type(ops.broadcast_to(constant, shape).with_metadata(formulas.layout_of(like)))

    # Extend the operands' formulas if possible; a long one instead becomes the next one's base.
    extended = {p: getattr(args[p], "_formula", None) or own for p, own in varying.items()}
    for chosen in (extended, varying):
        base = next(iter(chosen.values())).base
        terms = [chosen[p].term if p in chosen else x for p, x in enumerate(operands)]
        formula = Formula(base, Term(find("numpy"), tuple(terms), dict(options)))
        shared = all(other.base is base for other in chosen.values())
        if shared and base.shape == shape and formula.term.count() <= formulas.MAX_TERMS:
            return array_type(formulas.mapped(formula))._with_formula(formula)
    return None


def _repeats_one(expr: Expr) -> bool:
    return isinstance(expr, Affine) and expr.children[0].size == 1 and expr.size > 1
