"""Gathers the instructions that do work into loop nests, and the nests into kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from compiler.fusion.kernels import Nest, Task, footprint
from compiler.fusion.materialization import Inlining, Leaf
from compiler.hlo.instruction import Computation, Instruction
from compiler.lir.target import L2_BYTES
from compiler.ops.internal import matmul
from compiler.passes.blocking import PARALLEL_CYCLES

MAX_NESTS = 10  # in a kernel
MAX_KERNEL_COST = 1200
MAX_STREAMS = 20  # arrays that one nest walks through together
MAX_CANDIDATES = 3
ENOUGH_BLOCKS = 8
SMALL_ELEMENTS = 64
MAX_SIZE_RATIO = 64  # a large nest gains nothing by joining the producer of a far smaller input


def fuse(computation: Computation, inlining: Inlining) -> list[Task]:
    """The computation's tasks, linked by what must precede what."""
    fusion = _Fusion(inlining)
    for instruction, expression in inlining.expressions.items():
        fusion.place(Nest.of(instruction, expression))
    fusion.find_boundaries(set(inlining.leaves(computation.root)))
    return fusion.tasks


class _Fusion:
    """Takes nests in order. Each joins a task that feeds it or reads what it reads, if one can."""

    def __init__(self, inlining: Inlining) -> None:
        self.tasks: list[Task] = []
        self._inlining = inlining
        self._producers: dict[Instruction, Task] = {}
        self._last_readers: dict[Leaf, Task] = {}
        self._last_scalars: Task | None = None
        self._last_effect: Task | None = None

    def place(self, nest: Nest) -> None:
        leader = nest.leader
        updates = self._inlining.updates(leader)
        sources = (self._producers.get(x.instruction) for x in [*nest.reads, *updates.values()])
        before = dict.fromkeys(task for task in sources if task is not None)
        task = self._join(nest, set(before)) if nest.is_fusable else None
        if task is None:
            task = Task(len(self.tasks), [nest], nest.rows, updates=updates)
            self.tasks.append(task)
        if leader.has_effect:
            before |= {self._last_effect: None} if self._last_effect else {}
            self._last_effect = task
        for earlier in before:
            if earlier is not task:
                earlier.followers[task] = None
        self._producers[leader] = task
        if nest.is_fusable:
            self._last_readers |= dict.fromkeys(nest.reads, task)
            self._last_scalars = task if nest.size == 1 else self._last_scalars

    def _join(self, nest: Nest, before: set[Task]) -> Task | None:
        for task in dict.fromkeys(self._candidates(nest)):
            if not task.nests[0].is_fusable:
                continue
            if sum(n.cost for n in task.nests) + nest.cost > MAX_KERNEL_COST:
                continue
            inner = (r for x, r in nest.reads.items() if self._producers.get(x.instruction) is task)
            rows = math.gcd(task.rows, nest.rows, *inner)
            host = _host(task, nest)
            if host is None and (task not in before or len(task.nests) == MAX_NESTS):
                continue
            if _still_fits(task, nest, rows, host) and not task.may_precede(before - {task}):
                if host is None:
                    task.nests.append(nest)
                else:
                    host.merge(nest)
                task.rows = rows
                return task
        return None

    def _candidates(self, nest: Nest) -> Iterator[Task]:
        """Producers and then fellow readers, of the largest inputs first."""
        least = nest.size // MAX_SIZE_RATIO if nest.size > MAX_SIZE_RATIO**2 else 0
        inputs = sorted(
            (x for x in nest.reads if x.shape.size >= least), key=lambda x: -x.shape.size
        )
        producers = filter(None, (self._producers.get(x.instruction) for x in inputs))
        yield from itertools.islice(producers, MAX_CANDIDATES)
        yield from filter(None, map(self._last_readers.get, inputs[:MAX_CANDIDATES]))
        if nest.size == 1 and self._last_scalars:
            yield self._last_scalars

    def find_boundaries(self, results: set[Leaf]) -> None:
        """Sorts every leaf into those that enter a task, leave it, or stay inside it."""
        leaving, passed_on = set(results), set()
        for task in self.tasks:
            reads = [leaf for nest in task.nests for leaf in nest.reads]
            inside = {leaf for leaf in reads if self._producers.get(leaf.instruction) is task}
            outside = [leaf for leaf in reads if leaf not in inside]
            task.inputs = list(dict.fromkeys([*outside, *task.updates.values()]))
            leaving.update(task.inputs)
            passed_on |= inside
        for task in self.tasks:
            writes_all = len(task.nests) == 1 and not task.nests[0].is_generic
            for member in task.members:
                for leaf in self._inlining.leaves(member):
                    if leaf.instruction is not member:
                        continue  # a loop's invariant
                    if leaf in leaving or writes_all:
                        task.outputs.append(leaf)
                    elif leaf in passed_on:
                        task.locals.append(leaf)


def _host(task: Task, nest: Nest) -> Nest | None:
    """The nest of this task whose loops the new one can share, and has reason to."""
    needed = {leaf.instruction for leaf in nest.reads}
    for host in reversed(task.nests):
        feeds = not needed.isdisjoint(host.members)
        shared = (leaf for leaf in nest.reads if leaf in host.reads)
        related = feeds or nest.size == 1 or any(x.shape.size >= nest.size for x in shared)
        if related and host.can_merge(nest):
            large = {x for x in [*host.reads, *nest.reads] if x.shape.size >= nest.size}
            if nest.size <= SMALL_ELEMENTS or len(large) <= MAX_STREAMS:
                return host
        if feeds:
            break
    return None


def _still_fits(task: Task, nest: Nest, rows: int, host: Nest | None) -> bool:
    """Whether the joined kernel has blocks enough for threads, each small enough for the cache."""
    blocks = min(rows, task.max_blocks, nest.max_blocks)
    cycles = task.cycles + nest.cycles
    for part in task, nest:
        needed = min(part.max_blocks, ENOUGH_BLOCKS * part.cycles // max(cycles, 1) + 1)
        if part.cycles >= PARALLEL_CYCLES and blocks < min(needed, ENOUGH_BLOCKS):
            return False
    if host is not None and len(task.nests) == 1:
        return True
    # A part that could have far smaller blocks by itself gives them up only for a good fit.
    is_coarser = 4 * blocks <= max(task.max_blocks, nest.max_blocks) and nest.leader.op is matmul
    return footprint([*task.nests, nest], rows) <= blocks * L2_BYTES // (2 if is_coarser else 1)
