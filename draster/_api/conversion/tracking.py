"""Detect arrays that PyTorch or JAX follows: reading their memory would lose a gradient, or put a
constant in a trace."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from draster._extras import is_instance

F = TypeVar("F", bound=Callable[..., Any])


class TrackedError(TypeError):
    """Raised when a tracked array reaches code that works on memory."""

    def __init__(self, message: str, array: Any = None) -> None:
        super().__init__(message)
        self.array = array


def check_untracked(array: Any) -> None:
    symbolic = is_instance(array, "jax.core", "Tracer") or is_instance(array, "torch.fx", "Proxy")
    if symbolic or (is_instance(array, "torch", "Tensor") and is_traced(array)):
        raise TrackedError(
            "this array is being traced, or holds no values; only draster's rearranging functions "
            "take such arrays, so use the framework's own function here",
            array,
        )
    if is_instance(array, "torch", "Tensor") and needs_gradient(array):
        raise TrackedError(
            "this tensor requires gradients, which only draster's rearranging functions track; "
            "pass `tensor.detach()` to use its values alone",
            array,
        )


def needs_gradient(tensor: Any) -> bool:
    return tensor.requires_grad and sys.modules["torch"].is_grad_enabled()


def is_traced(tensor: Any) -> bool:
    """Return whether a compiler, a tracer, `torch.func` or forward-mode autograd follows it."""
    torch = sys.modules["torch"]
    return (
        torch.compiler.is_dynamo_compiling()
        or torch.jit.is_tracing()
        or tensor.is_meta
        or isinstance(tensor, torch._subclasses.FakeTensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        or torch._is_functional_tensor(tensor)
        or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
        or _is_recording()
    )


def _is_recording() -> bool:
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return tracer is not None and tracer.get_proxy_mode() is not None


def uncompiled(function: F) -> F:
    """Return `function` hidden from `torch.compile`, which cannot follow NumPy's memory."""
    if "torch._dynamo" not in sys.modules:  # it takes a second to import
        return function
    return sys.modules["torch"].compiler.disable(function)


def constant(function: F) -> F:
    """Do as `torch.compiler.assume_constant_result` does, without importing PyTorch."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
