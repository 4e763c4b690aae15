"""Decides which values are written to memory, and which are recomputed wherever they are read."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape, row_major_strides
from compiler.lir.tuning import Tuning
from compiler.ops import internal
from compiler.ops.control import conditional, while_
from compiler.ops.internal import MAX_RESHAPES, matmul, product, stored, unset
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
from compiler.ops.widening import widened
from compiler.passes.while_loops import invariants

_ELEMENTWISE = Access(SAME_PLACE)
_WITHOUT_WORK = (parameter, constant, unset, reshape, tuple_, get_tuple_element, after_all)


class Leaf(NamedTuple):
    """One array in memory: a leaf of an instruction's result."""

    instruction: Instruction
    number: int
    shape: Shape


@dataclass
class Expression:
    """A summary of a stored instruction together with all that is inlined into it."""

    cost: int = 0
    # The ops with an *edge*, where one operand ends and the next begins: pads and concatenations.
    edges: int = 0
    uncut_rows: int = 0  # it can be divided into this many without dividing an axis with an edge
    depth: int = 0
    # The arrays that it loads, each with the `Access.rows` that holds along every path to it.
    reads: dict[Leaf, int] = field(default_factory=dict)
    reshapes: int = 0  # the most on a path to a load, counting one for each cluster

    def include(self, operand: Expression, access: Access) -> None:
        self.cost += operand.cost * access.reads + access.reads - 1
        self.depth = max(self.depth, operand.depth)
        self.edges += operand.edges
        self.reshapes = max(self.reshapes, operand.reshapes)
        for leaf, rows in operand.reads.items():
            self.reads[leaf] = math.gcd(self.reads.get(leaf, SAME_PLACE), access.rows, rows)
        if operand.uncut_rows:
            self.uncut_rows = math.gcd(self.uncut_rows, access.rows, operand.uncut_rows)


class Materialization:
    """Which values of one computation are stored, and in which leaves.

    `expressions` has every instruction that does work of its own at run time, in order.
    """

    def __init__(self, computation: Computation, tuning: Tuning) -> None:
        self._computation, self._tuning = computation, tuning
        self._leaves: dict[Instruction, Sequence[Leaf]] = {}
        self._member_starts: dict[Instruction, list[int]] = {}
        self._stored: set[Instruction] = set()
        self.expressions: dict[Instruction, Expression] = {}
        for instruction in computation.instructions:
            self._leaves[instruction] = self._find_leaves(instruction)
        self._store_required()
        self._build_expressions(self._find_clusters())

    def leaves(self, instruction: Instruction) -> Sequence[Leaf]:
        """The arrays that hold a stored value. Reshapes and tuples alias their operands'."""
        return self._leaves[instruction]

    def is_inlined(self, instruction: Instruction) -> bool:
        if instruction.op is constant:
            is_within_widened = instruction not in self._leaves
            return instruction.shape.size == 1 or is_within_widened
        return isinstance(instruction.op, Pointwise | Indexed) and instruction not in self._stored

    def updates(self, instruction: Instruction) -> dict[Leaf, Leaf]:
        """The results that update an operand in place, each with that operand."""
        results, operands = self.leaves(instruction), instruction.operands
        if instruction.op is while_:
            pairs = zip(results, self.leaves(operands[0]))
            return {result: initial for result, initial in pairs if result != initial}
        if isinstance(instruction.op, CustomKernel):
            numbers = instruction.op.updated_operands(instruction).items()
            return {results[r]: self.leaves(operands[n])[0] for r, n in numbers}
        return {}

    def may_update(self, instruction: Instruction) -> Iterable[Leaf]:
        """The operands that it updates in place, or that a branch of it later may."""
        if instruction.op is conditional:
            return (leaf for x in instruction.operands[1:] for leaf in self.leaves(x))
        return self.updates(instruction).values()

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
        """The arrays that an instruction reads from memory and does not update, with their rows."""
        if x.op is matmul:
            for operand, axes in zip(x.operands, (2, 1), strict=True):
                *views, base = internal.separable_chain(operand)
                rows = math.prod(x.shape.dims[:axes])
                if base.op is widened:
                    yield from ((self.leaves(source)[0], 1) for source in base.operands)
                    continue
                yield self.leaves(base)[0], math.gcd(rows, *(_access(v, 0).rows for v in views))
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

    def _store_required(self) -> None:
        instructions = self._computation.instructions
        updated = {leaf for x in instructions for leaf in self.may_update(x)}
        needed = [*self.leaves(self._computation.root), *updated]
        for x in instructions:
            needed += [leaf for leaf, _ in self._memory_operands(x)]
            is_indexed = isinstance(x.op, Indexed) and x.op is not reshape
            if x.op is stored or (is_indexed and self._must_store(x, updated)):
                self._stored.add(x)
        self._stored.update(leaf.instruction for leaf in needed)

    def _must_store(self, x: Instruction, updated: set[Leaf]) -> bool:
        if x.op is widened:
            return False
        if sum(y.shape.rank > 0 for y in x.operands) > self._tuning.max_inlined_operands:
            return True
        # A small read of an array that is updated in place goes first, or the update must copy.
        sources = [leaf for operand in x.operands[:1] for leaf in self.leaves(operand)]
        return any(leaf in updated and 2 * x.shape.size <= leaf.shape.size for leaf in sources)

    def _find_clusters(self) -> dict[Instruction, _Cluster]:
        """Puts each value that only one cluster reads, and elementwise, into that cluster."""
        clusters: dict[Instruction, _Cluster] = {}
        readers: dict[Instruction, list[tuple[_Cluster, Access]]] = defaultdict(list)
        levels: dict[Instruction, int] = defaultdict(int)
        elements_read: dict[Instruction, int] = defaultdict(int)
        hazards, tuning = _VectorHazards(self._tuning), self._tuning
        for x in reversed(self._computation.instructions):
            if x.op in _WITHOUT_WORK or (self.is_inlined(x) and not readers[x]):
                continue
            if x.op is not widened and hazards.is_hazard(x):
                self._stored.add(x)
            cluster = _Cluster(x, [access for _, access in readers[x]])
            cluster.elements_read = elements_read[x]
            cluster.feeds_custom = any(isinstance(c.root.op, CustomKernel) for c, _ in readers[x])
            if self.is_inlined(x) and cluster.accesses == [_ELEMENTWISE]:
                reader = readers[x][0][0]
                fits = not reader.is_full(tuning) and levels[x] < tuning.max_expression_depth
                if fits or x.op is product or _has_edges(x):
                    cluster = reader
                elif _weight(x):
                    self._stored.add(x)
            clusters[x] = cluster
            level = (1 if isinstance(x.op, Pointwise) else 3) + levels[x] * (cluster.root is not x)
            cluster.add(x, level)
            for seen, access in _fused_accesses(x):
                operand = seen.operands[0] if seen.op is reshape else seen
                hazards.add_read(x, seen, operand, access == _ELEMENTWISE and self.is_inlined(x))
                if access != _ELEMENTWISE or (cluster, access) not in readers[operand][-4:]:
                    readers[operand].append((cluster, access))
                    cluster.inputs.append((operand, access))
                    is_part = isinstance(x.op, Movement) and x.shape.size < operand.shape.size
                    elements_read[operand] += (x if is_part else operand).shape.size
                levels[operand] = max(levels[operand], level)
        return clusters

    def _build_expressions(self, clusters: dict[Instruction, _Cluster]) -> None:
        inlined: dict[Instruction, Expression] = {}
        for x in self._computation.instructions:
            cluster = clusters.get(x)
            if cluster is None or cluster.root is not x:
                continue
            expression = Expression(cluster.cost, cluster.edges, cluster.uncut_rows)
            for operand, access in cluster.inputs:
                if operand in inlined:
                    expression.include(inlined[operand], access)
                elif not self.is_inlined(operand):
                    expression.include(_load(self.leaves(operand)[0]), access)
            expression.depth += cluster.depth
            expression.reshapes += cluster.has_reshape
            for leaf, rows in self._memory_operands(x):
                expression.include(_load(leaf), Access(rows))
            if self.is_inlined(x) and _is_worth_inlining(cluster, expression, self._tuning):
                inlined[x] = expression
            else:
                self._stored.add(x)
                self.expressions[x] = expression


@dataclass(eq=False)
class _Cluster:
    """Instructions that are all computed at one index, of which others read only the root."""

    root: Instruction
    accesses: list[Access]
    inputs: list[tuple[Instruction, Access]] = field(default_factory=list)
    cost: int = 0
    depth: int = 0
    uncut_rows: int = 0
    edges: int = 0
    elements_read: int = 0  # of the root, by all its readers
    feeds_custom: bool = False  # whether a custom kernel reads the root
    has_reshape: bool = False

    def is_full(self, tuning: Tuning) -> bool:
        return self.cost >= tuning.max_expression_cost or self.edges >= tuning.max_expression_edges

    def add(self, x: Instruction, level: int) -> None:
        self.cost += _weight(x)
        self.depth = max(self.depth, level)
        self.edges += sum(map(_has_edges, x.operands))
        self.has_reshape |= any(map(internal.regroups_axes, x.operands))
        if _has_edges(x):
            arrays = (number for number, operand in enumerate(x.operands) if operand.shape.rank)
            self.uncut_rows = math.gcd(self.uncut_rows, *(_access(x, n).rows for n in arrays))


def _is_worth_inlining(cluster: _Cluster, expression: Expression, tuning: Tuning) -> bool:
    x, accesses = cluster.root, cluster.accesses
    size, cost = x.shape.size, expression.cost
    if x.op is product:
        return True  # its sum reads the factors
    if 2 * cost * max(access.reads for access in accesses) ** 2 > tuning.max_expression_cost:
        return False
    if expression.depth > tuning.max_expression_depth or expression.reshapes >= MAX_RESHAPES:
        return False
    if (expression.edges or _has_edges(x)) and any(access.is_shifted for access in accesses):
        return False  # its loops could not be cut, so each element would be chosen alone
    if cost == 0:
        return True
    if size > 1 and any(access.repeats for access in accesses):
        return False  # whereas a scalar is hoisted out of its reader's loops
    if size > 1 and cluster.feeds_custom and cost > tuning.max_custom_operand_cost:
        return False
    loaded = sum(min(leaf.shape.size, size) for leaf in expression.reads)
    return (
        len(accesses) == 1
        or (len(accesses) == 2 and cluster.elements_read <= size)  # each reads its own part
        or (cost <= tuning.max_recomputed_cost and 2 * loaded <= 3 * size)
        or (cost <= tuning.max_generated_cost and 4 * loaded <= size)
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


class _VectorHazards:
    """Finds the values that could not be vectorized if inlined, because a reader reshapes them.

    An op that finds elements by index is better stored if its readers' loops cannot be split along
    its own axes, or if an axis with an edge would take several loops, since only a single loop can
    be cut there. An axis is the range of row-major strides that it spans, which no reshape changes.
    """

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._strides: dict[Instruction, set[int]] = defaultdict(set)
        self._edged: dict[Instruction, set[range]] = defaultdict(set)

    def add_read(
        self, reader: Instruction, seen: Instruction, x: Instruction, shares_loops: bool
    ) -> None:
        """Records that `reader` reads `seen`, which is `x` or a reshape of it.

        An inlined elementwise reader `shares_loops` with its own readers, and passes theirs on.
        """
        if x.shape.size < self._tuning.min_hazard_elements:
            return
        self._strides[x].update(row_major_strides(seen.shape.dims))
        self._edged[x].update(_edged_axes(reader, seen, seen.shape.dims))
        if shares_loops:
            self._strides[x] |= self._strides[reader]
            self._edged[x] |= self._edged[reader]

    def is_hazard(self, x: Instruction) -> bool:
        """Whether `x` should be stored, given the reads of it that have been added."""
        if not isinstance(x.op, Indexed) or x.shape.size < self._tuning.min_hazard_elements:
            return False
        if not (arrays := [operand for operand in x.operands if operand.shape.size > 1]):
            return False
        dims, read_at, run = x.shape.dims, self._strides[x], self._tuning.min_vector_run_elements
        own_edges = (axis for operand in arrays for axis in _edged_axes(x, operand, dims))
        return (
            any(_is_divided_unevenly(axis, read_at, run) for axis in _axes(dims))
            or any(_is_divided(axis, read_at, run) for axis in own_edges)
            or any(_is_divided(axis, row_major_strides(dims), run) for axis in self._edged[x])
        )


def _axes(dims: Sequence[int]) -> list[range]:
    return [range(low, low * n) for low, n in zip(row_major_strides(dims), dims)]


def _edged_axes(x: Instruction, operand: Instruction, dims: Sequence[int]) -> list[range]:
    """Those of these axes along which `x` has an edge of this operand."""
    if not (isinstance(x.op, Indexed) and x.op.has_edges):
        return []
    return [axis for axis, a, b in zip(_axes(dims), x.shape.dims, operand.shape.dims) if a != b]


def _divisions(axis: range, strides: Iterable[int]) -> list[int]:
    return sorted(stride for stride in strides if axis.start < stride < axis.stop)


def _is_divided(axis: range, strides: Iterable[int], min_run: int) -> bool:
    return axis.start < min_run and bool(_divisions(axis, strides))


def _is_divided_unevenly(axis: range, strides: Iterable[int], min_run: int) -> bool:
    steps = [axis.start, *_divisions(axis, strides), axis.stop]
    uneven = (math.gcd(a, b) for a, b in itertools.pairwise(steps) if b % a)
    return any(run < min_run for run in uneven)
