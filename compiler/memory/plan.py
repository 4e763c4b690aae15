"""The memory plan: a buffer for every value, so that a run allocates nothing and copies little.

Its *thunks*, as in XLA, are the actions of a run, in order and with their buffers.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.fusion.kernels import FusedComputation, FusionGroup
from compiler.fusion.materialization import Leaf, Materialization
from compiler.fusion.schedule import is_worth_buckets
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.types import ElementType
from compiler.hlo.values import Literal
from compiler.lir.tuning import Tuning
from compiler.memory.buffers import Buffer, BufferKind, assign_offsets
from compiler.ops.control import conditional, while_
from compiler.ops.host_call import assertion
from compiler.ops.internal import unset
from compiler.ops.structure import constant
from compiler.ops.traits import RuntimeOp
from compiler.runtime.abi import align_up


@dataclass(frozen=True)
class KernelThunk:
    """A call to the generated code of a fusion group."""

    group: FusionGroup
    materialization: Materialization
    buffers: Mapping[Leaf, Buffer]  # of its inputs and outputs


@dataclass(frozen=True)
class CallThunk:
    """A call to one of the runtime's entry points."""

    instruction: Instruction
    buffers: Sequence[Buffer]
    is_bucketed: bool = False  # see `Site`


@dataclass(frozen=True, kw_only=True)
class StartThunk(CallThunk):
    """The start of a bucket: the operands of an all-reduce that have these numbers."""

    operands: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class WaitThunk(CallThunk):
    """The wait for a bucket."""

    start: StartThunk


@dataclass(frozen=True)
class AssertThunk:
    """An assertion: a call that is made only if the predicate in its first buffer is false."""

    call: CallThunk


@dataclass(frozen=True)
class CopyThunk:
    source: Buffer
    destination: Buffer


@dataclass(frozen=True)
class WhileThunk:
    """A `while`, with the rotations that double-buffer its state.

    A rotation is some members of the state and then a spare buffer. After a trip each one's next
    value is in the buffer that follows it, so the pointers rotate and nothing is copied.
    """

    state: Sequence[Buffer]
    condition: Sequence[Thunk]
    predicate: Buffer
    body: Sequence[Thunk]
    rotations: Sequence[Sequence[Buffer]]


@dataclass(frozen=True)
class ConditionalThunk:
    selector: Buffer
    selector_type: ElementType
    branches: Sequence[Sequence[Thunk]]


Thunk: TypeAlias = KernelThunk | CallThunk | AssertThunk | CopyThunk | WhileThunk | ConditionalThunk


def walk_thunks(thunks: Sequence[Thunk]) -> Iterator[Thunk]:
    """These thunks and all that are nested in them."""
    for thunk in thunks:
        yield thunk
        if isinstance(thunk, WhileThunk):
            yield from walk_thunks([*thunk.condition, *thunk.body])
        elif isinstance(thunk, ConditionalThunk):
            yield from walk_thunks([inner for branch in thunk.branches for inner in branch])


def written_buffers(thunks: Sequence[Thunk]) -> Iterator[Buffer]:
    """The buffers that the kernels and copies among these thunks write."""
    for thunk in walk_thunks(thunks):
        if isinstance(thunk, KernelThunk):
            yield from (thunk.buffers[leaf] for leaf in thunk.group.outputs)
        elif isinstance(thunk, CopyThunk):
            yield thunk.destination


@dataclass(frozen=True)
class MemoryPlan:
    """All that code generation needs: the thunks of a run, and the buffers that they use."""

    computation: Computation
    thunks: Sequence[Thunk]
    arguments: Sequence[Buffer]
    results: Sequence[Buffer]
    temporaries: Sequence[Buffer]
    constants: Sequence[Buffer]
    constant_data: bytes
    arena_bytes: int
    aliases: Sequence[tuple[int, int]]  # see `Program.aliases`


def plan_memory(fused: FusedComputation, tuning: Tuning) -> MemoryPlan:
    """Assigns buffers to a scheduled computation, and turns its groups into thunks."""
    arguments = [Buffer(BufferKind.ARGUMENT, leaf.shape.nbytes) for leaf in fused.parameters]
    results = [Buffer(BufferKind.RESULT, x.shape.nbytes, first=sys.maxsize) for x in fused.results]
    for result, argument in fused.aliases:
        results[result].donor = arguments[argument]
    liveness = _Liveness(tuning)
    thunks = _Assigner(liveness, fused, arguments).finish_into(results)
    for buffer in liveness.unshared:
        if buffer.root.kind is BufferKind.TEMPORARY:
            buffer.root.first, buffer.root.last = 0, liveness.now
    temporaries = [buffer for buffer in liveness.temporaries if buffer.merged_into is None]
    constants, data = list(liveness.constants.values()), bytes(liveness.constant_data)
    arena_bytes = assign_offsets(temporaries, results, tuning)
    buffers = arguments, results, temporaries, constants
    return MemoryPlan(fused.computation, thunks, *buffers, data, arena_bytes, fused.aliases)


class _Liveness:
    """The buffers of a whole program, with a clock that ticks for each thunk, nested or not."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning, self.now = tuning, 0
        self.temporaries: list[Buffer] = []
        self.unshared: list[Buffer] = []  # small ones, which a bucket may use at any time
        self.constants: dict[Literal, Buffer] = {}
        self.constant_data = bytearray()

    def allocate(self, nbytes: int) -> Buffer:
        self.temporaries.append(Buffer(BufferKind.TEMPORARY, nbytes, first=self.now, last=self.now))
        return self.temporaries[-1]

    def constant(self, literal: Literal) -> Buffer:
        if literal not in self.constants:
            size, offset = len(literal.data), len(self.constant_data)
            self.constants[literal] = Buffer(BufferKind.CONSTANT, size, offset)
            self.constant_data += literal.data.ljust(align_up(size), b"\0")
        return self.constants[literal]

    def mark_live(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            buffer.root.first, buffer.root.last = min(buffer.root.first, self.now), self.now


class _Assigner:
    """Plans one use of a computation. It writes to no parameter but those of `state_changes`."""

    def __init__(
        self, liveness: _Liveness, fused: FusedComputation, parameters: Sequence[Buffer]
    ) -> None:
        self._liveness, self._materialization = liveness, fused.materialization
        self._results, self._leaves = fused.results, fused.materialization.leaves
        self._thunks: list[Thunk] = []
        self._buffers = dict(zip(fused.parameters, parameters, strict=True))
        self._own: set[Buffer] = set()  # allocated for this computation
        self._state = {self._buffers[old] for _, old in fused.state_changes}
        # The member of the state that each value will become.
        self._replaces = {new: self._buffers[old] for new, old in fused.state_changes}

        groups = fused.groups
        self._last_reader: dict[Leaf, FusionGroup | None] = {x: g for g in groups for x in g.inputs}
        self._last_reader |= dict.fromkeys(self._results)
        for group in reversed(groups):
            for output, source in group.updates.items():
                if output in self._replaces:
                    self._replaces.setdefault(source, self._replaces[output])
        for group in groups:
            self._add(group)

    # The three ways in which a computation's results are used.

    def finish_into(self, destinations: Sequence[Buffer]) -> list[Thunk]:
        """The thunks, with each result computed in its destination if possible, and else copied."""
        moves: dict[Buffer, Buffer] = {}
        for leaf, destination in zip(self._results, destinations, strict=True):
            if (source := self._buffer(leaf)) is destination.memory:
                self._liveness.mark_live(source, destination)
            else:
                moves[destination] = source
        # A value in a parameter's memory leaves it before another result arrives there.
        overwritten = self._state.intersection(destination.memory for destination in moves)
        for destination, source in moves.items():
            if source in overwritten:
                moves[destination] = self._clone(source)
        for destination, source in moves.items():
            buffer, memory = source.root, destination.memory
            if buffer in self._own and (memory not in overwritten or memory.last < buffer.first):
                buffer.merge_into(destination)
            else:
                self._copy(buffer, destination)
        return self._thunks

    def finish_condition(self) -> tuple[list[Thunk], Buffer]:
        predicate = self._buffer(self._results[0])
        self._liveness.mark_live(predicate)
        return self._thunks, predicate

    def finish_body(self, state: Sequence[Buffer]) -> tuple[list[Thunk], list[list[Buffer]]]:
        """The thunks of a loop's body, and the buffers to rotate after them."""
        sources = zip(state, map(self._buffer, self._results), strict=True)
        nexts = {member: buffer for member, buffer in sources if buffer is not member}
        # No member may be overwritten while its value is still wanted, so first each new value
        # gets a buffer to itself.
        moves: dict[Buffer, list[Buffer]] = {}
        max_copied_bytes = self._liveness.tuning.max_copied_state_bytes
        for chain in _rotation_chains(nexts, max_copied_bytes):
            buffer = nexts[chain[-1]]
            is_free = buffer in self._own and buffer not in moves
            moves[buffer if is_free else self._clone(buffer)] = chain
        rotations = []
        for buffer, [member, *others] in moves.items():
            if not others and member.last < buffer.first:
                buffer.merge_into(member)
            elif member.nbytes <= max_copied_bytes:
                self._copy(buffer, member)
            else:
                rotations.append([member, *others, buffer])
        return self._thunks, rotations

    # Buffers.

    def _buffer(self, leaf: Leaf) -> Buffer:
        if leaf.instruction.op is constant:
            return self._liveness.constant(leaf.instruction["literal"])
        return self._buffers[leaf]

    def _allocate(self, nbytes: int) -> Buffer:
        buffer = self._liveness.allocate(nbytes)
        self._own.add(buffer)
        return buffer

    def _copy(self, source: Buffer, destination: Buffer) -> None:
        self._liveness.now += 1
        self._liveness.mark_live(source, destination)
        self._thunks.append(CopyThunk(source, destination))

    def _clone(self, source: Buffer) -> Buffer:
        self._liveness.now += 1
        clone = self._allocate(source.nbytes)
        self._copy(source, clone)
        return clone

    def _dies_in(self, leaf: Leaf, group: FusionGroup) -> bool:
        """Whether a group is the last to read a value whose buffer may be overwritten."""
        buffer = self._buffer(leaf)
        return self._last_reader[leaf] is group and (buffer in self._own or buffer in self._state)

    def _stays_in_argument(self, output: Leaf, source: Leaf) -> bool:
        """Whether an update would have to be copied back, so that the old value had better move."""
        buffer = self._buffer(source)
        return buffer.kind is BufferKind.ARGUMENT and self._replaces.get(output) is buffer

    def _assign_outputs(self, group: FusionGroup) -> None:
        taken: set[Leaf] = set()
        for output, source in group.updates.items():
            also_read = source in taken or any(source in nest.reads for nest in group.nests)
            if source.instruction.op is unset:
                self._buffers[output] = self._allocate(output.shape.nbytes)
            elif self._dies_in(source, group) and not also_read:
                self._buffers[output] = self._buffer(source)
            elif self._stays_in_argument(output, source) and source not in taken:
                kept = self._buffer(source)
                self._buffers[output], self._buffers[source] = kept, self._clone(kept)
            else:
                self._buffers[output] = self._clone(self._buffer(source))
            taken.add(source)
        self._liveness.now += 1
        overwritable = self._overwritable(group)
        for output in group.outputs:
            if output in group.updates:
                continue
            free = (x for x in overwritable[output] if x not in taken)
            if (dying := self._find_reusable(group, output, free)) is None:
                self._buffers[output] = self._allocate(output.shape.nbytes)
            else:
                self._buffers[output] = self._buffer(dying)
                taken.add(dying)

    def _overwritable(self, group: FusionGroup) -> Mapping[Leaf, Sequence[Leaf]]:
        """For each output, the inputs that it could be written over."""
        if isinstance(op := group.leader.op, RuntimeOp) and op.works_in_place:
            operands = [leaf for x in group.leader.operands for leaf in self._leaves(x)]
            uses = Counter(operands)
            return {y: [x] * (uses[x] == 1) for x, y in zip(operands, group.outputs, strict=True)}
        by_member = group.overwritable(group.overwrites)
        return {output: by_member[output.instruction] for output in group.outputs}

    def _find_reusable(self, group: FusionGroup, output: Leaf, free: Iterable[Leaf]) -> Leaf | None:
        """An input whose buffer this output can take. A loop's state is kept for its next value."""
        fitting = (leaf for leaf in free if leaf.shape.nbytes == output.shape.nbytes)
        dying = (leaf for leaf in fitting if self._dies_in(leaf, group))
        if output in self._replaces:
            member = self._replaces[output]
            return next((leaf for leaf in dying if self._buffer(leaf) is member), None)
        return next((leaf for leaf in dying if self._buffer(leaf) in self._own), None)

    # Thunks.

    def _add(self, group: FusionGroup) -> None:
        self._assign_outputs(group)
        instruction = group.leader
        read = [leaf for nest in group.nests for leaf in nest.reads if leaf in self._last_reader]
        buffers = {leaf: self._buffer(leaf) for leaf in [*read, *group.outputs]}
        if instruction.op is while_:
            self._thunks.append(self._plan_while(group))
        elif instruction.op is conditional:
            self._thunks.append(self._plan_conditional(group))
        elif isinstance(instruction.op, RuntimeOp):
            operands = [leaf for x in instruction.operands for leaf in self._leaves(x)]
            call = CallThunk(instruction, [buffers[x] for x in [*operands, *group.outputs]])
            self._thunks.append(AssertThunk(call) if instruction.op is assertion else call)
            if is_worth_buckets(instruction, tuning := self._liveness.tuning):
                small = (x for x in call.buffers if x.nbytes < tuning.min_bytes_in_result)
                self._liveness.unshared += small
        elif any(leaf.shape.size for leaf in group.outputs):
            self._thunks.append(KernelThunk(group, self._materialization, buffers))
        self._liveness.mark_live(*buffers.values())

    def _plan_while(self, group: FusionGroup) -> WhileThunk:
        loop, liveness, start = group.leader, self._liveness, self._liveness.now
        state = [self._buffer(leaf) for leaf in self._leaves(loop)]
        condition, predicate = _Assigner(liveness, group.callees[0], state).finish_condition()
        liveness.now += 1
        body, rotations = _Assigner(liveness, group.callees[1], state).finish_body(state)
        liveness.now += 1
        for *_, spare in rotations:
            spare.first, spare.last = start, liveness.now
        return WhileThunk(state, condition, predicate, body, rotations)

    def _plan_conditional(self, group: FusionGroup) -> ConditionalThunk:
        selector, *operands = group.leader.operands
        results = [self._buffer(leaf) for leaf in group.outputs]
        bodies = []
        for branch, operand in zip(group.callees, operands):
            given = [self._buffer(leaf) for leaf in self._leaves(operand)]
            for result, parameter in branch.aliases:
                given[parameter] = results[result]
            bodies.append(_Assigner(self._liveness, branch, given).finish_into(results))
        [choice] = self._leaves(selector)
        return ConditionalThunk(self._buffer(choice), selector.shape.type, bodies)


def _rotation_chains(
    nexts: Mapping[Buffer, Buffer], max_copied_bytes: int
) -> Iterator[list[Buffer]]:
    """The members that change, in chains of large ones that each take the next one's value.

    `(previous, present) = (present, new)` makes a chain of two. Most members stand alone.
    """
    left, inherited = dict(nexts), set(nexts.values())
    for first in sorted(nexts, key=lambda member: member in inherited):
        chain: list[Buffer] = []
        member = first
        while member in left and (not chain or member.nbytes > max_copied_bytes):
            chain.append(member)
            member = left.pop(member)
        if chain:
            yield chain
