"""Who may use a device handle: the gate between the two ways to launch, and the queues' lease."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sized


class LaunchGate:
    """Keeps direct launches apart from everything else that uses a device handle.

    A direct launch, which the client posts through shared memory, holds `lock` until it has ended
    or has been promoted to the coordinator. It goes ahead only if, with the lock held, it finds no
    claim. Everything else first adds a claim and then takes the lock once. So either the launch
    sees the claim, or the claimant waits for the launch.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.claims: set[object] = set()  # a request's claim lasts until it is answered
        self.lease = Lease(self.claims)

    @property
    def is_idle(self) -> bool:
        return not (self.claims or self.lock.locked())

    def claim(self, request: int, *, cancels_runs: bool = False) -> None:
        """Keeps direct launches out until `release`, and waits for one that is under way.

        It preempts a streaming run, unless it comes from another thread and will cancel that run.
        """
        self.claims.add(request)
        if not cancels_runs or self.lease.is_lent_by_this_thread:
            self.lease.preempt()
        with self.lock:
            pass

    def claim_with_lock_held(self, request: int) -> None:
        """Turns the calling thread's direct launch into a claim."""
        self.claims.add(request)

    def release(self, request: int) -> None:
        self.claims.discard(request)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Excludes direct launches from a block, which must not wait for the coordinator."""
        claim = object()  # without it, a loop of launches could keep the lock for ever
        try:
            self.claims.add(claim)
            with self.lock:
                yield
        finally:
            self.claims.discard(claim)


class Lease:
    """The right of one streaming run, such as `run_steps`, to a device handle's infeed and outfeed.

    The run's loop occupies the device while it waits for input. A run that the user's data source
    or callback starts, from whichever thread, would wait behind it for ever. So the holder lends
    the lease while it is in the user's code, and whoever needs the device then preempts it, by
    calling the holder's `end_loop`.
    """

    def __init__(self, claims: Sized) -> None:
        self._claims = claims  # of the gate; one of them is the holder's own run
        self._lock = threading.Lock()
        self._holder: int | None = None  # the thread that holds the lease and has not lent it
        self._lender: int | None = None
        self._end_loop: Callable[[], None] | None = None  # of the latest holder

    @contextlib.contextmanager
    def hold(self, end_loop: Callable[[], None]) -> Iterator[None]:
        try:
            self._acquire(end_loop)
            yield
        finally:
            if self._holder == threading.get_ident():  # not so after Ctrl-C in `_acquire`
                self._end_loop = None
                self._release()

    @contextlib.contextmanager
    def lend(self, end_loop: Callable[[], None]) -> Iterator[None]:
        """Within `hold`: lets others preempt the holder during a block."""
        self._lender = threading.get_ident()
        self._release()
        try:
            # A claim is added before its `preempt`. So if that found the lock taken, it shows here.
            if len(self._claims) > 1:
                self.preempt()
            yield
        finally:
            self._acquire(end_loop)

    @property
    def is_lent_by_this_thread(self) -> bool:
        return self._lender == threading.get_ident()

    def preempt(self) -> None:
        """Ends the loop of a holder that has lent the lease. Otherwise it does nothing."""
        if self._end_loop and self._lock.acquire(blocking=False):
            try:
                self._end_current_loop()
            finally:
                self._lock.release()

    def _acquire(self, end_loop: Callable[[], None]) -> None:
        self._lock.acquire()
        self._holder, self._lender = threading.get_ident(), None
        if self._end_loop != end_loop:
            self._end_current_loop()
        self._end_loop = end_loop

    def _release(self) -> None:
        self._holder = None
        self._lock.release()

    def _end_current_loop(self) -> None:
        if end_loop := self._end_loop:
            end_loop()
            self._end_loop = None
