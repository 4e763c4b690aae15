"""Thunks, as in XLA: the actions of a run, in order and with their buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.fusion.kernels import FusionGroup
from compiler.fusion.materialization import Leaf, Materialization
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import ElementType
from compiler.memory.buffers import Buffer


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
