"""Fibers: compiled code on a stack of its own, which is suspended at every site.

A thousand replicas thus take turns on one thread, in an order that does not depend on the system's
scheduler. No Python frame ever lies on a fiber's stack, so ending one is just not resuming it.
"""

import contextlib
import ctypes
import functools
import mmap
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import ResourceExhaustedError
from compiler.hlo.types import Array
from compiler.lir import llvm
from compiler.lir.function import Function, Module
from compiler.lir.target import native_target
from compiler.lir.value import Value
from compiler.runtime import abi
from compiler.runtime.abi import ALIGNMENT
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import Site
from transport.native import routines
from transport.native.collectives import run_round
from transport.native.records import DeviceRecord, RingHeader, Round, Waiter, record
from transport.native.routines import Record, call, return_if, routine, word, words
from transport.native.waits import FOR_A_QUEUE, HostWaiter
from transport.status import Code

# All memory, indexed by address. A slice of it costs a fifth of a call to `ctypes.memmove`.
BYTES = memoryview((ctypes.c_uint8 * (1 << 56)).from_address(0)).cast("B")

_MAP_NORESERVE = 0x4000
_SLAB_BYTES = 32 << 20

ENDED, PREEMPTED = -1, -2  # in place of the number of a site

_STACK_BYTES = 8 << 20
_MAX_TIMED_TRIPS = 4096  # a parallel loop with more is recorded as having so many
_STEPS_SUMMED_PER_TRIP = 8  # on average, so that a tight loop in a long program stays fast
_MoveValue = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)
_ReadCounter = ctypes.PYFUNCTYPE(ctypes.c_int64)
_LOADING = threading.Lock()


def sparse_memory(nbytes: int) -> mmap.mmap:
    """Maps zeros that take no memory until they are touched."""
    try:
        return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except OSError as error:
        raise ResourceExhaustedError(f"cannot map {nbytes:,} bytes: {error}") from None


class SlabAllocator:
    """Packs blocks onto huge pages, or replicas that take turns would miss in the TLB.

    A slab is freed with the last of its blocks.
    """

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)

    def allocate(self, nbytes: int) -> Array:
        # An odd number of cache lines, so that equal offsets in two blocks share no cache set.
        room = (-(-nbytes // ALIGNMENT) | 1) * ALIGNMENT
        if room > len(self._free):
            pages = sparse_memory(max(room, _SLAB_BYTES))
            with contextlib.suppress(OSError):  # the kernel has no huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(pages, np.uint8)
        block, self._free = self._free[:nbytes], self._free[room:]
        return block


class _Context(ctypes.Structure):
    """`ucontext_t`, which begins alike on x86-64 and AArch64, and is longest on the latter."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("flags", "link", "stack", "mode", "stack_bytes")),
        ("registers", ctypes.c_longdouble * 512),
    )


@record
class QueuePort(ctypes.Structure):
    """What native code needs to move the value of one feed or channel site."""

    move: int  # the address of `rings.put` or `rings.take`
    ring: int
    format: int
    is_fast: int  # whether it may be served without suspending the fiber
    served: int  # how many visits were served so


@record
class _FiberState(ctypes.Structure):
    own: int  # addresses of the fiber's context and of its caller's
    caller: int
    function: int  # `replica_run`, and its arguments
    runtime: int
    arguments: int
    results: int
    arena: int
    constants: int
    site: int  # where it is suspended, and that site's buffers
    buffers: int
    status: int  # what the program returned
    cycles: int  # real ones, spent in the program
    device: int  # with `round`, a collective to run instead of going on
    round: int
    steps: int  # how many a profiled program has
    step_costs: int  # the address of the virtual picoseconds of one call of each step
    cost: int  # of all the calls so far
    ports: int  # the address of one for each site
    waiter: int  # one that never waits
    run_ahead_limit: int  # the cost below which a site may be served without suspending
    preemption_limit: int  # the cost from which a loop is suspended
    trips: int  # of loops, since the cost was last compared with that limit
    served: int  # visits that were served so in this run, and the site of the last
    served_site: int


def _update_totals(f: Function, state: Record) -> None:
    state.cycles += word(f, f.cycles())
    counters, cost = words(Record(abi.Runtime, state.runtime).counters), f.variable(word(f, 0))
    with routines.count(f, state.steps) as step:
        cost.set(cost.get() + words(state.step_costs)[step] * counters[step * 2 + 1])
    state.cost = cost.get()


@routine(_FiberState)
def _run_program(f: Function, state: Record) -> None:
    given = state.runtime, state.arguments, state.results, state.arena, state.constants
    state.cycles = -word(f, f.cycles())
    state.status = routines.call_for_code(f, state.function, *given)
    _update_totals(f, state)
    state.site = ENDED


@routine(_FiberState, QueuePort, int)
def _move_value(f: Function, state: Record, port: Record, buffers: Value) -> None:
    Record(Waiter, state.waiter).moved = 0
    ring_state = Record(RingHeader, port.ring).state
    f.return_(call(f, port.move, port.ring, state.waiter, ring_state, port.format, buffers, 1))


@routine(_FiberState)
def _suspend(f: Function, state: Record) -> None:
    """Returns once the fiber is resumed. Until then it runs the collectives that it is given."""
    with f.repeat():
        call(f, "swapcontext", state.own, state.caller)
        return_if(state.round.eq(0), abi.OK)
        run_round(f, Record(DeviceRecord, state.device), Record(Round, state.round))


@routine(_FiberState, int, int)
def _enter_site(f: Function, state: Record, site: Value, buffers: Value) -> None:
    _update_totals(f, state)
    with f.when(state.cost < state.run_ahead_limit):
        port = routines.element(QueuePort, state.ports, site)
        with f.when(port.is_fast.ne(0)), f.when(_move_value(f, state, port, buffers).eq(Code.OK)):
            port.served, state.served, state.served_site = port.served + 1, state.served + 1, site
            state.cycles -= word(f, f.cycles())
            f.return_(abi.OK)
    state.site, state.buffers = site, buffers
    _suspend(f, state)
    state.cycles -= word(f, f.cycles())


@routine(_FiberState)
def _poll(f: Function, state: Record) -> None:
    """Suspends a loop that has used up its time slice."""
    state.trips += 1
    return_if(state.trips * _STEPS_SUMMED_PER_TRIP < state.steps, abi.OK)
    state.trips = 0
    _update_totals(f, state)
    with f.when(state.cost >= state.preemption_limit, rarely=True):
        state.site = PREEMPTED
        _suspend(f, state)
    state.cycles -= word(f, f.cycles())


@routine(int, int, int, int)
def _time_loop(f: Function, table: Value, task: Value, closure: Value, trips: Value) -> None:
    """An `abi.ParallelFor` on one thread, which adds its cycles and its call to a table."""
    row, start = f.variable(trips), word(f, f.cycles())
    call(f, task, closure, 0, trips, 0)
    with f.when(trips > _MAX_TIMED_TRIPS):
        row.set(word(f, _MAX_TIMED_TRIPS))
    totals = words(table) + row.get() * 2
    totals[0], totals[1] = totals[0] + word(f, f.cycles()) - start, totals[1] + 1


@routine()
def _cycles(f: Function) -> None:
    f.return_(word(f, f.cycles()))


def cycles() -> int:
    """Reads the counter by which programs time themselves."""
    return int(_ReadCounter(_libraries()[0][_cycles.symbol])())


@functools.cache
def cycle_seconds() -> float:
    """The length of a cycle, from two readings of the counter that the clock brackets tightly."""

    def reading() -> tuple[float, int, float]:
        tries = [(time.perf_counter(), cycles(), time.perf_counter()) for _ in range(10)]
        return min(tries, key=lambda each: each[2] - each[0])

    first = reading()
    time.sleep(0.005)
    last = reading()
    return (last[0] - first[0]) / (last[1] - first[1])


@functools.cache
def _libraries() -> tuple[llvm.Library, Any]:
    module, libc = Module(native_target()), ctypes.CDLL(None)
    defined = _run_program, _enter_site, _move_value, _poll, _time_loop, _cycles
    symbols = [each.define(module).symbol for each in defined]
    libc.swapcontext.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
    return llvm.load(llvm.emit_object(module), symbols), libc


class Fiber:
    """Runs one program for one replica, again and again.

    Attributes:
        runtime: The table that the program is given.
        state: Its `site`, `status` and `cost` describe the last `resume`.
    """

    def __init__(self, loaded: LoadedProgram, replica: int, arena: Array) -> None:
        with _LOADING:
            self._library, self._libc = _libraries()
        self._loaded, self._swap = loaded, self._libc.swapcontext
        self._contexts = _Context(), _Context()
        self._own, self._caller = map(ctypes.addressof, self._contexts)
        self._stack = np.frombuffer(sparse_memory(_STACK_BYTES), np.uint8)
        self._arena = arena
        self._abort, self._waiter = ctypes.c_int32(), HostWaiter(FOR_A_QUEUE)
        self._waiter.limit_next_call(0)
        entries = {entry.value: self._library[_enter_site.symbol] for entry in abi.Entry}
        self.runtime = abi.Runtime(
            threads=1, replica=replica, abort=ctypes.addressof(self._abort), **entries
        )
        self.state = _FiberState(
            own=self._own,
            caller=self._caller,
            waiter=self._waiter.address,
            function=loaded.address,
            runtime=ctypes.addressof(self.runtime),
            arena=self._arena.ctypes.data,
            constants=loaded.constants_address,
        )
        self.runtime.context = ctypes.addressof(self.state)
        self._move = _MoveValue(self._library[_move_value.symbol])
        self.runtime.poll = self._library[_poll.symbol]

    def start(self, arguments: Sequence[int], results: Sequence[int], seed: int) -> None:
        """Sets up a run on the leaves at these addresses, in place of any that is under way."""
        self._leaves = np.array([*arguments, *results], np.int64)
        self.state.arguments = self._leaves.ctypes.data
        self.state.results = self.state.arguments + 8 * len(arguments)
        self.runtime.seed, self.runtime.draws, self._abort.value = seed, 0, 0
        context, pointer = self._contexts[0], ctypes.c_void_p
        self._libc.getcontext(pointer(self._own))
        context.link = self._caller
        context.stack, context.stack_bytes = self._stack.ctypes.data, _STACK_BYTES
        begin, state = self._library[_run_program.symbol], ctypes.addressof(self.state)
        self._libc.makecontext(pointer(self._own), pointer(begin), 1, pointer(state))

    def count_costs(self, step_costs: Array) -> Array:
        """Charges a profiled program's next run for its steps. Returns a view of their calls."""
        self._step_costs, self._counters = step_costs, np.zeros((len(step_costs), 2), np.int64)
        self.state.steps, self.state.step_costs = len(step_costs), step_costs.ctypes.data
        self.runtime.counters = self._counters.ctypes.data
        return self._counters[:, 1]

    def time_parallel_loops(self) -> Array:
        """Returns a table of the cycles and calls of loops that threads would share, by trips."""
        self._loops = np.zeros((_MAX_TIMED_TRIPS + 1, 2), np.int64)
        self.runtime.threads, self.runtime.pool = 2, self._loops.ctypes.data
        self.runtime.parallel_for = self._library[_time_loop.symbol]
        return self._loops

    def use_ports(self, ports: "ctypes.Array[QueuePort]") -> None:
        """Gives the next run a port for each site. The caller keeps them alive."""
        self.state.ports, self.state.served = ctypes.addressof(ports), 0

    def resume(self) -> int:
        """Runs to the next site and returns its number, or else `ENDED` or `PREEMPTED`."""
        self._swap(self._caller, self._own)
        return self.state.site

    @property
    def busy_seconds(self) -> float:
        """The real time that this run has spent between its sites."""
        return self.state.cycles * cycle_seconds()

    def run_collective(self, device: int, round: int) -> None:
        """Runs a collective's moves on this fiber, for its program's floating-point mode."""
        self.state.device, self.state.round = device, round
        self._swap(self._caller, self._own)
        self.state.round = 0

    def abort(self) -> None:
        """Ends the run at the next trip of any loop. Safe in any thread."""
        self._abort.value = 1

    def addresses(self, count: int) -> memoryview:
        """The addresses of the buffers of the site at which it is suspended."""
        start = self.state.buffers
        return BYTES[start : start + 8 * count].cast("q")

    def move_value(self, port: QueuePort) -> int:
        """Puts or takes the value of that site, without waiting. Returns a `Code`."""
        code: int = self._move(self.runtime.context, ctypes.addressof(port), self.state.buffers)
        return code

    def arrays(self, site: Site) -> tuple[list[Array], list[Array]]:
        """The site's buffers, as arrays: its operands, and its results."""
        shapes = site.operands + site.results
        arrays = [
            np.ndarray(shape.dims, shape.dtype, BYTES[at : at + shape.nbytes])
            for shape, at in zip(shapes, self.addresses(len(shapes)))
        ]
        return arrays[: len(site.operands)], arrays[len(site.operands) :]
