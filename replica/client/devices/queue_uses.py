"""Which queues a program uses, and on which device handles their values may lie."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from compiler.hlo.shape import Shape
from compiler.runtime.abi import Entry
from compiler.runtime.program import Program
from replica.protocol.messages import QueueName

_FEEDS = {Entry.INFEED: "infeed", Entry.OUTFEED: "outfeed"}


class QueueId(NamedTuple):
    """The queues of one name on all replicas of a device handle."""

    handle: int
    name: QueueName

    def __str__(self) -> str:
        name = f"channel {self.name}" if isinstance(self.name, int) else f"the {self.name}"
        return f"{name} of device handle {self.handle}"


@dataclass(frozen=True)
class QueueUse:
    """A program's reading, or writing, of one queue."""

    name: QueueName
    reads: bool
    with_host: bool
    shapes: frozenset[Shape]  # without layouts


def queue_uses(program: Program) -> tuple[QueueUse, ...]:
    shapes = defaultdict[tuple[QueueName, bool, bool], set[Shape]](set)
    for site in program.sites:
        if site.shape is not None and site.entry in (*_FEEDS, Entry.SEND, Entry.RECEIVE):
            name = _FEEDS.get(site.entry, site.channel)
            reads = site.entry in (Entry.INFEED, Entry.RECEIVE)
            with_host = site.with_host or site.entry in _FEEDS
            shapes[name, reads, with_host].add(site.shape.without_layout())
    return tuple(QueueUse(*key, frozenset(found)) for key, found in shapes.items())


class ChannelEnds:
    """The device handles that have held each end of each channel between devices.

    Values wait on their sender's handle, but for those that a receiver on another host has fetched
    ahead. Either way they count as the sender's.
    """

    def __init__(self) -> None:
        self._holders = defaultdict[tuple[QueueName, bool], set[int]](set)  # by name and `reads`

    def add(self, handle: int, use: QueueUse) -> None:
        if not use.with_host:
            self._holders[use.name, use.reads].add(handle)

    def discard(self, handle: int, use: QueueUse) -> None:
        self._holders[use.name, use.reads].discard(handle)

    def queues(self, handle: int, uses: Iterable[QueueUse]) -> set[QueueId]:
        """Those that may hold the values which a run on this handle reads or writes."""
        return {
            QueueId(holder, use.name)
            for use in uses
            for holder in (handle, *self._others(handle, use, not use.reads))
        }

    def predecessors(self, handle: int, use: QueueUse) -> set[int]:
        """The handles whose values would never be read, were this one to take over its end."""
        earlier = self._others(handle, use, use.reads)
        if use.reads:  # what a sender holds is still within reach
            return earlier - self._others(handle, use, False)
        return earlier

    def fetchers(self, use: QueueUse) -> set[int]:
        """The handles that may have fetched a channel's values ahead."""
        return set(self._holders.get((use.name, True), ()))

    def fetched_ahead(self) -> Iterable[tuple[QueueId, set[int]]]:
        """Each queue of a receiver that holds nothing of its own, and its senders' handles."""
        for (name, reads), receivers in list(self._holders.items()):
            if reads and (senders := self._holders.get((name, False))):
                yield from ((QueueId(handle, name), set(senders)) for handle in receivers - senders)

    def _others(self, handle: int, use: QueueUse, reads: bool) -> set[int]:
        return set() if use.with_host else self._holders.get((use.name, reads), set()) - {handle}
