"""Load machine code with llvmlite, and warn when that is not possible."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading
import warnings
from collections.abc import Iterable
from typing import Any

_warned = threading.Lock()  # taken by the first warning, and never released


def load(assembly: str = "", object_files: Iterable[bytes] = ()) -> Any:
    """Return an LLVM engine that holds the code, which stays mapped until the process ends.

    Raises `OSError` if the system forbids executable memory.
    """
    import llvmlite.binding as llvm

    _release_compiler_pages()  # those that the import ran, lest they add to the peak
    llvm.check_jit_execution()  # without this check, the first call into the code would crash
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(assembly), machine)
    for object_file in object_files:
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    # A thread that started late may still be running the code while Python exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    _release_compiler_pages()
    return engine


def _release_compiler_pages() -> None:
    """Give back the tens of MiB of LLVM's own code that have run. They are read again if needed."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for span, rights, *_, path in map(bytes.split, mappings):
            if rights == b"r-xp" and path.endswith(b"/libllvmlite.so"):
                start, stop = (int(edge, 16) for edge in span.split(b"-"))
                where = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
                ctypes.CDLL(None).madvise(*where, mmap.MADV_DONTNEED)


def warn_unavailable(error: Exception) -> None:
    """Warn, once in a process, that `error` keeps compiled code from being used."""
    if _warned.acquire(blocking=False):
        warnings.warn(
            "draster cannot use its compiled code and falls back to NumPy, which gives the same "
            f"results more slowly ({type(error).__name__}: {error})",
            RuntimeWarning,
            stacklevel=2,
        )
