"""What fusion makes: loop nests, and the tasks that run one or more of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from compiler.fusion.materialization import MAX_EDGES, Expression, Leaf
from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape, row_major_strides
from compiler.lir.index import Index, delinearise, linearise
from compiler.ops.internal import kept_rows, matmul
from compiler.ops.reduction import combining_op, reduce
from compiler.ops.traits import SAME_PLACE, Indexed, Pointwise
from compiler.passes.blocking import (
    MIN_MATMUL_ROWS,
    MIN_SPLIT_ROWS,
    PARALLEL_CYCLES,
    stays_in_cache,
)

MAX_SEARCHED_TASKS = 400
MAX_MEMBERS = 48
BLOCK_BYTES = 96 << 10
MAX_THREAD_BLOCKS = 16
MAX_SEARCHED_BLOCKS = 4096


def domain(member: Instruction) -> Shape:
    """What a nest loops over to compute this member."""
    return (
        member.operands[0].shape
        if member.op is reduce
        else next(member.shape.leaves(), member.shape)
    )


def result_offset(reduction: Instruction, offset: Index) -> Index:
    """Where the element at this offset of a reduction's operand ends up."""
    dims = domain(reduction).dims
    kept = [axis for axis in range(len(dims)) if axis not in reduction["dimensions"]]
    at = delinearise(offset, dims)
    return linearise([at[axis] for axis in kept], [dims[axis] for axis in kept])


@dataclass(eq=False)
class Nest:
    """Instructions computed in one set of loops, or else one that has a generator of its own.

    Members may differ in their dimensions. They agree in size, and are visited in step by their
    row-major offsets.
    """

    members: list[Instruction]
    size: int
    strides: frozenset[int]  # every member's, with the size; each divides the next larger
    reduced: tuple[range, ...]  # the spans of stride that reductions remove
    reads: dict[Leaf, int]
    cost: int
    edges: int
    rows: int  # it can be computed in this many independent, contiguous parts

    @staticmethod
    def of(member: Instruction, expression: Expression) -> Nest:
        shape, rows = domain(member), 1
        reduced: list[range] = []
        strides = row_major_strides(shape.dims)
        if member.op is reduce:
            rows = kept_rows(member)
            for axis in sorted(d for d in member["dimensions"] if shape.dims[d] > 1):
                span = range(strides[axis], strides[axis] * shape.dims[axis])
                if reduced and reduced[-1].start == span.stop:
                    span = range(span.start, reduced.pop().stop)
                reduced.append(span)
        elif member.op is matmul:
            batch, m, _ = shape.dims
            rows = batch * m if batch == 1 or m >= MIN_SPLIT_ROWS else batch
        elif isinstance(member.op, Pointwise | Indexed):
            rows = shape.size
        rows = math.gcd(rows, expression.uncut_rows)
        bounds = frozenset({1, shape.size, *strides})
        reads = dict(expression.reads)
        return Nest(
            [member],
            shape.size,
            bounds,
            tuple(reduced),
            reads,
            expression.cost,
            expression.edges,
            rows,
        )

    @property
    def leader(self) -> Instruction:
        return self.members[0]

    @property
    def is_generic(self) -> bool:
        """Whether `codegen.nest` writes its loops."""
        return isinstance(self.leader.op, Pointwise | Indexed) or self.leader.op is reduce

    @property
    def is_fusable(self) -> bool:
        """Whether it can run on a block of rows, among other nests."""
        if self.leader.op is matmul:
            return stays_in_cache(self.leader.operands[1])
        return self.is_generic and self.size > 0

    @property
    def is_ordered(self) -> bool:
        """Whether it has a reducer that must see the elements one by one and in order."""
        return any(m.op is reduce and not combining_op(m["to_apply"]) for m in self.members)

    @property
    def cycles(self) -> int:
        """A rough estimate of its time."""
        if self.leader.op is matmul:
            return self.size * self.leader.operands[0].shape.dims[2] // 16
        return self.size * (self.cost + 2 * len(self.reads) + 2 * len(self.members)) // 16

    @property
    def max_blocks(self) -> int:
        """Into how many parts it can be cut and stay efficient."""
        if self.leader.op is not matmul:
            return self.rows
        batch, m, _ = self.leader.shape.dims
        return min(self.rows, batch * max(1, m // MIN_MATMUL_ROWS))

    def can_merge(self, other: Nest) -> bool:
        if not (self.is_generic and other.is_generic) or self.size != other.size:
            return False
        if len(self.members) >= MAX_MEMBERS or self.edges + other.edges > 2 * MAX_EDGES:
            return False
        if self.is_ordered or other.is_ordered:
            return False
        if self.reduced and other.reduced and self.reduced != other.reduced:
            return False
        if any(b % a for a, b in itertools.pairwise(sorted(self.strides | other.strides))):
            return False
        needed = ((leaf.instruction, rows) for leaf, rows in other.reads.items())
        return all(r == SAME_PLACE and x.op is not reduce for x, r in needed if x in self.members)

    def merge(self, other: Nest) -> None:
        for leaf, rows in other.reads.items():
            if leaf.instruction not in self.members:
                self.reads[leaf] = math.gcd(rows, self.reads.get(leaf, SAME_PLACE))
        self.members += other.members
        self.strides |= other.strides
        self.reduced = self.reduced or other.reduced
        self.cost += other.cost
        self.edges += other.edges
        self.rows = math.gcd(self.rows, other.rows)


@dataclass(eq=False)
class Task:
    """One step of a run: a kernel, a loop, a conditional or a call to the runtime.

    A kernel of several nests runs them all on one block of rows before the next block, so that
    what passes between them stays in cache and needs no buffer.
    """

    number: int
    nests: list[Nest]
    rows: int
    followers: dict[Task, None] = field(default_factory=dict)  # must run after it
    # Known once fusion is over.
    inputs: list[Leaf] = field(default_factory=list)
    outputs: list[Leaf] = field(default_factory=list)
    locals: list[Leaf] = field(default_factory=list)  # pass between its nests only
    updates: dict[Leaf, Leaf] = field(default_factory=dict)  # see `Inlining.updates`

    @property
    def leader(self) -> Instruction:
        return self.nests[0].leader

    @property
    def members(self) -> list[Instruction]:
        return [member for nest in self.nests for member in nest.members]

    @property
    def cycles(self) -> int:
        return sum(nest.cycles for nest in self.nests)

    @property
    def max_blocks(self) -> int:
        return min(self.rows, *(nest.max_blocks for nest in self.nests))

    def may_precede(self, others: Iterable[Task]) -> bool:
        """Whether any of these must follow this task, or the search was too long to be sure."""
        targets, seen, pending = set(others), {self}, [self]
        while pending and targets:
            for follower in pending.pop().followers:
                if follower in targets or len(seen) > MAX_SEARCHED_TASKS:
                    return True
                if follower not in seen:
                    seen.add(follower)
                    pending.append(follower)
        return False

    def overwritable(self) -> dict[Instruction, list[Leaf]]:
        """The inputs that each member could be computed over: an element is read, then written."""
        in_blocks, found = set(self.inputs), dict[Instruction, list[Leaf]]()
        last_reader = {leaf: nest for nest in self.nests for leaf in nest.reads}
        for nest in self.nests:
            in_step = (leaf for leaf, rows in nest.reads.items() if rows == SAME_PLACE)
            spent = [leaf for leaf in in_step if leaf in in_blocks and last_reader[leaf] is nest]
            found |= {member: [] if member.op is reduce else spent for member in nest.members}
            in_blocks -= {leaf for leaf, rows in nest.reads.items() if rows % max(self.rows, 1)}
        return found


def footprint(nests: Iterable[Nest], rows: int) -> int:
    """The bytes that nests touch and that shrink when they are cut into this many parts."""
    arrays: dict[Instruction | Leaf, int] = {}
    for nest in nests:
        arrays |= {member: member.shape.nbytes for member in nest.members}
        for leaf, leaf_rows in nest.reads.items():
            if leaf_rows % rows == 0 and leaf.instruction not in arrays:
                arrays[leaf] = min(leaf.shape.nbytes, nest.size * 16)
    return sum(arrays.values())


def block_rows(task: Task) -> int:
    """How many of its rows a kernel takes at once: few enough for the cache and for threads."""
    for_cache = footprint(task.nests, task.rows) / BLOCK_BYTES
    for_threads = min(MAX_THREAD_BLOCKS, 2 * task.cycles // PARALLEL_CYCLES)
    wanted = min(max(for_cache, for_threads, 1), task.max_blocks)
    # A block has whole matrices of a batch, or part of one.
    batches = [n.leader.shape.dims[0] for n in task.nests if n.leader.op is matmul]

    def misfit(blocks: int) -> float:
        sizes = [(nest.size // blocks, stride) for nest in task.nests for stride in nest.strides]
        straddles = not all(_nests_in(*pair) for pair in sizes)
        return abs(math.log2(blocks / wanted)) + straddles + (blocks % 2 and blocks < 8) / 2

    reach = min(3 * wanted, MAX_SEARCHED_BLOCKS)
    near = range(math.ceil(wanted - reach / 4), min(int(wanted + reach), task.max_blocks) + 1)
    even = [n for n in near if task.rows % n == 0 and all(_nests_in(n, b) for b in batches)]
    if even:
        return task.rows // min(even, key=misfit)
    units = math.gcd(task.rows, *(batch for batch in batches if batch > 1))
    return math.ceil(units / wanted) * (task.rows // units)


def _nests_in(a: int, b: int) -> bool:
    return max(a, b) % min(a, b) == 0
