"""A program as all simulated workers share it, and what its steps cost in virtual time."""

from __future__ import annotations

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
from replica.simulator.queues import RowFormat

# A device of speed 1. Measured times would make each history differ from the last.
_HERTZ = 2.5e9
_CALL_SECONDS = 20e-9

_FEEDS = {Entry.INFEED: "infeed", Entry.OUTFEED: "outfeed"}


class SharedProgram:
    """`picoseconds` has the cost of one call of each step."""

    def __init__(self, load: Load, network: SimulatedNetwork) -> None:
        self.load, self._network = load, network
        self.program = program = Program.from_bytes(load.program)
        self.loaded = LoadedProgram(program)
        self.result_offsets = Packing(program.result).offsets
        self.forms = {
            n: RowFormat.of(s.shape) for n, s in enumerate(program.sites) if s.shape is not None
        }
        self.feeds = {n: _FEEDS[s.entry] for n, s in enumerate(program.sites) if s.entry in _FEEDS}
        self.step_of = {step.site: number for number, step in enumerate(program.steps)}
        topology = network.fabric.topology
        costs = [round(self._seconds(step, topology) * 1e12) for step in program.steps]
        self.picoseconds = np.array(costs, np.int64)
        self._slabs = SlabAllocator()
        self._venues: dict[tuple[int, int], CollectiveSite] = {}

    def _seconds(self, step: ProfiledStep, topology: Topology) -> float:
        """A roofline. What a collective takes is the network's to say."""
        if step.site >= 0 and self.program.sites[step.site].entry is Entry.COLLECTIVE:
            return 0.0
        work = max(step.estimated_cycles / _HERTZ, step.nbytes / topology.memory_bandwidth)
        return (_CALL_SECONDS + work) / topology.speed

    def new_fiber(self, replica: int) -> Fiber:
        return Fiber(self.loaded, replica, self._slabs.take(self.program.arena_bytes()))

    def venue(self, site: int, handle: int, hosts: Sequence[int]) -> CollectiveSite:
        if (site, handle) not in self._venues:
            venue = CollectiveSite(
                self.program.sites[site], self.loaded, hosts, self._network, self._slabs
            )
            self._venues[site, handle] = venue
        return self._venues[site, handle]
