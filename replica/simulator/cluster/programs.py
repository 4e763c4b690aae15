"""A program as all simulated devices share it, and what its steps cost in virtual time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from compiler.runtime.abi import Entry
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import ProfiledStep, Program
from placer.topology import Topology
from replica.protocol.messages import Load
from replica.protocol.packing import Packing
from replica.simulator.cluster.rendezvous import CollectiveSite
from replica.simulator.fibers import Fiber
from replica.simulator.memory import SlabAllocator
from replica.simulator.network.sharing import SimulatedNetwork
from transport.shm.value_format import format_of

# The nominal device, of speed 1. With measured times, no history would repeat.
_HERTZ = 2.5e9
_CALL_SECONDS = 20e-9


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
        self.result_offsets = Packing(program.result).offsets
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
        if step.site >= 0 and self.program.sites[step.site].entry is Entry.COLLECTIVE:
            return 0.0
        work = max(step.estimated_cycles / _HERTZ, step.nbytes / topology.memory_bandwidth)
        return (_CALL_SECONDS + work) / topology.speed

    def new_fiber(self, replica: int) -> Fiber:
        return Fiber(self._loaded, replica, self._slabs.take(self.program.arena_bytes()))

    def collective_site(self, number: int, handle: int, hosts: Sequence[int]) -> CollectiveSite:
        if (number, handle) not in self._collectives:
            self._collectives[number, handle] = CollectiveSite(
                number, self._loaded, hosts, self._network, self._slabs, self._waiting[handle]
            )
        return self._collectives[number, handle]
