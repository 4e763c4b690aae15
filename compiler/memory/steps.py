"""A run as the control function sees it: steps over buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import ElementType
from compiler.memory.buffers import Buffer
from compiler.passes.inlining import Inlining, Leaf
from compiler.passes.tasks import Task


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
class Copy:
    source: Buffer
    destination: Buffer


@dataclass(frozen=True)
class Loop:
    """A `while`. Each pair in `swaps` holds a member of the state and its next value."""

    condition: Sequence[Step]
    verdict: Buffer
    body: Sequence[Step]
    swaps: Sequence[tuple[Buffer, Buffer]]


@dataclass(frozen=True)
class Switch:
    selector: Buffer
    selector_type: ElementType
    branches: Sequence[Sequence[Step]]


Step: TypeAlias = Kernel | Call | Copy | Loop | Switch
