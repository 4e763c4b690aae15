"""Writes `replica_run`: the code that calls kernels and entry points, and loops over them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from compiler.codegen import buffer_rotation, runtime_calls, trace_spans
from compiler.codegen.frame import CONSTANTS_SLOT, RUNTIME_SLOT, SCRATCH_SLOT, Frame
from compiler.codegen.kernel import MAX_REGISTER_BYTES, emit_inline, emit_kernel
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import PRED, S32, S64, U8, U32, ElementType
from compiler.lir.function import Function, Module
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER, Value
from compiler.memory.buffers import Buffer
from compiler.memory.plan import Plan
from compiler.memory.steps import Call, Check, Copy, Kernel, Loop, Step, Switch, every_step, written
from compiler.ops.traits import RuntimeOp
from compiler.options import CompileOptions
from compiler.runtime import abi, events
from compiler.runtime.program import ProfiledStep, Site

MAX_TIGHT_STEPS = 24
MAX_TIGHT_ELEMENTS = 64


class Control:
    """Writes the whole program into a module, and then holds what a `Program` needs beside it."""

    def __init__(self, module: Module, plan: Plan, options: CompileOptions) -> None:
        self.frame = Frame(plan)
        self.sites: list[Site] = []
        self.profiled: list[ProfiledStep] = []
        self.options = options
        is_sliced = options.trace and not options.profile
        self.slices = trace_spans.Slices(plan.steps if is_sliced else [], is_inlined=_is_tight)
        is_straight = not any(isinstance(step, Loop) for step in every_step(plan.steps))
        with module.function("steps", [POINTER], S32, cold=is_straight) as steps:
            _Steps(self, steps).write(plan.steps)
            steps.return_(abi.OK)
        with module.function(abi.RUN_SYMBOL, [POINTER] * 5, S32, export=True) as f:
            frame = self.frame.fill(f)
            with runtime_calls.flushing_subnormals(f, options.flush_subnormals):
                status = f.call(steps, frame.address)
            f.return_(status)


class _Steps:
    """Writes steps into a function that takes the frame and returns a status."""

    def __init__(self, control: Control, f: Function) -> None:
        self._control, self._f, self._slot = control, f, control.frame.slot
        self._frame = Pointer(f.parameters[0], POINTER)
        self._runtime = Pointer(self._frame[RUNTIME_SLOT], POINTER)
        self._constants = Pointer(self._frame[CONSTANTS_SLOT], U8)
        self._scratch = self._frame[SCRATCH_SLOT]
        self._is_profiled = control.options.profile

    def write(self, steps: Sequence[Step]) -> None:
        sites = self._control.sites
        for step in steps:
            if (members := self._control.slices.opened_by(step)) is not None:
                self._begin(members, len(sites) if isinstance(step, Call) else -1)
            match step:
                case Kernel():
                    self._kernel(step)
                case Call():
                    with self._counted([step.instruction], step.buffers, site=len(sites)):
                        self._call(step)
                case Check():
                    with self._f.when(~self._pointer(step.call.buffers[0], PRED)[0], rarely=True):
                        self._call(step.call)
                case Copy():
                    self._copy(step)
                case Loop():
                    self._loop(step)
                case Switch():
                    self._switch(step)

    def _pointer(self, buffer: Buffer, type: ElementType = U8) -> Pointer:
        return Pointer(self._frame[self._slot(buffer)], type)

    def _slot_list(self, buffers: Sequence[Buffer]) -> Value:
        slots = [self._slot(buffer) for buffer in buffers]
        return self._control.frame.table(self._constants, S32, slots).address

    def _needs_scratch(self, nbytes: int) -> None:
        self._control.frame.scratch_bytes = max(self._control.frame.scratch_bytes, nbytes)

    def _check(self, status: Value) -> None:
        with self._f.when(status.ne(abi.OK), rarely=True):
            self._f.return_(status)

    def _kernel(self, step: Kernel) -> None:
        f, kernel = self._f, emit_kernel(self._f.module, step)
        self._needs_scratch(kernel.scratch_bytes)
        with f.region(), self._counted(step.task.members, step.buffers.values(), step.task.cycles):
            frame, slots = self._frame.address, self._slot_list(list(step.buffers.values()))
            trips = f.value(kernel.trips)
            if kernel.is_parallel:
                function = f.address_of(kernel.function.symbol)
                self._check(f.call(runtime_calls.launch(f.module), frame, slots, function, trips))
            else:
                f.call(kernel.function, frame, slots, f.value(0), trips, self._scratch)

    def _copy(self, step: Copy) -> None:
        """A call compiles ten times faster than the loads and stores that it stands for."""
        f, (source, destination) = self._f, map(self._slot, (step.source, step.destination))
        numbers = map(f.value, (source, destination, step.source.nbytes))
        f.call(runtime_calls.copy(f.module), self._frame.address, *numbers)

    def _call(self, step: Call) -> None:
        f, sites, op = self._f, self._control.sites, step.instruction.op
        assert isinstance(op, RuntimeOp)
        combiners = (
            runtime_calls.combiner(f.module, c).symbol for c in op.reducers(step.instruction)
        )
        site = replace(op.site(step.instruction), combiners=tuple(combiners))
        with f.region():
            numbers = map(f.value, (len(step.buffers), abi.word(site.entry.value), len(sites)))
            slots = self._slot_list(step.buffers)
            self._check(f.call(runtime_calls.enter(f.module), self._frame.address, slots, *numbers))
        sites.append(site)

    @contextmanager
    def _counted(
        self,
        instructions: Sequence[Instruction],
        buffers: Iterable[Buffer],
        cycles: int = 0,
        site: int = -1,
    ) -> Iterator[None]:
        if not self._is_profiled:
            yield
            return
        f = self._f
        number = self._begin(instructions, site, cycles, sum(buffer.nbytes for buffer in buffers))
        start = f.cycles()
        yield
        f.call(runtime_calls.record(f.module), self._runtime.address, number, start)

    def _begin(self, instructions: Sequence[Instruction], site: int, *work: int) -> Value:
        """Lists a step of the profile, marks its start if the run is traced, and numbers it."""
        f, profiled = self._f, self._control.profiled
        names = tuple(dict.fromkeys(x.name or x.op.name for x in instructions))
        sources = dict.fromkeys(str(x.source) for x in instructions if x.source)
        kinds = "+".join(dict.fromkeys(x.op.name for x in instructions)) or "copy"
        number = f.value(len(profiled))
        profiled.append(ProfiledStep(kinds, names, tuple(filter(None, sources)), site, *work))
        if self._control.options.trace:
            f.call(events.mark(f.module), self._runtime.address, number)
        return number

    def _loop(self, step: Loop) -> None:
        if self._is_profiled or not _is_tight(step):
            self._repeat(step)
            return
        with self._f.module.function("loop", [POINTER], S32, scalar=True) as f:
            _TightLoop(self._control, f, step).write_all()
        self._check(self._f.call(f, self._frame.address))

    def _repeat(self, step: Loop) -> None:
        f, frame = self._f, self._frame.address
        abort, trips = Pointer(self._runtime[abi.word("abort")], S32), f.variable(f.value(0))
        with f.repeat() as loop:
            with f.when(abort.atomic_load("monotonic").ne(0), rarely=True):
                f.return_(abi.ABORTED)
            if self._is_profiled:
                self._poll()
            self.write(step.condition)
            loop.exit_if(~self._pointer(step.verdict, PRED)[0])
            self.write(step.body)
            if pairs := [pair for ring in step.rings for pair in itertools.pairwise(ring)]:
                slots = self._slot_list([buffer for pair in pairs for buffer in pair])
                f.call(buffer_rotation.swap(f.module), frame, slots, f.value(len(pairs)))
                trips.set(trips.get() + 1)
        for ring in step.rings:
            sizes = map(f.value, (len(ring), ring[0].nbytes))
            f.call(
                buffer_rotation.bring_home(f.module),
                frame,
                self._slot_list(ring),
                *sizes,
                trips.get(),
            )

    def _poll(self) -> None:
        """Lets a simulator suspend a loop that reaches no site."""
        poll, context = (self._runtime[abi.word(field)] for field in ("poll", "context"))
        with self._f.when(Pointer(self._runtime.address, S64)[abi.word("poll")].ne(0)):
            self._f.call(poll, context, returns=S32)

    def _switch(self, step: Switch) -> None:
        selector = self._pointer(step.selector, step.selector_type)[0]
        number = (~selector if selector.type is PRED else selector).cast(U32)
        for branch, steps in enumerate(step.branches):
            with self._f.when(number.min(len(step.branches) - 1).eq(branch)):
                self.write(steps)


class _TightLoop(_Steps):
    """A loop over a few small values, with its kernels inlined.

    The small buffers that it writes move to the stack, from which LLVM takes them into registers.
    """

    def __init__(self, control: Control, f: Function, loop: Loop) -> None:
        super().__init__(control, f)
        self._outermost = loop
        small = (b.final for b in written([loop]) if b.nbytes <= MAX_REGISTER_BYTES)
        self._on_stack = {b: Pointer.on_stack(f, U8, b.nbytes) for b in dict.fromkeys(small)}

    def write_all(self) -> None:
        carried = [b.final for b in self._outermost.state if b.final in self._on_stack]
        for buffer in carried:
            self._on_stack[buffer].copy_from(super()._pointer(buffer), buffer.nbytes)
        self._repeat(self._outermost)
        for buffer in carried:
            super()._pointer(buffer).copy_from(self._on_stack[buffer], buffer.nbytes)
        self._f.return_(abi.OK)

    def _pointer(self, buffer: Buffer, type: ElementType = U8) -> Pointer:
        local = self._on_stack.get(buffer.final)
        return local.cast(type) if local else super()._pointer(buffer, type)

    def _kernel(self, step: Kernel) -> None:
        with self._f.region():
            addresses = [self._pointer(buffer).address for buffer in step.buffers.values()]
            runtime = self._runtime.address
            self._needs_scratch(emit_inline(self._f, step, addresses, runtime, self._scratch))

    def _copy(self, step: Copy) -> None:
        self._pointer(step.destination).copy_from(self._pointer(step.source), step.source.nbytes)

    def _call(self, step: Call) -> None:
        """Of a failed check. The runtime reads its operands through the frame."""
        for buffer in step.buffers:
            if buffer.final in self._on_stack:
                super()._pointer(buffer).copy_from(self._pointer(buffer), buffer.nbytes)
        super()._call(step)

    def _loop(self, step: Loop) -> None:
        self._repeat(step)


def _is_tight(loop: Loop) -> bool:
    steps = [step for step in every_step([loop]) if not isinstance(step, Check)]
    kernels = [step.task for step in steps if isinstance(step, Kernel)]
    if len(steps) > MAX_TIGHT_STEPS or any(isinstance(step, Call) for step in steps):
        return False
    # An update in place does as much work as it has elements to put in.
    updates = (
        x for task in kernels if task.updates for x in task.leader.operands[len(task.updates) :]
    )
    sizes = [nest.size for task in kernels if not task.updates for nest in task.nests]
    return max([*sizes, *(x.shape.size for x in updates)], default=0) <= MAX_TIGHT_ELEMENTS
