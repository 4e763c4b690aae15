"""A run as the control function sees it: steps over buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.fusion.kernels import Task
from compiler.fusion.materialization import Inlining, Leaf
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import ElementType
from compiler.memory.buffers import Buffer


@dataclass(frozen=True)
class Kernel:
    task: Task
    inlining: Inlining
    buffers: Mapping[Leaf, Buffer]  # of its inputs and outputs


@dataclass(frozen=True)
class Call:
    """A call to one of the runtime's entry points."""

    instruction: Instruction
    buffers: Sequence[Buffer]


@dataclass(frozen=True)
class Check:
    """An assertion: a call that is made only if the predicate in its first buffer is false."""

    call: Call


@dataclass(frozen=True)
class Copy:
    source: Buffer
    destination: Buffer


@dataclass(frozen=True)
class Loop:
    """A `while`.

    A ring is some members of the state and then a spare buffer. After a trip each one's next value
    is in the buffer that follows it, so the buffers change places and nothing is copied.
    """

    state: Sequence[Buffer]
    condition: Sequence[Step]
    verdict: Buffer
    body: Sequence[Step]
    rings: Sequence[Sequence[Buffer]]


@dataclass(frozen=True)
class Switch:
    selector: Buffer
    selector_type: ElementType
    branches: Sequence[Sequence[Step]]


Step: TypeAlias = Kernel | Call | Check | Copy | Loop | Switch


def every_step(steps: Sequence[Step]) -> Iterator[Step]:
    """These steps and all that are inside them."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from every_step([*step.condition, *step.body])
        elif isinstance(step, Switch):
            yield from every_step([inner for branch in step.branches for inner in branch])


def written(steps: Sequence[Step]) -> Iterator[Buffer]:
    """What the kernels and copies among these steps write."""
    for step in every_step(steps):
        if isinstance(step, Kernel):
            yield from (step.buffers[leaf] for leaf in step.task.outputs)
        elif isinstance(step, Copy):
            yield step.destination
