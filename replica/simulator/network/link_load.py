"""What each round of a collective asks of the links, and of the devices at their ends."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.program import Collective, Site
from placer.topology import Topology
from transport.collectives.algorithms import count_traffic
from transport.collectives.plans import AllPairReads, PairReads, Traffic
from transport.collectives.schedule import STAGE_BYTES
from transport.net.flow_control import WINDOW_BYTES, chunk_bytes

# An Ethernet frame of 1,514 bytes carries 1,448 of TCP's, and every second one is acknowledged.
_FRAMING = 1514 / 1448
_ACKNOWLEDGING = 66 / (2 * 1448)
# The part of a link that TCP keeps busy with one flow, and with several, which end unevenly.
_USE_BY_ONE, _USE_BY_SEVERAL = 0.94, 0.87
_MESSAGE_BYTES = 220  # our header, ZeroMQ's and CURVE's framing, and a part-filled packet's headers
_BARRIER_SECONDS = 0.15e-6  # for each peer on the same host


class ReplicaGroup(NamedTuple):
    """The replicas that exchange data at a collective, directly or through others."""

    site: Site  # with their groups alone
    members: tuple[int, ...]  # in the order of their group, or of their chain of pairs


def replica_groups(site: Site, replicas: int) -> list[ReplicaGroup]:
    """Divides all the replicas into the groups of a collective."""
    if site.collective is Collective.PERMUTE:
        found = _chains(site)
    else:
        groups = filter(None, site.groups)
        found = [ReplicaGroup(replace(site, groups=(group,)), group) for group in groups]
    outsiders = set(range(replicas)).difference(*(group.members for group in found))
    return found + [ReplicaGroup(replace(site, groups=()), (r,)) for r in sorted(outsiders)]


def _chains(site: Site) -> list[ReplicaGroup]:
    """Open chains are followed from their heads. All that is then left lies on rings."""
    unfollowed = {pair[0]: pair[1] for pair in site.groups}
    heads = sorted(unfollowed.keys() - unfollowed.values())
    chains = []
    for first in *heads, *sorted(unfollowed):
        path = [first]
        while path[-1] in unfollowed:
            path.append(unfollowed.pop(path[-1]))
        if pairs := tuple(itertools.pairwise(path)):
            chains.append(ReplicaGroup(replace(site, groups=pairs), tuple(dict.fromkeys(path))))
    return chains


class Fabric:
    """A topology's one-way links, numbered: hosts' outgoing, hosts' incoming, and then racks'."""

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

    def host_links(self, hosts: Array, is_inward: bool) -> Array:
        return hosts + is_inward * self.hosts

    def uplinks(self, hosts: Array, is_inward: bool) -> Array:
        links: Array = 2 * self.hosts + self.racks[hosts] + is_inward * self._rack_count
        return links


@dataclass(frozen=True)
class LinkLoad:
    """The load of one round of messages. Times are in seconds.

    A round lasts for `latency`, `unoverlapped` and `local`, and then until its bytes are through.

    Attributes:
        unoverlapped: The handling of the first message sent, and of the last from each peer. Flows
            that share a link end together, so nothing overlaps these.
        device_bound: The least that the rest can take, by the busiest device.
        local: The copies and sums in memory that are left once all has come.
        window_bound: The least that the rest can take, by the round trips of flow control.
    """

    links: Array
    link_bytes: Array
    messages: int
    latency: float
    unoverlapped: float
    device_bound: float
    local: float
    window_bound: float = 0.0

    @property
    def least_seconds(self) -> float:
        """The time that its bytes would take on links of any bandwidth."""
        return max(self.device_bound, self.window_bound)

    def wire_seconds(self, bandwidths: Array) -> float:
        """The time that its bytes take on their busiest link, with no other traffic."""
        return float((self.link_bytes / bandwidths[self.links]).max(initial=0))


def collective_loads(group: ReplicaGroup, hosts: Sequence[int], fabric: Fabric) -> list[LinkLoad]:
    """The load of each round of a group's collective. Replica r lives on `hosts[r]`."""
    member_hosts = [hosts[member] for member in group.members]
    return [round_load(traffic, member_hosts, fabric) for traffic in count_traffic(*group, hosts)]


def round_load(traffic: Traffic, member_hosts: Sequence[int], fabric: Fabric) -> LinkLoad:
    """The load of one round. The member at position p lives on host `member_hosts[p]`."""
    counter = _LoadCounter(fabric, np.array(member_hosts))
    for reads in traffic.reads:
        if isinstance(reads, AllPairReads):
            counter.add_all_pairs(reads)
        else:
            counter.add_reads(reads)
    return counter.load(traffic.written)


def fetch_loads(nbytes: int, sender: int, receiver: int, fabric: Fabric) -> list[LinkLoad]:
    """The loads of a request from one host to another, and of a reply of so many bytes."""
    reads = np.array([[[0], [1], [0]], [[1], [0], [nbytes]]])
    return [round_load(Traffic([PairReads(*r)], 0), (sender, receiver), fabric) for r in reads]


def feed_bytes(
    outward: float, inward: float, hosts: Array, fabric: Fabric, is_shared: bool
) -> Array:
    """The bytes on each link when a client on host 0 trades so many with each replica.

    `is_shared` says whether other flows use the links too.
    """
    loads = np.zeros(len(fabric.bandwidths))
    remote, far = hosts[hosts > 0], hosts[fabric.racks[hosts] > 0]
    for hop, peers in (fabric.host_links, remote), (fabric.uplinks, far):
        use = _USE_BY_SEVERAL if is_shared or len(peers) > 1 else _USE_BY_ONE
        for is_inward, sent, acknowledged in (False, outward, inward), (True, inward, outward):
            nbytes = (sent * _FRAMING + acknowledged * _ACKNOWLEDGING) / use
            np.add.at(loads, hop(np.zeros_like(peers), is_inward), nbytes)
            np.add.at(loads, hop(peers, not is_inward), nbytes)
    return loads


class _FlowEnds(NamedTuple):
    """One end of some flows between hosts. Each row stands for `flows` of them."""

    members: Array
    nbytes: Array  # of each
    flows: Array
    far_flows: Array  # those of them that join two racks


class _LoadCounter:
    """Adds up one round's traffic, by link and by member."""

    def __init__(self, fabric: Fabric, member_hosts: Array) -> None:
        self._fabric, self._topology, self._hosts = fabric, fabric.topology, member_hosts
        self._racks = fabric.racks[member_hosts]
        self._loads, self._flows = np.zeros((2, len(fabric.bandwidths)))
        self._handling, self._tails = np.zeros((2, len(member_hosts)))  # seconds
        self._taken, self._neighbours = np.zeros((2, len(member_hosts)))  # bytes; local sources
        self._largest = np.zeros(len(member_hosts), np.int64)  # of the flows that each receives
        self._messages = 0

    def add_reads(self, reads: PairReads) -> None:
        is_remote = self._hosts[reads.sources] != self._hosts[reads.readers]
        self._taken += np.bincount(reads.readers, reads.nbytes, len(self._hosts))
        self._neighbours += np.bincount(reads.readers, ~is_remote, len(self._hosts))
        readers, sources, nbytes = (column[is_remote] for column in reads)
        counts = np.ones(len(nbytes)), self._racks[readers] != self._racks[sources]
        self._send(_FlowEnds(sources, nbytes, *counts))
        self._receive(_FlowEnds(readers, nbytes, *counts))

    def add_all_pairs(self, reads: AllPairReads) -> None:
        count = len(self._hosts)
        on_host, in_rack = (np.bincount(places)[places] for places in (self._hosts, self._racks))
        self._taken += count * reads.nbytes
        self._neighbours += on_host
        if on_host[0] < count:
            nbytes = np.full(count, reads.nbytes)
            ends = _FlowEnds(np.arange(count), nbytes, count - on_host, count - in_rack)
            self._send(ends)
            self._receive(ends)

    def _send(self, ends: _FlowEnds) -> None:
        self._messages += int((self._charge(ends, is_inward=False) * ends.flows).sum())

    def _receive(self, ends: _FlowEnds) -> None:
        messages = self._charge(ends, is_inward=True)
        last_bytes = ends.nbytes - (messages - 1) * _chunk_bytes(ends.nbytes)
        last_messages = self._seconds_at_one_end(1, last_bytes)
        self._tails += self._by_member(ends, last_messages * ends.flows)
        np.maximum.at(self._largest, ends.members, ends.nbytes)

    def _charge(self, ends: _FlowEnds, is_inward: bool) -> Array:
        """Charges the members and the links on their side. Returns the messages in each flow."""
        messages: Array = np.maximum(1, -(-ends.nbytes // _chunk_bytes(ends.nbytes)))
        handling = self._seconds_at_one_end(messages, ends.nbytes)
        self._handling += self._by_member(ends, handling * ends.flows)
        fabric, on_wire = self._fabric, ends.nbytes + messages * _MESSAGE_BYTES
        for hop, flows in (fabric.host_links, ends.flows), (fabric.uplinks, ends.far_flows):
            links, reverse_links = hop(self._hosts, is_inward), hop(self._hosts, not is_inward)
            nbytes = self._by_member(ends, on_wire * flows)
            np.add.at(self._loads, links, nbytes * _FRAMING)
            np.add.at(self._loads, reverse_links, nbytes * _ACKNOWLEDGING)
            np.add.at(self._flows, links, self._by_member(ends, flows))
        return messages

    def _by_member(self, ends: _FlowEnds, values: Array) -> Array:
        return np.bincount(ends.members, values, len(self._hosts))

    def _seconds_at_one_end(self, messages: Array | int, nbytes: Array | int) -> Array:
        topology = self._topology
        return np.asarray(messages * topology.message_time + nbytes / topology.encryption)

    def load(self, written: Array | int) -> LinkLoad:
        links = np.flatnonzero(self._loads)
        loads = self._loads[links] / np.where(self._flows[links] > 1, _USE_BY_SEVERAL, _USE_BY_ONE)
        sharers = np.bincount(self._hosts)[self._hosts]
        rates = self._topology.host_memory_bandwidth / sharers
        summing = (self._taken + written) / np.minimum(rates, self._topology.memory_bandwidth)
        last_stage = summing * STAGE_BYTES / np.maximum(STAGE_BYTES, self._largest)
        local = float((_BARRIER_SECONDS * self._neighbours + last_stage).max())
        latency = unoverlapped = device_bound = credits = 0.0
        if self._messages:
            is_far, largest = bool(links[-1] >= 2 * self._fabric.hosts), int(self._largest.max())
            latency = self._topology.latency + is_far * self._topology.rack_latency
            first_message = self._seconds_at_one_end(1, min(largest, chunk_bytes(largest)))
            unoverlapped = float(first_message + self._tails.max())
            credits = 2 * latency * (max(0, largest - 1) // WINDOW_BYTES)
            busiest = float((self._handling + summing - last_stage).max())
            device_bound = max(0.0, busiest - unoverlapped)
        seconds = latency, unoverlapped, device_bound, local, credits
        return LinkLoad(links, loads, self._messages, *seconds)


def _chunk_bytes(flow_bytes: Array) -> Array:
    lengths, places = np.unique(flow_bytes, return_inverse=True)
    return np.array([chunk_bytes(length) for length in lengths.tolist()], np.int64)[places]
