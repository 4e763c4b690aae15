"""What one round of messages asks of the links and of the devices at their ends."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.hlo.types import Array
from placer.topology import Topology
from replica.simulator.traffic import Reads
from transport.links import CHUNK_BYTES, WINDOW_BYTES

# An Ethernet frame of 1,514 bytes carries 1,448 of TCP's, and every second one is acknowledged.
_FRAMING = 1514 / 1448
_ACKNOWLEDGING = 66 / (2 * 1448)
_MESSAGE_BYTES = 220  # our header, ZeroMQ's and CURVE's framing, and a part-filled packet's headers
_MEETING_SECONDS = 0.15e-6  # for each peer on the same host


class Fabric:
    """Numbers the one-way links: hosts' outgoing, hosts' incoming, and the same for racks."""

    def __init__(self, topology: Topology, hosts: int) -> None:
        self.topology, self.hosts = topology, hosts
        self.racks = np.array([topology.rack_of(host) for host in range(hosts)])
        self._rack_count = int(self.racks[-1]) + 1
        rates = [topology.bandwidth, topology.uplink_bandwidth]
        self.bandwidths = np.repeat(rates, [2 * hosts, 2 * self._rack_count])

    def links_of(self, host: int) -> list[int]:
        return [host, self.hosts + host]

    def latency(self, source: int, target: int) -> float:
        if source == target:
            return 0.0
        is_far = bool(self.racks[source] != self.racks[target])
        return self.topology.latency + is_far * self.topology.rack_latency

    def load(self, loads: Array, sources: Array, target: int, nbytes: Array) -> bool:
        """Adds flows from other hosts to the bytes on each link. Says whether any changes racks."""
        is_far = self.racks[sources] != self.racks[target]
        data, acknowledgements = nbytes * _FRAMING, nbytes * _ACKNOWLEDGING
        by_rack = 2 * self.hosts + self.racks[sources[is_far]], 2 * self.hosts + self.racks[target]
        for starts, end, inward, chosen in (
            (sources, target, self.hosts, slice(None)),
            (*by_rack, self._rack_count, is_far),
        ):
            np.add.at(loads, starts, data[chosen])
            np.add.at(loads, starts + inward, acknowledgements[chosen])
            loads[end + inward] += data[chosen].sum()
            loads[end] += acknowledgements[chosen].sum()
        return bool(is_far.any())


@dataclass(frozen=True)
class Demand:
    """A round lasts for `latency`, `lead` and `local`, and then until its bytes are through.

    Attributes:
        lead: The handling of the first message and of the last, which nothing overlaps.
        floor: The least that the rest can take, by the busiest device or the flow-control window.
        local: The copies and sums in memory, once all has come.
    """

    links: Array
    link_bytes: Array
    messages: int
    latency: float
    lead: float
    floor: float
    local: float


class _Tally:
    def __init__(self, fabric: Fabric, hosts: Array) -> None:
        self._fabric, self._hosts = fabric, hosts
        self._loads = np.zeros(len(fabric.bandwidths))
        self._handling = np.zeros(len(hosts))  # seconds, by replica
        self._messages = self._largest = 0
        self._is_far, self._local = False, 0.0

    def add(self, replica: int, reads: Reads) -> None:
        host, memory_bandwidth = self._hosts[replica], self._fabric.topology.memory_bandwidth
        is_remote = self._hosts[reads.sources] != host
        meeting = _MEETING_SECONDS * int(np.count_nonzero(~is_remote))
        self._local = max(self._local, meeting + reads.touched / memory_bandwidth)
        sources, nbytes = reads.sources[is_remote], reads.nbytes[is_remote]
        if len(sources):
            messages = np.maximum(1, -(-nbytes // CHUNK_BYTES))
            sent = nbytes + messages * _MESSAGE_BYTES
            self._is_far |= self._fabric.load(self._loads, self._hosts[sources], host, sent)
            handling = self._seconds_at_one_end(messages, nbytes)
            self._handling[sources] += handling
            self._handling[replica] += handling.sum()
            self._messages += int(messages.sum())
            self._largest = max(self._largest, int(nbytes.max()))

    def _seconds_at_one_end(self, messages: Array | int, nbytes: Array | int) -> Array:
        topology = self._fabric.topology
        return np.asarray(messages * topology.message_time + nbytes / topology.encryption)

    def demand(self) -> Demand:
        topology, links = self._fabric.topology, np.flatnonzero(self._loads)
        latency = lead = floor = 0.0
        if self._messages:
            latency = topology.latency + self._is_far * topology.rack_latency
            lead = 2 * float(self._seconds_at_one_end(1, min(self._largest, CHUNK_BYTES)))
            credits = 2 * latency * (max(0, self._largest - 1) // WINDOW_BYTES)
            floor = max(float(self._handling.max()) - lead, credits)
        return Demand(links, self._loads[links], self._messages, latency, lead, floor, self._local)


def demands(
    fabric: Fabric, hosts: Sequence[int], reads: Iterable[tuple[int, Sequence[Reads]]]
) -> list[Demand]:
    """One for each round, from each member's reads. Replica r lives on `hosts[r]`."""
    tallies: list[_Tally] = []
    for replica, rounds in reads:
        tallies = tallies or [_Tally(fabric, np.array(hosts)) for _ in rounds]
        for tally, each in zip(tallies, rounds, strict=True):
            tally.add(replica, each)
    return [tally.demand() for tally in tallies]
