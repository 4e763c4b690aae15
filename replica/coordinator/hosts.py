"""Maps the job's devices onto the hosts that there are, as those come and go.

Devices come in *offers*. An agent's offer can start any number of workers on its host. A worker
that was started by itself is an offer of one device, which ends with it.

A device whose offer has ended is *homeless*. It takes an offered device that is free, at once. If
none has come within `spare_seconds`, it *crowds* a host that has the memory, until it is *spread*.
"""

from __future__ import annotations

import heapq
import logging
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from compiler.lir.target import TARGETS
from placer.apportionment import HostCapacity, apportion, describe_placement
from placer.placement import WorkerLocation, natural_order, place
from replica.coordinator.membership import Membership
from replica.protocol.messages import Load, Offer

Locate: TypeAlias = Callable[[Sequence[str]], Sequence[WorkerLocation]]

_RETRY_SECONDS = 1.0  # while the hosts have too little memory


def in_one_rack(hosts: Sequence[str]) -> list[WorkerLocation]:
    return list(map(WorkerLocation, hosts))


@dataclass(eq=False)
class _Home:
    """An offer, and the devices that it has been given."""

    offer: Offer
    devices: set[int] = field(default_factory=set)

    @property
    def room(self) -> int:
        return self.offer.devices - len(self.devices)


class HostPool:
    """The offers, and the home of each device. Its methods record events, and `advance` places.

    Attributes:
        offered: The devices in all offers.
        obstacle: Why the homeless devices could not be placed, once their wait has run out.
    """

    def __init__(self, members: Membership, programs: Mapping[int, Load], locate: Locate) -> None:
        self._members, self._programs, self._locate = members, programs, locate
        self._count = len(members.records)
        self._homes: dict[str, _Home] = {}  # by name
        self._with_room: dict[_Home, None] = {}  # an ordered set
        self._origins = [""] * self._count  # the host of each when all were placed
        self._homeless = {"": list(range(self._count))}  # heaps, by origin
        self._placed = self.offered = 0
        self._has_changed = False  # since the last `advance`
        self._last_hindrance = ""  # to spreading
        self._to_start: list[int] = []
        self.next_deadline, self.obstacle = math.inf, ""

    def add(self, offer: Offer, now: float) -> None:
        self._homes[offer.name] = home = _Home(offer)
        self._with_room[home] = None
        self.offered += offer.devices
        self._has_changed = True
        if not self._origins[0]:  # at the start, more hosts are likely to follow this one
            timing = self._members.timing
            self.next_deadline = now + max(timing.gather_seconds, timing.spare_seconds)

    def remove(self, name: str, now: float) -> list[int]:
        """Ends an offer, and returns the devices that it had."""
        if (home := self._homes.pop(name, None)) is None:
            return []
        if home.devices and not self._homeless:
            self.next_deadline = now + self._members.timing.spare_seconds
        for device in (devices := sorted(home.devices)):
            self._evict(device, home)
        self._with_room.pop(home, None)
        self.offered -= home.offer.devices
        self._has_changed = True
        return devices

    def note_exit(self, device: int, now: float) -> None:
        """A worker that offered itself cannot be started again."""
        if (home := self._homes.get(self._members.homes[device])) and not home.offer.is_agent:
            self.remove(home.offer.name, now)

    def postpone(self, seconds: float) -> None:
        self.next_deadline += seconds

    def advance(self, now: float) -> list[int]:
        """Places what can be placed now. Returns the devices whose workers are to be started."""
        is_due, has_changed, self._has_changed = now >= self.next_deadline, self._has_changed, False
        if self._homeless and (is_due or has_changed):
            if self._placed:
                self._fill_free_devices()
            elif is_due or self.offered >= self._count:
                self._place_all()
            if is_due and self._placed and self._homeless:
                self._crowd()
        if not self._homeless:
            self.next_deadline, self.obstacle = math.inf, ""
        elif is_due:
            self.next_deadline = now + _RETRY_SECONDS
        started, self._to_start = self._to_start, []
        return started

    def spread(self, movable: Container[int], hindrance: str = "") -> list[int]:
        """Deals the devices out anew if a host is needlessly crowded, and returns those that move.

        If there is a `hindrance`, it only logs that.
        """
        if self._homeless or all(home.room >= 0 for home in self._homes.values()):
            return []
        hosts = self._usable_hosts()
        wanted = self._changes(hosts, may_move=True)
        agents = (home for home in self._homes.values() if home.offer.is_agent)
        before = {device: home for home in agents for device in home.devices if device in movable}
        if not any(wanted[home.offer.host] < 0 for home in before.values()):
            return []
        is_news, self._last_hindrance = hindrance != self._last_hindrance, hindrance
        if hindrance:
            text = f"the replicas cannot spread out to the new hosts yet, as {hindrance}"
            self._members.log(logging.WARNING if is_news else logging.DEBUG, text)
            return []
        for device, home in before.items():
            self._evict(device, home)
            wanted[home.offer.host] += 1
        dealt = dict(self._deal(wanted))
        moved = [device for device in sorted(dealt) if dealt[device] != before[device].offer.host]
        for device in sorted(before.keys() - moved):
            self._assign(device, before[device])
        for device in moved:
            self._start(device, _roomiest(hosts[dealt[device]]))
        self._log_placement(logging.INFO, "spreading out")
        return moved

    def _place_all(self) -> None:
        hosts = self._usable_hosts()
        places = [h for name in sorted(self._homes) if self._is_usable(h := self._homes[name])]
        places = [home for home in places for _ in range(home.offer.devices)]
        if is_short := len(places) < self._count:
            if not self._fits(hosts, shares := self._changes(hosts, may_move=False)):
                return
            for host, homes in hosts.items():
                extra = shares[host] - sum(home.offer.devices for home in homes)
                agents = [home for home in homes if home.offer.is_agent]
                places += (agents[number % len(agents)] for number in range(extra))
        locations = self._locate([home.offer.host for home in places])
        order = place(locations, self._members.assignment.replicas)
        self._homeless = {}
        for device, number in enumerate(order[: self._count]):
            self._origins[device] = places[number].offer.host
            self._start(device, places[number])
        if is_short:
            self._log_placement(logging.WARNING, f"the hosts offer only {self.offered} device(s)")
        else:
            self._log_placement(logging.INFO, "enough devices have come")

    def _fill_free_devices(self) -> None:
        while self._homeless and (home := next(filter(self._is_usable, self._with_room), None)):
            self._start(self._take_homeless(home.offer.host), home)

    def _crowd(self) -> None:
        hosts = self._usable_hosts()
        if self._fits(hosts, changes := self._changes(hosts, may_move=False)):
            for device, host in self._deal(changes):
                self._start(device, _roomiest(hosts[host]))
            seconds = self._members.timing.spare_seconds
            self._log_placement(logging.WARNING, f"no spare came within {seconds:g} s")

    def _fits(self, hosts: Mapping[str, list[_Home]], changes: Mapping[str, int]) -> bool:
        """Whether the changes place every device. If not, and memory is why, that is noted."""
        room = self._placed + sum(changes.values())
        agents = [home.offer for homes in hosts.values() for home in homes if home.offer.is_agent]
        if room < self._count and agents:
            was_known, each = bool(self.obstacle), max(map(self._worker_bytes, agents))
            self.obstacle = (
                f"the {len(hosts)} host(s) left cannot hold the job: their memory has room for "
                f"{room:,} of its {self._count:,} workers, which need {each:,} bytes each. Add a "
                "host, or use fewer replicas"
            )
            if not was_known:
                self._members.log(logging.WARNING, self.obstacle)
        return room == self._count

    def _usable_hosts(self) -> dict[str, list[_Home]]:
        hosts: dict[str, list[_Home]] = {}
        for home in filter(self._is_usable, self._homes.values()):
            hosts.setdefault(home.offer.host, []).append(home)
        return {host: hosts[host] for host in sorted(hosts, key=natural_order)}

    def _is_usable(self, home: _Home) -> bool:
        """An agent whose CPU is too old for the client's code stands by for the next client."""
        if home.devices or not home.offer.is_agent:
            return True
        needed = {program.target for program in self._programs.values()}
        own = next((target for target in TARGETS if target.name == home.offer.target), None)
        return all(own and own.runs(target) for target in TARGETS if target.name in needed)

    def _worker_bytes(self, offer: Offer) -> int:
        programs = (program.memory_bytes for program in self._programs.values())
        return max(1, offer.worker_bytes + max(programs, default=0))

    def _changes(self, hosts: Mapping[str, list[_Home]], *, may_move: bool) -> dict[str, int]:
        """How many more workers each host is to have."""
        capacities = list(map(self._capacity, hosts.values()))
        shares = apportion(capacities, self._count, may_move=may_move)
        return {host: n - each.workers for host, n, each in zip(hosts, shares, capacities)}

    def _capacity(self, homes: Sequence[_Home]) -> HostCapacity:
        devices = sum(home.offer.devices for home in homes)
        agent = next((home.offer for home in homes if home.offer.is_agent), None)
        limit = agent.memory_bytes // self._worker_bytes(agent) if agent else 0
        return HostCapacity(devices, sum(len(home.devices) for home in homes), max(devices, limit))

    def _deal(self, wanted: dict[str, int]) -> Iterator[tuple[int, str]]:
        """Gives each host so many homeless devices, its original ones first.

        Those are neighbours, whose values a collective can combine before any leaves the host.
        """
        homeless = self._homeless
        for takes_any in False, True:
            for host in wanted:
                while wanted[host] > 0 and (homeless if takes_any else host in homeless):
                    wanted[host] -= 1
                    yield self._take_homeless(host), host

    def _take_homeless(self, host: str) -> int:
        origin = host if host in self._homeless else next(iter(self._homeless))
        device = heapq.heappop(self._homeless[origin])
        if not self._homeless[origin]:
            del self._homeless[origin]
        return device

    def _start(self, device: int, home: _Home) -> None:
        self._assign(device, home)
        self._to_start.append(device)

    def _assign(self, device: int, home: _Home) -> None:
        home.devices.add(device)
        if home.room <= 0:
            self._with_room.pop(home, None)
        self._members.homes[device] = home.offer.name
        self._placed += 1

    def _evict(self, device: int, home: _Home) -> None:
        home.devices.remove(device)
        if home.room > 0:
            self._with_room[home] = None
        self._members.homes[device] = ""
        self._placed -= 1
        heapq.heappush(self._homeless.setdefault(self._origins[device], []), device)

    def _log_placement(self, level: int, reason: str) -> None:
        hosts = (self._homes[name].offer.host for name in self._members.homes)
        what = "replicas" if self._count == self._members.assignment.replicas else "devices"
        self._members.log(level, f"{reason}: placing {what} {describe_placement(hosts)}")


def _roomiest(homes: Iterable[_Home]) -> _Home:
    able = (home for home in homes if home.offer.is_agent or home.room > 0)
    return max(able, key=lambda home: home.room)
