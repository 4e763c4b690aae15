"""Runs one replica's program on this machine, as if every other replica held the same data."""

from __future__ import annotations

import ctypes
import itertools
import math
import resource
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from compiler.errors import ResourceExhaustedError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.options import CompileOptions
from compiler.pipeline import compile_program
from compiler.runtime import abi, host_calls
from compiler.runtime.abi import Entry
from compiler.runtime.loader import LoadedProgram, aligned_bytes
from compiler.runtime.program import Collective, Program, Site
from replica.client.inspection import timeline
from replica.machine import usable_memory_bytes
from replica.protocol.packing import Packing
from replica.simulator.fibers import BYTES, ENDED, Fiber, cycle_seconds, cycles
from replica.training.step_loop import HEADER

MAX_INFEEDS = 1000  # at one site; a loop that wants more is taken to read until its feed closes

_EVENTS = 1 << 16  # of a longer run, the latest stand for all


class Run(NamedTuple):
    """One call of a program, or one step of a loop.

    Attributes:
        seconds: Spent between its sites and in its host calls, while this thread had a core.
        sites: Those that it reached, in order.
        bursts: The seconds before each of those, and after the last.
        is_cut_short: Whether it was ended after `MAX_INFEEDS`.
    """

    seconds: float
    sites: list[int]
    bursts: list[float]
    is_cut_short: bool


def compile_to_measure(
    computation: Computation, replicas: int, options: CompileOptions | None = None
) -> Program:
    """Compiles with a timeline, which gives each kernel's time and hardly changes the whole."""
    options = replace(options or CompileOptions(), trace=True, profile=False)
    return compile_program(computation, replicas=replicas, options=options)


def memory_bytes(program: Program, threads: int = 1) -> int:
    """The memory that a replica needs for its arguments, results, temporaries and constants."""
    buffers = sum(shape.nbytes for shape in (*program.parameters, program.result))
    return buffers + program.arena_bytes(threads) + len(program.constants)


class SingleReplica:
    """Calls a traced program again and again. Feeds, channels and Python callbacks give zeros.

    Attributes:
        loops: The cycles and calls of the loops that threads would share, by their trips.
    """

    def __init__(self, program: Program, arguments: Sequence[Array], seed: int) -> None:
        if (needed := memory_bytes(program)) > usable_memory_bytes():
            raise ResourceExhaustedError(
                f"one of {program.replicas:,} replicas of {program.name} needs {needed:,} bytes, "
                "which is more than this machine has to measure it in; ask only for larger counts"
            )
        self.program, self._seed = program, seed % (1 << 64)
        self._loaded = LoadedProgram(program)
        self.fiber = Fiber(self._loaded, 0, aligned_bytes(program.arena_bytes()))
        self.loops = self.fiber.time_parallel_loops()
        ring = np.zeros(timeline.ring_bytes(_EVENTS), np.uint8)
        abi.EventRing.from_buffer(ring.data).mask = _EVENTS - 1
        self._ring, self._events = timeline.parts_of(ring)
        self.fiber.runtime.events = ctypes.addressof(self._ring)
        self._peers = {
            number: _IdenticalPeers(site, self._loaded)
            for number, site in enumerate(program.sites)
            if site.entry is Entry.COLLECTIVE
        }
        packings = [Packing(x) for x in (Shape.tuple_of(*program.parameters), program.result)]
        self._blocks = [aligned_bytes(packing.nbytes) for packing in packings]
        for view, argument in zip(packings[0].views(self._blocks[0]), arguments, strict=True):
            view[...] = argument
        self._arguments, self._results = (
            [block.ctypes.data + offset for offset in packing.offsets]
            for block, packing in zip(self._blocks, packings)
        )

    def run(self) -> Run | None:
        """Makes one call. Returns None if the fiber was aborted."""
        self._start()
        infeeds = Counter[int]()

        def is_endless(number: int) -> bool:
            infeeds[number] += self.program.sites[number].entry is Entry.INFEED
            return infeeds[number] > MAX_INFEEDS

        return self._run_until(is_endless)

    def kernel_totals(self) -> tuple[Array, Array]:
        """The seconds and the bytes of each of the program's kernels, in the last run."""
        count, steps = self._ring.count, self.program.steps
        kept = np.arange(max(0, count - _EVENTS), count) % _EVENTS
        numbers, starts = self._events[kept].T
        lengths = np.diff(starts, append=self._ended_at) * cycle_seconds()
        nbytes = np.array([step.nbytes for step in steps]) * np.bincount(numbers, None, len(steps))
        seconds = np.bincount(numbers, lengths, len(steps))
        is_kernel = np.array([step.site < 0 for step in steps], bool)
        scale = is_kernel * count / max(1, len(kept))
        return seconds * scale, nbytes * scale

    def _start(self) -> None:
        self.fiber.start(self._arguments, self._results, self._seed)
        self._busy = 0.0

    def _run_until(self, stops_at: Callable[[int], bool]) -> Run | None:
        fiber, sites, bursts = self.fiber, list[int](), list[float]()
        self._ring.count, self.loops[:] = 0, 0
        preemptions, outside, on_core = _preemptions(), 0.0, 0.0
        while True:
            began = time.thread_time()
            number = fiber.resume()
            on_core += time.thread_time() - began + outside
            before, self._busy = self._busy, fiber.busy_seconds
            bursts.append(self._busy - before + outside)
            if number == ENDED or stops_at(number):
                break
            sites.append(number)
            outside = self._serve(number)
        if number == ENDED and fiber.state.status != abi.OK:
            return None
        self._ended_at = cycles()
        seconds = min(sum(bursts), on_core if _preemptions() > preemptions else math.inf)
        return Run(seconds, sites, bursts, number != ENDED)

    def _serve(self, number: int) -> float:
        """Fills a site's results, and returns the seconds that count as compute."""
        site = self.program.sites[number]
        if site.entry is Entry.COLLECTIVE:
            self._peers[number].fill(self.fiber)
            return 0.0
        if site.entry in (Entry.START, Entry.WAIT):  # the whole all-reduce gives the values
            return 0.0
        operands, results = self.fiber.arrays(site)
        if site.entry is Entry.HOST_CALL and site.callback is None:
            start = time.perf_counter()
            if site.target != host_calls.ASSERT:  # it may fail on the zeros that stand for input
                host_calls.serve(site, operands, results)
            return time.perf_counter() - start
        for result in results:
            result[...] = 0
        return 0.0


class SingleStepper(SingleReplica):
    """Takes the loop of `run_steps` one step at a time, on some batches in turn."""

    def __init__(
        self, program: Program, state: Sequence[Array], batches: Sequence[Sequence[Array]]
    ) -> None:
        super().__init__(program, state, 0)
        self._batches = itertools.cycle(batches)
        infeeds = [n for n, site in enumerate(program.sites) if site.entry is Entry.INFEED]
        headers = [n for n in infeeds if program.sites[n].shape == HEADER]
        self._infeeds = set(infeeds).difference(headers)
        self._start()
        while (number := self.fiber.resume()) not in self._infeeds:
            self._serve(number)
            if number in headers:
                self.fiber.arrays(program.sites[number])[1][0][...] = np.iinfo(np.int64).max
        self._busy = self.fiber.busy_seconds

    def run(self) -> Run | None:
        infeed = self.fiber.state.site
        _, results = self.fiber.arrays(self.program.sites[infeed])
        for result, leaf in zip(results, next(self._batches), strict=True):
            result[...] = leaf
        run = self._run_until(self._infeeds.__contains__)
        return run and Run(run.seconds, [infeed, *run.sites], [0.0, *run.bursts], False)


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


class _IdenticalPeers:
    """Gives replica 0 what it would get from peers like itself, so `psum(1)` still counts them."""

    def __init__(self, site: Site, loaded: LoadedProgram) -> None:
        self._site = site
        self._size = next((len(group) for group in site.groups if 0 in group), 1)
        self._combiners = [abi.Combine(loaded.symbol(name)) for name in site.combiners]

    def fill(self, fiber: Fiber) -> None:
        site, count = self._site, len(self._site.operands)
        addresses = fiber.addresses(2 * count)
        for number, shape in enumerate(site.results):
            operand, result, nbytes = addresses[number], addresses[count + number], shape.nbytes
            given = np.array(_at(operand, site.operands[number].nbytes))  # it may be the result too
            if site.collective in (Collective.ALL_GATHER, Collective.ALL_TO_ALL):
                blocks = np.ndarray((self._size, nbytes // self._size), "u1", _at(result, nbytes))
                blocks[:] = _at(operand, nbytes // self._size)
            else:
                _at(result, nbytes)[:] = _at(operand, nbytes)
            if site.collective in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER):
                self._reduce_copies(self._combiners[number], result, given.ctypes.data, shape.size)

    def _reduce_copies(
        self, combine: Callable[..., None], total: int, one: int, elements: int
    ) -> None:
        """Makes one member's value the reduction of all of theirs, by doubling."""
        for bit in f"{self._size:b}"[1:]:
            combine(total, total, total, total, elements)
            if bit == "1":
                combine(total, total, total, one, elements)


def _at(address: int, nbytes: int) -> memoryview:
    return BYTES[address : address + nbytes]
