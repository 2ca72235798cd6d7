"""Open a file in h5py, and ask the HDF5 library what h5py does not tell."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator

import h5py

from draster._collector import collector_paused
from draster._storage.stored_file import StoredFile

# h5py turns the library's errors into any of these.
LIBRARY_ERRORS = (OSError, LookupError, RuntimeError, TypeError, ValueError, ArithmeticError)

_METADATA_CACHE_BYTES = 2**18  # as on disk: an index of chunks takes many times that in memory
_EXTENSIBLE_ARRAY = 4  # H5D_CHUNK_IDX_EARRAY
_remote_lock = threading.RLock()


@contextlib.contextmanager
def opened(file: StoredFile) -> Iterator[h5py.File]:
    """Open the file in h5py, with errors that name it."""
    with (
        file.naming_errors(OSError, KeyError, RuntimeError),
        file.for_library() as handle,
        _without_collector(file) if file.folder.remote else contextlib.nullcontext(),
        h5py.File(handle, "r", rdcc_nbytes=2**20) as hdf5,
    ):
        cache = hdf5.id.get_mdc_config()
        cache.min_size = cache.initial_size = cache.max_size = _METADATA_CACHE_BYTES
        hdf5.id.set_mdc_config(cache)
        yield hdf5


@contextlib.contextmanager
def _without_collector(file: StoredFile) -> Iterator[None]:
    """Pause the garbage collector while h5py may wait for a request.

    h5py waits with its global lock held. If the thread that serves the request collected an h5py
    object, it would wait for that lock in turn.
    """
    with _remote_lock, collector_paused():
        file.folder.read(file.key, 0, 0)  # sends nothing, but outlasts a collection under way
        yield


def has_unfiltered_edges(dataset: h5py.Dataset) -> bool:
    """Tell whether chunks that overhang the dataset skip the filters, which no mask records."""
    return _ask("H5Pget_chunk_opts", dataset.id.get_create_plist()) != 0


def lists_chunks_truly(dataset: h5py.Dataset) -> bool:
    """Tell whether `chunk_iter` can be believed.

    An extensible array is ordered with its unlimited axis first, and is listed in that order.
    """
    first_is_unlimited = dataset.maxshape[0] is None
    return first_is_unlimited or _ask("H5Dget_chunk_index_type", dataset.id) != _EXTENSIBLE_ARRAY


def _ask(function: str, subject: h5py.h5d.DatasetID | h5py.h5p.PropID) -> int:
    answer = ctypes.c_uint()
    call = getattr(_library, function)
    with h5py._objects.phil:
        if call(ctypes.c_int64(subject.id), ctypes.byref(answer)) < 0:
            raise OSError(f"{function} failed")
    return answer.value


# Symbols are also looked up in what a module links to, which is h5py's own copy of HDF5.
_library = ctypes.PyDLL(h5py.defs.__file__)
