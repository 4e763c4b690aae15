"""Calls the BLAS and LAPACK that SciPy ships, in place, on one thread, for a batch of matrices."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.types import Array

_TYPE_LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}

# The number of BLAS threads belongs to the whole process, so calls take turns to set it.
_TURN = threading.Lock()


class Work(enum.Enum):
    """Stands for a work array and its length, which the routine itself is asked for."""

    OWN_TYPE = enum.auto()
    REAL = enum.auto()
    INTEGER = enum.auto()


Argument: TypeAlias = int | str | Array | Work | None


def call(routine: str, like: Array, *arguments: Argument) -> None:
    """Runs a routine, for the element type of `like`, once for each of its matrices.

    An array whose first dimension counts the matrices gives each call its part; an array whose
    first dimension is 1 serves them all.
    """
    function = _function(_TYPE_LETTERS[like.dtype.char] + routine, _count(arguments))
    with _TURN, _one_thread():
        if any(isinstance(argument, Work) for argument in arguments):
            query = _with_work(arguments, like, itertools.repeat(-1))
            function(*next(_calls(query, 1)))
            arguments = _with_work(arguments, like, _asked_lengths(arguments, query))
        for addresses in _calls(arguments, len(like)):
            function(*addresses)


def _count(arguments: Sequence[Argument]) -> int:
    return len(arguments) + sum(isinstance(argument, Work) for argument in arguments)


def _with_work(
    arguments: Sequence[Argument], like: Array, lengths: Iterator[int]
) -> tuple[Argument, ...]:
    dtypes = {Work.OWN_TYPE: like.dtype, Work.REAL: like.real.dtype, Work.INTEGER: np.int32}
    spelled: list[Argument] = []
    for argument in arguments:
        if isinstance(argument, Work):
            length = next(lengths)
            spelled += [np.zeros((1, max(length, 1)), dtypes[argument]), length]
        else:
            spelled.append(argument)
    return tuple(spelled)


def _asked_lengths(arguments: Sequence[Argument], query: Sequence[Any]) -> Iterator[int]:
    answers = iter(query)
    for argument, answer in zip(arguments, answers):
        if isinstance(argument, Work):
            next(answers)
            # A length that came back in single precision may have been rounded down.
            yield int(answer.item().real * (1 + 2**-22)) + 1


def _calls(arguments: Sequence[Argument], count: int) -> Iterator[tuple[Any, ...]]:
    return zip(*(_addresses(argument, count) for argument in arguments))


def _addresses(argument: Argument, count: int) -> Iterable[Any]:
    """Fortran takes everything by address. ctypes passes that of a bytes object's contents."""
    if isinstance(argument, np.ndarray):
        first, step = argument.ctypes.data, argument.nbytes // len(argument)
        if len(argument) > 1 and step:
            return range(first, first + count * step, step)
        return [first] * count
    if isinstance(argument, int):
        return [argument.to_bytes(4, "little", signed=True)] * count
    return [argument.encode() if isinstance(argument, str) else None] * count


@functools.cache
def _function(name: str, arity: int) -> Callable[..., None]:
    try:
        from scipy.linalg import cython_blas, cython_lapack
    except ImportError as error:
        raise _missing_extra(name, error) from None
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    api, text, pointer = ctypes.pythonapi, ctypes.c_char_p, ctypes.c_void_p
    signature = ctypes.PYFUNCTYPE(text, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    assert signature.count(b",") + 1 == arity, f"{name} is {signature}"
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, text)(("PyCapsule_GetPointer", api))
    return ctypes.CFUNCTYPE(None, *[pointer] * arity)(unwrap(capsule, signature))


@functools.cache
def _blas_libraries() -> list[Any]:
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError as error:
        raise _missing_extra("LAPACK", error) from None
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """A threaded BLAS splits its sums by the number of threads, which changes their bits."""
    pools = [(blas, threads) for blas in _blas_libraries() if (threads := blas.num_threads) != 1]
    for blas, _ in pools:
        blas.set_num_threads(1)
    try:
        yield
    finally:
        for blas, threads in pools:
            blas.set_num_threads(threads)


def _missing_extra(needed: str, error: ImportError) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"the program calls {needed}, which needs the `linalg` extra ({error}); "
        "run `pip install 'replica-runtime[linalg]'` wherever it executes"
    )
