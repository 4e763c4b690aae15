"""Runs compiled code on a stack of its own, so that it can be set aside at every site.

A thousand replicas thus take turns on one thread, in an order that owes nothing to the system's
scheduler. No Python frame ever lies on a fiber's stack, so ending one is just not resuming it.
"""

import ctypes
import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.hlo.types import Array
from compiler.lir import llvm
from compiler.lir.function import Function, Module
from compiler.lir.target import native_target
from compiler.lir.value import Value
from compiler.runtime import abi
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import Site
from replica.simulator.memory import BYTES, sparse_memory
from replica.simulator.queues import QueueFastPath, RowFormat, serve
from transport.native.collectives import run_round
from transport.native.records import DeviceRecord, Round, record
from transport.native.routines import (
    Record,
    call,
    call_for_code,
    count,
    element,
    return_if,
    routine,
    word,
    words,
)

ENDED = -1

_STACK_BYTES = 8 << 20
_LOADING = threading.Lock()


class _Context(ctypes.Structure):
    """`ucontext_t`, which begins alike on x86-64 and AArch64, and is longest on the latter."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("flags", "link", "stack", "mode", "stack_bytes")),
        ("registers", ctypes.c_longdouble * 512),
    )


@record
class _State(ctypes.Structure):
    own: int  # contexts
    caller: int
    function: int  # `replica_run`, and its arguments
    runtime: int
    arguments: int
    results: int
    arena: int
    constants: int
    site: int  # where it has stopped, and with what
    buffers: int
    status: int
    cycles: int  # spent in the program
    device: int  # with `round`, moves to make instead of going on
    round: int
    steps: int  # how many the program counts the calls of
    prices: int  # of one call of each
    bill: int  # for all the calls so far
    taps: int  # one for each site
    horizon: int  # the bill below which a site is served through its tap, if it can be
    served: int  # visits that were served so in this run, and the site of the last
    served_site: int


def _pause_meters(f: Function, state: Record) -> None:
    state.cycles += word(f, f.cycles())
    counters, bill = words(Record(abi.Runtime, state.runtime).counters), f.variable(word(f, 0))
    with count(f, state.steps) as step:
        bill.set(bill.get() + words(state.prices)[step] * counters[step * 2 + 1])
    state.bill = bill.get()


@routine(_State)
def _begin(f: Function, state: Record) -> None:
    given = state.runtime, state.arguments, state.results, state.arena, state.constants
    state.cycles = -word(f, f.cycles())
    state.status = call_for_code(f, state.function, *given)
    _pause_meters(f, state)
    state.site = ENDED


@routine(_State, int, int)
def _stop_at(f: Function, state: Record, site: Value, buffers: Value) -> None:
    _pause_meters(f, state)
    with f.when(state.bill < state.horizon):
        tap = element(QueueFastPath, state.taps, site)
        with f.when(serve(f, tap, buffers).ne(0)):
            tap.served, state.served, state.served_site = tap.served + 1, state.served + 1, site
            state.cycles -= word(f, f.cycles())
            f.return_(abi.OK)
    state.site, state.buffers = site, buffers
    with f.repeat():
        call(f, "swapcontext", state.own, state.caller)
        with f.when(state.round.eq(0)):
            state.cycles -= word(f, f.cycles())
        return_if(state.round.eq(0), abi.OK)
        run_round(f, Record(DeviceRecord, state.device), Record(Round, state.round))


@routine()
def _cycles(f: Function) -> None:
    f.return_(word(f, f.cycles()))


@functools.cache
def _cycle_seconds() -> float:
    """Each reading of the counter is the one most tightly framed by two of the clock."""
    cycles = ctypes.PYFUNCTYPE(ctypes.c_int64)(_libraries()[0][_cycles.symbol])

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
    symbols = [each.define(module).symbol for each in (_begin, _stop_at, _cycles)]
    libc.swapcontext.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
    return llvm.load(llvm.emit_object(module), symbols), libc


class Fiber:
    """One replica's runs of one program.

    Attributes:
        runtime: The table that the program is given.
        state: Its `site`, `status` and `bill` tell of the last `resume`.
    """

    def __init__(self, loaded: LoadedProgram, replica: int, arena: Array) -> None:
        with _LOADING:
            self._library, self._libc = _libraries()
        self._loaded, self._swap = loaded, self._libc.swapcontext
        self._contexts = _Context(), _Context()
        self._own, self._caller = map(ctypes.addressof, self._contexts)
        self._stack = np.frombuffer(sparse_memory(_STACK_BYTES), np.uint8)
        self._arena = arena
        self._abort = ctypes.c_int32()
        entries = {entry.value: self._library[_stop_at.symbol] for entry in abi.Entry}
        self.runtime = abi.Runtime(
            threads=1, replica=replica, abort=ctypes.addressof(self._abort), **entries
        )
        self.state = _State(
            own=self._own,
            caller=self._caller,
            function=loaded.address,
            runtime=ctypes.addressof(self.runtime),
            arena=self._arena.ctypes.data,
            constants=loaded.constants_address,
        )
        self.runtime.context = ctypes.addressof(self.state)

    def start(self, arguments: Sequence[int], results: Sequence[int], seed: int) -> None:
        """Readies a run on the leaves at these addresses, in place of any that is under way."""
        self._leaves = np.array([*arguments, *results], np.int64)
        self.state.arguments = self._leaves.ctypes.data
        self.state.results = self.state.arguments + 8 * len(arguments)
        self.runtime.seed, self.runtime.draws, self._abort.value = seed, 0, 0
        context, pointer = self._contexts[0], ctypes.c_void_p
        self._libc.getcontext(pointer(self._own))
        context.link = self._caller
        context.stack, context.stack_bytes = self._stack.ctypes.data, _STACK_BYTES
        begin, state = self._library[_begin.symbol], ctypes.addressof(self.state)
        self._libc.makecontext(pointer(self._own), pointer(begin), 1, pointer(state))

    def meter(self, prices: Array) -> Array:
        """Has a profiled program's next run billed by its steps. Gives a view of their calls."""
        self._prices, self._counters = prices, np.zeros((len(prices), 2), np.int64)
        self.state.steps, self.state.prices = len(prices), prices.ctypes.data
        self.runtime.counters = self._counters.ctypes.data
        return self._counters[:, 1]

    def install(self, taps: "ctypes.Array[QueueFastPath]") -> None:
        """Has feeds served without stopping, while the bill is below the state's `horizon`."""
        self._taps = taps
        self.state.taps, self.state.served = ctypes.addressof(taps), 0

    def resume(self) -> int:
        """Runs to the next site, and gives its number, or else `ENDED`."""
        self._swap(self._caller, self._own)
        return self.state.site

    @property
    def busy_seconds(self) -> float:
        """The real time that this run has spent between its sites."""
        return self.state.cycles * _cycle_seconds()

    def make_moves(self, device: int, round: int) -> None:
        """Runs a round of a collective here, since sums take the program's floating-point mode."""
        self.state.device, self.state.round = device, round
        self._swap(self._caller, self._own)
        self.state.round = 0

    def abort(self) -> None:
        """From any thread: has `resume` return at the next trip of any loop."""
        self._abort.value = 1

    def addresses(self, count: int) -> memoryview:
        """Of the buffers of the site at which it has stopped."""
        start = self.state.buffers
        return BYTES[start : start + 8 * count].cast("q")

    def read(self, form: RowFormat) -> Array:
        """The value in those buffers, as one row."""
        leaves = zip(self.addresses(len(form.parts)), form.sizes.tolist())
        return np.frombuffer(b"".join([BYTES[at : at + n] for at, n in leaves]), np.uint8)[None]

    def write(self, form: RowFormat, row: Array) -> None:
        for at, part in zip(self.addresses(len(form.parts)), form.parts):
            BYTES[at : at + part.stop - part.start] = row[part].data

    def arrays(self, site: Site) -> tuple[list[Array], list[Array]]:
        """The same buffers, as the site's operands and its results."""
        shapes = site.operands + site.results
        arrays = [
            np.ndarray(shape.dims, shape.dtype, BYTES[at : at + shape.nbytes])
            for shape, at in zip(shapes, self.addresses(len(shapes)))
        ]
        return arrays[: len(site.operands)], arrays[len(site.operands) :]
