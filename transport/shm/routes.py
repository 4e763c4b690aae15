"""Which queue each of a device's feeds and channels uses."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from compiler.runtime.abi import Entry
from compiler.runtime.program import Program, Site
from transport.native import waits
from transport.native.library import native
from transport.native.records import Route, function_address
from transport.shm.device_memory import DeviceMemory
from transport.shm.queues import Queue
from transport.status import Code

_Fetch = ctypes.CFUNCTYPE(ctypes.c_int32)


@dataclass
class _Way:
    record: Route = field(default_factory=Route)
    memory: DeviceMemory | None = None
    queue: Queue | None = None
    fetch: Callable[[], Code] | None = None

    def __post_init__(self) -> None:
        # One trampoline for life, as a run may be inside it when the route is set again.
        self.trampoline = _Fetch(lambda: self.fetch() if self.fetch else Code.OK)

    def lead_to(self, memory: DeviceMemory | None, queue: Queue | None) -> None:
        self.memory, self.queue = memory, queue
        address = 0 if queue is None else queue.address
        native(waits.advance)(ctypes.addressof(self.record.ring), address)


class Routes:
    """All the programs on a device share its routes."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._ways: dict[tuple[Entry, int], _Way] = {}

    def _way(self, entry: Entry, channel: int) -> _Way:
        if (entry, channel) not in self._ways:
            self._ways[entry, channel] = _Way()
        return self._ways[entry, channel]

    def address_for(self, site: Site) -> int:
        """Of a site's `Route`. Only a value from another device lies elsewhere than on this one."""
        way, memory = self._way(site.entry, site.channel), self._memory
        if site.entry in (Entry.INFEED, Entry.OUTFEED):
            way.lead_to(memory, memory.infeed if site.entry is Entry.INFEED else memory.outfeed)
        elif site.entry is Entry.SEND or site.with_host:
            way.lead_to(memory, memory.channel(site.channel))
        return ctypes.addressof(way.record)

    def receive_from(self, channel: int, sender: DeviceMemory | None) -> None:
        way = self._way(Entry.RECEIVE, channel)
        way.fetch, way.record.fetch = None, 0
        way.lead_to(sender, None if sender is None else sender.channel(channel))

    def fetch_from_afar(self, channel: int, fetch: Callable[[], Code]) -> None:
        """`fetch` fills this device's own queue for the channel."""
        way = self._way(Entry.RECEIVE, channel)
        way.fetch, way.record.fetch = fetch, function_address(way.trampoline)
        way.lead_to(self._memory, self._memory.channel(channel))

    def prune(self, programs: Iterable[Program]) -> None:
        """Forgets the channels that have been dropped, unless these programs still name them."""
        named = {(site.entry, site.channel) for program in programs for site in program.sites}
        for (entry, channel), way in list(self._ways.items()):
            is_live = way.memory is not None and way.memory.has_channel(channel)
            if not is_live and (entry, channel) not in named:
                self._ways.pop((entry, channel)).lead_to(None, None)
