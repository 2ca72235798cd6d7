"""Load the compiled kernels, building them once for each machine.

Numba runs in a child process and only on a cold cache. It takes a second and over 100 MiB that a
process never gets back, which would not fit a small memory budget.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import marshal
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np

from draster._kernels import jit
from draster._kernels.cpu import layout

# Numba would import SciPy and YAML if it saw them, and needs neither. Leaving by `_exit` skips a
# slow teardown. Anything that an import prints goes to stderr, not into the result.
_BUILD = """
import gc, marshal, os, sys
gc.disable()
out = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = sys.argv[4:]
sys.modules["scipy"] = sys.modules["yaml"] = None
from draster._kernels.cpu.build import build
out.write(bytes(8) + b"kernels" + marshal.dumps(build(*sys.argv[1:4])))
out.flush()
os._exit(0)
"""
_RESULT_MARK = bytes(8) + b"kernels"  # tells the result from what any other program prints
_DIGEST_BYTES = hashlib.sha256().digest_size
_locks: dict[int, threading.Lock] = {}


class Library:
    """Loads the result of `compile_for`. Calls release the GIL, apart from `describe`."""

    def __init__(self, object_code: bytes) -> None:
        self._engine = jit.load(object_files=marshal.loads(object_code))
        word, array = ctypes.c_int64, ctypes.py_object
        self.copy_views = self._bind("copy_views", array, array, word, word)
        self.run_rows = self._bind("run_rows", ctypes.c_void_p)
        self.move_runs = self._bind("move_runs", ctypes.c_void_p)
        self.run_tiles = self._bind("run_tiles", ctypes.c_void_p)
        self.run_strips = self._bind("run_strips", ctypes.c_void_p)
        self.cast_rows = self._bind("cast_rows", ctypes.c_void_p)
        self.pick_rows = self._bind("pick_rows", ctypes.c_void_p)
        self.compress_parts = self._bind("compress_parts", ctypes.c_void_p)
        self.triangle_rows = self._bind("triangle_rows", ctypes.c_void_p)
        self.zip_runs = self._bind("zip_runs", ctypes.c_void_p)
        self.cast_run_address = self._engine.get_function_address("draster_cast_run")
        triple, _, features = host()
        self.has_half = has_half(triple, features)
        self.permutes_lines = permutes_lines(features)
        self.foresees_rows = foresees_rows(features)
        launch = self._bind("launch", word, word, ctypes.c_void_p, ctypes.c_void_p, *[word] * 4)
        mail = np.zeros(layout.MAILBOXES * layout.LINE_BYTES // 8, np.int64)
        ctypes.pythonapi.Py_IncRef(array(mail))  # a thread may still wait there while Python exits
        serve = self._engine.get_function_address("draster_serve")
        self.launch = functools.partial(launch, serve, mail.ctypes.data)
        self.feistel = self._bind("feistel", *[word] * 6)
        self.describe = self._bind("describe", array, word, word, prototype=ctypes.PYFUNCTYPE)

    def _bind(self, name: str, *arguments: Any, prototype: Any = ctypes.CFUNCTYPE) -> Any:
        address = self._engine.get_function_address(f"draster_{name}")
        return prototype(ctypes.c_int64, *arguments)(address)


@functools.cache
def available() -> bool:
    """Load the kernels and return True, or warn and return False."""
    # One thread tries for all. A forked child gets its own lock, as the parent's may be held.
    with _locks.setdefault(os.getpid(), threading.Lock()):
        error = _load_error()
    if error is not None:
        jit.warn_unavailable(error)
    return error is None


@functools.cache
def is_built() -> bool:
    """Return whether the cache held this machine's kernels when first asked."""
    try:
        return _cache_path(host()).exists()
    except Exception:  # `available` reports a broken installation
        return False


@functools.cache
def _load_error() -> Exception | None:
    try:
        library()
    except Exception as error:  # a broken installation can raise anything
        return error.with_traceback(None)
    return None


@functools.cache
def library() -> Library:
    if not _structs_match():
        raise RuntimeError("this Python or NumPy lays out its objects in an unknown way")
    jit.load()  # fail before compiling, if no code can be run
    return Library(_object_code(host()))


def _structs_match() -> bool:
    """Check that the fields of arrays and tuples lie where the kernels read them."""
    if (sys.implementation.name, sys.byteorder, np.intp().itemsize) != ("cpython", "little", 8):
        return False
    array = np.empty((2, 3, 5), np.int16)[1:, ::-1, ::2]
    items = (array,)
    fields = _words(id(array), np.ndarray.__basicsize__ // 8)
    return (
        _words(id(items), layout.TUPLE_ITEMS + 1)[-1] == id(array)
        and fields[layout.OBJECT_TYPE] == id(np.ndarray)
        and fields[layout.ARRAY_DATA] == array.ctypes.data
        and fields[layout.ARRAY_NDIM] & layout.C_INT == array.ndim
        and fields[layout.ARRAY_DTYPE] == id(array.dtype)
        # Pointers are followed last, once the fields on both sides of them have matched.
        and _words(fields[layout.ARRAY_SHAPE], array.ndim) == array.shape
        and _words(fields[layout.ARRAY_STRIDES], array.ndim) == array.strides
    )


def _words(address: int, count: int) -> tuple[int, ...]:
    return tuple((ctypes.c_int64 * count).from_address(address))


def host() -> tuple[str, str, str]:
    """Return this processor's LLVM triple, name and features."""
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the name then implies them
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def has_half(triple: str, features: str) -> bool:
    """Return whether the processor has instructions that cast to and from float16."""
    return triple.startswith(("aarch64", "arm64")) or {"+f16c", "+avx"} <= set(features.split(","))


def permutes_lines(features: str) -> bool:
    """Return whether one instruction picks a cache line's worth of bytes from two registers."""
    return {"+avx512bw", "+avx512vbmi"} <= set(features.split(","))


def foresees_rows(features: str) -> bool:
    """Return whether prefetching only slows a walk through adjacent lines, as on AMD's Zen."""
    return "+clzero" in features.split(",")  # which no other processor has


def compile_for(target: tuple[str, str, str]) -> bytes:
    """Return marshalled object files for `target`. Raises `RuntimeError` if the build fails."""
    if not sys.executable or getattr(sys, "frozen", False):  # a frozen program would run itself
        raise RuntimeError("could not compile the CPU kernels: there is no Python to start")
    settings = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    settings |= {"NUMBA_OPT": "0", "OPENBLAS_NUM_THREADS": "1"}  # `build.link` optimises
    path = [str(Path(__file__).parents[3]), *map(str, sys.path)]
    command = [sys.executable, "-P", "-c", _BUILD, *target, *path]
    child = subprocess.run(command, env=settings, stdin=subprocess.DEVNULL, capture_output=True)
    code = child.stdout.partition(_RESULT_MARK)[2]
    if child.returncode or not code:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = reason or f"{sys.executable} ended with status {child.returncode} and no result"
        raise RuntimeError(f"could not compile the CPU kernels: {reason}")
    return code


def _object_code(target: tuple[str, str, str]) -> bytes:
    path = _cache_path(target)
    if cached := _read(path):
        return cached
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without a writable cache, each process compiles
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(path.with_suffix(".lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a forked child shares the lock
        if cached := _read(path):
            return cached
        code = compile_for(target)
        with contextlib.suppress(OSError):
            path.write_bytes(hashlib.sha256(code).digest() + code)
        return code


def _cache_path(target: tuple[str, str, str]) -> Path:
    import llvmlite

    key = hashlib.sha256(
        repr((target, llvmlite.__version__, sys.implementation.cache_tag)).encode()
    )
    key.update(sys.abiflags.encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        key.update(source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = home if os.path.isabs(home) else os.devnull  # no home: never the working folder
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or home, "draster")
    return folder / f"kernels-{key.hexdigest()[:32]}.code"


def _read(path: Path) -> bytes | None:
    """Return the cached code, or None if it is missing, half written or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None
