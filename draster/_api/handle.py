"""The state of a lazy array, apart from its methods.

The code behind those methods needs to recognise a `draster.Array` and to read its expression, but
cannot import the class that imports it. So it knows only this base, and is given the class as
`array_type` where it makes a result.
"""

from __future__ import annotations

from typing import Any, Self

from draster._api.formulas import Formula
from draster._expr.nodes import Expr


class Handle:
    """Refers to an immutable expression, which an assignment replaces."""

    _formula: Formula | None = None  # the values as an elementwise function of another array's
    _unshared: Any = None  # the memory behind the expression, while nothing else can see it

    def __init__(self, expr: Expr, /) -> None:
        self._node = expr

    @property
    def _expr(self) -> Expr:
        """Return the expression to keep, after which an assignment must copy its memory."""
        self._unshared = None
        return self._node

    def _with_formula(self, formula: Formula | None) -> Self:
        self._formula = formula
        return self
