"""`SimulatedNetwork`: carries rounds of messages in virtual time, over links that they share."""

from __future__ import annotations

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.hlo.types import Array
from replica.simulator.clock import DeferredCall, ScheduledAction, VirtualClock
from replica.simulator.network.link_load import Fabric, LinkLoad

_FINISHED = 1e-9  # of a transfer; what is left of those that end together is rounding error


@dataclass(eq=False)
class _Transfer:
    """All the flows of one round. It ends with its last flow, so they share one rate."""

    load: LinkLoad
    hosts: Collection[int]
    then: DeferredCall
    left: float = 1.0  # as a fraction
    rate: float = 0.0  # in fractions per second


class SimulatedNetwork:
    """A flow-level model of a fabric, whose links can be slowed and partitioned."""

    def __init__(self, fabric: Fabric, clock: VirtualClock, rng: random.Random) -> None:
        self.fabric, self.clock, self._rng = fabric, clock, rng
        self._transfers: list[_Transfer] = []
        self._shared_at = 0.0
        self._next_change: ScheduledAction | None = None
        self._slowdowns: list[tuple[int, float]] = []  # host and factor
        self._partitions: list[frozenset[int]] = []
        self._held: list[tuple[Collection[int], DeferredCall]] = []

    def carry(self, rounds: Sequence[LinkLoad], hosts: Collection[int], then: DeferredCall) -> None:
        """Calls `then` once these hosts have been through all the rounds."""
        if not rounds:
            then()
            return
        load = rounds[0]

        def end_round() -> None:
            seconds = load.latency + self._jitter(load.messages) + load.unoverlapped + load.local
            self.clock.after(seconds, lambda: self.carry(rounds[1:], hosts, then))

        if load.messages:
            self._update_transfers()
            self._transfers.append(_Transfer(load, hosts, end_round))
        else:
            end_round()

    def when_connected(self, hosts: Collection[int], action: DeferredCall) -> None:
        """Does an action now, or else in order once no partition divides the hosts."""
        if self._partitions and self.is_divided(hosts):
            self._held.append((hosts, action))
        else:
            action()

    def bandwidth_between(self, source: int, target: int) -> float:
        slowest = max(self._slowdown(source), self._slowdown(target)) if self._slowdowns else 1
        return self.fabric.topology.bandwidth / slowest

    def slow(self, host: int, factor: float) -> DeferredCall:
        """Divides the bandwidth of a host's link. Returns the action that undoes this."""

        def undo() -> None:
            self._update_transfers()
            self._slowdowns.remove((host, factor))

        self._update_transfers()
        self._slowdowns.append((host, factor))
        return undo

    def partition(self, hosts: frozenset[int]) -> DeferredCall:
        """Holds all messages between some hosts and the rest. Returns the action that ends this."""

        def undo() -> None:
            self._update_transfers()
            self._partitions.remove(hosts)
            held, self._held = self._held, []
            for waiting in held:
                self.when_connected(*waiting)

        self._update_transfers()
        self._partitions.append(hosts)
        return undo

    def is_divided(self, hosts: Collection[int]) -> bool:
        return any(
            not (side.isdisjoint(hosts) or side.issuperset(hosts)) for side in self._partitions
        )

    def _slowdown(self, host: int) -> float:
        return float(np.prod([factor for slowed, factor in self._slowdowns if slowed == host]))

    def _jitter(self, messages: int) -> float:
        """The largest of a uniform draw for each message."""
        if not (messages and self.fabric.topology.jitter):
            return 0.0
        return self.fabric.topology.jitter * float(self._rng.random() ** (1 / messages))

    def _update_transfers(self) -> None:
        """Precedes any change. The links are shared out anew after this instant's changes."""
        if elapsed := self.clock.now - self._shared_at:
            self._shared_at = self.clock.now
            for transfer in self._transfers:
                transfer.left -= transfer.rate * elapsed
        self.clock.cancel(self._next_change)
        self._next_change = self.clock.after(0, self._share_links)

    def _share_links(self) -> None:
        for transfer in self._transfers:
            transfer.rate = 0.0
            if transfer.left <= _FINISHED:
                transfer.then()
        self._transfers = [t for t in self._transfers if t.left > _FINISHED]
        if moving := [t for t in self._transfers if not self.is_divided(t.hosts)]:
            bandwidths = self.fabric.bandwidths.copy()
            for host, factor in self._slowdowns:
                bandwidths[self.fabric.links_of(host)] /= factor
            for transfer, rate in zip(moving, fair_rates([t.load for t in moving], bandwidths)):
                transfer.rate = float(rate)
            first = min(moving, key=lambda transfer: transfer.left / transfer.rate)
            self._next_change = self.clock.after(first.left / first.rate, lambda: self._end(first))

    def _end(self, transfer: _Transfer) -> None:
        self._update_transfers()
        transfer.left = 0.0  # even if the clock is too coarse to have moved


def fair_rates(loads: Sequence[LinkLoad], bandwidths: Array) -> Array:
    """The fraction of each load that is carried in a second, under max-min fairness.

    All speed up together, in proportion to their pace when alone, and each stops when a link that
    it uses is full.
    """
    if len(loads) == 1:  # as in every round of a group of all replicas
        [load] = loads
        return np.array([1 / max(load.least_seconds, load.wire_seconds(bandwidths))])
    owners = np.repeat(np.arange(len(loads)), [len(load.links) for load in loads])
    links = np.concatenate([load.links for load in loads])
    seconds = np.concatenate([load.link_bytes for load in loads]) / bandwidths[links]
    alone = np.array([load.least_seconds for load in loads])
    np.maximum.at(alone, owners, seconds)
    usage = seconds / alone[owners]
    paces, is_rising = np.zeros(len(loads)), np.ones(len(loads), bool)
    while is_rising.any():
        growth = np.bincount(links, usage * is_rising[owners])[links]
        room = 1 - np.bincount(links, usage * paces[owners])[links]
        rise = min((room[growth > 0] / growth[growth > 0]).min(), 1 - paces[is_rising][0])
        paces[is_rising] += rise
        is_rising[owners[room - rise * growth < _FINISHED]] = False
        is_rising &= paces < 1 - _FINISHED
    rates: Array = paces / alone
    return rates
