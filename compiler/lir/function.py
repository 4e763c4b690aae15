"""Builds one function as nested scopes, reusing and hoisting values as they are asked for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from compiler.hlo.types import PRED, S32, S64, U64, ElementType
from compiler.lir.index import Atom, Index, IndexLike
from compiler.lir.value import POINTER, Operand, Value, normalise, spell_number, spell_type

if TYPE_CHECKING:
    from compiler.lir.module import Module


class Scope:
    """The body of a function, loop or branch.

    A pure value goes to the outermost scope that has all its operands, but no further out than
    `floor`, the nearest branch. One that may trap stops at `safe_floor`, the nearest scope that
    may not run at all.
    """

    __slots__ = ("depth", "floor", "is_open", "lines", "safe_floor")

    def __init__(self, parent: Scope | None, *, branch: bool = False, sure: bool = True) -> None:
        self.depth: int = parent.depth + 1 if parent else 0
        self.floor: Scope = parent.floor if parent and not branch else self
        self.safe_floor: Scope = parent.safe_floor if parent and sure and not branch else self
        self.lines: list[str] = []
        self.is_open = True


@dataclass(frozen=True)
class Repetition:
    """An open `Function.repeat`."""

    f: Function
    label: str

    def exit_if(self, condition: Value) -> None:
        onward = self.f.fresh("on")
        self.f.statement(f"br {condition}, label %{self.label}.end, label %{onward}\n{onward}:")


class Variable:
    """A value that can be assigned. LLVM keeps it in registers.

    Between blocks LLVM takes a vector of odd length apart into scalars, so one is kept padded.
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
        self,
        module: Module,
        parameters: Sequence[tuple[ElementType, int]],
        returns: tuple[ElementType, int] | None,
    ) -> None:
        self.module = module
        self.target = module.target
        self.returns = returns
        self.symbol = ""  # set when the function is finished
        self.tiles: dict[tuple[Value, Index], list[Value]] = {}  # see `Pointer._load_transposed`
        self._top = self._scope = Scope(None)
        self._slots: list[str] = []
        self._known: dict[str, Value] = {}
        self._constants: dict[tuple[ElementType, str, int], Value] = {}
        self._numbers = itertools.count()
        self.parameters = [
            Value(self, type, lanes, f"%p{number}", self._top)
            for number, (type, lanes) in enumerate(parameters)
        ]

    def body(self) -> str:
        ending = "unreachable" if self.returns else "ret void"
        return "\n".join([*self._slots, *self._top.lines, ending])

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    # Values.

    def constant(self, type: ElementType, number: Any, lanes: int = 1) -> Value:
        """A Python number. For f16 and bf16 it is rounded to the type, and then held as f32."""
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
        """A vector with these Python numbers in its lanes."""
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
        """An index as an s64, scalar or vector."""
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
        """A pure instruction, computed once and as far out as its operands allow."""
        known = self._known.get(text)
        if known is not None and known.scope.is_open:
            return (
                known if known.type is type else Value(self, type, lanes, known.text, known.scope)
            )
        scope = self._scope.safe_floor if traps else self._scope.floor
        if lanes.bit_count() > 1:  # see `Variable`
            scope = self._scope
        for operand in operands:
            if operand.scope.depth > scope.depth:
                scope = operand.scope
        self._known[text] = value = self._define(type, lanes, text, scope)
        return value

    def emit_here(self, type: ElementType, lanes: int, text: str) -> Value:
        """An instruction that reads or changes state, in program order."""
        return self._define(type, lanes, text, self._scope)

    def statement(self, text: str) -> None:
        self._scope.lines.append(text)

    def _define(self, type: ElementType, lanes: int, text: str, scope: Scope) -> Value:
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
        """The core's time-stamp counter, as a u64."""
        if self.target.is_x86:
            return self.call("llvm.readcyclecounter", returns=U64)
        return self.call("llvm.readsteadycounter", returns=U64)

    # Control flow.

    @contextmanager
    def _nested(self, scope: Scope, opening: str, closing: str) -> Iterator[None]:
        outer, self._scope = self._scope, scope
        yield
        scope.is_open, self._scope = False, outer
        # Added only now, after whatever the body has hoisted.
        outer.lines += [opening, *scope.lines, closing]

    @contextmanager
    def region(self) -> Iterator[None]:
        """A block out of which nothing is hoisted, so memory can be frozen just within it."""
        with self._nested(Scope(self._scope, branch=True), "", ""):
            yield

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        """Runs the block if a scalar predicate holds."""
        name = self.fresh("if")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        opening = f"br {condition}, label %{name}, label %{name}.end{weights}\n{name}:"
        closing = f"br label %{name}.end\n{name}.end:"
        with self._nested(Scope(self._scope, branch=True), opening, closing):
            yield

    @contextmanager
    def repeat(self) -> Iterator[Repetition]:
        """Runs the block again and again, until `exit_if` or a return."""
        name = self.fresh("repeat")
        opening, closing = f"br label %{name}\n{name}:", f"br label %{name}\n{name}.end:"
        with self._nested(Scope(self._scope, sure=False), opening, closing):
            yield Repetition(self, name)

    @contextmanager
    def loop(
        self, first: IndexLike, limit: IndexLike | None = None, step: int = 1
    ) -> Iterator[Index]:
        """Counts up like `range`. The index knows its bounds as far as the ends know theirs."""
        start, stop = (Index(), first) if limit is None else (Index.of(first), limit)
        span = Index.of(stop) - start
        if span.low > 0 and span.high <= step:
            yield start
        elif span.constant is not None:
            trips = max(0, -(-span.constant // step))
            with self._count(Index(), Index(trips), 1, sure=trips > 0) as trip:
                yield start + trip * step
        else:
            with self._count(start, Index.of(stop), step, sure=span.low > 0) as index:
                yield index

    @contextmanager
    def _count(self, start: Index, stop: Index, step: int, *, sure: bool) -> Iterator[Index]:
        name, scope = self.fresh("loop"), Scope(self._scope, sure=sure)
        begin, end = self.value(start), self.value(stop)
        enter = f"label %{name}.pre"
        opening = (
            f"br {enter if sure else f'{begin < end}, {enter}, label %{name}.end'}\n"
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
