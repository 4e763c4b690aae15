"""Counts and empties queues on all replicas of several device handles at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TypeAlias

from replica.client.devices.queue_uses import QueueId
from replica.client.session import Results, Session
from replica.protocol import messages
from replica.protocol.messages import QueueCount

Counts: TypeAlias = dict[QueueId, list[QueueCount]]  # by replica

_NO_WORKER = QueueCount(0, 0)


class WorkerQueues:
    """It asks through the coordinator, and so never waits for a lost worker to be replaced."""

    def __init__(self, session: Session, replicas: int) -> None:
        self._session, self._replicas = session, replicas

    def counted(self, queues: set[QueueId]) -> Counts:
        counts = Future[Counts]()
        self.count(queues, counts.set_result)
        self._session.link.wait(counts, None)
        return counts.result()

    def count(self, queues: set[QueueId], then: Callable[[Counts], None]) -> None:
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
                request, answer = self._session.expect()
                device = handle * self._replicas + replica
                self._session.link.send(messages.DeviceRequest(request, device, message))
                asked.append((group, answer))
        return asked


def describe_held(by_replica: Sequence[QueueCount]) -> str:
    """Empty if no replica holds anything."""
    held = [f"{count.held} on replica {r}" for r, count in enumerate(by_replica) if count.held]
    return f"values ({', '.join(held[:4])}{', ...' * (len(held) > 4)})" if held else ""


def _when_all(futures: Sequence[Future[Results]], then: Callable[[], None]) -> None:
    remaining = iter(range(len(futures), -1, -1))  # each `next` is atomic

    def count_down(_: object) -> None:
        if next(remaining) == 0:
            then()

    for future in futures:
        future.add_done_callback(count_down)
    count_down(None)
