"""The loop IR's builder: functions and the module that holds them, printed as LLVM text.

There are no passes. Constants are folded, common subexpressions reused and invariants hoisted as
each instruction is asked for.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVarTuple

from compiler.hlo.types import PRED, S32, S64, U64, Array, ElementType
from compiler.lir.index import Atom, Index, IndexLike
from compiler.lir.splitting import Definition, Part, lines_of_part
from compiler.lir.target import Target
from compiler.lir.value import POINTER, RARELY, Operand, Value, normalise, spell_number, spell_type

ValueType: TypeAlias = ElementType | tuple[ElementType, int]  # a scalar, or (type, lanes)

_Ts = TypeVarTuple("_Ts")
_VARIADIC = {"syscall": "i64, ..."}


class Region:
    """A lexical scope: the body of a function, loop or branch.

    A pure instruction is hoisted to the outermost scope that has all its operands, but never out of
    `hoist_limit`, the nearest branch. One that may trap stops at `trap_limit`, the nearest scope
    that may not run at all.
    """

    __slots__ = ("depth", "hoist_limit", "is_open", "lines", "trap_limit")

    def __init__(
        self, parent: Region | None, *, branch: bool = False, always_runs: bool = True
    ) -> None:
        self.depth: int = parent.depth + 1 if parent else 0
        self.hoist_limit: Region = parent.hoist_limit if parent and not branch else self
        may_not_run = branch or not always_runs
        self.trap_limit: Region = parent.trap_limit if parent and not may_not_run else self
        self.lines: list[str] = []
        self.is_open = True


@dataclass(frozen=True)
class OpenLoop:
    """The loop that `Function.repeat` is writing, which only `exit_if` or a return leaves."""

    f: Function
    label: str

    def exit_if(self, condition: Value) -> None:
        onward = self.f.fresh("on")
        self.f.statement(f"br {condition}, label %{self.label}.end, label %{onward}\n{onward}:")


class Variable:
    """A mutable local: a stack slot, which LLVM promotes to a register.

    Between basic blocks LLVM scalarises a vector whose length is no power of two, so one is padded.
    """

    def __init__(self, initial: Value) -> None:
        self._like, self._padded = initial, 1 << (initial.lanes - 1).bit_length()
        self._type = spell_type(initial.type.real, self._padded)
        self._slots = [initial.f.stack_slot(self._type) for _ in initial.parts or [initial]]
        self.set(initial)

    def get(self) -> Value:
        f, type, lanes = self._like.f, self._like.type.real, self._like.lanes
        parts = [f.emit_here(type, self._padded, f"load {self._type}, {s}") for s in self._slots]
        value = Value.complex(*parts) if self._like.parts else parts[0]
        return value if lanes == self._padded else value.shuffle(range(lanes))

    def set(self, value: Operand) -> None:
        value = self._like.like(value).splat(self._like.lanes)
        if value.lanes != self._padded:  # the lane past the end is undefined, and costs nothing
            value = value.shuffle([min(n, value.lanes) for n in range(self._padded)])
        for slot, part in zip(self._slots, value.parts or [value], strict=True):
            part.f.statement(f"store {part}, {slot}")


class Function:
    """A function being written; `Module.function` makes one.

    A value may be used only inside the `with` block that made it. Variables carry values out.
    """

    def __init__(
        self, module: Module, parameters: Sequence[ValueType], returns: ValueType | None
    ) -> None:
        self.module = module
        self.target = module.target
        self.returns = None if returns is None else _with_lanes(returns)
        self.unrolled_trips = 1  # `loop_over` unrolls a loop that has no more
        self.symbol = ""  # set when the function is finished
        self.tiles: dict[tuple[Value, Index], list[Value]] = {}  # see `Pointer._load_transposed`
        self._top = self._scope = Region(None)
        self._slots: list[str] = []
        self._known: dict[str, Value] = {}
        self._known_blocks: dict[Hashable, Sequence[Value]] = {}
        self._constants: dict[tuple[ElementType, str, int], Value] = {}
        self._numbers = itertools.count()
        self.parameters = [
            Value(self, type, lanes, f"%p{number}", self._top)
            for number, (type, lanes) in enumerate(map(_with_lanes, parameters))
        ]

    def body(self) -> str:
        ending = "unreachable" if self.returns else "ret void"
        return "\n".join([*self._slots, *self._top.lines, ending])

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    # Values.

    def constant(self, type: ElementType, number: Any, lanes: int = 1) -> Value:
        """A constant from a Python number. A narrower float is rounded, and held as f32."""
        key = (type, repr(number), lanes)
        if key in self._constants and number == number:  # repr hides the sign of a NaN
            return self._constants[key]
        if type.is_complex:
            parts = (self.constant(type.real, part, lanes) for part in (number.real, number.imag))
            return Value.complex(*parts)
        number, type = normalise(type, number), type.arithmetic
        text = spell_number(type, number)
        text = text if lanes == 1 else f"splat ({spell_type(type)} {text})"
        self._constants[key] = value = Value(self, type, lanes, text, self._top, number)
        return value

    def constants(self, type: ElementType, numbers: Sequence[Any]) -> Value:
        """A constant vector with these Python numbers in its lanes."""
        if len(numbers) == 1:
            return self.constant(type, numbers[0])
        text = f"<{', '.join(str(self.constant(type, number)) for number in numbers)}>"
        return Value(self, type, len(numbers), text, self._top)

    def undefined(self, type: ElementType, lanes: int) -> Value:
        if type.is_complex:
            return Value.complex(self.undefined(type.real, lanes), self.undefined(type.real, lanes))
        return Value(self, type, lanes, "poison", self._top)

    def address_of(self, symbol: str) -> Value:
        """A pointer to one of the module's functions or tables."""
        return Value(self, POINTER, 1, f"@{symbol}", self._top)

    def value(self, index: IndexLike) -> Value:
        """Computes an index as an s64, scalar or vector."""
        index = Index.of(index)
        terms = self.terms(index)
        total = sum(terms[1:], terms[0]) if terms else self.constant(S64, 0)
        return total + index.offset

    def terms(self, index: Index) -> list[Value]:
        """An index's variable terms, outermost first, so that partial sums leave inner loops."""
        terms = [self._atom(atom) * factor for atom, factor in index.terms.items()]
        return sorted(terms, key=lambda term: (term.lanes, term.scope.depth))

    def _atom(self, atom: Atom) -> Value:
        if atom.inner is not None:
            inner = self.value(atom.inner).bitcast(U64)
            result = inner / atom.number if atom.kind == "quotient" else inner % atom.number
            return result.bitcast(S64)
        if atom.kind == "lane":
            return self.constants(S64, range(atom.lanes))
        if atom.kind == "copy":
            return self.constant(S64, atom.number)
        return self.undefined(S64, 1) if atom.value is None else atom.value.cast(S64)

    def variable(self, initial: Value) -> Variable:
        return Variable(initial)

    def stack_slot(self, spelled_type: str, alignment: int = 0) -> Value:
        name = "%" + self.fresh("s")
        aligned = f", align {alignment}" if alignment else ""
        self._slots.append(f"{name} = alloca {spelled_type}{aligned}")
        return Value(self, POINTER, 1, name, self._top)

    # Raw LLVM text, for whatever has no method.

    def emit(
        self, type: ElementType, lanes: int, text: str, *operands: Value, traps: bool = False
    ) -> Value:
        """Emits a pure instruction, unless it is available already, hoisted as far as it can go."""
        known = self._known.get(text)
        if known is not None and known.scope.is_open:
            if known.type is type:
                return known
            return Value(self, type, lanes, known.text, known.scope)
        scope = self._scope.trap_limit if traps else self._scope.hoist_limit
        if lanes.bit_count() > 1:  # see `Variable`
            scope = self._scope
        for operand in operands:
            if operand.scope.depth > scope.depth:
                scope = operand.scope
        self._known[text] = value = self._define(type, lanes, text, scope)
        return value

    def pure(self, write: Callable[..., Sequence[Value]], *xs: Value) -> Sequence[Value]:
        """`write(*xs)`, with branches but no effect, reused and hoisted like one instruction."""
        known = self._known_blocks.get(key := (write, *map(str, xs)))
        if known is None or not all(value.is_available for value in known):
            here, scopes = self._scope, (self._scope.trap_limit, *(x.scope for x in xs))
            if xs[0].lanes.bit_count() == 1:  # see `Variable`
                self._scope = max(scopes, key=lambda scope: scope.depth)
            self._known_blocks[key] = known = write(*xs)
            self._scope = here
        return known

    def emit_here(self, type: ElementType, lanes: int, text: str) -> Value:
        """Emits an instruction that reads or changes state, in program order."""
        return self._define(type, lanes, text, self._scope)

    def statement(self, text: str) -> None:
        self._scope.lines.append(text)

    def _define(self, type: ElementType, lanes: int, text: str, scope: Region) -> Value:
        name = f"%v{next(self._numbers)}"
        scope.lines.append(f"{name} = {text}")
        return Value(self, type, lanes, name, scope)

    # Calls.

    def call(
        self, callee: Function | Value | str, *arguments: Value, returns: ElementType | None = None
    ) -> Value:
        """Calls a finished function, a pointer, or an intrinsic or C library function by name."""
        result = (returns, 1) if returns else None
        if isinstance(callee, Function):
            result, callee = callee.returns, self.address_of(callee.symbol)
        elif isinstance(callee, str):
            callee = self.address_of(self.module.declare(callee, result, arguments))
        text = f"{callee.text}({', '.join(map(str, arguments))})"
        if result is None:
            self.statement(f"call void {text}")
            return self.undefined(PRED, 1)
        return self.emit_here(*result, f"call {spell_type(*result)} {text}")

    def call_pure(self, symbol: str, type: ElementType, lanes: int, *arguments: Value) -> Value:
        """Calls an intrinsic or function whose result depends on its arguments alone."""
        self.module.declare(symbol, (type, lanes), arguments)
        text = f"call {spell_type(type, lanes)} @{symbol}({', '.join(map(str, arguments))})"
        return self.emit(type, lanes, text, *arguments)

    def return_(self, value: Operand | None = None) -> None:
        if value is not None and not isinstance(value, Value):
            assert self.returns is not None
            value = self.constant(self.returns[0], value, self.returns[1])
        self.statement(f"ret {'void' if value is None else value}\n{self.fresh('after')}:")

    def relax(self) -> None:
        """Tells the core that this is a spin loop."""
        if self.target.is_x86:
            self.call("llvm.x86.sse2.pause")
        else:
            self.call("llvm.aarch64.isb", self.constant(S32, 15))

    def cycles(self) -> Value:
        """The core's time-stamp counter (on AArch64, `CNTVCT_EL0`), as a u64."""
        return self.call("llvm.readcyclecounter", returns=U64)

    def float_mode(self) -> Value:
        """The thread's floating-point control register, as an s64."""
        if not self.target.is_x86:
            return self.call("llvm.aarch64.get.fpcr", returns=S64)
        self.call("llvm.x86.sse.stmxcsr", slot := self.stack_slot("i32"))
        return self.emit_here(S32, 1, f"load i32, {slot}").cast(S64)

    def set_float_mode(self, mode: Value) -> None:
        if self.target.is_x86:
            slot = self.stack_slot("i32")
            self.statement(f"store {mode.cast(S32)}, {slot}")
            self.call("llvm.x86.sse.ldmxcsr", slot)
        else:
            self.call("llvm.aarch64.set.fpcr", mode)

    # Control flow.

    @contextmanager
    def _nested(self, scope: Region, opening: str, closing: str) -> Iterator[None]:
        outer, self._scope = self._scope, scope
        yield
        scope.is_open, self._scope = False, outer
        # Added only now, after whatever the body has hoisted.
        outer.lines += [opening, *scope.lines, closing]

    @contextmanager
    def region(self) -> Iterator[None]:
        """A block out of which nothing is hoisted, so memory may be invariant within it alone."""
        with self._nested(Region(self._scope, branch=True), "", ""):
            yield

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        """Runs the block if a scalar predicate holds."""
        name = self.fresh("if")
        opening = f"br {condition}, label %{name}, label %{name}.end{RARELY * rarely}\n{name}:"
        closing = f"br label %{name}.end\n{name}.end:"
        with self._nested(Region(self._scope, branch=True), opening, closing):
            yield

    @contextmanager
    def repeat(self) -> Iterator[OpenLoop]:
        """Runs the block again and again, until `exit_if` or a return."""
        name = self.fresh("repeat")
        opening, closing = f"br label %{name}\n{name}:", f"br label %{name}\n{name}.end:"
        with self._nested(Region(self._scope, always_runs=False), opening, closing):
            yield OpenLoop(self, name)

    @contextmanager
    def loop(
        self, first: IndexLike, limit: IndexLike | None = None, step: int = 1
    ) -> Iterator[Index]:
        """A counted loop, like `range`. Its index has the bounds that the ends imply."""
        start, stop = (Index(), first) if limit is None else (Index.of(first), limit)
        span = Index.of(stop) - start
        if span.low > 0 and span.high <= step:
            yield start
        elif span.constant is not None:
            trips = max(0, -(-span.constant // step))
            with self._counted_loop(Index(), Index(trips), 1, always_runs=trips > 0) as trip:
                yield start + trip * step
        else:
            with self._counted_loop(start, Index.of(stop), step, always_runs=span.low > 0) as index:
                yield index

    @contextmanager
    def _counted_loop(
        self, start: Index, stop: Index, step: int, *, always_runs: bool
    ) -> Iterator[Index]:
        name, scope = self.fresh("loop"), Region(self._scope, always_runs=always_runs)
        begin, end = self.value(start), self.value(stop)
        enter = f"label %{name}.pre"
        opening = (
            f"br {enter if always_runs else f'{begin < end}, {enter}, label %{name}.end'}\n"
            f"{name}.pre:\nbr label %{name}\n{name}:\n"
            f"%{name}.i = phi i64 [{begin.text}, %{name}.pre], [%{name}.next, %{name}.latch]"
        )
        closing = (
            f"br label %{name}.latch\n{name}.latch:\n"
            f"%{name}.next = add nsw i64 %{name}.i, {step}\n"
            f"%{name}.more = icmp slt i64 %{name}.next, {end.text}\n"
            f"br i1 %{name}.more, label %{name}, label %{name}.end\n{name}.end:"
        )
        with self._nested(scope, opening, closing):
            counter = Value(self, S64, 1, f"%{name}.i", scope)
            yield Index.of(counter, start.low, max(start.low, stop.high - 1))


class Module:
    """The functions and constant tables of one library. Identical ones are kept once.

    `on_part` is told of each part but the last as soon as that is complete.
    """

    def __init__(self, target: Target, on_part: Callable[[Part], object] | None = None) -> None:
        self.target, self._on_part = target, on_part
        self._parts: list[Part] = []
        self._pending: list[str] = []  # the symbols that are in no part yet
        self._pending_characters = 0
        self._scalar_functions: set[str] = set()
        self._definitions: dict[str, Definition] = {}
        self._declarations: dict[str, str] = {}
        self._symbols: dict[str | bytes, str] = {}
        self._shared: dict[Hashable, Function] = {}

    @contextmanager
    def function(
        self,
        name: str,
        parameters: Sequence[ValueType],
        returns: ValueType | None = None,
        *,
        export: bool = False,
        cold: bool = False,
        scalar: bool = False,
    ) -> Iterator[Function]:
        """Defines a function. Only an exported one keeps its name exactly; see `f.symbol`.

        A `cold` one is not optimised, and so compiles several times faster. A `scalar` one is bound
        by latency, so LLVM's instruction combiner runs on it.
        """
        f = Function(self, parameters, returns)
        yield f
        result = _spell_result(f.returns)
        attributes = "nounwind noinline" + " optnone" * cold
        signature = f"({', '.join(map(str, f.parameters))})"
        text = f"{signature} {attributes} {{\n{f.body()}\n}}"
        key = f"{result} {name if export else ''}{text}"
        if key not in self._symbols:
            self._symbols[key] = symbol = name if export else f"{name}.{len(self._symbols)}"
            self._declarations[symbol] = ""
            if scalar:
                self._scalar_functions.add(symbol)
            linkage, rest = "" if export else "internal ", f"{result} @{symbol}{text}"
            declaration = f"declare {result} @{symbol}{signature}"
            self._define(symbol, Definition("define ", linkage, rest, declaration), is_cold=cold)
        f.symbol = self._symbols[key]

    def _define(self, symbol: str, definition: Definition, *, is_cold: bool = False) -> None:
        tuning = self.target.tuning
        self._definitions[symbol] = definition
        if is_cold and len(definition.rest) >= tuning.min_cold_part_characters:
            self._add_part(self._part([symbol], is_cold=True))
            return
        self._pending.append(symbol)
        self._pending_characters += len(definition.rest)
        if self._pending_characters >= tuning.min_module_part_characters:
            self._add_part(self._part(self._pending))
            self._pending, self._pending_characters = [], 0

    def _part(self, symbols: list[str], *, is_cold: bool = False) -> Part:
        text = self._with_header(lines_of_part(symbols, self._definitions))
        return Part(text, frozenset(self._scalar_functions.intersection(symbols)), is_cold)

    def _add_part(self, part: Part) -> None:
        self._parts.append(part)
        if self._on_part:
            self._on_part(part)

    def shared(self, define: Callable[[Module, *_Ts], Function], *arguments: *_Ts) -> Function:
        """The function that `define(module, *arguments)` writes, which is called only once."""
        if (key := (define, arguments)) not in self._shared:
            self._shared[key] = define(self, *arguments)
        return self._shared[key]

    def fresh_name(self, stem: str) -> str:
        return f"{stem}_{len(self._symbols)}"

    def table(self, contents: Array) -> str:
        """Adds a small read-only array, and returns its symbol for `Function.address_of`."""
        data = contents.tobytes()
        if data not in self._symbols:
            self._symbols[data] = symbol = f"table.{len(self._symbols)}"
            escaped = "\\" + data.hex("\\") if data else ""
            kind = f"constant [{len(data)} x i8]"
            self._define_data(symbol, "private ", kind, f'c"{escaped}", align 16')
        return self._symbols[data]

    def static(self, name: str, nbytes: int) -> str:
        """Adds zeroed, writable memory, and returns its symbol for `Function.address_of`."""
        if name not in self._definitions:
            kind = f"global [{nbytes} x i8]"
            self._define_data(name, "internal ", kind, "zeroinitializer, align 64")
        return name

    def _define_data(self, symbol: str, linkage: str, kind: str, contents: str) -> None:
        declaration = f"@{symbol} = external {kind}"
        self._define(
            symbol, Definition(f"@{symbol} = ", linkage, f"{kind} {contents}", declaration)
        )

    def declare(
        self, symbol: str, result: tuple[ElementType, int] | None, arguments: Sequence[Value]
    ) -> str:
        if symbol not in self._declarations:
            types = _VARIADIC.get(symbol) or ", ".join(a.spelled_type for a in arguments)
            self._declarations[symbol] = f"declare {_spell_result(result)} @{symbol}({types})"
        return symbol

    def text(self) -> str:
        return self._with_header(each.text() for each in self._definitions.values())

    def parts(self) -> list[Part]:
        """The module in parts that compile apart and link together. A small one is one part."""
        if not self._parts:
            return [Part(self.text(), frozenset(self._scalar_functions))]
        return [*self._parts, self._part(self._pending)] if self._pending else self._parts

    def _with_header(self, lines: Iterable[str]) -> str:
        declarations = filter(None, self._declarations.values())
        return "\n".join([f'target triple = "{self.target.triple}"', *declarations, *lines, ""])


def shared_function(
    name: str, parameters: Sequence[ValueType], returns: ValueType | None = None, cold: bool = False
) -> Callable[[Callable[..., None]], Callable[[Module], Function]]:
    """Turns `write(f, *parameters)` into `function(module)`, which defines it once per module."""

    def decorate(write: Callable[..., None]) -> Callable[[Module], Function]:
        def define(module: Module) -> Function:
            with module.function(name, parameters, returns, cold=cold) as f:
                write(f, *f.parameters)
            return f

        return lambda module: module.shared(define)

    return decorate


def _with_lanes(type: ValueType) -> tuple[ElementType, int]:
    return type if isinstance(type, tuple) else (type, 1)


def _spell_result(result: tuple[ElementType, int] | None) -> str:
    return "void" if result is None else spell_type(*result)
