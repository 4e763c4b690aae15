"""Decides which values are written to memory, and which are recomputed wherever they are read."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.fusion.vector_hazards import Misfits
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.ops.control import while_
from compiler.ops.internal import (
    MAX_RESHAPES,
    matmul,
    product,
    regroups_axes,
    separable_chain,
    stored,
    unset,
)
from compiler.ops.reduction import reduce
from compiler.ops.structure import (
    after_all,
    constant,
    get_tuple_element,
    parameter,
    reshape,
    tuple_,
)
from compiler.ops.traits import SAME_PLACE, Access, CustomKernel, Indexed, Movement, Pointwise
from compiler.passes.while_loops import invariants

MAX_COST = 600  # of one expression, in vector instructions
MAX_DEPTH = 150  # of one expression; reading it recurses this deep
MAX_EDGES = 12  # pads and the like in one expression, whose body is copied for each cut
MAX_SHARED_COST = 2  # of a value that several readers recompute
MAX_GENERATED_COST = 8  # the same, if it reads nothing nearly as large as itself
MAX_ROUTINE_COST = 16  # of an operand of a routine, whose loops hide no latency
MAX_INLINED_OPERANDS = 4

_ELEMENTWISE = Access(SAME_PLACE)
_WITHOUT_WORK = (parameter, constant, unset, reshape, tuple_, get_tuple_element, after_all)


class Leaf(NamedTuple):
    """One array in memory: a leaf of an instruction's result."""

    instruction: Instruction
    number: int
    shape: Shape


@dataclass
class Expression:
    """An instruction together with all that is inlined into it."""

    cost: int = 0
    depth: int = 0
    # What it loads, each with the `Access.rows` that holds along every path to it.
    reads: dict[Leaf, int] = field(default_factory=dict)
    # Loops are cut at the edges of pads and the like. Blocks of this many rows never cross a cut.
    uncut_rows: int = 0
    edges: int = 0  # how many such ops it has
    reshapes: int = 0  # the most on a path to a load, counting one for each group

    def include(self, operand: Expression, access: Access) -> None:
        self.cost += operand.cost * access.reads + access.reads - 1
        self.depth = max(self.depth, operand.depth)
        self.edges += operand.edges
        self.reshapes = max(self.reshapes, operand.reshapes)
        for leaf, rows in operand.reads.items():
            self.reads[leaf] = math.gcd(self.reads.get(leaf, SAME_PLACE), access.rows, rows)
        if operand.uncut_rows:
            self.uncut_rows = math.gcd(self.uncut_rows, access.rows, operand.uncut_rows)


class Inlining:
    """The decisions for one computation.

    `expressions` has every instruction that does work of its own at run time, in order.
    """

    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self._leaves: dict[Instruction, Sequence[Leaf]] = {}
        self._member_starts: dict[Instruction, list[int]] = {}
        self._stored: set[Instruction] = set()
        self.expressions: dict[Instruction, Expression] = {}
        for instruction in computation.instructions:
            self._leaves[instruction] = self._find_leaves(instruction)
        self._store_what_must_be()
        self._decide(self._group())

    def leaves(self, instruction: Instruction) -> Sequence[Leaf]:
        """Where a value is, if it is in memory. Reshapes and tuples only rename."""
        return self._leaves[instruction]

    def is_inlined(self, instruction: Instruction) -> bool:
        if instruction.op is constant:
            return instruction.shape.size == 1
        return isinstance(instruction.op, Pointwise | Indexed) and instruction not in self._stored

    def updates(self, instruction: Instruction) -> dict[Leaf, Leaf]:
        """The results that start out as a copy of an operand, with that operand."""
        results, operands = self.leaves(instruction), instruction.operands
        if instruction.op is while_:
            pairs = zip(results, self.leaves(operands[0]))
            return {result: initial for result, initial in pairs if result != initial}
        if isinstance(instruction.op, CustomKernel):
            numbers = instruction.op.updated_operands(instruction).items()
            return {results[r]: self.leaves(operands[n])[0] for r, n in numbers}
        return {}

    def _find_leaves(self, x: Instruction) -> Sequence[Leaf]:
        if x.op is reshape or x.op is tuple_:
            return [leaf for operand in x.operands for leaf in self._leaves[operand]]
        if x.op is get_tuple_element:
            [whole], index = x.operands, x["index"]
            if whole not in self._member_starts:
                counts = (sum(1 for _ in element.leaves()) for element in whole.shape.elements)
                self._member_starts[whole] = [0, *itertools.accumulate(counts)]
            return self._leaves[whole][slice(*self._member_starts[whole][index : index + 2])]
        own = [Leaf(x, number, shape) for number, shape in enumerate(x.shape.leaves())]
        for number in invariants(x) if x.op is while_ else ():
            own[number] = self._leaves[x.operands[0]][number]
        return own

    def _memory_operands(self, x: Instruction) -> Iterator[tuple[Leaf, int]]:
        """What an instruction needs in memory, but for what it updates; each with its rows."""
        if x.op is matmul:
            for operand, axes in zip(x.operands, (2, 1), strict=True):
                *views, base = separable_chain(operand)
                rows = math.gcd(
                    math.prod(x.shape.dims[:axes]), *(_access(v, 0).rows for v in views)
                )
                yield self.leaves(base)[0], rows
        elif x.op is while_:
            yield from ((leaf, 1) for leaf in self.leaves(x) if leaf.instruction is not x)
        elif not isinstance(x.op, Pointwise | Indexed) and x.op not in (reduce, *_WITHOUT_WORK):
            read = dict.fromkeys(range(len(x.operands)), 1)
            if isinstance(x.op, CustomKernel):
                read |= dict.fromkeys(x.op.overwritable_operands(x), SAME_PLACE)
                elsewhere = {*x.op.fused_operands(x), *x.op.updated_operands(x).values()}
                read = {number: rows for number, rows in read.items() if number not in elsewhere}
            for number, rows in read.items():
                yield from ((leaf, rows) for leaf in self.leaves(x.operands[number]))

    def _store_what_must_be(self) -> None:
        instructions = self._computation.instructions
        updated = {leaf for x in instructions for leaf in self.updates(x).values()}
        needed = [*self.leaves(self._computation.root), *updated]
        for x in instructions:
            needed += [leaf for leaf, _ in self._memory_operands(x)]
            if x.op is stored or (
                isinstance(x.op, Indexed)
                and x.op is not reshape
                and self._must_stand_alone(x, updated)
            ):
                self._stored.add(x)
        self._stored.update(leaf.instruction for leaf in needed)

    def _must_stand_alone(self, x: Instruction, updated: set[Leaf]) -> bool:
        if sum(operand.shape.rank > 0 for operand in x.operands) > MAX_INLINED_OPERANDS:
            return True
        # A small read of an array that is updated in place goes first, or the update must copy.
        sources = [leaf for operand in x.operands[:1] for leaf in self.leaves(operand)]
        return any(leaf in updated and 2 * x.shape.size <= leaf.shape.size for leaf in sources)

    def _group(self) -> dict[Instruction, _Group]:
        """Gives each value that only one group needs, and at its own place, to that group."""
        groups: dict[Instruction, _Group] = {}
        readers: dict[Instruction, list[tuple[_Group, Access]]] = defaultdict(list)
        levels: dict[Instruction, int] = defaultdict(int)
        elements_read: dict[Instruction, int] = defaultdict(int)
        misfits = Misfits()
        for x in reversed(self._computation.instructions):
            if x.op in _WITHOUT_WORK or (self.is_inlined(x) and not readers[x]):
                continue
            if x in misfits:
                self._stored.add(x)
            group = _Group(x, [access for _, access in readers[x]])
            group.elements_read = elements_read[x]
            group.feeds_routine = any(isinstance(g.root.op, CustomKernel) for g, _ in readers[x])
            if self.is_inlined(x) and group.readings == [_ELEMENTWISE]:
                host = readers[x][0][0]
                if (not host.is_full and levels[x] < MAX_DEPTH) or x.op is product or _has_edges(x):
                    group = host
                elif _weight(x):
                    self._stored.add(x)
            groups[x] = group
            level = (1 if isinstance(x.op, Pointwise) else 3) + levels[x] * (group.root is not x)
            group.absorb(x, level)
            for seen, access in _fused_accesses(x):
                operand = seen.operands[0] if seen.op is reshape else seen
                misfits.note(x, seen, operand, access == _ELEMENTWISE and self.is_inlined(x))
                if access != _ELEMENTWISE or (group, access) not in readers[operand][-4:]:
                    readers[operand].append((group, access))
                    group.inputs.append((operand, access))
                    is_part = isinstance(x.op, Movement) and x.shape.size < operand.shape.size
                    elements_read[operand] += (x if is_part else operand).shape.size
                levels[operand] = max(levels[operand], level)
        return groups

    def _decide(self, groups: dict[Instruction, _Group]) -> None:
        inlined: dict[Instruction, Expression] = {}
        for x in self._computation.instructions:
            group = groups.get(x)
            if group is None or group.root is not x:
                continue
            expression = Expression(group.cost, uncut_rows=group.uncut_rows, edges=group.edges)
            for operand, access in group.inputs:
                if operand in inlined:
                    expression.include(inlined[operand], access)
                elif not self.is_inlined(operand):
                    expression.include(_load(self.leaves(operand)[0]), access)
            expression.depth += group.depth
            expression.reshapes += group.has_reshape
            for leaf, rows in self._memory_operands(x):
                expression.include(_load(leaf), Access(rows))
            if self.is_inlined(x) and _is_worth_inlining(group, expression):
                inlined[x] = expression
            else:
                self._stored.add(x)
                self.expressions[x] = expression


@dataclass(eq=False)
class _Group:
    """Instructions that are all computed at the same place, of which only the root is read."""

    root: Instruction
    readings: list[Access]
    inputs: list[tuple[Instruction, Access]] = field(default_factory=list)
    cost: int = 0
    depth: int = 0
    uncut_rows: int = 0
    edges: int = 0
    elements_read: int = 0  # of the root, by all its readers
    feeds_routine: bool = False
    has_reshape: bool = False

    @property
    def is_full(self) -> bool:
        return self.cost >= MAX_COST or self.edges >= MAX_EDGES

    def absorb(self, x: Instruction, level: int) -> None:
        self.cost += _weight(x)
        self.depth = max(self.depth, level)
        self.edges += sum(map(_has_edges, x.operands))
        self.has_reshape |= any(map(regroups_axes, x.operands))
        if _has_edges(x):
            arrays = (number for number, operand in enumerate(x.operands) if operand.shape.rank)
            self.uncut_rows = math.gcd(self.uncut_rows, *(_access(x, n).rows for n in arrays))


def _is_worth_inlining(group: _Group, expression: Expression) -> bool:
    x, readings = group.root, group.readings
    size, cost = x.shape.size, expression.cost
    if x.op is product:
        return True  # its sum reads the factors
    if expression.depth > MAX_DEPTH or 2 * cost * max(a.reads for a in readings) ** 2 > MAX_COST:
        return False
    if expression.reshapes >= MAX_RESHAPES:
        return False
    if (expression.edges or _has_edges(x)) and any(access.is_shifted for access in readings):
        return False  # its loops could not be cut, so each element would be chosen alone
    if cost == 0:
        return True
    if size > 1 and any(access.repeats for access in readings):
        return False  # whereas a scalar is hoisted out of its reader's loops
    if size > 1 and group.feeds_routine and cost > MAX_ROUTINE_COST:
        return False
    loaded = sum(min(leaf.shape.size, size) for leaf in expression.reads)
    return (
        len(readings) == 1
        or (len(readings) == 2 and group.elements_read <= size)  # each reads its own part
        or (cost <= MAX_SHARED_COST and 2 * loaded <= 3 * size)
        or (cost <= MAX_GENERATED_COST and 4 * loaded <= size)
    )


def _load(leaf: Leaf) -> Expression:
    return Expression(reads={leaf: SAME_PLACE})


def _has_edges(x: Instruction) -> bool:
    return isinstance(x.op, Indexed) and x.op.has_edges


def _weight(x: Instruction) -> int:
    return x.op.weight if isinstance(x.op, Pointwise | Indexed) else 1


def _access(x: Instruction, operand: int) -> Access:
    if isinstance(x.op, Indexed):
        return x.op.access(x, operand)
    if isinstance(x.op, Pointwise) or (x.op is reduce and 2 * operand < len(x.operands)):
        return _ELEMENTWISE
    return Access()


def _fused_accesses(x: Instruction) -> Iterator[tuple[Instruction, Access]]:
    """The operands that `x` reads element by element."""
    numbers: Iterable[int] = ()
    if isinstance(x.op, Pointwise | Indexed) or x.op is reduce:
        numbers = range(len(x.operands))
    elif isinstance(x.op, CustomKernel):
        numbers = x.op.fused_operands(x)
    return ((x.operands[number], _access(x, number)) for number in numbers)
