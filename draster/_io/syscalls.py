"""Loops over system calls and other C functions that run without the GIL.

Threads that hand the GIL over at every short `pread` run slower than one thread alone. The loops
are LLVM's text: they compile in milliseconds, where Numba would take 100 MiB of the budget.
"""

from __future__ import annotations

import array
import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from draster._kernels import Int64s, jit, kernels_for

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

; Read one run for each row: the path, the offset, the size and the memory. The size is replaced
; by how many bytes were read, or by minus `errno` if the file did not open, or else by -1.
; Neighbours with the same path share a descriptor.
%Run = type {i8*, i64, i64, i8*}
define i64 @read_runs(%Run* %rows, i64 %count, i64 %flags, i32* ()* %find_errno) {
start:
  %mode = trunc i64 %flags to i32
  %errno = call i32* %find_errno()
  br label %loop
loop:
  %i = phi i64 [0, %start], [%next, %done]
  %held = phi i32 [-1, %start], [%kept, %done]
  %held_path = phi i8* [null, %start], [%path, %done]
  %more = icmp slt i64 %i, %count
  %holding = icmp sge i32 %held, 0
  br i1 %more, label %load, label %leave
load:
  %place = getelementptr %Run, %Run* %rows, i64 %i
  %row = load %Run, %Run* %place
  %path = extractvalue %Run %row, 0
  %same = icmp eq i8* %path, %held_path
  br i1 %holding, label %compare, label %open
compare:
  br i1 %same, label %read, label %close
close:
  %closed = call i32 @close(i32 %held)
  br label %open
open:
  %new = call i32 (i8*, i32, ...) @open(i8* %path, i32 %mode)
  %opened = icmp sge i32 %new, 0
  br i1 %opened, label %read, label %refused
refused:
  %code = load i32, i32* %errno
  %wide = sext i32 %code to i64
  %negative = sub i64 0, %wide
  br label %done
read:
  %fd = phi i32 [%held, %compare], [%new, %open]
  %offset = extractvalue %Run %row, 1
  %size = extractvalue %Run %row, 2
  %memory = extractvalue %Run %row, 3
  %moved = call i64 @pread(i32 %fd, i8* %memory, i64 %size, i64 %offset)
  br label %done
done:
  %kept = phi i32 [-1, %refused], [%fd, %read]
  %result = phi i64 [%negative, %refused], [%moved, %read]
  %answer = getelementptr %Run, %Run* %rows, i64 %i, i32 2
  store i64 %result, i64* %answer
  %next = add i64 %i, 1
  br label %loop
leave:
  br i1 %holding, label %release, label %end
release:
  %released = call i32 @close(i32 %held)
  br label %end
end:
  ret i64 %i
}

; Do as `read_runs`, with offsets from the end of each file. Any failure gives -1.
define i64 @read_ends(%Run* %rows, i64 %count, i64 %flags) {
start:
  %mode = trunc i64 %flags to i32
  br label %loop
loop:
  %i = phi i64 [0, %start], [%next, %loop]
  %place = getelementptr %Run, %Run* %rows, i64 %i
  %row = load %Run, %Run* %place
  %path = extractvalue %Run %row, 0
  %offset = extractvalue %Run %row, 1
  %size = extractvalue %Run %row, 2
  %memory = extractvalue %Run %row, 3
  %fd = call i32 (i8*, i32, ...) @open(i8* %path, i32 %mode)
  %at = call i64 @lseek(i32 %fd, i64 %offset, i32 2)
  %moved = call i64 @pread(i32 %fd, i8* %memory, i64 %size, i64 %at)
  %closed = call i32 @close(i32 %fd)
  %answer = getelementptr %Run, %Run* %rows, i64 %i, i32 2
  store i64 %moved, i64* %answer
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %loop, label %end
end:
  ret i64 %next
}

; Call a function of up to ten integers or pointers for each row of ten, whose first item is
; replaced by the result. On 64-bit systems a function ignores the arguments that it does not take.
define i64 @call_rows([10 x i64]* %rows, i64 %count,
                      i64 (i64, i64, i64, i64, i64, i64, i64, i64, i64, i64)* %function) {
start:
  br label %loop
loop:
  %i = phi i64 [0, %start], [%next, %run]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %run, label %end
run:
  %place = getelementptr [10 x i64], [10 x i64]* %rows, i64 %i
  %row = load [10 x i64], [10 x i64]* %place
  %a = extractvalue [10 x i64] %row, 0
  %b = extractvalue [10 x i64] %row, 1
  %c = extractvalue [10 x i64] %row, 2
  %d = extractvalue [10 x i64] %row, 3
  %e = extractvalue [10 x i64] %row, 4
  %f = extractvalue [10 x i64] %row, 5
  %g = extractvalue [10 x i64] %row, 6
  %h = extractvalue [10 x i64] %row, 7
  %j = extractvalue [10 x i64] %row, 8
  %k = extractvalue [10 x i64] %row, 9
  %result = call i64 %function(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f, i64 %g, i64 %h,
                               i64 %j, i64 %k)
  %answer = getelementptr [10 x i64], [10 x i64]* %rows, i64 %i, i64 0
  store i64 %result, i64* %answer
  %next = add i64 %i, 1
  br label %loop
end:
  ret i64 %i
}

; Each row is a function and four arguments. Its result takes the function's place.
define i64 @call_steps([5 x i64]* %rows, i64 %count) {
start:
  br label %loop
loop:
  %i = phi i64 [0, %start], [%next, %loop]
  %place = getelementptr [5 x i64], [5 x i64]* %rows, i64 %i
  %row = load [5 x i64], [5 x i64]* %place
  %address = extractvalue [5 x i64] %row, 0
  %function = inttoptr i64 %address to i64 (i64, i64, i64, i64)*
  %a = extractvalue [5 x i64] %row, 1
  %b = extractvalue [5 x i64] %row, 2
  %c = extractvalue [5 x i64] %row, 3
  %d = extractvalue [5 x i64] %row, 4
  %result = call i64 %function(i64 %a, i64 %b, i64 %c, i64 %d)
  %answer = getelementptr [5 x i64], [5 x i64]* %rows, i64 %i, i64 0
  store i64 %result, i64* %answer
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %loop, label %end
end:
  ret i64 %next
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
_read_runs = _bind("read_runs", 4)
_read_ends = _bind("read_ends", 3)
_call_steps = _bind("call_steps", 2)
_call_rows = _bind("call_rows", 3)

libc = ctypes.CDLL(None)
_find_errno = getattr(libc, "__errno_location", None) or getattr(libc, "__error", None)


def call_each(function: Any, count: int, *arguments: Int64s | int) -> Int64s:
    """Call a C function `count` times, and return its results. Arguments are integers or arrays.

    Only the low half of a result counts if the function returns an `int`. Raises `OSError` if
    compiled code cannot run.
    """
    return _run(_call_rows, count, 10, arguments, _pointer(function))[:, 0]


def read_runs(paths: Int64s, starts: Int64s, sizes: Int64s | int, memory: Int64s) -> Int64s:
    """Read a run of each file, whose path is at an address. Return how many bytes each gave.

    That is negative after an error, and `-errno.ENOENT` only if there is no such file.
    """
    columns, flags = (paths, starts, sizes, memory), os.O_RDONLY | os.O_CLOEXEC
    return _run(_read_runs, len(paths), 4, columns, flags, _pointer(_find_errno))[:, 2]


def read_ends(paths: Int64s, size: int, memory: Int64s) -> Int64s:
    """Do as `read_runs` for the last `size` bytes of one or more files. Any error gives -1."""
    columns, flags = (paths, -size, size, memory), os.O_RDONLY | os.O_CLOEXEC
    return _run(_read_ends, len(paths), 4, columns, flags)[:, 2]


def reading_step(rows: int, count: int) -> tuple[int, ...]:
    """Return a step that does as `read_runs` for rows of its four arguments, at an address.

    How many bytes a row gave takes its size's place. Raises `OSError` if compiled code cannot run.
    """
    if not isinstance(_read_runs, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        raise OSError("compiled code cannot run")
    return _pointer(_read_runs), rows, count, os.O_RDONLY | os.O_CLOEXEC, _pointer(_find_errno)


def call_steps(steps: Sequence[int]) -> Int64s:
    """Call one or more C functions, each followed by four arguments, and return their results."""
    table = np.frombuffer(array.array("q", steps), np.int64).reshape(-1, 5)
    if _call_steps(table.ctypes.data, len(table)) != len(table):
        raise OSError("compiled code cannot run")
    return table[:, 0]


def _run(loop: Any, count: int, width: int, columns: Sequence[Any], *arguments: int) -> Int64s:
    table = np.empty((count, width), np.int64)
    for number, column in enumerate(columns):
        table[:, number] = column
    if loop(kernels_for("cpu").address(table), count, *arguments) != count:
        raise OSError("compiled code cannot run")
    return table


def _pointer(function: Any) -> int:
    if function is None:
        raise OSError("the C library is of an unknown kind")
    return ctypes.c_int64.from_address(ctypes.addressof(function)).value
