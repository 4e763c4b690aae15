"""What one round of messages asks of the links and of the devices at their ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from compiler.hlo.types import Array
from placer.topology import Topology
from replica.simulator.network.groups import ReplicaGroup
from transport.collectives.algorithms import count_traffic
from transport.collectives.cross_host import STAGE_BYTES
from transport.collectives.plan import AllPairReads, PairReads, Traffic
from transport.net.flow_control import CHUNK_BYTES, WINDOW_BYTES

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

    def hosts_links(self, hosts: Array, is_inward: bool) -> Array:
        return hosts + is_inward * self.hosts

    def uplinks(self, hosts: Array, is_inward: bool) -> Array:
        links: Array = 2 * self.hosts + self.racks[hosts] + is_inward * self._rack_count
        return links


@dataclass(frozen=True)
class LinkLoad:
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

    def wire_seconds(self, bandwidths: Array) -> float:
        """Of its bytes on their busiest link, with no others there."""
        return float((self.link_bytes / bandwidths[self.links]).max(initial=0))


def collective_loads(party: ReplicaGroup, hosts: Sequence[int], fabric: Fabric) -> list[LinkLoad]:
    """One for each round of a party's plans. Replica r lives on `hosts[r]`."""
    homes = [hosts[member] for member in party.members]
    return [round_load(traffic, homes, fabric) for traffic in count_traffic(*party, hosts)]


def round_load(traffic: Traffic, homes: Sequence[int], fabric: Fabric) -> LinkLoad:
    """The member at position p lives on host `homes[p]`."""
    tally = _Tally(fabric, np.array(homes))
    for reads in traffic.reads:
        if isinstance(reads, AllPairReads):
            tally.add_mesh(reads)
        else:
            tally.add_reads(reads)
    return tally.demand(traffic.written)


def fetch_loads(nbytes: int, sender: int, receiver: int, fabric: Fabric) -> list[LinkLoad]:
    """The loads of a request from one host to another, and of a reply of so many bytes."""
    reads = np.array([[[0], [1], [0]], [[1], [0], [nbytes]]])
    return [round_load(Traffic([PairReads(*r)], 0), (sender, receiver), fabric) for r in reads]


class _Ends(NamedTuple):
    """One end of some flows between hosts. Each row stands for `flows` of them."""

    members: Array
    nbytes: Array  # of each
    flows: Array
    far_flows: Array  # those of them that join two racks


class _Tally:
    """Adds up one round, by link and by member."""

    def __init__(self, fabric: Fabric, homes: Array) -> None:
        self._fabric, self._topology, self._homes = fabric, fabric.topology, homes
        self._racks = fabric.racks[homes]
        self._loads, self._flows = np.zeros((2, len(fabric.bandwidths)))
        self._handling, self._tails = np.zeros((2, len(homes)))  # seconds
        self._taken, self._neighbours = np.zeros((2, len(homes)))  # bytes, and their local sources
        self._largest = np.zeros(len(homes), np.int64)  # of the flows that each receives
        self._messages = 0

    def add_reads(self, reads: PairReads) -> None:
        is_remote = self._homes[reads.sources] != self._homes[reads.readers]
        self._taken += np.bincount(reads.readers, reads.nbytes, len(self._homes))
        self._neighbours += np.bincount(reads.readers, ~is_remote, len(self._homes))
        readers, sources, nbytes = (column[is_remote] for column in reads)
        counts = np.ones(len(nbytes)), self._racks[readers] != self._racks[sources]
        self._send(_Ends(sources, nbytes, *counts))
        self._receive(_Ends(readers, nbytes, *counts))

    def add_mesh(self, mesh: AllPairReads) -> None:
        count = len(self._homes)
        on_host, in_rack = (np.bincount(places)[places] for places in (self._homes, self._racks))
        self._taken += count * mesh.nbytes
        self._neighbours += on_host
        if on_host[0] < count:
            nbytes = np.full(count, mesh.nbytes)
            self._send(ends := _Ends(np.arange(count), nbytes, count - on_host, count - in_rack))
            self._receive(ends)

    def _send(self, ends: _Ends) -> None:
        self._messages += int((self._pass(ends, is_inward=False) * ends.flows).sum())

    def _receive(self, ends: _Ends) -> None:
        messages = self._pass(ends, is_inward=True)
        lasts = self._seconds_at_one_end(1, ends.nbytes - (messages - 1) * CHUNK_BYTES)
        self._tails += self._by_member(ends, lasts * ends.flows)
        np.maximum.at(self._largest, ends.members, ends.nbytes)

    def _pass(self, ends: _Ends, is_inward: bool) -> Array:
        """Charges the members and the links on their side. Gives the messages in each flow."""
        messages: Array = np.maximum(1, -(-ends.nbytes // CHUNK_BYTES))
        handling = self._seconds_at_one_end(messages, ends.nbytes)
        self._handling += self._by_member(ends, handling * ends.flows)
        fabric, on_wire = self._fabric, ends.nbytes + messages * _MESSAGE_BYTES
        for hop, flows in (fabric.hosts_links, ends.flows), (fabric.uplinks, ends.far_flows):
            links, backs = hop(self._homes, is_inward), hop(self._homes, not is_inward)
            nbytes = self._by_member(ends, on_wire * flows)
            np.add.at(self._loads, links, nbytes * _FRAMING)
            np.add.at(self._loads, backs, nbytes * _ACKNOWLEDGING)
            np.add.at(self._flows, links, self._by_member(ends, flows))
        return messages

    def _by_member(self, ends: _Ends, values: Array) -> Array:
        return np.bincount(ends.members, values, len(self._homes))

    def _seconds_at_one_end(self, messages: Array | int, nbytes: Array | int) -> Array:
        topology = self._topology
        return np.asarray(messages * topology.message_time + nbytes / topology.encryption)

    def demand(self, written: Array | int) -> LinkLoad:
        links = np.flatnonzero(self._loads)
        loads = self._loads[links] / np.where(self._flows[links] > 1, _USE_BY_SEVERAL, _USE_BY_ONE)
        summing = (self._taken + written) / self._topology.memory_bandwidth
        last_stage = summing * STAGE_BYTES / np.maximum(STAGE_BYTES, self._largest)
        local = float((_MEETING_SECONDS * self._neighbours + last_stage).max())
        latency = lead = floor = 0.0
        if self._messages:
            is_far, largest = bool(links[-1] >= 2 * self._fabric.hosts), int(self._largest.max())
            latency = self._topology.latency + is_far * self._topology.rack_latency
            lead = float(self._seconds_at_one_end(1, min(largest, CHUNK_BYTES)) + self._tails.max())
            credits = 2 * latency * (max(0, largest - 1) // WINDOW_BYTES)
            floor = max(float((self._handling + summing - last_stage).max()) - lead, credits)
        return LinkLoad(links, loads, self._messages, latency, lead, floor, local)
