"""Shares a device handle between a streaming run and the user's code that it calls."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sized


class Lease:
    """The right to drive a device handle's infeed and outfeed.

    A streaming run's loop occupies the device while it waits for input, so a run that the user's
    source or callback starts, from whichever thread, would wait behind it for ever. The tenant
    therefore lends the lease while it is in the user's code, and whoever needs the device then
    evicts it, by calling its function that ends the loop.
    """

    def __init__(self, claims: Sized) -> None:
        self._claims = claims  # of the runs under way or waiting, among them the tenant's own
        self._lock = threading.Lock()
        self._holder: int | None = None  # the thread that has the lock as tenant
        self._lender: int | None = None
        self._vacate: Callable[[], None] | None = None  # ends the latest tenant's loop

    @contextlib.contextmanager
    def held(self, vacate: Callable[[], None]) -> Iterator[None]:
        try:
            self._acquire(vacate)
            yield
        finally:
            if self._holder == threading.get_ident():  # not so after Ctrl-C in `_acquire`
                self._vacate = None
                self._release()

    @contextlib.contextmanager
    def lent(self, vacate: Callable[[], None]) -> Iterator[None]:
        self._lender = threading.get_ident()
        self._release()
        try:
            # A claim is added before its `evict`. So if that found the lock taken, it is seen here.
            if len(self._claims) > 1:
                self.evict()
            yield
        finally:
            self._acquire(vacate)

    @property
    def is_lent_by_this_thread(self) -> bool:
        return self._lender == threading.get_ident()

    def evict(self) -> None:
        """Ends the loop of a tenant that has lent the lease."""
        if self._vacate and self._lock.acquire(blocking=False):
            try:
                self._end_loop()
            finally:
                self._lock.release()

    def _acquire(self, vacate: Callable[[], None]) -> None:
        self._lock.acquire()
        self._holder, self._lender = threading.get_ident(), None
        if self._vacate != vacate:
            self._end_loop()
        self._vacate = vacate

    def _release(self) -> None:
        self._holder = None
        self._lock.release()

    def _end_loop(self) -> None:
        if vacate := self._vacate:
            vacate()
            self._vacate = None
