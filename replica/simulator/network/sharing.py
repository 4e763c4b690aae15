"""Carries rounds of messages in virtual time, sharing each link among those that use it."""

from __future__ import annotations

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.hlo.types import Array
from replica.simulator.clock import Action, ScheduledAction, VirtualClock
from replica.simulator.network.link_load import Fabric, LinkLoad

_FINISHED = 1e-9  # of a transfer; what is left of those that end together is rounding error


@dataclass(eq=False)
class _Transfer:
    """All the flows of one round. It ends with its last, so they may as well keep pace."""

    demand: LinkLoad
    hosts: Collection[int]
    then: Action
    left: float = 1.0
    rate: float = 0.0  # of itself, per second


class SimulatedNetwork:
    def __init__(self, fabric: Fabric, clock: VirtualClock, chance: random.Random) -> None:
        self.fabric, self.clock, self._chance = fabric, clock, chance
        self._transfers: list[_Transfer] = []
        self._shared_at = 0.0
        self._next_change: ScheduledAction | None = None
        self._slowdowns: list[tuple[int, float]] = []  # host and factor
        self._cuts: list[frozenset[int]] = []
        self._held: list[tuple[Collection[int], Action]] = []

    def carry(self, rounds: Sequence[LinkLoad], hosts: Collection[int], then: Action) -> None:
        """Calls `then` once these hosts have been through all the rounds."""
        if not rounds:
            then()
            return
        demand = rounds[0]

        def conclude() -> None:
            seconds = demand.latency + self._jitter(demand.messages) + demand.lead + demand.local
            self.clock.after(seconds, lambda: self.carry(rounds[1:], hosts, then))

        if demand.messages:
            self._progress()
            self._transfers.append(_Transfer(demand, hosts, conclude))
        else:
            conclude()

    def when_connected(self, hosts: Collection[int], action: Action) -> None:
        """Now, or else in order once no partition divides the hosts."""
        if self._cuts and self._is_divided(hosts):
            self._held.append((hosts, action))
        else:
            action()

    def bandwidth_between(self, source: int, target: int) -> float:
        slowest = max(self._slowdown(source), self._slowdown(target)) if self._slowdowns else 1
        return self.fabric.topology.bandwidth / slowest

    def slow(self, host: int, factor: float) -> Action:
        """Divides the bandwidth of a host's link, and gives the way to undo that."""

        def undo() -> None:
            self._progress()
            self._slowdowns.remove((host, factor))

        self._progress()
        self._slowdowns.append((host, factor))
        return undo

    def partition(self, hosts: frozenset[int]) -> Action:
        """Parts some hosts from the rest, and gives the way to undo that. Their messages wait."""

        def undo() -> None:
            self._progress()
            self._cuts.remove(hosts)
            held, self._held = self._held, []
            for waiting in held:
                self.when_connected(*waiting)

        self._progress()
        self._cuts.append(hosts)
        return undo

    def _is_divided(self, hosts: Collection[int]) -> bool:
        return any(not (cut.isdisjoint(hosts) or cut.issuperset(hosts)) for cut in self._cuts)

    def _slowdown(self, host: int) -> float:
        return float(np.prod([factor for slowed, factor in self._slowdowns if slowed == host]))

    def _jitter(self, messages: int) -> float:
        """The largest of a uniform draw for each message."""
        if not (messages and self.fabric.topology.jitter):
            return 0.0
        return self.fabric.topology.jitter * float(self._chance.random() ** (1 / messages))

    def _progress(self) -> None:
        """Comes before any change. Links are shared out anew after all those of this instant."""
        if elapsed := self.clock.now - self._shared_at:
            self._shared_at = self.clock.now
            for transfer in self._transfers:
                transfer.left -= transfer.rate * elapsed
        self.clock.cancel(self._next_change)
        self._next_change = self.clock.after(0, self._share)

    def _share(self) -> None:
        for transfer in self._transfers:
            transfer.rate = 0.0
            if transfer.left <= _FINISHED:
                transfer.then()
        self._transfers = [t for t in self._transfers if t.left > _FINISHED]
        if moving := [t for t in self._transfers if not self._is_divided(t.hosts)]:
            bandwidths = self.fabric.bandwidths.copy()
            for host, factor in self._slowdowns:
                bandwidths[self.fabric.links_of(host)] /= factor
            for transfer, rate in zip(moving, fair_rates([t.demand for t in moving], bandwidths)):
                transfer.rate = float(rate)
            first = min(moving, key=lambda transfer: transfer.left / transfer.rate)
            self._next_change = self.clock.after(first.left / first.rate, lambda: self._end(first))

    def _end(self, transfer: _Transfer) -> None:
        self._progress()
        transfer.left = 0.0  # even if the clock is too coarse to have moved


def fair_rates(demands: Sequence[LinkLoad], bandwidths: Array) -> Array:
    """The part of each demand that is met in a second, under max-min fairness.

    All speed up together, in proportion to their pace when alone, and each stops when a link that
    it uses is full.
    """
    if len(demands) == 1:  # as in every round of a group of all replicas
        [demand] = demands
        return np.array([1 / max(demand.floor, demand.wire_seconds(bandwidths))])
    owners = np.repeat(np.arange(len(demands)), [len(demand.links) for demand in demands])
    links = np.concatenate([demand.links for demand in demands])
    seconds = np.concatenate([demand.link_bytes for demand in demands]) / bandwidths[links]
    alone = np.array([demand.floor for demand in demands])
    np.maximum.at(alone, owners, seconds)
    usage = seconds / alone[owners]
    paces, is_rising = np.zeros(len(demands)), np.ones(len(demands), bool)
    while is_rising.any():
        growth = np.bincount(links, usage * is_rising[owners])[links]
        room = 1 - np.bincount(links, usage * paces[owners])[links]
        rise = min((room[growth > 0] / growth[growth > 0]).min(), 1 - paces[is_rising][0])
        paces[is_rising] += rise
        is_rising[owners[room - rise * growth < _FINISHED]] = False
        is_rising &= paces < 1 - _FINISHED
    rates: Array = paces / alone
    return rates
