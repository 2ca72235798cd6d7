"""Compile the kernels with Numba into object files that need only the C library."""

from __future__ import annotations

import inspect
import multiprocessing
from typing import Any

import llvmlite.binding as llvm
import numba

from draster._kernels.cpu import (
    cast_loops,
    direct,
    entries,
    feistel,
    gather_loops,
    strips,
    threads,
    tiled,
)
from draster._kernels.cpu.layout import CAST_LANES
from draster._kernels.cpu.native import foresees_rows, has_half, permutes_lines

# Two halves that do not call each other, to compile at the same time.
HALVES = (
    (tiled.run_tiles, entries.describe, cast_loops.cast_run),
    (
        strips.run_strips,
        direct.copy_region,
        entries.copy_views,
        entries.run_rows,
        entries.move_runs,
        cast_loops.cast_rows,
        gather_loops.pick_rows,
        gather_loops.compress_parts,
        gather_loops.triangle_rows,
        gather_loops.zip_runs,
        threads.launch,
        threads.serve,
        threads.work,
    ),
)
_LINKED_LATER = (
    "copy_region",
    "work",
    "look_up",
    "foresees_rows",
    "permutes_lines",
    "pick_line",
    "from_half",
    "to_half",
    "memcpy",
    "memset",
)

_LIBC = """
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
define i64 @draster_memcpy(i64 %dst, i64 %src, i64 %n) alwaysinline {
  %d = inttoptr i64 %dst to ptr
  %s = inttoptr i64 %src to ptr
  call ptr @memcpy(ptr %d, ptr %s, i64 %n)
  ret i64 0
}
define i64 @draster_memset(i64 %dst, i64 %byte, i64 %n) alwaysinline {
  %d = inttoptr i64 %dst to ptr
  %b = trunc i64 %byte to i32
  call ptr @memset(ptr %d, i32 %b, i64 %n)
  ret i64 0
}
"""


def lower(half: int) -> list[str]:
    """Return Numba's LLVM IR for each kernel of one half. It is the same for any processor."""
    for name in _LINKED_LATER:
        llvm.add_symbol(f"draster_{name}", 1)  # Numba links a copy of its own, which never runs
    modules = [feistel.SOURCE] if half == 0 else []
    for kernel in HALVES[half]:
        signature = numba.int64(*[numba.int64] * len(inspect.signature(kernel).parameters))
        compiled = numba.cfunc(signature, error_model="numpy")(kernel)
        name = f"draster_{kernel.__name__}"
        modules.append(compiled.inspect_llvm().replace(compiled.native_name, name))
    return modules


def link(modules: list[str], machine: Any, features: str) -> Any:
    """Link and optimise the modules into one, for the target `machine`."""
    own = (
        _look_up(machine.triple, features),
        _half_casts(has_half(machine.triple, features)),
        _line_permutes(permutes_lines(features)),
        _constant("foresees_rows", foresees_rows(features)),
    )
    linked = llvm.parse_assembly("\n".join([_LIBC, *own]))
    linked.triple, linked.data_layout = machine.triple, str(machine.target_data)
    for text in modules:
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = linked.triple, linked.data_layout
        linked.link_in(module)
    exported = {f"draster_{kernel.__name__}" for half in HALVES for kernel in half}
    exported.add(feistel.NAME)
    for value in (*linked.functions, *linked.global_variables):
        if not value.is_declaration and value.name not in exported:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(linked, builder)
    return linked


def target_machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=1, codemodel="jitdefault", jit=True)


def build(triple: str, cpu: str, features: str) -> list[bytes]:
    """Compile both halves to object files. This forks, so call it in a process of its own."""
    numba.njit("int64()")(lambda: 0)  # Numba sets itself up on first use: let that be once
    # A pool would need shared memory, which a locked-down container lacks.
    forking = multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe(duplex=False)
    target = triple, cpu, features

    def send_half() -> None:
        receiver.close()  # or else sending would block forever if the parent is killed
        sender.send(_build_half(0, *target))

    other = forking.Process(target=send_half, daemon=True)
    other.start()
    sender.close()
    halves = [_build_half(1, *target), receiver.recv()]
    other.join()
    return halves


def _build_half(half: int, triple: str, cpu: str, features: str) -> bytes:
    machine = target_machine(triple, cpu, features)
    return machine.emit_object(link(lower(half), machine, features))


def _constant(name: str, value: bool) -> str:
    return f"define i64 @draster_{name}() alwaysinline {{ ret i64 {int(value)} }}"


def _half_casts(supported: bool) -> str:
    """Return the IR that casts to and from float16.

    Without instructions for it LLVM would call a library that may be absent. These functions then
    trap, and `casting` never chooses their loops.
    """
    words, floats, shorts, halves = (
        f"<{CAST_LANES} x {kind}>" for kind in ("i32", "float", "i16", "half")
    )
    lines = ["declare void @llvm.trap()"]
    for name, change, (given, old, new, result) in (
        ("to_half", "fptrunc", (words, floats, halves, shorts)),
        ("from_half", "fpext", (shorts, halves, floats, words)),
    ):
        body = [
            f"%old = bitcast {given} %bits to {old}",
            f"%new = {change} {old} %old to {new}",
            f"%out = bitcast {new} %new to {result}",
            f"ret {result} %out",
        ]
        lines.append(f"define {result} @draster_{name}({given} %bits) alwaysinline {{")
        lines += [*(body if supported else ["call void @llvm.trap()", "unreachable"]), "}"]
    return "\n".join(lines)


def _line_permutes(supported: bool) -> str:
    """Return the IR of `vectors.funnel`'s permute, and a constant that drops its users without."""
    line, name = "<64 x i8>", "llvm.x86.avx512.vpermi2var.qi.512"
    body = [f"%out = call {line} @{name}({line} %a, {line} %at, {line} %b)", f"ret {line} %out"]
    return "\n".join(
        [
            f"declare {line} @{name}({line}, {line}, {line})" * supported,
            _constant("permutes_lines", supported),
            f"define {line} @draster_pick_line({line} %a, {line} %b, {line} %at) alwaysinline {{",
            *(body if supported else ["unreachable"]),
            "}",
        ]
    )


def _look_up(triple: str, features: str) -> str:
    """Return the IR of `vectors.look_up`: LLVM has no portable shuffle by a run-time mask."""
    lane = "<16 x i8>"
    start = f"define {lane} @draster_look_up({lane} %lane, {lane} %picks) alwaysinline {{"
    if triple.startswith(("aarch64", "arm64")):
        name = "llvm.aarch64.neon.tbl1.v16i8"
    elif "+ssse3" in features.split(","):
        name = "llvm.x86.ssse3.pshuf.b.128"
    else:
        lines = [start, f"%out0 = freeze {lane} zeroinitializer"]
        for k in range(16):
            lines += [
                f"%pick{k} = extractelement {lane} %picks, i32 {k}",
                f"%used{k} = icmp sge i8 %pick{k}, 0",
                f"%at{k} = and i8 %pick{k}, 15",
                f"%found{k} = extractelement {lane} %lane, i8 %at{k}",
                f"%byte{k} = select i1 %used{k}, i8 %found{k}, i8 0",
                f"%out{k + 1} = insertelement {lane} %out{k}, i8 %byte{k}, i32 {k}",
            ]
        return "\n".join([*lines, f"ret {lane} %out16", "}"])
    call = f"%out = call {lane} @{name}({lane} %lane, {lane} %picks)"
    declaration = f"declare {lane} @{name}({lane}, {lane})"
    return "\n".join([declaration, start, call, f"ret {lane} %out", "}"])
