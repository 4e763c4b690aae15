"""A simulated program: what its steps cost in virtual time, and their profiles and timelines."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime import abi
from compiler.runtime.abi import Entry
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import ProfiledStep, Program
from placer.topology import Topology
from replica.client.inspection import timeline
from replica.protocol.messages import Launch, Load
from replica.simulator.cluster.rendezvous import CollectiveSite
from replica.simulator.fibers import Fiber, SlabAllocator, sparse_memory
from replica.simulator.network.sharing import SimulatedNetwork
from transport.shm.value_format import format_of

# The nominal device, of speed 1. With measured times, no history would repeat.
_HERTZ = 2.5e9
_CALL_SECONDS = 20e-9

_COLLECTIVE_ENTRIES = Entry.COLLECTIVE, Entry.START, Entry.WAIT


class SharedProgram:
    """The one loaded copy of a program that all simulated devices run.

    Attributes:
        picoseconds: The virtual cost of one call of each step.
        formats: Of the value at each feed or channel, by site.
        fast_sites: The feeds that may be served without suspending the fiber.
    """

    def __init__(self, load: Load, network: SimulatedNetwork) -> None:
        self.load, self._network = load, network
        self.program = program = Program.from_bytes(load.program)
        self._loaded = LoadedProgram(program)
        self.result_sizes = [leaf.nbytes for leaf in program.result.leaves()]
        self.formats = {
            n: format_of(s.shape) for n, s in enumerate(program.sites) if s.shape is not None
        }
        # What a recorded run takes from its infeed must pass through Python, to be kept.
        fast = [Entry.OUTFEED] if load.recorded else [Entry.OUTFEED, Entry.INFEED]
        self.fast_sites = [n for n, site in enumerate(program.sites) if site.entry in fast]
        self.step_of = {step.site: number for number, step in enumerate(program.steps)}
        topology = network.fabric.topology
        costs = [round(self._seconds(step, topology) * 1e12) for step in program.steps]
        self.picoseconds = np.array(costs, np.int64)
        self._slabs = SlabAllocator()
        self._collectives: dict[tuple[int, int], CollectiveSite] = {}
        self._waiting = defaultdict[int, dict[CollectiveSite, int]](dict)  # by device handle

    def _seconds(self, step: ProfiledStep, topology: Topology) -> float:
        """A step's time by a roofline model. The network model times collectives instead."""
        if step.site >= 0 and self.program.sites[step.site].entry in _COLLECTIVE_ENTRIES:
            return 0.0
        work = max(step.estimated_cycles / _HERTZ, step.nbytes / topology.memory_bandwidth)
        return (_CALL_SECONDS + work) / topology.speed

    def new_fiber(self, replica: int) -> Fiber:
        arena = self._slabs.allocate(self.program.arena_bytes())
        return Fiber(self._loaded, self.load.replica_id(replica), arena)

    def collective_site(self, number: int, handle: int, hosts: Sequence[int]) -> CollectiveSite:
        site = self._collectives.get((number, handle))
        if site is None or site.hosts is not hosts:  # replicas have moved
            members, waiting = self.load.members or range(len(hosts)), self._waiting[handle]
            self._collectives[number, handle] = CollectiveSite(
                number, self._loaded, hosts, members, self._network, self._slabs, waiting
            )
        return self._collectives[number, handle]


class RunRecorder:
    """Gives virtual times to the steps that a profiled or traced run has called."""

    def __init__(self, program: SharedProgram, launch: Launch, heap: Array, calls: Array) -> None:
        self._program, self._costs = program, program.picoseconds / 1e12
        self._calls, self._calls_before = calls, calls.copy()
        self._seconds = np.zeros(len(calls))
        self._counters = None if launch.counters is None else heap[launch.counters :]
        self._ring = None if launch.events < 0 else _EventWriter(heap[launch.events :])
        self.events_address = self._ring.raw_address if self._ring else 0

    def note_wait(self, site: int, seconds: float) -> None:
        self._seconds[self._program.step_of[site]] += seconds

    def note_bucket(self, site: int, began: float, ended: float) -> None:
        if self._ring:
            first = abi.BUCKET_BEGAN - 2 * site
            self._ring.add(np.array([first, first - 1]), np.array([began, ended]))

    def note_burst(self, began: float, ended: float, is_whole: bool = True) -> None:
        """Times the steps of the last burst. One that is not whole was cut short at `ended`."""
        nominal = self._costs * (self._calls - self._calls_before)
        self._calls_before[:] = self._calls
        due = ended if is_whole else max(ended, began + nominal.sum())
        slowdown = (due - began) / (nominal.sum() or 1)
        self._seconds += nominal * slowdown
        if self._ring:
            steps = self._ring.take_raw_steps(is_whole)
            # Counted back from the end, as the first may be lost. A site is yet to take its time.
            is_done = [self._program.program.steps[step].site < 0 for step in steps[-1:]]
            seconds = self._costs[steps] * slowdown
            seconds[-1:] *= is_done
            starts = np.maximum(began, due - np.cumsum(seconds[::-1])[::-1])
            self._ring.add(steps[starts <= ended], starts[starts <= ended])

    def close(self, now: float, is_whole: bool) -> None:
        if self._ring:
            closing = abi.RUN_ENDED if is_whole else abi.RUN_STOPPED
            self._ring.add(np.array([closing]), np.array([now]))
        if self._counters is not None:
            rows = self._counters[: 16 * len(self._calls)].view(np.int64).reshape(-1, 2)
            rows[:, 0], rows[:, 1] = np.rint(self._seconds * 1e9), self._calls


class _EventWriter:
    """Copies events from a raw ring, which the program writes, to the one the client reads."""

    def __init__(self, memory: Array) -> None:
        self._head, self._rows = timeline.parts_of(memory)
        self._head.last_ns = self._head.last_cycle = 1
        raw = np.frombuffer(sparse_memory(timeline.ring_bytes(len(self._rows))), np.uint8)
        abi.EventRing.from_buffer(raw.data).mask = self._head.mask
        self._raw, self._raw_rows = timeline.parts_of(raw)
        self.raw_address = ctypes.addressof(self._raw)

    def take_raw_steps(self, is_whole: bool) -> Array:
        """The steps since the last call, or the last of them if they did not fit."""
        count, self._raw.count = self._raw.count, 0
        skipped = max(0, count - len(self._raw_rows))
        self._head.count += skipped * is_whole  # the rest then overwrite every row
        return np.asarray(self._raw_rows[np.arange(skipped, count) & self._raw.mask, 0])

    def add(self, steps: Array, seconds: Array) -> None:
        places = (self._head.count + np.arange(len(steps))) & self._head.mask
        self._rows[places, 0], self._rows[places, 1] = steps, np.rint(seconds * 1e9)
        self._head.count += len(steps)
