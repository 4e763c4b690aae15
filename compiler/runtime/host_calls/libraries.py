"""Finds the BLAS and LAPACK routines that SciPy ships, with the kernels of a CPU target.

OpenBLAS chooses its kernels by the CPU when it is loaded, and splits sums among its threads. Both
change the bits of results. So each target gets a private copy of the library, with one thread and
the kernels that every CPU of that target runs. The user's own NumPy and SciPy stay as they are.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from compiler.errors import FailedPreconditionError
from compiler.lir.target import target_named

_PREFIXES = "scipy_", ""  # of OpenBLAS's symbols: in SciPy's wheels, and elsewhere
_OPENMP = 2  # what `openblas_get_parallel` says of a build whose threads all copies share
_LOADING = threading.Lock()


def address(name: str, target: str) -> int:
    """The address of a routine such as "dgeqrf"."""
    try:
        importlib.import_module("scipy.linalg")
    except ImportError as error:
        raise _missing_extra(name, error) from None
    with _LOADING:
        copy = _private_openblas(target)
    if copy is None:
        return _in_scipy(name)
    return ctypes.c_size_t.from_buffer(_symbol(copy, f"{name}_")).value


@contextlib.contextmanager
def one_thread(target: str) -> Iterator[None]:
    """Limits a library that could not be copied, such as MKL, to one thread within the block."""
    shared = [] if _private_openblas(target) else _shared_libraries()
    pools = [(blas, threads) for blas in shared if (threads := blas.num_threads) != 1]
    for blas, _ in pools:
        blas.set_num_threads(1)
    try:
        yield
    finally:
        for blas, threads in pools:
            blas.set_num_threads(threads)


@functools.cache
def _private_openblas(target: str) -> ctypes.CDLL | None:
    """A target's copy of OpenBLAS; None unless SciPy uses one with LAPACK and its own threads."""
    from scipy.linalg import cython_lapack

    # The original is loaded first, so it is the one that later imports find by its name.
    threading_model = _symbol(ctypes.CDLL(cython_lapack.__file__), "openblas_get_parallel")
    if threading_model is None or threading_model() == _OPENMP:
        return None
    settings = {"OPENBLAS_CORETYPE": target_named(target).blas_core, "OPENBLAS_NUM_THREADS": "1"}
    path = _path_of(threading_model)
    try:
        copy = _copy_to_memfd(path)
        with _c_environment(settings):
            library = ctypes.CDLL(copy, os.RTLD_LOCAL | os.RTLD_DEEPBIND)
    except OSError as error:
        raise FailedPreconditionError(
            f"LAPACK runs from a copy of {path} in memory, which could not be loaded ({error}); "
            "allow memfd_create, executable memfds and files of that size"
        ) from None
    return library if _symbol(library, "dgeqrf_") else None


def _copy_to_memfd(path: str) -> str:
    """Copies a file into memory. The copy stays open, as the loader knows a library by its path."""
    descriptor = os.memfd_create("replica-openblas")
    with open(path, "rb") as original, open(descriptor, "wb", closefd=False) as copy:
        shutil.copyfileobj(original, copy)
    return f"/proc/self/fd/{descriptor}"


def _symbol(library: ctypes.CDLL, name: str) -> Any:
    """A function of the library or of those that it depends on, or None."""
    return next(filter(None, (getattr(library, p + name, None) for p in _PREFIXES)), None)


def _path_of(function: Any) -> str:
    """The file that holds a loaded function."""
    found = (ctypes.c_char_p * 4)()  # a `Dl_info`, which starts with the path
    ctypes.CDLL(None).dladdr(function, found)
    return os.fsdecode(found[0] or b"")


@contextlib.contextmanager
def _c_environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for native code, and never in `os.environ`."""
    for name, value in settings.items():
        os.putenv(name, value)
    try:
        yield
    finally:
        for name in settings:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)


def _in_scipy(name: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack

    capsule = cython_lapack.__pyx_capi__.get(name) or cython_blas.__pyx_capi__[name]
    api, text, pointer = ctypes.pythonapi, ctypes.c_char_p, ctypes.c_void_p
    signature = ctypes.PYFUNCTYPE(text, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, text)(("PyCapsule_GetPointer", api))
    return int(unwrap(capsule, signature))


@functools.cache
def _shared_libraries() -> list[Any]:
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError as error:
        raise _missing_extra("LAPACK", error) from None
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _missing_extra(needed: str, error: ImportError) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"the program calls {needed}, which needs the `linalg` extra ({error}); "
        "run `pip install 'replica-runtime[linalg]'` wherever it executes"
    )
