"""Keeps what was read ahead from an iterator and never used, for whoever reads it next."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Unread:
    """What comes before the rest of an iterator: batches, and then perhaps its exception."""

    batches: deque[Any] = field(default_factory=deque)
    error: Exception | None = None
    batch_size: int | None = None  # the one that they were read with

    def followed_by(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while self.batches:
            yield self.batches.popleft()
        if error := self.error:
            self.error = None
            raise error
        for batch in iterator:  # noqa: UP028 (`yield from` would close the user's generator)
            yield batch


# By the iterator's id, not by the Dataset, since `Dataset(iterator)` is often written in the call.
_unread: dict[int, Unread] = {}
_owned: dict[int, Iterator[Any]] = {}  # built-in iterators, which take no weak reference
_lock = threading.Lock()


def unread_of(iterator: Iterator[Any]) -> Unread:
    """The same record for as long as the iterator lives."""
    with _lock:
        _forget_unreachable()
        if (key := id(iterator)) not in _unread:
            _unread[key] = Unread()
            try:
                weakref.finalize(iterator, _unread.pop, key)
            except TypeError:
                _owned[key] = iterator
        return _unread[key]


def _forget_unreachable() -> None:
    unshared = {0: object()}
    for key in list(_owned):
        if sys.getrefcount(_owned[key]) == sys.getrefcount(unshared[0]):
            del _owned[key], _unread[key]
