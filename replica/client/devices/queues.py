"""Which queues a program uses, where their values may lie, and how many they hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from compiler.hlo.shape import Shape
from compiler.runtime.abi import Entry
from compiler.runtime.program import Program
from replica.client.session import Results, Session
from replica.protocol import messages
from replica.protocol.messages import QueueCount, QueueName

_FEEDS = {Entry.INFEED: "infeed", Entry.OUTFEED: "outfeed"}
_NO_WORKER = QueueCount(0, 0)


class QueueId(NamedTuple):
    """The queues of one name on all replicas of a device handle."""

    handle: int
    name: QueueName

    def __str__(self) -> str:
        name = f"channel {self.name}" if isinstance(self.name, int) else f"the {self.name}"
        return f"{name} of device handle {self.handle}"


Counts: TypeAlias = dict[QueueId, list[QueueCount]]  # by replica


@dataclass(frozen=True)
class QueueUse:
    """That a program reads, or writes, one queue, and the shapes of the values."""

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
        """The queues that may hold the values which a run on this handle reads or writes."""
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


class WorkerQueues:
    """Counts and empties queues on all replicas of several device handles at once.

    It asks through the coordinator, and so never waits for a lost worker to be replaced.
    """

    def __init__(self, session: Session, replicas: int) -> None:
        self._session, self._replicas = session, replicas

    def count(self, queues: set[QueueId]) -> Counts:
        counts = Future[Counts]()
        self.count_async(queues, counts.set_result)
        self._session.link.wait(counts, None)
        return counts.result()

    def count_async(self, queues: set[QueueId], then: Callable[[Counts], None]) -> None:
        """Calls `then` once every worker has answered or is gone."""
        asked = self._ask(queues, messages.CountQueues)

        def conclude() -> None:
            counts: Counts = defaultdict(list)
            for group, answer in asked:
                found = [_NO_WORKER] * len(group) if answer.exception() else answer.result()
                for queue, count in zip(group, found, strict=True):
                    counts[queue].append(count)
            then(dict(counts))

        _when_all([answer for _, answer in asked], conclude)

    def empty(self, queues: Iterable[QueueId]) -> None:
        for _, answer in self._ask(queues, messages.EmptyQueues):
            self._session.link.wait(answer, None)  # a device with no worker holds nothing

    def _ask(
        self, queues: Iterable[QueueId], operation: Callable[..., messages.Message]
    ) -> list[tuple[list[QueueId], Future[Results]]]:
        """Sends one operation to each device that has some of the queues, in order of replica."""
        by_handle, asked = defaultdict[int, list[QueueId]](list), []
        for queue in queues:
            by_handle[queue.handle].append(queue)
        for handle, group in by_handle.items():
            message = operation(tuple(queue.name for queue in group))
            for replica in range(self._replicas):
                request, answer = self._session.new_request()
                device = handle * self._replicas + replica
                self._session.link.send(messages.DeviceRequest(request, device, message))
                asked.append((group, answer))
        return asked


def _when_all(futures: Sequence[Future[Results]], then: Callable[[], None]) -> None:
    remaining = iter(range(len(futures), -1, -1))  # each `next` is atomic

    def count_down(_: object) -> None:
        if next(remaining) == 0:
            then()

    for future in futures:
        future.add_done_callback(count_down)
    count_down(None)
