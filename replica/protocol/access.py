"""One device's heap and queues, reached through shared memory or through messages."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from compiler.errors import DeadlineExceededError, FailedPreconditionError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from replica.protocol import messages
from replica.protocol.messages import Access, Message, QueueCount, QueueName, Values
from replica.protocol.packing import arrays_of
from transport.shm.device_memory import DeviceMemory
from transport.shm.queues import Queue

if TYPE_CHECKING:
    from replica.client.devices.link import Results, Session

Check: TypeAlias = Callable[[], None]  # called now and then during a wait; raises to end it

_PIECE_BYTES = 16 << 20  # heartbeats share the socket, and must not wait long behind data
_PIECES_IN_FLIGHT = 4
_CHECK_SECONDS = 0.05


class DeviceAccess(Protocol):
    def read(self, offset: int, size: int) -> Array:
        """Bytes of the heap. They may be a view of it."""

    def writing(self, offset: int, size: int) -> contextlib.AbstractContextManager[Array]:
        """Bytes to fill, which are in the heap once the block ends."""

    def release(self, offset: int, size: int) -> None: ...

    def enqueue(self, queue: QueueName, values: Values, timeout: float | None, check: Check) -> int:
        """How many of the values went in before the timeout."""

    def dequeue(
        self,
        queue: QueueName,
        shape: Shape | None,
        at_least: int,
        limit: int,
        timeout: float | None,
        check: Check,
    ) -> Values | None:
        """Waits for `at_least` values, or the timeout. More than one need a `shape`."""

    def close_infeed(self) -> None: ...


class SharedAccess:
    def __init__(self, memory: DeviceMemory) -> None:
        self.memory = memory

    def read(self, offset: int, size: int) -> Array:
        return self.memory.bytes(offset, size)

    def writing(self, offset: int, size: int) -> contextlib.AbstractContextManager[Array]:
        return contextlib.nullcontext(self.read(offset, size))

    def release(self, offset: int, size: int) -> None:
        self.memory.release(offset, size)

    def enqueue(self, queue: QueueName, values: Values, timeout: float | None, check: Check) -> int:
        if values.files:
            from replica.data.shards import read_rows  # most workers never need it

            values = read_rows(values)
        if values.count != 1:
            return self._queue(queue).put_many(values.shape, values.leaves, timeout, check)
        try:
            leaves = [leaf[0, ...] for leaf in values.leaves]
            self._queue(queue).put(values.shape, leaves, timeout, check)
        except DeadlineExceededError:
            return 0
        return 1

    def dequeue(
        self,
        queue: QueueName,
        shape: Shape | None,
        at_least: int,
        limit: int,
        timeout: float | None,
        check: Check,
    ) -> Values | None:
        if shape is not None and limit > 1 and any(shape.leaves()):
            return self._dequeue_many(self._queue(queue), shape, at_least, limit, timeout, check)
        try:
            found, leaves = self._queue(queue).get(shape, timeout if at_least else 0, check)
        except DeadlineExceededError:
            return None
        return Values(found, 1, tuple(leaf[np.newaxis] for leaf in leaves))

    @staticmethod
    def _dequeue_many(
        queue: Queue, shape: Shape, at_least: int, limit: int, timeout: float | None, check: Check
    ) -> Values:
        count = max(at_least, min(limit, len(queue)))
        leaves = queue.get_many(shape, count, timeout, check)
        return Values(shape, len(leaves[0]), tuple(leaves))

    def close_infeed(self) -> None:
        self.memory.infeed.close()

    def count(self, name: QueueName) -> QueueCount:
        if not self._exists(name):
            return QueueCount(0, 0)
        queue, front = self._queue(name), None
        with contextlib.suppress(FailedPreconditionError):  # it was taken during the look
            front = queue.peek()
        return QueueCount(len(queue), queue.taken, front and front.without_layout())

    def empty(self, name: QueueName) -> None:
        if self._exists(name):
            self._queue(name).reset()

    def _exists(self, name: QueueName) -> bool:
        return isinstance(name, str) or self.memory.has_channel(name)

    def _queue(self, name: QueueName) -> Queue:
        if isinstance(name, int):
            return self.memory.channel(name)
        return self.memory.infeed if name == "infeed" else self.memory.outfeed


class MessageAccess:
    """Has the worker do each operation on its own `SharedAccess`."""

    def __init__(self, session: Session, device: int) -> None:
        self._session, self._device = session, device

    def read(self, offset: int, size: int) -> Array:
        block = np.empty(size, np.uint8)
        reads = (messages.Read(offset + at, min(_PIECE_BYTES, size - at)) for at in _pieces(size))
        for [piece] in self._pipelined(reads):
            data = np.frombuffer(piece.data, np.uint8)
            block[piece.offset - offset :][: len(data)] = data
        return block

    @contextlib.contextmanager
    def writing(self, offset: int, size: int) -> Iterator[Array]:
        block = np.zeros(size, np.uint8)  # the gaps between leaves must not leak other data
        yield block
        writes = (messages.Write(offset + at, block[at:][:_PIECE_BYTES]) for at in _pieces(size))
        for _ in self._pipelined(writes):
            pass

    def release(self, offset: int, size: int) -> None:
        self._session.ask(Access, self._device, messages.Release(offset, size))

    def enqueue(self, queue: QueueName, values: Values, timeout: float | None, check: Check) -> int:
        token = next(self._session.numbers)
        [taken] = self._await(token, messages.Enqueue(token, queue, values, timeout), check)
        count: int = taken.count
        return count

    def dequeue(
        self,
        queue: QueueName,
        shape: Shape | None,
        at_least: int,
        limit: int,
        timeout: float | None,
        check: Check,
    ) -> Values | None:
        token = next(self._session.numbers)
        operation = messages.Dequeue(token, queue, shape, at_least, limit, timeout)
        for values in self._await(token, operation, check):
            leaves = arrays_of(values.leaves, list(values.shape.leaves()), values.count)
            return Values(values.shape, values.count, tuple(leaf.copy() for leaf in leaves))
        return None

    def close_infeed(self) -> None:
        self._session.call(Access, self._device, messages.CloseInfeed())

    def _pipelined(self, operations: Iterator[Message]) -> Iterator[Results]:
        answers = []
        for operation in operations:
            answers.append(self._session.ask(Access, self._device, operation))
            if len(answers) == _PIECES_IN_FLIGHT:
                yield self._session.result(answers.pop(0))
        yield from map(self._session.result, answers)

    def _await(self, token: int, operation: Message, check: Check) -> Results:
        answer = self._session.ask(Access, self._device, operation)
        try:
            while not answer.done():
                self._session.link.wait(answer, _CHECK_SECONDS)
                if not answer.done():
                    check()
        except BaseException as error:
            if self._session.failure:
                raise
            self._session.ask(Access, self._device, messages.Interrupt(token))
            # The operation may have won the race, and then its value must not be dropped.
            self._session.link.wait(answer, None if isinstance(error, Exception) else 0)
            if not isinstance(error, Exception) or answer.exception():
                raise
        return answer.result()


def _pieces(size: int) -> Sequence[int]:
    return range(0, size, _PIECE_BYTES)
