"""Calls the BLAS and LAPACK that SciPy ships, in place, on one thread, for a batch of matrices.

OpenBLAS chooses its kernels by the CPU when it is loaded, and splits sums among its threads. Both
change the bits of results. So each target gets a private copy of the library, with one thread and
the kernels that every CPU of that target runs. The user's own NumPy and SciPy stay as they are.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import importlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.types import S64, Array
from compiler.lir.function import Module
from compiler.lir.memory import Pointer
from compiler.lir.target import native_target, target_named
from compiler.lir.value import POINTER

_TYPE_LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}
_QUERY = -1  # as the length of a work array, asks the routine what it should be

# The number of BLAS threads and the prepared calls belong to the whole process.
_LOCK = threading.Lock()


class Work(enum.Enum):
    """A placeholder for a workspace and its length, which comes from a workspace query."""

    OWN_TYPE = 0
    REAL = 1
    INTEGER = 2


Argument: TypeAlias = int | str | Array | Work | None


def call(cpu: str, routine: str, like: Array, *arguments: Argument) -> None:
    """Runs a routine, for the element type of `like`, once for each of its matrices.

    `cpu` names the target whose kernels it uses. An array whose first dimension counts the matrices
    gives each call its part; an array whose first dimension is 1 serves them all.
    """
    signature: tuple[Any, ...] = tuple(
        [x.dtype.type if isinstance(x, np.ndarray) else x for x in arguments]
    )
    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    with _LOCK:
        prepared = _prepare(cpu, routine, like.dtype, signature)
        with one_thread(cpu):
            prepared.run(arrays, len(like))


class _PreparedCall:
    """A routine bound to all its arguments but the arrays. Fortran takes everything by address."""

    def __init__(
        self, cpu: str, routine: str, dtype: np.dtype[Any], signature: Sequence[object]
    ) -> None:
        self._array_positions: list[int] = []
        self._work: dict[int, np.dtype[Any]] = {}
        work_dtypes = dtype, np.finfo(dtype).dtype, np.dtype(np.int32)
        scalars: list[int] = []
        for x in signature:
            if isinstance(x, type):
                self._array_positions.append(len(scalars))
            elif isinstance(x, Work):
                self._work[len(scalars)] = work_dtypes[x.value]
                scalars.append(0)
            scalars.append(ord(x) if isinstance(x, str) else x if isinstance(x, int) else _QUERY)
        self._scalars = np.array(scalars, np.int32)
        # For each argument, its address in the first call and its step to the next.
        self._table = (ctypes.c_int64 * (2 * len(scalars)))()
        self._table[::2] = [self._scalars.ctypes.data + 4 * n for n in range(len(scalars))]
        self._function = _address(_TYPE_LETTERS[dtype.char] + routine, cpu)
        self._repeat, self._library = _batch_loop(len(scalars))

    def run(self, arrays: Sequence[Array], count: int) -> None:
        for position, array in zip(self._array_positions, arrays):
            self._table[2 * position] = array.ctypes.data
            self._table[2 * position + 1] = array.nbytes // count if len(array) > 1 else 0
        if any(self._scalars[position + 1] == _QUERY for position in self._work):
            for position, answer in self._run_with_work(1).items():
                # A length that came back in single precision may have been rounded down.
                self._scalars[position + 1] = int(answer[0].real * (1 + 2**-22)) + 1
        self._run_with_work(count)

    def _run_with_work(self, count: int) -> dict[int, Array]:
        work = {}
        for position, dtype in self._work.items():
            work[position] = np.empty(abs(self._scalars[position + 1]), dtype)
            self._table[2 * position] = work[position].ctypes.data
        self._repeat(self._function, self._table, count)
        return work


_prepare = functools.lru_cache(maxsize=256)(_PreparedCall)


@functools.cache
def _batch_loop(arity: int) -> tuple[Callable[..., None], object]:
    """A native loop that calls a routine for a batch, as ctypes costs as much as a small matrix.

    The function is valid while the second result lives.
    """
    from compiler.lir.llvm import emit_object, load  # slow to load, and the parser imports this

    module = Module(native_target())
    with module.function("repeat", [POINTER, POINTER, S64], export=True) as f:
        function, table = f.parameters[0], Pointer(f.parameters[1], S64, invariant=True)
        with f.loop(f.parameters[2]) as number:
            addresses = (table[2 * n] + table[2 * n + 1] * f.value(number) for n in range(arity))
            f.call(function, *(address.bitcast(POINTER) for address in addresses))
    library = load(emit_object(module), ["repeat"])
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    return prototype(library["repeat"]), library


def find_address(cpu: str, name: Array, address: Array) -> None:
    """The host call through which compiled code looks up a routine, to call it directly."""
    address[...] = _address(name.tobytes().decode(), cpu)


_PREFIXES = "scipy_", ""  # of OpenBLAS's symbols: in SciPy's wheels, and elsewhere
_OPENMP = 2  # what `openblas_get_parallel` says of a build whose threads all copies share
_LOADING = threading.Lock()


@functools.cache
def _address(name: str, target: str) -> int:
    try:
        importlib.import_module("scipy.linalg")
    except ImportError as error:
        raise _missing_extra(name, error) from None
    _check_integer_width(name)
    with _LOADING:
        copy = _private_openblas(target)
    if copy is None:
        return _in_scipy(name)
    return ctypes.c_size_t.from_buffer(_symbol(copy, f"{name}_")).value


def _check_integer_width(name: str) -> None:
    """Compiled code passes 32-bit integers, which an ILP64 library would misread."""
    import scipy

    if scipy.show_config("dicts")["Build Dependencies"]["blas"].get("cython blas ilp64"):
        raise FailedPreconditionError(
            f"the program calls {name} with 32-bit integers, but this SciPy was built with only "
            "64-bit ones (ILP64); install SciPy's own wheel wherever the program executes"
        )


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
