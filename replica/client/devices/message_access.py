"""Access to a device's heap and queues by messages, for a client that cannot map its memory."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeAlias

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.loader import aligned_bytes
from replica.client.session import Results, Session
from replica.device_access import Check, Pairs, Placed, in_batches, view_like
from replica.protocol import messages
from replica.protocol.messages import Dequeue, DeviceRequest, Enqueue, HeapRange, Message, Values
from replica.protocol.packing import arrays_of

Parts: TypeAlias = Iterable[tuple[int, Sequence[Placed]]]  # of a transfer, by device or replica

_PIECE_BYTES = 8 << 20  # heartbeats share the socket, and must not wait long behind data
_BYTES_IN_FLIGHT, _PIECES_IN_FLIGHT = 32 << 20, 256
_CHECK_SECONDS = 0.05


class MessageAccess:
    """A `DeviceAccess` that sends each operation to the device's worker."""

    def __init__(self, session: Session, device: int) -> None:
        self._session, self._device = session, device

    def read(self, offset: int, size: int) -> Array:
        copy = aligned_bytes(size)
        for part, stored in self.scan([(offset, copy)]):
            part[...] = stored
        return copy

    @contextlib.contextmanager
    def writing(self, offset: int, size: int) -> Iterator[Array]:
        yield (target := np.zeros(size, np.uint8))
        self.store([(offset, target)])

    def scan(self, arrays: Sequence[Placed]) -> Pairs:
        return scan_each(self._session, [(self._device, arrays)])

    def store(self, arrays: Sequence[Placed]) -> None:
        store_each(self._session, [(self._device, arrays)])

    def release(self, offset: int, size: int) -> None:
        self._session.ask(DeviceRequest, self._device, messages.Release(offset, size))

    def enqueue(self, call: Enqueue, check: Check) -> int:
        [taken] = self._await(call, check)
        count: int = taken.count
        return count

    def dequeue(self, call: Dequeue, check: Check) -> Values | None:
        for values in self._await(call, check):
            leaves = arrays_of(values.leaves, list(values.shape.leaves()), values.count)
            return Values(values.shape, values.count, tuple(leaf.copy() for leaf in leaves))
        return None

    def close_infeed(self) -> None:
        self._session.call(DeviceRequest, self._device, messages.CloseInfeed())

    def _await(self, call: Enqueue | Dequeue, check: Check) -> Results:
        answer = self._session.ask(DeviceRequest, self._device, call)
        try:
            while not answer.done():
                self._session.link.wait(answer, _CHECK_SECONDS)
                if not answer.done():
                    check()
        except BaseException as error:
            if self._session.failure:
                raise
            self._session.ask(DeviceRequest, self._device, messages.Interrupt(call.token))
            # The call may have won the race, and then its value must not be dropped.
            self._session.link.wait(answer, None if isinstance(error, Exception) else 0)
            if not isinstance(error, Exception) or answer.exception():
                raise
        return answer.result()


def scan_each(session: Session, parts: Parts) -> Pairs:
    """As `DeviceAccess.scan`, for each of several devices."""
    for batch, [answer] in _pipelined(session, parts, lambda batch: messages.Read(_ranges(batch))):
        yield from _beside(batch, np.frombuffer(answer.data, np.uint8))


def store_each(session: Session, parts: Parts) -> None:
    """As `DeviceAccess.store`, for each of several devices."""
    for _ in _pipelined(session, parts, _write):
        pass


def _pipelined(
    session: Session, parts: Parts, operation_on: Callable[[list[Placed]], Message]
) -> Iterator[tuple[list[Placed], Results]]:
    """Gives each piece with its answer. Many are under way, so no device costs a round trip."""
    asked, room = deque[tuple[list[Placed], Future[Results]]](), _BYTES_IN_FLIGHT
    for device, arrays in parts:
        for batch in in_batches(arrays, _PIECE_BYTES):
            asked.append((batch, session.ask(DeviceRequest, device, operation_on(batch))))
            room -= _total_bytes(batch)
            while room <= 0 or len(asked) == _PIECES_IN_FLIGHT:
                oldest, answer = asked.popleft()
                room += _total_bytes(oldest)
                yield oldest, session.result(answer)
    yield from ((batch, session.result(answer)) for batch, answer in asked)


def _total_bytes(batch: list[Placed]) -> int:
    return sum(array.nbytes for _, array in batch)


def _ranges(batch: list[Placed]) -> tuple[HeapRange, ...]:
    return tuple((offset, array.nbytes) for offset, array in batch)


def _beside(batch: list[Placed], data: Array) -> Pairs:
    """Each array with its part of a message's bytes."""
    starts = itertools.accumulate((array.nbytes for _, array in batch), initial=0)
    return ((array, view_like(array, data, start)) for (_, array), start in zip(batch, starts))


def _write(batch: list[Placed]) -> Message:
    data = np.empty(_total_bytes(batch), np.uint8)
    for array, target in _beside(batch, data):
        target[...] = array
    return messages.Write(_ranges(batch), data)
