"""Writes `replica_run`: the function that calls kernels and entry points, and loops over them.

Every buffer has a slot in a frame of pointers, filled once per run. A step is then a call with a
constant list of slots, and a loop exchanges two buffers by exchanging two slots.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from compiler import abi
from compiler.codegen import services
from compiler.codegen.kernel import RUNTIME_SLOT, emit_kernel
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import PRED, S32, S64, U8, U32, U64, ElementType
from compiler.loops.function import Function
from compiler.loops.memory import Pointer
from compiler.loops.module import Module
from compiler.loops.value import POINTER, Value
from compiler.memory.buffers import Buffer, Space, aligned
from compiler.memory.plan import Plan
from compiler.memory.steps import Call, Copy, Kernel, Loop, Step, Switch
from compiler.ops.lowering import External
from compiler.options import CompileOptions
from compiler.program import Site
from compiler.program import Step as ProfiledStep


class Control:
    """Writes the whole program into a module, and then holds what a `Program` needs beside it."""

    def __init__(self, module: Module, plan: Plan, options: CompileOptions) -> None:
        self.sites: list[Site] = []
        self.profiled: list[ProfiledStep] = []
        self.constants = bytearray(plan.constant_data)
        self.scratch_bytes = 0
        self._module, self._plan, self._options = module, plan, options
        buffers = [*plan.arguments, *plan.results, *plan.temporaries, *plan.constants]
        self._slots = {
            buffer: slot for slot, buffer in enumerate(buffers, services.FIRST_BUFFER_SLOT)
        }
        frame_bytes = 8 * (services.FIRST_BUFFER_SLOT + len(buffers))
        self.temporary_bytes = plan.arena_bytes + aligned(frame_bytes)

        is_straight = not any(isinstance(step, Loop) for step in plan.steps)
        with module.function("steps", [POINTER] * 3, S32, cold=is_straight) as f:
            self._f = f
            self._frame, self._data = (
                Pointer(f.parameters[0], POINTER),
                Pointer(f.parameters[1], U8),
            )
            self._scratch = f.parameters[2]
            self._runtime = Pointer(self._frame[RUNTIME_SLOT], U64)
            self._steps(plan.steps)
            f.return_(abi.OK)
        self._entry(f, options.flush_subnormals)

    def _entry(self, steps: Function, flushes: bool) -> None:
        plan = self._plan
        with self._module.function(abi.RUN_SYMBOL, [POINTER] * 5, S32, export=True) as f:
            runtime, arguments, results = (Pointer(p, POINTER) for p in f.parameters[:3])
            arena, constants = (Pointer(p, U8) for p in f.parameters[3:])
            frame, scratch = (arena + plan.arena_bytes).cast(POINTER), arena + self.temporary_bytes
            frame[RUNTIME_SLOT] = runtime.address
            frame[services.SCRATCH_SLOT] = scratch.address
            frame.cast(S64)[services.SCRATCH_BYTES_SLOT] = self.scratch_bytes
            for buffers, given in (plan.arguments, arguments), (plan.results, results):
                if buffers:
                    (frame + self._slots[buffers[0]]).copy_from(given, len(buffers))
            frame[services.ARENA_SLOT], frame[services.CONSTANTS_SLOT] = (
                arena.address,
                constants.address,
            )
            if placed := [*plan.temporaries, *plan.constants]:
                bases = self._table(constants, S32, [self._base_slot(x) for x in placed])
                offsets = self._table(constants, S64, [buffer.place for buffer in placed])
                with f.loop(len(placed)) as n:
                    address = (Pointer(frame[bases[n]], U8) + offsets[n]).address
                    frame[n + self._slots[placed[0]]] = address
            with services.flushing_subnormals(f, flushes):
                status = f.call(steps, frame.address, constants.address, scratch.address)
            f.return_(status)

    def _table(self, constants: Pointer, type: ElementType, numbers: Sequence[int]) -> Pointer:
        self.constants += bytes(-len(self.constants) % type.bytes)
        table = (constants + len(self.constants)).cast(type)
        self.constants += np.array(numbers, type.dtype).tobytes()
        return table

    def _slot(self, buffer: Buffer) -> int:
        return self._slots[buffer.final]

    def _base_slot(self, buffer: Buffer) -> int:
        """The slot of what a buffer's offset counts from."""
        if buffer.space is Space.CONSTANT:
            return services.CONSTANTS_SLOT
        return services.ARENA_SLOT if buffer.host is None else self._slot(buffer.host)

    def _slot_list(self, buffers: Sequence[Buffer]) -> Value:
        return self._table(self._data, S32, [self._slot(buffer) for buffer in buffers]).address

    def _pointer(self, buffer: Buffer, type: ElementType = U8) -> Pointer:
        return Pointer(self._frame[self._slot(buffer)], type)

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Kernel():
                    self._kernel(step)
                case Call():
                    self._call(step)
                case Copy(source, destination):
                    self._pointer(destination).copy_from(self._pointer(source), source.nbytes)
                case Loop():
                    self._loop(step)
                case Switch():
                    self._switch(step)

    def _kernel(self, step: Kernel) -> None:
        f, kernel = self._f, emit_kernel(self._module, step)
        self.scratch_bytes = max(self.scratch_bytes, kernel.scratch_bytes)
        with f.region(), self._counted(step.task.members):
            frame, slots = self._frame.address, self._slot_list(list(step.buffers.values()))
            trips = f.value(kernel.trips)
            if kernel.is_parallel:
                function = f.address_of(kernel.function.symbol)
                self._check(f.call(services.launch(self._module), frame, slots, function, trips))
            else:
                f.call(kernel.function, frame, slots, f.value(0), trips, self._scratch)

    def _call(self, step: Call) -> None:
        f, instruction, op = self._f, step.instruction, step.instruction.op
        assert isinstance(op, External)
        combiners = (services.combiner(self._module, c).symbol for c in op.reducers(instruction))
        site = replace(op.site(instruction), combiners=tuple(combiners))
        with f.region(), self._counted([instruction], len(self.sites)):
            entry, count = abi.word(site.entry.value), len(step.buffers)
            numbers = map(f.value, (count, entry, len(self.sites)))
            enter = services.enter(self._module)
            self._check(f.call(enter, self._frame.address, self._slot_list(step.buffers), *numbers))
        self.sites.append(site)

    def _check(self, status: Value) -> None:
        with self._f.when(status.ne(abi.OK), rarely=True):
            self._f.return_(status)

    @contextmanager
    def _counted(self, instructions: Sequence[Instruction], site: int = -1) -> Iterator[None]:
        if not (self._options.profile or self._options.trace):
            yield
            return
        start = self._f.cycles()
        yield
        record = services.record(self._module, self._options.trace)
        self._f.call(record, self._runtime.address, self._f.value(len(self.profiled)), start)
        names = tuple(dict.fromkeys(x.name or x.op.name for x in instructions))
        sources = dict.fromkeys(str(x.source) for x in instructions if x.source)
        kinds = "+".join(dict.fromkeys(x.op.name for x in instructions))
        self.profiled.append(ProfiledStep(kinds, names, tuple(filter(None, sources)), site))

    def _loop(self, step: Loop) -> None:
        f, frame = self._f, self._frame
        homes = [self._pointer(home) for home, _ in step.swaps]
        abort = Pointer(self._runtime.cast(POINTER)[abi.word("abort")], S32)
        with f.repeat() as loop:
            with f.when(abort.atomic_load("monotonic").ne(0), rarely=True):
                f.return_(abi.ABORTED)
            self._steps(step.condition)
            loop.exit_if(~self._pointer(step.verdict, PRED)[0])
            self._steps(step.body)
            for a, b in (map(self._slot, pair) for pair in step.swaps):
                frame[a], frame[b] = frame[b], frame[a]
        # After an odd number of trips the state is in the spare buffers, which are free from here.
        for home, (state, spare) in zip(homes, step.swaps):
            final = self._pointer(state)
            with f.when(final.address.compare("ne", home.address)):
                home.copy_from(final, state.nbytes)
                frame[self._slot(state)], frame[self._slot(spare)] = home.address, final.address

    def _switch(self, step: Switch) -> None:
        selector = self._pointer(step.selector, step.selector_type)[0]
        number = (~selector if selector.type is PRED else selector).cast(U32)
        for branch, steps in enumerate(step.branches):
            with self._f.when(number.min(len(step.branches) - 1).eq(branch)):
                self._steps(steps)
