"""A small layer on the loop IR for writing native functions that work on C structs.

Every parameter and result is a 64-bit word, addresses too. Where `compiler.runtime.abi` expects an
i32 result, it reads the low half of the same register.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from compiler.hlo.types import S32, S64, U8
from compiler.lir.function import Function, Module
from compiler.lir.index import Index
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER, Value
from transport.status import Code

Layout: TypeAlias = type[ctypes.Structure]
Word: TypeAlias = "Value | Record | Pointer | int"


def word(f: Function, value: Word) -> Value:
    """Converts an integer, a pointer or a record to a 64-bit word."""
    if isinstance(value, Record | Pointer):
        return value.address.bitcast(S64)
    return value.cast(S64) if isinstance(value, Value) else f.constant(S64, int(value))


def words(address: Value) -> Pointer:
    """Treats an address as a pointer to 64-bit words."""
    return Pointer(address.bitcast(POINTER), S64)


class Record:
    """A struct at a run-time address. `r.x` and `r.x = v` emit plain accesses, in program order."""

    layout: Layout
    address: Value

    def __init__(self, layout: Layout, address: Value) -> None:
        self.__dict__.update(layout=layout, address=address)

    def at(self, field: str) -> Pointer:
        """A field's address, for atomic access."""
        offset: int = getattr(self.layout, field).offset
        return words(self.address) + offset // 8

    def part(self, field: str) -> Record:
        """A record nested in this one."""
        return Record(self.layout.__annotations__[field], self.at(field).address.bitcast(S64))

    def counter(self, field: str) -> Pointer:
        """The address of the value of a `Counter` in this record."""
        return self.part(field).at("value")

    @property
    def end_address(self) -> Value:
        return self.address + ctypes.sizeof(self.layout)

    def __getattr__(self, field: str) -> Value:
        return self.at(field)[0]

    def __setattr__(self, field: str, value: Word) -> None:
        self.at(field)[0] = word(self.address.f, value)


def element(layout: Layout, array: Value, index: Value) -> Record:
    """The record at `index` in an array of them."""
    return Record(layout, array + index * ctypes.sizeof(layout))


@contextmanager
def count(f: Function, limit: Value) -> Iterator[Value]:
    """Emits a loop from 0 up to `limit`."""
    with f.loop(Index.of(limit)) as index:
        yield f.value(index)


@contextmanager
def each(layout: Layout, array: Value, length: Value) -> Iterator[Record]:
    """Emits a loop over an array of records."""
    with count(array.f, length) as index:
        yield element(layout, array, index)


def copy(target: Value, source: Value, nbytes: Value) -> None:
    words(target).cast(U8).copy_from(words(source).cast(U8), nbytes)


def call(f: Function, callee: Value | str, *arguments: Word) -> Value:
    """Calls an address, or a function of the C library."""
    target = callee if isinstance(callee, str) else callee.bitcast(POINTER)
    return f.call(target, *(word(f, argument) for argument in arguments), returns=S64)


def call_for_code(f: Function, callee: Value | str, *arguments: Word) -> Value:
    """Calls a function whose result is an i32."""
    return call(f, callee, *arguments).cast(S32).cast(S64)


def return_if(condition: Value, result: Word) -> None:
    with condition.f.when(condition):
        condition.f.return_(word(condition.f, result))


def check(code: Value) -> None:
    """Returns `code` from the enclosing routine unless it is OK."""
    return_if(code.ne(Code.OK), code)


@dataclass(frozen=True, eq=False)
class NativeRoutine:
    """A native function. Calling it emits a call. Falling off its end returns `Code.OK`.

    A cold one is not optimised, and so compiles faster.
    """

    name: str
    body: Callable[..., None]
    parameters: tuple[Any, ...]
    is_cold: bool = False

    @property
    def symbol(self) -> str:
        return f"replica_{self.name.lstrip('_')}"

    def define(self, module: Module) -> Function:
        return module.shared(self._write)

    def _write(self, module: Module) -> Function:
        types = [S64] * len(self.parameters)
        with module.function(self.symbol, types, S64, export=True, cold=self.is_cold) as f:
            pairs = zip(self.parameters, f.parameters)
            self.body(f, *(value if kind is int else Record(kind, value) for kind, value in pairs))
            f.return_(int(Code.OK))
        return f

    def __call__(self, f: Function, *arguments: Word) -> Value:
        assert len(arguments) == len(self.parameters), self.symbol
        return f.call(self.define(f.module), *(word(f, argument) for argument in arguments))


def routine(*parameters: Layout | type[int]) -> Callable[[Callable[..., None]], NativeRoutine]:
    """Declares a `NativeRoutine`. Each parameter is an `int`, or the struct that it points to."""
    return lambda body: NativeRoutine(body.__name__, body, parameters)
