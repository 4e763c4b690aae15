"""The data that a worker reads for itself, so that only positions in it pass through the client."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Protocol

from compiler.errors import FailedPreconditionError, NotFoundError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from replica import machine
from replica.protocol.messages import Feed, OpenSource, Values
from replica.protocol.packing import with_arrays
from transport.threads import service_thread


class _Reader(Protocol):
    def read(self, positions: Array) -> tuple[Array, ...]:
        """The infeed's leaves for the first one or more of these steps."""

    def close(self) -> None: ...


class _Shards:
    """Reads shards, in which a batch's position is the number of its step."""

    def __init__(self, source: OpenSource) -> None:
        from replica.data.shards.reader import ShardReader  # most workers never need it

        self._reader = ShardReader(bytes(source.shards), source.replica, source.replicas)

    def read(self, positions: Array) -> tuple[Array, ...]:
        try:
            return self._reader.read(int(positions[0]), len(positions))
        except (NotFoundError, FailedPreconditionError) as error:  # as the files are on this host
            raise type(error)(f"on {machine.host_name()}, {error}") from None

    def close(self) -> None:
        self._reader.close()


def _open(source: OpenSource) -> _Reader:
    if not source.files:
        return _Shards(source)
    from replica.data.files import FileRows  # likewise

    return FileRows(source.files)


class _Source:
    """One run's data. It is opened by its first read, as that may take long, or fail."""

    def __init__(self, description: OpenSource) -> None:
        self._description = description
        self._reader: _Reader | None = None
        self._is_closed = False
        self._lock = threading.Lock()  # a read goes on after its call has been interrupted

    def batches(self, positions: Array) -> Iterator[Values]:
        while len(positions):
            with self._lock:
                if self._is_closed:
                    raise FailedPreconditionError("the run has closed its data")
                self._reader = self._reader or _open(self._description)
                leaves = self._reader.read(positions)
            shape = Shape.tuple_of(*(Shape(leaf.dtype, leaf.shape[1:]) for leaf in leaves))
            yield Values(shape, len(leaves[0]), leaves)
            positions = positions[len(leaves[0]) :]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._reader:
                self._reader.close()


class Sources:
    """The sources that runs have open on one worker. No method waits for a read."""

    def __init__(self) -> None:
        self._open: dict[int, _Source] = {}

    def open(self, description: OpenSource) -> None:
        self.close(description.key)
        self._open[description.key] = _Source(description)

    def close(self, key: int) -> None:
        if source := self._open.pop(key, None):
            service_thread("replica-source", source.close).start()

    def close_all(self) -> None:
        for key in list(self._open):
            self.close(key)

    def batches(self, feed: Feed) -> Iterable[Values]:
        """Those that follow its header. Any rows are read as they are iterated over."""
        if feed.batches is None:
            return ()
        values = with_arrays(feed.batches)
        return [values] if feed.source is None else self._open[feed.source].batches(*values.leaves)
