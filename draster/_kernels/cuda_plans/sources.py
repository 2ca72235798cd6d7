"""Assemble a kernel's source code and compiler options."""

from __future__ import annotations

from importlib import resources

from draster._kernels.cuda_plans.loops import Variant

_MAX_REGISTERS = 80  # of a thread: with more, the largest block of tiled.cu could not start


def source_of(variant: Variant) -> str:
    # Joined here, not by #include, so that CuPy's cache on disk sees a change to any file.
    folder = resources.files("draster._kernels") / "cuda"
    names = "common.cuh", *["casts.cuh"] * _casts(variant), f"{variant.name}.cu"
    return "".join((folder / name).read_text() for name in names)


def options_of(variant: Variant) -> tuple[str, ...]:
    limit = [f"--maxrregcount={_MAX_REGISTERS}"] * _casts(variant)
    return ("--std=c++17", *limit, *(f"-D{name}={value}" for name, value in variant.constants))


def _casts(variant: Variant) -> bool:
    return "FROM" in dict(variant.constants)
