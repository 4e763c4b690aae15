"""Maps each of a device's feeds and channels to its queue."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from compiler.runtime.abi import Entry
from compiler.runtime.program import Program, Site
from transport.native import waits
from transport.native.library import native
from transport.native.records import RouteRecord, function_address
from transport.shm.device_memory import DeviceMemory
from transport.shm.queues import Queue
from transport.status import Code

_Fetch = ctypes.CFUNCTYPE(ctypes.c_int32)


@dataclass
class _Route:
    """A `RouteRecord`, and the objects that keep its addresses valid."""

    record: RouteRecord = field(default_factory=RouteRecord)
    memory: DeviceMemory | None = None
    queue: Queue | None = None
    fetch: Callable[[], Code] | None = None

    def __post_init__(self) -> None:
        # The trampoline is never replaced, as a run may be inside it when the route is set again.
        self.trampoline = _Fetch(lambda: self.fetch() if self.fetch else Code.OK)

    def point_at(self, memory: DeviceMemory | None, queue: Queue | None) -> None:
        self.memory, self.queue = memory, queue
        address = 0 if queue is None else queue.address
        native(waits.advance)(ctypes.addressof(self.record.ring), address)


class Routes:
    """The routes of one device, which all its programs share."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._routes: dict[tuple[Entry, int], _Route] = {}

    def _route(self, entry: Entry, channel: int) -> _Route:
        if (entry, channel) not in self._routes:
            self._routes[entry, channel] = _Route()
        return self._routes[entry, channel]

    def address_for(self, site: Site) -> int:
        """Returns a site's `RouteRecord`. Only a receive from a device uses another's queue."""
        route, memory = self._route(site.entry, site.channel), self._memory
        if site.entry in (Entry.INFEED, Entry.OUTFEED):
            route.point_at(memory, memory.infeed if site.entry is Entry.INFEED else memory.outfeed)
        elif site.entry is Entry.SEND or site.with_host:
            route.point_at(memory, memory.channel(site.channel))
        return ctypes.addressof(route.record)

    def receive_from(self, channel: int, sender: DeviceMemory | None) -> None:
        """Reads a channel from the queue of a sender on this host, or waits if that is None."""
        route = self._route(Entry.RECEIVE, channel)
        route.fetch, route.record.fetch = None, 0
        route.point_at(sender, None if sender is None else sender.channel(channel))

    def receive_by_fetching(self, channel: int, fetch: Callable[[], Code]) -> None:
        """Reads a channel from this device's own queue, which `fetch` fills from another host."""
        route = self._route(Entry.RECEIVE, channel)
        route.fetch, route.record.fetch = fetch, function_address(route.trampoline)
        route.point_at(self._memory, self._memory.channel(channel))

    def prune(self, programs: Iterable[Program]) -> None:
        """Forgets the channels that have been dropped, unless these programs still name them."""
        named = {(site.entry, site.channel) for program in programs for site in program.sites}
        for (entry, channel), route in list(self._routes.items()):
            is_live = route.memory is not None and route.memory.has_channel(channel)
            if not is_live and (entry, channel) not in named:
                self._routes.pop((entry, channel)).point_at(None, None)
