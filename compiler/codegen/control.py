"""Emits the control function, `replica_run`, which calls kernels and entry points in order."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from compiler.codegen import runtime_calls
from compiler.codegen.kernel import KernelEmitter, emit_kernel
from compiler.codegen.kernel_key import kernel_key
from compiler.codegen.runtime_calls import (
    ARENA_SLOT,
    CONSTANTS_SLOT,
    RUNTIME_SLOT,
    SCRATCH_SLOT,
    Frame,
)
from compiler.fusion.kernels import LoopNest
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import PRED, S32, S64, U8, U32, ElementType
from compiler.lir.function import Function, Module
from compiler.lir.memory import Pointer
from compiler.lir.tuning import Tuning
from compiler.lir.value import POINTER, Value
from compiler.memory.buffers import Buffer, BufferKind
from compiler.memory.plan import (
    AssertThunk,
    CallThunk,
    ConditionalThunk,
    CopyThunk,
    KernelThunk,
    MemoryPlan,
    StartThunk,
    Thunk,
    WaitThunk,
    WhileThunk,
    walk_thunks,
    written_buffers,
)
from compiler.ops.indexing.strided import strided_loop
from compiler.ops.traits import CustomKernel, RuntimeOp
from compiler.options import CompileOptions
from compiler.runtime import abi, events
from compiler.runtime.program import ProfiledStep, Site

# The bits of the floating-point mode that make subnormal results and operands zero.
_FLUSH_BITS = {"x86_64": 1 << 15 | 1 << 6, "aarch64": 1 << 24}
_SUFFIXES: dict[type, str] = {StartThunk: "-start", WaitThunk: "-done"}  # of steps' names


class ControlFunction:
    """Emits a whole program into a module, and holds the tables that `Program` needs beside it."""

    def __init__(self, module: Module, plan: MemoryPlan, options: CompileOptions) -> None:
        self.frame = Frame(plan)
        self.sites: list[Site] = []
        self.site_numbers: dict[int, int] = {}  # by the identity of a thunk
        self.profiled: list[ProfiledStep] = []
        self.kernels: dict[Hashable, KernelEmitter] = {}  # by `kernel_key`
        self.options = options
        has_spans = options.trace and not options.profile
        self.spans = _TraceSpans(plan.thunks if has_spans else [], module.target.tuning)
        is_timed = options.profile or options.trace
        is_direct = not is_timed and _is_direct(plan, module.target.tuning)
        is_straight = not any(isinstance(thunk, WhileThunk) for thunk in walk_thunks(plan.thunks))
        is_cold = is_straight and not is_direct
        with module.function(abi.RUN_SYMBOL, [POINTER] * 5, S32, export=True, cold=is_cold) as f:
            if options.flush_subnormals:
                mode = f.float_mode()
                f.set_float_mode(mode | _FLUSH_BITS[f.target.architecture])
            status: Value | int = abi.OK
            if is_direct:
                self._emit_direct(f, plan.thunks)
            elif options.flush_subnormals:  # a failure returns early, but must restore the mode
                with module.function("steps", [POINTER], S32, cold=is_cold) as steps:
                    _ThunkEmitter(self, steps, steps.parameters[0]).emit(plan.thunks)
                    steps.return_(abi.OK)
                status = f.call(steps, self.frame.fill(f).address)
            else:
                _ThunkEmitter(self, f, self.frame.fill(f).address).emit(plan.thunks)
            if options.flush_subnormals:
                f.set_float_mode(mode)
            f.return_(status)

    def _emit_direct(self, f: Function, thunks: Sequence[Thunk]) -> None:
        """Emits a few short kernels and copies inline and with no frame.

        LLVM's fixed cost for each function is most of such a program's compile time.
        """
        frame, runtime = self.frame, f.parameters[0]
        for thunk in thunks:
            with f.region():
                if isinstance(thunk, KernelThunk):
                    addresses = [frame.locate(f, x).address for x in thunk.buffers.values()]
                    kernel = KernelEmitter(f, thunk, addresses, runtime, frame.scratch(f))
                    kernel.emit()
                    frame.reserve_scratch(kernel.scratch_bytes)
                elif isinstance(thunk, CopyThunk):
                    source = frame.locate(f, thunk.source)
                    frame.locate(f, thunk.destination).copy_from(source, thunk.source.nbytes)


def _is_direct(plan: MemoryPlan, tuning: Tuning) -> bool:
    """Whether a program is a few copies, and kernels that are known to run on one thread."""

    def is_serial(thunk: Thunk) -> bool:
        if not isinstance(thunk, KernelThunk):
            return isinstance(thunk, CopyThunk)
        is_estimated = not isinstance(thunk.group.leader.op, CustomKernel)
        return is_estimated and thunk.group.cycles < tuning.min_parallel_cycles

    return len(plan.thunks) <= tuning.max_direct_thunks and all(map(is_serial, plan.thunks))


class _ThunkEmitter:
    """Emits thunks into a function that has the frame and returns a status."""

    def __init__(self, control: ControlFunction, f: Function, frame: Value) -> None:
        self._control, self._f, self._slot = control, f, control.frame.slot
        self._frame = Pointer(frame, POINTER)
        self._runtime = Pointer(self._frame[RUNTIME_SLOT], POINTER)
        self._constants = Pointer(self._frame[CONSTANTS_SLOT], U8)
        self._scratch = self._frame[SCRATCH_SLOT]
        self._is_profiled = control.options.profile

    def emit(self, thunks: Sequence[Thunk]) -> None:
        for thunk in thunks:
            if (members := self._control.spans.opened_by(thunk)) is not None:
                call = thunk if isinstance(thunk, CallThunk) else None
                buffers = thunk.buffers.values() if isinstance(thunk, KernelThunk) else ()
                self._begin_step(members, call, 0, sum(buffer.nbytes for buffer in buffers))
            match thunk:
                case KernelThunk():
                    self._emit_kernel(thunk)
                case CallThunk():
                    with self._profile([thunk.instruction], thunk.buffers, call=thunk):
                        self._emit_call(thunk)
                case AssertThunk():
                    with self._f.when(~self._pointer(thunk.call.buffers[0], PRED)[0], rarely=True):
                        self._emit_call(thunk.call)
                case CopyThunk():
                    self._emit_copy(thunk)
                case WhileThunk():
                    self._emit_while(thunk)
                case ConditionalThunk():
                    self._emit_conditional(thunk)

    def _pointer(self, buffer: Buffer, type: ElementType = U8) -> Pointer:
        return Pointer(self._frame[self._slot(buffer)], type)

    def _slot_table(self, buffers: Iterable[Buffer]) -> Value:
        slots = [self._slot(buffer) for buffer in buffers]
        return self._control.frame.table(self._constants, S32, slots).address

    def _call_checked(self, callee: Function, *arguments: Value) -> None:
        """Calls a function of the frame, and returns its status to the caller unless it is OK."""
        status = self._f.call(callee, self._frame.address, *arguments)
        with self._f.when(status.ne(abi.OK), rarely=True):
            self._f.return_(status)

    def _emit_kernel(self, thunk: KernelThunk) -> None:
        f, kernels = self._f, self._control.kernels
        if (kernel := kernels.get(key := kernel_key(thunk))) is None:
            kernel = kernels[key] = emit_kernel(f.module, thunk)
        self._control.frame.reserve_scratch(kernel.scratch_bytes)
        group, buffers = thunk.group, thunk.buffers.values()
        with f.region(), self._profile(group.members, buffers, group.cycles):
            slots, trips = self._slot_table(buffers), f.value(kernel.trips)
            if kernel.is_parallel:
                function = f.address_of(kernel.f.symbol)
                self._call_checked(runtime_calls.launch(f.module), slots, function, trips)
            else:
                f.call(kernel.f, self._frame.address, slots, f.value(0), trips, self._scratch)

    def _emit_copy(self, thunk: CopyThunk) -> None:
        """Emits a copy as a call, which compiles ten times faster than its loads and stores."""
        f, (source, destination) = self._f, map(self._slot, (thunk.source, thunk.destination))
        numbers = map(f.value, (source, destination, thunk.source.nbytes))
        f.call(runtime_calls.copy(f.module), self._frame.address, *numbers)

    def _emit_call(self, thunk: CallThunk) -> None:
        f, sites, site = self._f, self._control.sites, self._site(thunk)
        with f.region():
            numbers = map(f.value, (len(thunk.buffers), abi.word(site.entry.value), len(sites)))
            slots = self._slot_table(thunk.buffers)
            self._call_checked(runtime_calls.enter(f.module), slots, *numbers)
        self._control.site_numbers[id(thunk)] = len(sites)
        sites.append(site)

    def _site(self, thunk: CallThunk) -> Site:
        x, module = thunk.instruction, self._f.module
        if isinstance(thunk, WaitThunk):
            return Site(abi.Entry.WAIT, x.label, start=self._control.site_numbers[id(thunk.start)])
        assert isinstance(x.op, RuntimeOp)
        site, reducers = x.op.site(x), x.op.reducers(x)
        if isinstance(thunk, StartThunk):
            shapes = tuple(site.operands[n] for n in thunk.operands)
            site = replace(site, entry=abi.Entry.START, operands=shapes, results=shapes)
            reducers = [reducers[n] for n in thunk.operands]
        combiners = (module.shared(runtime_calls.define_combiner, each).symbol for each in reducers)
        return replace(site, combiners=tuple(combiners), is_bucketed=thunk.is_bucketed)

    @contextmanager
    def _profile(
        self,
        instructions: Sequence[Instruction],
        buffers: Iterable[Buffer],
        cycles: int = 0,
        call: CallThunk | None = None,
    ) -> Iterator[None]:
        if not self._is_profiled:
            yield
            return
        f, nbytes = self._f, sum(buffer.nbytes for buffer in buffers)
        number = self._begin_step(instructions, call, cycles, nbytes)
        start = f.cycles()
        yield
        f.call(runtime_calls.record(f.module), self._runtime.address, number, start)

    def _begin_step(
        self, instructions: Sequence[Instruction], call: CallThunk | None, *work: int
    ) -> Value:
        """Adds a step to the profile, marks its start in a traced run, and returns its index."""
        f, profiled = self._f, self._control.profiled
        names = tuple(dict.fromkeys(x.name or x.op.name for x in instructions))
        sources = dict.fromkeys(str(x.source) for x in instructions if x.source)
        kinds = "+".join(dict.fromkeys(x.op.name for x in instructions)) or "copy"
        kinds += _SUFFIXES.get(type(call), "")
        number, site = f.value(len(profiled)), len(self._control.sites) if call else -1
        profiled.append(ProfiledStep(kinds, names, tuple(filter(None, sources)), site, *work))
        if self._control.options.trace:
            f.call(events.mark(f.module), self._runtime.address, number)
        return number

    def _emit_while(self, thunk: WhileThunk) -> None:
        if self._is_profiled or not _is_scalar_loop(thunk, self._f.target.tuning):
            self._emit_loop(thunk)
            return
        with self._f.module.function("loop", [POINTER], S32, scalar=True) as f:
            _ScalarLoopEmitter(self._control, f, thunk).emit_function()
        self._call_checked(f)

    def _emit_loop(self, thunk: WhileThunk) -> None:
        f, frame = self._f, self._frame.address
        abort, trips = Pointer(self._runtime[abi.word("abort")], S32), f.variable(f.value(0))
        with f.repeat() as loop:
            with f.when(abort.atomic_load("monotonic").ne(0), rarely=True):
                f.return_(abi.ABORTED)
            if self._is_profiled:
                self._emit_poll()
            self.emit(thunk.condition)
            loop.exit_if(~self._pointer(thunk.predicate, PRED)[0])
            self.emit(thunk.body)
            if pairs := [pair for each in thunk.rotations for pair in itertools.pairwise(each)]:
                slots = self._slot_table([buffer for pair in pairs for buffer in pair])
                f.call(runtime_calls.swap(f.module), frame, slots, f.value(len(pairs)))
                trips.set(trips.get() + 1)
        for rotation in thunk.rotations:
            slots, sizes = self._slot_table(rotation), (len(rotation), rotation[0].nbytes)
            restore = runtime_calls.restore_order(f.module)
            f.call(restore, frame, slots, *map(f.value, sizes), trips.get())

    def _emit_poll(self) -> None:
        """Lets a simulator suspend a loop that reaches no site."""
        poll, context = (self._runtime[abi.word(field)] for field in ("poll", "context"))
        with self._f.when(Pointer(self._runtime.address, S64)[abi.word("poll")].ne(0)):
            self._f.call(poll, context, returns=S32)

    def _emit_conditional(self, thunk: ConditionalThunk) -> None:
        selector = self._pointer(thunk.selector, thunk.selector_type)[0]
        number = (~selector if selector.type is PRED else selector).cast(U32)
        for branch, thunks in enumerate(thunk.branches):
            with self._f.when(number.min(len(thunk.branches) - 1).eq(branch)):
                self.emit(thunks)


class _ScalarLoopEmitter(_ThunkEmitter):
    """Emits a loop over small values as one function, with its kernels inlined.

    Its small buffers move to the stack, from which LLVM takes them into registers.
    """

    def __init__(self, control: ControlFunction, f: Function, loop: WhileThunk) -> None:
        super().__init__(control, f, f.parameters[0])
        self._outermost = loop
        cost = sum(size * (nest.cost + 1) for nest, size in _nest_sizes(loop))
        if cost <= f.target.tuning.max_unrolled_loop_cost:
            f.unrolled_trips = f.target.tuning.max_unrolled_nest_trips
        limit = f.target.tuning.max_stack_array_bytes
        self._written = dict.fromkeys(b.root for b in written_buffers([loop]))
        words = (b.root for b in loop.state if b.nbytes <= 8)
        small = dict.fromkeys([*(b for b in self._written if b.nbytes <= limit), *words])
        self._on_stack = {b: Pointer.on_stack(f, U8, b.nbytes) for b in small}
        # Most buffers lie in the arena, so few registers hold the addresses of them all.
        fixed = (b.root for b in loop.state if b.root not in control.frame.rotating)
        slots = {ARENA_SLOT, *(control.frame.base_and_offset(b)[0] for b in fixed)}
        self._bases = {slot: self._frame[slot] for slot in sorted(slots)}

    def emit_function(self) -> None:
        carried = dict.fromkeys(b.root for b in self._outermost.state if b.root in self._on_stack)
        for buffer in carried:
            self._on_stack[buffer].copy_from(super()._pointer(buffer), buffer.nbytes)
        self._emit_loop(self._outermost)
        for buffer in filter(self._written.__contains__, carried):
            super()._pointer(buffer).copy_from(self._on_stack[buffer], buffer.nbytes)
        self._f.return_(abi.OK)

    def _pointer(self, buffer: Buffer, type: ElementType = U8) -> Pointer:
        f, frame, buffer = self._f, self._control.frame, buffer.root
        if buffer in self._on_stack:
            return self._on_stack[buffer].cast(type)
        if (
            buffer.kind is BufferKind.CONSTANT
            and buffer.nbytes <= f.target.tuning.max_stack_array_bytes
        ):
            return Pointer(f.address_of(f.module.table(frame.contents(buffer))), type)
        if buffer in frame.rotating:
            return super()._pointer(buffer, type)
        slot, offset = frame.base_and_offset(buffer)
        base = self._bases[slot] if slot in self._bases else self._frame[slot]
        return (Pointer(base, U8) + offset).cast(type)

    def _emit_kernel(self, thunk: KernelThunk) -> None:
        with self._f.region():
            addresses = [self._pointer(buffer).address for buffer in thunk.buffers.values()]
            kernel = KernelEmitter(self._f, thunk, addresses, self._runtime.address, self._scratch)
            kernel.emit()
            self._control.frame.reserve_scratch(kernel.scratch_bytes)

    def _emit_copy(self, thunk: CopyThunk) -> None:
        self._pointer(thunk.destination).copy_from(self._pointer(thunk.source), thunk.source.nbytes)

    def _emit_call(self, thunk: CallThunk) -> None:
        """Emits a failed assertion's call, whose operands the runtime reads through the frame."""
        for buffer in thunk.buffers:
            if buffer.root in self._on_stack:
                super()._pointer(buffer).copy_from(self._pointer(buffer), buffer.nbytes)
        super()._emit_call(thunk)

    def _emit_while(self, thunk: WhileThunk) -> None:
        self._emit_loop(thunk)


def _is_scalar_loop(loop: WhileThunk, tuning: Tuning) -> bool:
    """Whether a loop is small enough for `_ScalarLoopEmitter`."""
    thunks = [thunk for thunk in walk_thunks([loop]) if not isinstance(thunk, AssertThunk)]
    if len(thunks) > tuning.max_scalar_loop_thunks or any(isinstance(x, CallThunk) for x in thunks):
        return False
    return all(size <= tuning.max_scalar_loop_elements for _, size in _nest_sizes(loop))


def _nest_sizes(loop: WhileThunk) -> Iterator[tuple[LoopNest, int]]:
    """A loop's nests. An update in place does as much work as it has elements to put in."""
    for k in (thunk.group for thunk in walk_thunks([loop]) if isinstance(thunk, KernelThunk)):
        if k.leader.op is strided_loop:  # whose work may be short, however large its arrays
            yield k.nests[0], 1
        elif k.updates:
            sizes = (x.shape.size for x in k.leader.operands[len(k.updates) :])
            yield k.nests[0], max(sizes, default=0)
        else:
            yield from ((nest, nest.size) for nest in k.nests)


class _TraceSpans:
    """Groups thunks into the spans of a timeline, each long enough that timing it costs little."""

    def __init__(self, thunks: Sequence[Thunk], tuning: Tuning) -> None:
        self._tuning = tuning
        self._members: dict[int, list[Instruction]] = {}  # by the identity of the first thunk
        self._divide(thunks, in_a_loop=False)

    def opened_by(self, thunk: Thunk) -> list[Instruction] | None:
        """The instructions of the span that begins with this thunk, if one does."""
        return self._members.get(id(thunk))

    def _divide(self, thunks: Sequence[Thunk], in_a_loop: bool) -> None:
        for run in self._runs(thunks):
            match first := run[0]:
                case CallThunk():
                    self._members[id(first)] = [first.instruction]
                case WhileThunk() if self._is_divided(first):
                    self._divide(first.condition, in_a_loop=True)
                    self._divide(first.body, in_a_loop=True)
                    self._join_trips(first)
                case ConditionalThunk() if self._is_divided(first):
                    for branch in first.branches:
                        self._divide(branch, in_a_loop)
                case _ if not (in_a_loop and self._is_bookkeeping(run)):
                    kernels = (k for k in walk_thunks(run) if isinstance(k, KernelThunk))
                    self._members[id(first)] = [x for k in kernels for x in k.group.members]

    def _join_trips(self, loop: WhileThunk) -> None:
        """Lets short work at the end of a trip share a span with that at the start of the next."""
        runs = list(self._runs(loop.body))
        if len(runs) < 2 or not self._is_bookkeeping(loop.condition):
            return
        first, last = runs[0][0], runs[-1][0]
        if all(self._is_short(thunk) and id(thunk) in self._members for thunk in (first, last)):
            self._members[id(loop)] = opening = self._members.pop(id(first))
            self._members[id(last)] += opening

    def _runs(self, thunks: Sequence[Thunk]) -> Iterator[list[Thunk]]:
        """Runs of short thunks, and every other thunk alone."""
        short: list[Thunk] = []
        total = 0
        for thunk in thunks:
            if short and (not self._is_short(thunk) or total >= self._tuning.min_span_cycles):
                yield short
                short, total = [], 0
            if self._is_short(thunk):
                short.append(thunk)
                total += self._cycles(thunk)
            else:
                yield [thunk]
        if short:
            yield short

    def _is_short(self, thunk: Thunk) -> bool:
        """Whether it is too short for a span. A loop or branch, of unknown length, never is."""
        is_straight = isinstance(thunk, KernelThunk | AssertThunk | CopyThunk)
        return is_straight and self._cycles(thunk) < self._tuning.min_span_cycles

    def _is_divided(self, thunk: WhileThunk | ConditionalThunk) -> bool:
        """Whether it has spans inside: it calls the runtime, or one trip is long."""
        inner = list(walk_thunks([thunk]))
        has_calls = any(isinstance(each, CallThunk) for each in inner)
        if isinstance(thunk, WhileThunk) and _is_scalar_loop(thunk, self._tuning):
            return False
        return has_calls or sum(map(self._cycles, inner)) >= self._tuning.min_span_cycles

    def _is_bookkeeping(self, thunks: Sequence[Thunk]) -> bool:
        """Whether they only do scalar work, such as counting a loop's trips."""
        limit = 2 * self._tuning.kernel_call_cycles
        return all(self._cycles(thunk) < limit and self._is_scalar(thunk) for thunk in thunks)

    def _is_scalar(self, thunk: Thunk) -> bool:
        match thunk:
            case KernelThunk():
                return all(nest.size <= 1 for nest in thunk.group.nests)
            case CopyThunk():
                return thunk.source.nbytes <= 8
        return isinstance(thunk, AssertThunk)

    def _cycles(self, thunk: Thunk) -> int:
        match thunk:
            case KernelThunk():
                return self._tuning.kernel_call_cycles + thunk.group.cycles
            case CopyThunk():
                return thunk.source.nbytes // self._tuning.copied_bytes_per_cycle
        return 0
