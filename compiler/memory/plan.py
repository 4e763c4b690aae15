"""Gives every value a buffer, so that a run allocates nothing and copies as little as it can."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from compiler.fusion.fuse import fuse
from compiler.fusion.kernels import Task
from compiler.fusion.materialization import Inlining, Leaf
from compiler.fusion.schedule import schedule
from compiler.hlo.instruction import Computation
from compiler.hlo.values import Literal
from compiler.memory.buffers import Buffer, Space, aligned, assign_offsets
from compiler.memory.steps import Call, Check, Copy, Kernel, Loop, Step, Switch
from compiler.ops.control import branches, conditional, while_
from compiler.ops.host_call import assertion
from compiler.ops.internal import unset
from compiler.ops.structure import constant
from compiler.ops.traits import RuntimeOp

MAX_COPIED_STATE_BYTES = 256  # a larger member of a loop's state alternates between two buffers


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step]
    arguments: Sequence[Buffer]
    results: Sequence[Buffer]
    temporaries: Sequence[Buffer]
    constants: Sequence[Buffer]
    constant_data: bytes
    arena_bytes: int


def plan_memory(computation: Computation) -> Plan:
    """Fuses, schedules and places a computation that the passes have finished with."""
    given = [leaf for p in computation.parameters for leaf in p.shape.leaves()]
    arguments = [Buffer(Space.ARGUMENT, leaf.nbytes, n) for n, leaf in enumerate(given)]
    returned = computation.root.shape.leaves()
    results = [
        Buffer(Space.RESULT, leaf.nbytes, n, first=sys.maxsize) for n, leaf in enumerate(returned)
    ]
    run = _Run()
    steps = _Scope(run, computation, arguments).returning_in(results)
    temporaries = [buffer for buffer in run.temporaries if buffer.merged_into is None]
    constants, data = list(run.constants.values()), bytes(run.constant_data)
    arena_bytes = assign_offsets(temporaries, results)
    return Plan(steps, arguments, results, temporaries, constants, data, arena_bytes)


class _Run:
    """What all computations share. The clock ticks once for each step, through nested ones too."""

    def __init__(self) -> None:
        self.now = 0
        self.temporaries: list[Buffer] = []
        self.constants: dict[Literal, Buffer] = {}
        self.constant_data = bytearray()

    def temporary(self, nbytes: int) -> Buffer:
        self.temporaries.append(Buffer(Space.ARENA, nbytes, first=self.now, last=self.now))
        return self.temporaries[-1]

    def constant(self, literal: Literal) -> Buffer:
        if literal not in self.constants:
            size, offset = len(literal.data), len(self.constant_data)
            self.constants[literal] = Buffer(Space.CONSTANT, size, offset)
            self.constant_data += literal.data.ljust(aligned(size), b"\0")
        return self.constants[literal]

    def touch(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            buffer.final.first, buffer.final.last = min(buffer.final.first, self.now), self.now


class _Scope:
    """One use of a computation. It writes to no parameter, except the state of a loop's body."""

    def __init__(
        self,
        run: _Run,
        computation: Computation,
        parameters: Sequence[Buffer],
        *,
        is_body: bool = False,
    ) -> None:
        self._run = run
        self._inlining = inlining = Inlining(computation)
        self._steps: list[Step] = []
        given = [leaf for p in computation.parameters for leaf in inlining.leaves(p)]
        self._buffers = dict(zip(given, parameters, strict=True))
        self._results = inlining.leaves(computation.root)
        self._own: set[Buffer] = set()  # made here
        changing = [(new, old) for new, old in zip(self._results, given) if is_body and new != old]
        self._state = {self._buffers[old] for _, old in changing}
        self._replaces = dict(changing)  # the member that each value is on its way to become

        tasks = schedule(fuse(computation, inlining), self._results, self._replaces)
        self._last_reader: dict[Leaf, Task | None] = {x: t for t in tasks for x in t.inputs}
        self._last_reader |= dict.fromkeys(self._results)
        for task in reversed(tasks):
            for output, source in task.updates.items():
                if output in self._replaces:
                    self._replaces.setdefault(source, self._replaces[output])
        for task in tasks:
            self._add(task)

    # The three ways to end.

    def returning_in(self, destinations: Sequence[Buffer]) -> list[Step]:
        """The steps, with the results computed where they are wanted whenever possible."""
        for leaf, destination in zip(self._results, destinations, strict=True):
            buffer = self._buffer(leaf).final
            if buffer in self._own:
                buffer.merge_into(destination)
            else:
                self._copy(buffer, destination)
        return self._steps

    def as_condition(self) -> tuple[list[Step], Buffer]:
        verdict = self._buffer(self._results[0])
        self._run.touch(verdict)
        return self._steps, verdict

    def as_body(self, state: Sequence[Buffer]) -> tuple[list[Step], list[list[Buffer]]]:
        """The steps, and the rings of buffers that change places after them."""
        sources = zip(state, map(self._buffer, self._results), strict=True)
        nexts = {home: buffer for home, buffer in sources if buffer is not home}
        # No member may be overwritten while its value is still wanted, so first each new value
        # gets a buffer to itself.
        moves: dict[Buffer, list[Buffer]] = {}
        for line in _lines_of_succession(nexts):
            buffer = nexts[line[-1]]
            is_free = buffer in self._own and buffer not in moves
            moves[buffer if is_free else self._clone(buffer)] = line
        rings = []
        for buffer, [home, *others] in moves.items():
            if not others and home.last < buffer.first:
                buffer.merge_into(home)
            elif home.nbytes <= MAX_COPIED_STATE_BYTES:
                self._copy(buffer, home)
            else:
                rings.append([home, *others, buffer])
        return self._steps, rings

    # Buffers.

    def _buffer(self, leaf: Leaf) -> Buffer:
        if leaf.instruction.op is constant:
            return self._run.constant(leaf.instruction["literal"])
        return self._buffers[leaf]

    def _fresh(self, nbytes: int) -> Buffer:
        buffer = self._run.temporary(nbytes)
        self._own.add(buffer)
        return buffer

    def _copy(self, source: Buffer, destination: Buffer) -> None:
        self._run.now += 1
        self._run.touch(source, destination)
        self._steps.append(Copy(source, destination))

    def _clone(self, source: Buffer) -> Buffer:
        self._run.now += 1
        clone = self._fresh(source.nbytes)
        self._copy(source, clone)
        return clone

    def _is_spent(self, leaf: Leaf, task: Task) -> bool:
        """Whether a task may overwrite this value."""
        buffer = self._buffer(leaf)
        return self._last_reader[leaf] is task and (buffer in self._own or buffer in self._state)

    def _place_outputs(self, task: Task) -> None:
        taken: set[Leaf] = set()
        for output, source in task.updates.items():
            also_read = source in taken or any(source in nest.reads for nest in task.nests)
            if source.instruction.op is unset:
                self._buffers[output] = self._fresh(output.shape.nbytes)
            elif self._is_spent(source, task) and not also_read:
                self._buffers[output] = self._buffer(source)
            else:
                self._buffers[output] = self._clone(self._buffer(source))
            taken.add(source)
        self._run.now += 1
        overwritable = task.overwritable()
        for output in task.outputs:
            if output in task.updates:
                continue
            free = (x for x in overwritable[output.instruction] if x not in taken)
            if (spent := self._reusable(task, output, free)) is None:
                self._buffers[output] = self._fresh(output.shape.nbytes)
            else:
                self._buffers[output] = self._buffer(spent)
                taken.add(spent)

    def _reusable(self, task: Task, output: Leaf, free: Iterable[Leaf]) -> Leaf | None:
        """An input to compute this output over. A loop's state is kept for its own successor."""
        fitting = (leaf for leaf in free if leaf.shape.nbytes == output.shape.nbytes)
        spent = (leaf for leaf in fitting if self._is_spent(leaf, task))
        if output in self._replaces:
            home = self._buffer(self._replaces[output])
            return next((leaf for leaf in spent if self._buffer(leaf) is home), None)
        return next((leaf for leaf in spent if self._buffer(leaf) in self._own), None)

    # Steps.

    def _add(self, task: Task) -> None:
        self._place_outputs(task)
        instruction = task.leader
        read = [leaf for nest in task.nests for leaf in nest.reads if leaf in self._last_reader]
        buffers = {leaf: self._buffer(leaf) for leaf in [*read, *task.outputs]}
        operands = []
        if instruction.op is while_:
            self._steps.append(self._loop(task))
        elif instruction.op is conditional:
            self._steps.append(self._switch(task))
        elif isinstance(instruction.op, RuntimeOp):
            operands = [leaf for x in instruction.operands for leaf in self._inlining.leaves(x)]
            call = Call(instruction, [buffers[x] for x in [*operands, *task.outputs]])
            self._steps.append(Check(call) if instruction.op is assertion else call)
        elif any(leaf.shape.size for leaf in task.outputs):
            self._steps.append(Kernel(task, self._inlining, buffers))
        self._run.touch(*buffers.values())

    def _loop(self, task: Task) -> Loop:
        loop, run, start = task.leader, self._run, self._run.now
        state = [self._buffer(leaf) for leaf in self._inlining.leaves(loop)]
        condition, verdict = _Scope(run, loop["condition"], state).as_condition()
        run.now += 1
        body, rings = _Scope(run, loop["body"], state, is_body=True).as_body(state)
        run.now += 1
        for *_, spare in rings:
            spare.first, spare.last = start, run.now
        return Loop(state, condition, verdict, body, rings)

    def _switch(self, task: Task) -> Switch:
        selector, *operands = task.leader.operands
        results = [self._buffer(leaf) for leaf in task.outputs]
        bodies = []
        for branch, operand in zip(branches(task.leader), operands):
            given = [self._buffer(leaf) for leaf in self._inlining.leaves(operand)]
            bodies.append(_Scope(self._run, branch, given).returning_in(results))
        [choice] = self._inlining.leaves(selector)
        return Switch(self._buffer(choice), selector.shape.type, bodies)


def _lines_of_succession(nexts: Mapping[Buffer, Buffer]) -> Iterator[list[Buffer]]:
    """The members that change, in lines of large ones that each take the value of the following.

    `(previous, present) = (present, new)` makes a line of two. Most members stand alone.
    """
    left, inherited = dict(nexts), set(nexts.values())
    for first in sorted(nexts, key=lambda home: home in inherited):
        line: list[Buffer] = []
        home = first
        while home in left and (not line or home.nbytes > MAX_COPIED_STATE_BYTES):
            line.append(home)
            home = left.pop(home)
        if line:
            yield line
