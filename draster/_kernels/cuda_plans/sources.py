"""Assemble a kernel's source code and compiler options."""

from __future__ import annotations

from importlib import resources

from draster._kernels.cuda_plans.loops import Variant


def source_of(variant: Variant) -> str:
    # Joined here, not by #include, so that CuPy's cache on disk sees a change to either file.
    folder = resources.files("draster._kernels") / "cuda"
    return "".join((folder / name).read_text() for name in ("common.cuh", f"{variant.name}.cu"))


def options_of(variant: Variant) -> tuple[str, ...]:
    return ("--std=c++17", *(f"-D{name}={value}" for name, value in variant.constants))
