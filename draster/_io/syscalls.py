"""Loops over system calls that run without the GIL.

Threads that hand the GIL over at every short `pread` run slower than one thread alone. The loops
are LLVM's text: they compile in milliseconds, where Numba would take 100 MiB of the budget.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from draster._kernels import jit

_SOURCE = """
declare i64 @pread(i32, i8*, i64, i64)
declare i64 @pwrite(i32, i8*, i64, i64)
declare i64 @lseek(i32, i64, i32)
declare i32 @open(i8*, i32, ...)
declare i32 @close(i32)

; Move `count` runs, `stride` apart in the file and packed in memory, until one fails or is short.
; Returns how many were moved.
define i64 @transfer(i64 %write, i64 %file, i8* %memory, i64 %offset, i64 %size, i64 %count,
                     i64 %stride) {
start:
  %fd = trunc i64 %file to i32
  %writing = icmp ne i64 %write, 0
  %move = select i1 %writing, i64 (i32, i8*, i64, i64)* @pwrite, i64 (i32, i8*, i64, i64)* @pread
  br label %loop
loop:
  %i = phi i64 [0, %start], [%next, %run]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %run, label %end
run:
  %packed = mul i64 %i, %size
  %address = getelementptr i8, i8* %memory, i64 %packed
  %step = mul i64 %i, %stride
  %at = add i64 %offset, %step
  %moved = call i64 %move(i32 %fd, i8* %address, i64 %size, i64 %at)
  %next = add i64 %i, 1
  %whole = icmp eq i64 %moved, %size
  br i1 %whole, label %loop, label %end
end:
  ret i64 %i
}

; Read one run from each file, until one is missing, has another size, or fails.
; A row is the path, the file's size, the offset, the run's size and the memory.
%Row = type {i8*, i64, i64, i64, i8*}
define i64 @read_files(i8* %table, i64 %count, i64 %flags) {
start:
  %rows = bitcast i8* %table to %Row*
  %mode = trunc i64 %flags to i32
  br label %loop
loop:
  %i = phi i64 [0, %start], [%next, %read]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %open, label %end
open:
  %place = getelementptr %Row, %Row* %rows, i64 %i
  %row = load %Row, %Row* %place
  %path = extractvalue %Row %row, 0
  %fd = call i32 (i8*, i32, ...) @open(i8* %path, i32 %mode)
  %opened = icmp sge i32 %fd, 0
  br i1 %opened, label %read, label %end
read:
  %expected = extractvalue %Row %row, 1
  %offset = extractvalue %Row %row, 2
  %size = extractvalue %Row %row, 3
  %memory = extractvalue %Row %row, 4
  %length = call i64 @lseek(i32 %fd, i64 0, i32 2)
  %moved = call i64 @pread(i32 %fd, i8* %memory, i64 %size, i64 %offset)
  %closed = call i32 @close(i32 %fd)
  %next = add i64 %i, 1
  %sized = icmp eq i64 %length, %expected
  %whole = icmp eq i64 %moved, %size
  %good = and i1 %sized, %whole
  br i1 %good, label %loop, label %end
end:
  ret i64 %i
}
"""


def _bind(name: str, arguments: int) -> Any:
    """Compile a loop. If that fails, return one that moves nothing: its caller then does it all."""
    try:
        address = _engine().get_function_address(name)
    except Exception as error:  # a broken installation can raise anything
        jit.warn_unavailable(error)
        return lambda *arguments: 0
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)(address)


_engine = functools.cache(lambda: jit.load(_SOURCE))
transfer = _bind("transfer", 7)
read_files = _bind("read_files", 3)
