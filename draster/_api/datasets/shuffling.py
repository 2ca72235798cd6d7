"""Shuffle one array, or all the arrays of a group so that their rows stay aligned."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

from draster._api.datasets import conventions
from draster._api.datasets.files import matching
from draster._api.datasets.group import Group
from draster._api.datasets.joining import listed
from draster._api.lazy.array import Array
from draster._expr.nodes import Expr
from draster._expr.shuffling import shuffle

_HINT = "name the arrays to shuffle with --apply-to"


def shuffled(
    x: Array | Group,
    seed: int,
    apply_to: Sequence[str],
    unedited: Array | Group | None,
    files: int | None,
) -> Array | Group:
    """Shuffle the first axis of the data, and that dimension wherever else it is.

    If a pattern or selection made `x` of `unedited`, then `apply_to` may well omit the labels.
    `files` is how many were stacked, if any.
    """
    whole = {"": x._expr} if isinstance(x, Array) else {name: a._expr for name, a in x.items()}
    arrays = {name: expr for name, expr in whole.items() if expr.ndim}
    variables = {name: expr.metadata for name, expr in whole.items()}
    data = [name for name in conventions.data_variables(variables) if name in arrays]
    named = matching(list(whole), apply_to, "the source") if apply_to else data or arrays
    if not (chosen := [name for name in named if name in arrays]):
        raise ValueError("--shuffle needs an array with at least one axis")
    if len(arrays) == 1 and len(shape := arrays[chosen[0]].shape) > 1 and shape[0] == files:
        warnings.warn(
            "--shuffle changes only the order of the files, which are stacked; "
            "to shuffle their rows, add --concat 0",
            stacklevel=2,
        )
    if isinstance(x, Array):
        return Array(shuffle(x._expr, seed, 0))
    alike = [name for name in data if name not in chosen and _alike(arrays, chosen[0], name)]
    if isinstance(unedited, Group):
        chosen += alike
        old = {name: a._expr for name, a in unedited.items() if a.ndim}
        if chosen[0] in old:
            alike = [name for name in data if name in old and _alike(old, chosen[0], name)]
    leading = chosen if apply_to else _leading(arrays, chosen)
    _check_lengths(arrays, leading)
    dims = {_dims(arrays[name])[0] for name in leading} - {None}
    changed = {}
    for name, expr in arrays.items():
        axes = [
            a for a, dim in enumerate(_dims(expr)) if dim in dims or (name in leading and not a)
        ]
        if axes and name in data and name not in chosen:
            raise ValueError(
                f"--shuffle would move {leading[0]!r} and not {name!r}, though they share a "
                "dimension; add it to --apply-to"
            )
        for axis in axes:
            _check_lengths(arrays, [leading[0], name], axis)
            expr = shuffle(expr, seed, axis)
            changed[name] = Array(expr)
    if behind := [name for name in alike if name not in changed]:
        warnings.warn(
            f"--shuffle moves {chosen[0]!r} and not {listed(behind)}, with as many rows; "
            "to keep them aligned, add those to --apply-to",
            stacklevel=2,
        )
    return x | changed


def _alike(arrays: Mapping[str, Expr], name: str, other: str) -> bool:
    """Tell whether two arrays may hold the same samples along their first axes."""
    x, y = arrays[name], arrays[other]
    return x.shape[0] == y.shape[0] and len({_dims(x)[0], _dims(y)[0]} - {None}) < 2


def _leading(arrays: Mapping[str, Expr], data: Sequence[str]) -> list[str]:
    """Return the arrays whose first axis holds the samples. Raise `ValueError` if in doubt."""
    main = max(data, key=lambda name: arrays[name].ndim)
    dims, leading = _dims(arrays[main]), [main]
    for name in data:
        own = _dims(x := arrays[name])
        if dims[0] is None or own[0] is None:
            leading.append(name)
        elif own[0] != dims[0]:
            alike = x.shape[0] == arrays[main].shape[0] and not {*own} & {*dims}
            if alike or x.ndim == len(dims):
                raise ValueError(
                    f"--shuffle could mean the dimension {dims[0]!r} of {main!r}, or {own[0]!r} "
                    f"of {name!r}; {_HINT}"
                )
    return leading


def _check_lengths(arrays: Mapping[str, Expr], names: Sequence[str], axis: int = 0) -> None:
    length = arrays[names[0]].shape[0]
    for name in names[1:]:
        if arrays[name].shape[axis] != length:
            raise ValueError(
                f"--shuffle cannot keep {names[0]!r} and {name!r} aligned: they have {length:,} "
                f"and {arrays[name].shape[axis]:,} rows; {_HINT}"
            )


def _dims(x: Expr) -> tuple[str | None, ...]:
    return x.metadata.dims or (None,) * x.ndim
