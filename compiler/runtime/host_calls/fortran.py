"""Calls the BLAS and LAPACK that SciPy ships, in place, on one thread, for a batch of matrices."""

from __future__ import annotations

import ctypes
import enum
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from compiler.hlo.types import S64, Array
from compiler.lir.function import Module
from compiler.lir.memory import Pointer
from compiler.lir.target import native_target
from compiler.lir.value import POINTER
from compiler.runtime.host_calls import libraries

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
        with libraries.one_thread(cpu):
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


_address = functools.cache(libraries.address)
