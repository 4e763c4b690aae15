"""Gives devices to workers that somebody else has started."""

from __future__ import annotations

import time
from collections.abc import Mapping

from placer.placement import Location, place
from placer.topology import Topology
from replica.coordinator.driver import Launcher
from replica.protocol.messages import Hello

_FRESH_SECONDS = 3.0  # a worker without a device says Hello every second


class Admission(Launcher):
    """The `Launcher` for workers that are started by hand or by MPI, and so join on their own.

    The first workers are placed together, once enough have come. Later ones fill vacancies, and any
    more stand by. Without a topology, all hosts count as one rack.
    """

    def __init__(self, replicas: int, devices: int, topology: Topology | None = None) -> None:
        self.replicas, self.devices, self._topology = replicas, devices, topology
        if topology:
            topology.check_room("workers", devices)
        self._waiting: dict[str, tuple[str, float]] = {}  # by name: its host, and when it spoke
        self._hosts: dict[int, str] = {}  # by device, of its present or last worker
        self._taken: set[int] = set()

    @property
    def waiting(self) -> set[str]:
        """The names of the live workers that have no device."""
        since = time.monotonic() - _FRESH_SECONDS
        self._waiting = {name: w for name, w in self._waiting.items() if w[1] >= since}
        return set(self._waiting)

    @property
    def is_on_one_host(self) -> bool:
        return len(set(self._hosts.values())) == 1

    @property
    def unlisted_hosts(self) -> list[str]:
        """The hosts that have a device but are not in the topology, if that names any."""
        listed = self._topology.host_names if self._topology else ()
        return sorted(set(self._hosts.values()).difference(listed)) if listed else []

    def shortage(self) -> str:
        """Such as "has 1 of its 2 workers"; empty if every device has its worker."""
        if len(self._taken) == self.devices:
            return ""
        present = min(len(self._taken) + len(self.waiting), self.devices)
        return f"has {present} of its {self.devices} workers"

    def admit(self, hello: Hello) -> Mapping[str, int]:
        self._waiting[hello.name] = (hello.worker.host, time.monotonic())
        admitted = self._vacancy_for(hello) if self._taken else self._place_first_workers()
        for name, device in admitted.items():
            self._hosts[device] = self._waiting.pop(name)[0]
            self._taken.add(device)
        return admitted

    def _place_first_workers(self) -> dict[str, int]:
        if len(self._waiting) < self.devices or len(names := sorted(self.waiting)) < self.devices:
            return {}
        order = place(self._locate([self._waiting[name][0] for name in names]), self.replicas)
        return {names[worker]: device for device, worker in enumerate(order[: self.devices])}

    def _locate(self, hosts: list[str]) -> list[Location]:
        return self._topology.locate(hosts) if self._topology else list(map(Location, hosts))

    def _vacancy_for(self, hello: Hello) -> dict[str, int]:
        """Prefers a device that the same host held before, so that neighbours stay together."""
        vacant = [device for device in range(self.devices) if device not in self._taken]
        held_before = [device for device in vacant if self._hosts[device] == hello.worker.host]
        return {hello.name: (held_before or vacant)[0]} if vacant else {}

    def spawn(self, device: int) -> None:
        """Offers the device to whichever worker comes."""
        self._taken.discard(device)

    def kill(self, device: int) -> None:
        self._taken.discard(device)

    def start(self, address: str) -> None:
        pass

    def close(self) -> None:
        pass
