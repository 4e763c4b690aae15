"""The ways in which an op becomes machine code. Each is a trait that passes can ask for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from compiler.hlo.instruction import Computation, Instruction, Op
from compiler.hlo.types import ElementType

if TYPE_CHECKING:
    from compiler.lir.function import Function
    from compiler.lir.index import Index, Point
    from compiler.lir.memory import Pointer, View
    from compiler.lir.value import Value
    from compiler.runtime.program import Site


class Composite(Op):
    """An op that XLA lacks. HLO text spells it as a tagged call of its expansion."""

    internal = True

    def find_callees(self, expansion: Computation) -> dict[str, Computation]:
        """Finds the op's computation attributes in its expansion, when text is read back."""
        return {}


class Pointwise(Op):
    """Each result element depends on the operands' elements at the same place."""

    weight = 1  # roughly the vector instructions spent on it; fusion recomputes only light ops

    def compute(self, instruction: Instruction, /, *operands: Value) -> Value:
        """The result for scalars or vectors, already rounded to the instruction's type.

        f16 and bf16 arrive and leave as f32 values that the narrow type holds exactly.
        """
        raise NotImplementedError


class ElementReader(Protocol):
    """Computes elements of instructions inside some loop nest."""

    f: Function

    def read(self, instruction: Instruction, at: Point) -> Value:
        """One element, or a vector of them if `at` holds a lane. `at` must be in bounds."""

    def within(self, at: Point, dims: Sequence[int]) -> tuple[Value, Point]:
        """Whether a point lies in a box, and the nearest point that does.

        Loops are cut at the box's edges, so that the answer is mostly a constant.
        """

    def apply(self, computation: Computation, *arguments: Value) -> list[Value]:
        """Inlines a computation over scalars. Vector arguments apply it to each lane."""


SAME_PLACE = 0  # as `Access.rows`: each element reads only the one at its own offset


class Access(NamedTuple):
    """How an op reads one operand. Fusion decides by this."""

    # With result and operand each cut into this many equal, contiguous parts, part i reads only
    # part i.
    rows: int = 1
    repeats: bool = False  # whether an element is read for several results
    reads: int = 1  # elements read for each result
    is_shifted: bool = False  # whether much of it is read, from a start known only at run time


def reads_much_of(result: Instruction, operand: Instruction) -> bool:
    return 4 * result.shape.size >= operand.shape.size


def common_rows(result: Sequence[int], operand: Sequence[int]) -> int:
    """`Access.rows` of an op that leaves alone the leading dimensions that keep their size."""
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(result, operand))
    return math.prod(size for size, _ in same)


class Indexed(Op):
    """Each result element can be computed alone, from operand elements found by index."""

    weight = 1  # as `Pointwise.weight`
    has_edges = False  # whether it asks `within`

    def access(self, instruction: Instruction, operand: int) -> Access:
        return Access(repeats=instruction.shape.size > instruction.operands[operand].shape.size)

    def element(self, instruction: Instruction, at: Point, elements: ElementReader) -> Value:
        raise NotImplementedError


class Movement(Indexed):
    """Only picks one element of operand 0, so that it can be read from memory with no copy."""

    weight = 0

    def source(self, instruction: Instruction, at: Point) -> Point:
        """The operand's element that appears at this place."""
        raise NotImplementedError

    def element(self, instruction: Instruction, at: Point, elements: ElementReader) -> Value:
        return elements.read(instruction.operands[0], self.source(instruction, at))


class KernelBuilder(ElementReader, Protocol):
    """What a `CustomKernel` writes its loops with. All arrays are row-major."""

    runtime: Pointer  # the run's `compiler.runtime.abi.Runtime`, as 64-bit words

    def operand(self, number: int) -> View:
        """The memory of an operand that is neither fused nor updated."""

    def result(self, number: int = 0) -> View:
        """The memory of one leaf of the result."""

    def scratch(self, type: ElementType, *dims: int) -> View:
        """Uninitialised memory private to the running thread."""

    def parallel(self, count: int, work: int) -> AbstractContextManager[Index]:
        """The outermost loop, whose trips threads may share; `work` is the cycles of one trip.

        A routine uses it at most once, and then writes to results only inside it.
        """

    def sweep(self, *dims: int) -> Iterator[Point]:
        """Loops over a box in row-major order, with vectors along the last dimension.

        The `for` body runs once for whole vectors and once more if there is a remainder.
        """


class CustomKernel(Op):
    """Writes its own loops. It is never run for a result without elements."""

    def fused_operands(self, instruction: Instruction) -> Collection[int]:
        """Operands read only through `read`, about once an element, which need no memory."""
        return ()

    def updated_operands(self, instruction: Instruction) -> Mapping[int, int]:
        """Result leaves that start as an operand's contents: in its memory, if it dies here."""
        return {}

    def overwritable_operands(self, instruction: Instruction) -> Collection[int]:
        """Operands whose memory the result may take, as each part is read before it is written."""
        return ()

    def emit(self, instruction: Instruction, work: KernelBuilder) -> None:
        raise NotImplementedError


class RuntimeOp(Op):
    """Calls one of the runtime's entry points. See `compiler.runtime.abi`."""

    def site(self, instruction: Instruction) -> Site:
        """What the runtime must know. The buffers are the operands' leaves, then the result's."""
        raise NotImplementedError

    def reducers(self, instruction: Instruction) -> Sequence[Computation]:
        """For a reducing collective, the scalar function that combines each operand."""
        return ()

    def can_combine(self, instruction: Instruction, other: Instruction) -> bool:
        """Whether two independent instructions of this op can be one, with a result per operand."""
        return False
