"""The frame: one pointer for each buffer of a run, filled once when the run starts.

A thunk is then a call with a constant list of slots, and a loop exchanges two buffers by exchanging
two slots.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler.hlo.types import S32, S64, U8, ElementType
from compiler.lir.function import Function
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER
from compiler.memory.buffers import Buffer, BufferKind, align_up
from compiler.memory.plan import MemoryPlan

RUNTIME_SLOT, SCRATCH_SLOT, SCRATCH_BYTES_SLOT, ARENA_SLOT, CONSTANTS_SLOT, _FIRST_BUFFER = range(6)


class Frame:
    """The layout of the arena: temporaries, then the frame, then each thread's scratch."""

    def __init__(self, plan: MemoryPlan) -> None:
        self._plan = plan
        buffers = [*plan.arguments, *plan.results, *plan.temporaries, *plan.constants]
        self._slots = {buffer: slot for slot, buffer in enumerate(buffers, _FIRST_BUFFER)}
        self.constants = bytearray(plan.constant_data)
        self.temporary_bytes = plan.arena_bytes + align_up(8 * (_FIRST_BUFFER + len(buffers)))
        self.scratch_bytes = 0

    def slot(self, buffer: Buffer) -> int:
        return self._slots[buffer.root]

    def table(self, constants: Pointer, type: ElementType, numbers: Sequence[int]) -> Pointer:
        """Adds numbers to the program's constants, which keeps them out of its code."""
        self.constants += bytes(-len(self.constants) % type.bytes)
        table = (constants + len(self.constants)).cast(type)
        self.constants += np.array(numbers, type.dtype).tobytes()
        return table

    def fill(self, f: Function) -> Pointer:
        """Emits the start of `replica_run`, which fills the frame."""
        plan, (runtime, arguments, results, arena, constants) = self._plan, f.parameters
        frame = (Pointer(arena, U8) + plan.arena_bytes).cast(POINTER)
        frame[RUNTIME_SLOT], frame[ARENA_SLOT], frame[CONSTANTS_SLOT] = runtime, arena, constants
        frame[SCRATCH_SLOT] = (Pointer(arena, U8) + self.temporary_bytes).address
        frame.cast(S64)[SCRATCH_BYTES_SLOT] = self.scratch_bytes
        for buffers, given in (plan.arguments, arguments), (plan.results, results):
            if buffers:
                (frame + self.slot(buffers[0])).copy_from(Pointer(given, POINTER), len(buffers))
        if placed := [*plan.temporaries, *plan.constants]:
            bases = self.table(Pointer(constants, U8), S32, list(map(self._base_slot, placed)))
            offsets = self.table(Pointer(constants, U8), S64, [buffer.offset for buffer in placed])
            with f.loop(len(placed)) as n:
                pointer = Pointer(frame[bases[n]], U8) + offsets[n]
                frame[n + self.slot(placed[0])] = pointer.address
        return frame

    def _base_slot(self, buffer: Buffer) -> int:
        """The slot of the base address to which a buffer's offset is added."""
        if buffer.kind is BufferKind.CONSTANT:
            return CONSTANTS_SLOT
        return ARENA_SLOT if buffer.lender is None else self.slot(buffer.lender)
