"""What one round of messages asks of the links and of the devices at their ends."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.hlo.types import Array
from placer.topology import Topology
from replica.simulator.traffic import Reads
from transport.links import CHUNK_BYTES, WINDOW_BYTES
from transport.trades import STAGE_BYTES

# An Ethernet frame of 1,514 bytes carries 1,448 of TCP's, and every second one is acknowledged.
_FRAMING = 1514 / 1448
_ACKNOWLEDGING = 66 / (2 * 1448)
# The part of a link that TCP keeps busy with one flow, and with several, which end unevenly.
_USE_BY_ONE, _USE_BY_SEVERAL = 0.94, 0.87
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

    def paths(self, sources: Array, target: int) -> Iterator[tuple[Array, Array, Array]]:
        """For each hop of flows to a host: which flows take it, its links, and their opposites."""
        every, ends = np.arange(len(sources)), np.full(len(sources), target)
        yield every, sources, sources + self.hosts
        yield every, ends + self.hosts, ends
        if len(far := np.flatnonzero(self.racks[sources] != self.racks[target])):
            ups, downs = (2 * self.hosts + self.racks[hosts[far]] for hosts in (sources, ends))
            yield far, ups, ups + self._rack_count
            yield far, downs + self._rack_count, downs


@dataclass(frozen=True)
class Demand:
    """A round lasts for `latency`, `lead` and `local`, and then until its bytes are through.

    Attributes:
        lead: The handling of the first message sent, and of the last from each peer. Flows that
            share a link end together, so nothing overlaps these.
        floor: The least that the rest can take, by the busiest device or the flow-control window.
        local: The copies and sums in memory that are left once all has come.
    """

    links: Array
    link_bytes: Array
    messages: int
    latency: float
    lead: float
    floor: float
    local: float


class _Tally:
    """Adds up the members' reads in one round."""

    def __init__(self, fabric: Fabric, hosts: Array) -> None:
        self._fabric, self._topology, self._hosts = fabric, fabric.topology, hosts
        self._loads, self._flows = np.zeros((2, len(fabric.bandwidths)))  # by link
        self._handling = np.zeros(len(hosts))  # seconds, by replica
        self._messages = self._largest = 0
        self._tail = self._local = 0.0

    def add(self, replica: int, reads: Reads) -> None:
        is_remote = self._hosts[reads.sources] != self._hosts[replica]
        sources, nbytes = reads.sources[is_remote], reads.nbytes[is_remote]
        summing = reads.touched / self._topology.memory_bandwidth
        if len(sources):
            self._receive(replica, sources, nbytes)
            last_stage = summing * min(1, STAGE_BYTES / max(1, int(nbytes.max())))
            self._handling[replica] += summing - last_stage
            summing = last_stage
        meeting = _MEETING_SECONDS * (len(reads.sources) - len(sources))
        self._local = max(self._local, meeting + summing)

    def _receive(self, replica: int, sources: Array, nbytes: Array) -> None:
        messages = np.maximum(1, -(-nbytes // CHUNK_BYTES))
        sent = nbytes + messages * _MESSAGE_BYTES
        for flows, links, backs in self._fabric.paths(self._hosts[sources], self._hosts[replica]):
            np.add.at(self._loads, links, sent[flows] * _FRAMING)
            np.add.at(self._loads, backs, sent[flows] * _ACKNOWLEDGING)
            np.add.at(self._flows, links, 1.0)
        handling = self._seconds_at_one_end(messages, nbytes)
        self._handling[sources] += handling
        self._handling[replica] += handling.sum()
        lasts = self._seconds_at_one_end(1, nbytes - (messages - 1) * CHUNK_BYTES)
        self._tail = max(self._tail, float(lasts.sum()))
        self._messages += int(messages.sum())
        self._largest = max(self._largest, int(nbytes.max()))

    def _seconds_at_one_end(self, messages: Array | int, nbytes: Array | int) -> Array:
        topology = self._topology
        return np.asarray(messages * topology.message_time + nbytes / topology.encryption)

    def demand(self) -> Demand:
        links = np.flatnonzero(self._loads)
        loads = self._loads[links] / np.where(self._flows[links] > 1, _USE_BY_SEVERAL, _USE_BY_ONE)
        latency = lead = floor = 0.0
        if self._messages:
            is_far = bool(links[-1] >= 2 * self._fabric.hosts)
            latency = self._topology.latency + is_far * self._topology.rack_latency
            lead = float(self._seconds_at_one_end(1, min(self._largest, CHUNK_BYTES))) + self._tail
            credits = 2 * latency * (max(0, self._largest - 1) // WINDOW_BYTES)
            floor = max(float(self._handling.max()) - lead, credits)
        return Demand(links, loads, self._messages, latency, lead, floor, self._local)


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
