"""Instructions, and the computations made of them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from compiler.errors import InvalidArgumentError, ResourceExhaustedError
from compiler.hlo.shape import ProgramShape, Shape

if TYPE_CHECKING:
    from compiler.hlo.op import Op

MAX_CALL_DEPTH = 128  # the passes and the code generator recurse into what is called
MAX_INLINED_INSTRUCTIONS = 2_000_000

NOTHING: Mapping[str, Any] = MappingProxyType({})

Operand: TypeAlias = "Instruction | complex"


class Source(NamedTuple):
    """Where in the user's code an instruction comes from."""

    file: str = ""
    line: int = 0
    op_name: str = ""
    op_type: str = ""

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}" if self.file else self.op_name


@dataclass(eq=False, slots=True, repr=False)
class Instruction:
    """One application of an opcode, and the value that it gives, as a builder's methods return.

    Inside the compiler it is made by calling its record: `transpose(x, dimensions=(1, 0))`.
    What it computes never changes: passes make new instructions. Only the labels (`name`,
    `source`, `annotations`) are filled in afterwards, by whoever knows them. `annotations` keeps
    text that does not affect the result, such as `sharding`.

    The arithmetic operators are shorthand for rules. A Python number takes the other's shape.
    """

    op: Op
    operands: tuple[Instruction, ...]
    attributes: Mapping[str, Any]
    shape: Shape
    name: str = ""
    source: Source | None = None
    annotations: Mapping[str, str] = field(default_factory=lambda: NOTHING)

    def __getitem__(self, attribute: str) -> Any:
        try:
            return self.attributes[attribute]
        except (KeyError, TypeError):
            if isinstance(attribute, str):
                raise
        methods = "get_tuple_element(x, index)" if self.shape.is_tuple else "slice or gather"
        raise InvalidArgumentError(
            f"{self.label} is an instruction of shape {self.shape}, which cannot be indexed or "
            f"unpacked; use the builder's {methods}"
        )

    def __repr__(self) -> str:
        return f"<{self.name or 'instruction'} = {self.shape} {self.op.name}>"

    @property
    def label(self) -> str:
        """How errors and profiles refer to it: `all-reduce.3 (train.py:12)`."""
        name = self.name or self.op.name
        return f"{name} ({self.source})" if self.source and str(self.source) else name

    @property
    def called(self) -> Iterator[Computation]:
        """The computations among its attributes."""
        for key in self.op.computation_attributes:
            value = self.attributes[key]
            if isinstance(value, tuple):
                yield from value
            elif value is not None:
                yield value

    @property
    def has_effect(self) -> bool:
        """Whether it must run exactly once, and in its place among the others that must."""
        if self.op.has_effect(self):
            return True
        return bool(self.op.computation_attributes) and any(c.has_effect for c in self.called)

    def remade(self, operands: Sequence[Instruction], **changes: Any) -> Instruction:
        """The same operation on other operands or attributes, checked again and labelled alike."""
        new = self.op(*operands, **{**self.attributes, **changes})
        new.name, new.source, new.annotations = self.name, self.source, self.annotations
        return new

    def __add__(self, other: Operand) -> Instruction:
        return _apply("add", self, other)

    def __radd__(self, other: Operand) -> Instruction:
        return _apply("add", other, self)

    def __sub__(self, other: Operand) -> Instruction:
        return _apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Instruction:
        return _apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Instruction:
        return _apply("multiply", self, other)

    def __rmul__(self, other: Operand) -> Instruction:
        return _apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> Instruction:
        return _apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Instruction:
        return _apply("divide", other, self)

    def __and__(self, other: Operand) -> Instruction:
        return _apply("and", self, other)

    def __or__(self, other: Operand) -> Instruction:
        return _apply("or", self, other)

    def __xor__(self, other: Operand) -> Instruction:
        return _apply("xor", self, other)

    def __neg__(self) -> Instruction:
        return _apply("negate", self)

    def __invert__(self) -> Instruction:
        return _apply("not", self)


def _apply(opcode: str, *operands: Operand) -> Instruction:
    # The records are built on this module, so they can only be reached once it has loaded.
    from compiler.ops.catalogue import OPS
    from compiler.ops.structure import number_beside

    like = next(x for x in operands if isinstance(x, Instruction))
    return OPS[opcode](
        *(x if isinstance(x, Instruction) else number_beside(like, x) for x in operands)
    )


class Computation:
    """A function from parameters to a root, immutable once made.

    `instructions` holds every operand before its users, and effects in the order in which they
    run. Those given keep their order, and whatever they or the root need is added. `header`
    keeps the attributes of an `HloModule` line as text.
    """

    def __init__(
        self,
        name: str,
        parameters: Sequence[Instruction],
        root: Instruction,
        instructions: Iterable[Instruction] = (),
        header: Mapping[str, str] = NOTHING,
    ) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        self.root = root
        self.instructions = tuple(post_order([*parameters, *instructions, root]))
        self.header = header
        self.has_effect: bool = any(i.has_effect for i in self.instructions)
        called = list(self._called())
        self.depth: int = 1 + max((c.depth for c in called), default=0)
        self.inlined_size: int = len(self.instructions) + sum(c.inlined_size for c in called)

    def _called(self) -> Iterator[Computation]:
        for instruction in self.instructions:
            if instruction.op.computation_attributes:
                yield from instruction.called

    def __repr__(self) -> str:
        return f"<Computation {self.name}: {self.program_shape}>"

    @cached_property
    def program_shape(self) -> ProgramShape:
        """The shapes of its parameters and result."""
        return ProgramShape(tuple(p.shape for p in self.parameters), self.root.shape)

    @cached_property
    def users(self) -> Mapping[Instruction, Sequence[Instruction]]:
        """Who reads each instruction, once each and in order."""
        users: dict[Instruction, list[Instruction]] = {i: [] for i in self.instructions}
        for instruction in self.instructions:
            for operand in dict.fromkeys(instruction.operands):
                users[operand].append(instruction)
        return users

    def walk(self) -> list[Computation]:
        """This computation and all that it calls, once each, callees first."""
        seen: dict[Computation, None] = {}

        def visit(computation: Computation) -> None:
            if computation not in seen:
                for callee in computation._called():
                    visit(callee)
                seen[computation] = None

        visit(self)
        return list(seen)

    def as_hlo_text(self) -> str:
        """HLO text that `parse_hlo` and XLA read back."""
        from compiler.text.printer import print_module  # the printer is built on this module

        return print_module(self)

    def __reduce__(self) -> tuple[Callable[[str], Computation], tuple[str]]:
        """It is pickled as its text, since passes tell ops apart by identity."""
        from compiler.text.parser import parse_printed

        return parse_printed, (self.as_hlo_text(),)


def check_limits(computation: Computation) -> None:
    """Refuses a user's computation that would exhaust the compiler's stack or memory."""
    if computation.depth > MAX_CALL_DEPTH:
        raise ResourceExhaustedError(
            f"calls nest deeper than the limit of {MAX_CALL_DEPTH} under {computation.name}"
        )
    if computation.inlined_size > MAX_INLINED_INSTRUCTIONS:
        raise ResourceExhaustedError(
            f"{computation.name} has {computation.inlined_size:,} instructions once its calls are "
            f"inlined; the limit is {MAX_INLINED_INSTRUCTIONS:,}. Use a loop for what repeats"
        )


def post_order(
    roots: Iterable[Instruction], known: Container[Instruction] = ()
) -> list[Instruction]:
    """The roots in order, each after all that it needs but for what is `known` already."""
    done: dict[Instruction, None] = {}
    for root in roots:
        if root in done or root in known:
            continue
        stack = [(root, iter(root.operands))]
        while stack:
            instruction, operands = stack[-1]
            for operand in operands:
                if operand not in done and operand not in known:
                    stack.append((operand, iter(operand.operands)))
                    break
            else:
                done[instruction] = None
                stack.pop()
    return list(done)
