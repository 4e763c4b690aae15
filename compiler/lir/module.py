"""A set of functions and tables that becomes one object file."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from compiler.hlo.types import Array, ElementType
from compiler.lir.function import Function
from compiler.lir.target import Target
from compiler.lir.value import Value, spell_type

Signature: TypeAlias = ElementType | tuple[ElementType, int]  # a scalar, or (type, lanes)

_VARIADIC = {"syscall": "i64, ..."}


class Module:
    """Functions with the same text are kept once, as are tables with the same bytes."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.scalar_functions: set[str] = set()
        self._definitions: list[str] = []
        self._declarations: dict[str, str] = {}
        self._symbols: dict[str | bytes, str] = {}
        self._shared: dict[Hashable, Function] = {}

    @contextmanager
    def function(
        self,
        name: str,
        parameters: Sequence[Signature],
        returns: Signature | None = None,
        *,
        export: bool = False,
        cold: bool = False,
        scalar: bool = False,
    ) -> Iterator[Function]:
        """Defines a function. Only an exported one keeps its name exactly; see `f.symbol`.

        A `cold` one is not optimised, and so compiles several times faster. One that is mostly
        `scalar` arithmetic waits on each result, so LLVM is asked to shorten it.
        """
        result = None if returns is None else _with_lanes(returns)
        f = Function(self, [_with_lanes(p) for p in parameters], result)
        yield f
        traits = "nounwind noinline" + " optnone" * cold
        text = f"({', '.join(map(str, f.parameters))}) {traits} {{\n{f.body()}\n}}"
        key = f"{_spell_result(result)} {name if export else ''}{text}"
        if key not in self._symbols:
            self._symbols[key] = symbol = name if export else f"{name}.{len(self._symbols)}"
            linkage = "" if export else "internal "
            self._definitions.append(f"define {linkage}{_spell_result(result)} @{symbol}{text}")
        f.symbol = self._symbols[key]
        self._declarations[f.symbol] = ""
        if scalar:
            self.scalar_functions.add(f.symbol)

    def shared(self, key: Hashable, define: Callable[[], Function]) -> Function:
        """The function that `define` writes, which is asked for only once per key."""
        if key not in self._shared:
            self._shared[key] = define()
        return self._shared[key]

    def fresh_name(self, stem: str) -> str:
        return f"{stem}_{len(self._symbols)}"

    def table(self, contents: Array) -> str:
        """The symbol of a small read-only array; see `Function.address_of`."""
        data = contents.tobytes()
        if data not in self._symbols:
            self._symbols[data] = symbol = f"table.{len(self._symbols)}"
            escaped = "\\" + data.hex("\\") if data else ""
            self._definitions.append(
                f'@{symbol} = private constant [{len(data)} x i8] c"{escaped}", align 16'
            )
        return self._symbols[data]

    def declare(
        self, symbol: str, result: tuple[ElementType, int] | None, arguments: Sequence[Value]
    ) -> str:
        if symbol not in self._declarations:
            types = _VARIADIC.get(symbol) or ", ".join(a.spelled_type for a in arguments)
            self._declarations[symbol] = f"declare {_spell_result(result)} @{symbol}({types})"
        return symbol

    def text(self) -> str:
        declarations = filter(None, self._declarations.values())
        header = f'target triple = "{self.target.triple}"'
        return "\n".join([header, *declarations, *self._definitions, ""])


def _with_lanes(signature: Signature) -> tuple[ElementType, int]:
    return signature if isinstance(signature, tuple) else (signature, 1)


def _spell_result(result: tuple[ElementType, int] | None) -> str:
    return "void" if result is None else spell_type(*result)
