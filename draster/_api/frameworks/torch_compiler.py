"""Keep PyTorch's default compiler from failing on attention whose inputs are contiguous.

Inductor fuses such attention, which it first traces again. In PyTorch 2.13 that turns an integer
scale, as in `q @ k.mT / 8`, into a symbol that no input explains, and compiling ends in IndexError.
einops often escapes it, as its strided views are not fused; draster's results must be contiguous.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from draster._api.conversion.tracking import constant


@constant
def keep_constants_static() -> None:
    """Make the compilation in progress, and no other, take an integer constant for what it is."""
    with contextlib.suppress(AttributeError):  # these names are private, and may go
        context: Any = torch._guards.TracingContext.try_get()
        symbols = context.fake_mode.shape_env
        if "create_symbol" not in vars(symbols):
            static = torch.fx.experimental.symbolic_shapes.DimDynamic.STATIC
            symbols.create_symbol = functools.partial(_symbol, symbols.create_symbol, static)


def _symbol(create: Any, static: Any, *args: Any, **options: Any) -> Any:
    source: Any = args[1] if len(args) == 2 else None
    if type(source).__name__ == "ConstantSource" and str(source.name).startswith("sym_"):
        options.setdefault("dynamic_dim", static)
    return create(*args, **options)
