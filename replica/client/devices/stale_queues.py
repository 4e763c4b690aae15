"""Keeps the values that a failed run leaves in its queues from being taken for a later run's.

A run is stopped at a different point on each replica, and a lost worker takes its queues with it.
So after either, an *audit* counts the queues concerned. Those that hold anything are *stale*, and
runs that use them are refused until they are empty. The coordinator pauses the failed run's device
handles during the audit, so that the runs queued behind it can be refused too.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.errors import FailedPreconditionError, ReplicaLostError
from replica.client.devices.queues import ChannelEnds, Counts, QueueId, QueueUse, WorkerQueues
from replica.client.session import Session
from replica.protocol import messages
from replica.protocol.messages import Failure, QueueCount, QueueName


class FailureLog:
    """What has gone wrong on a device handle, for the calls that use its queues to raise."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.latest: Failure | None = None  # of a run or a worker, until the next run or reset
        self.count = 0
        self.was_raised = False  # some call has raised the latest
        self.needs_reset = False  # a worker's loss may have left values in the others' queues

    def record(self, failure: Failure) -> None:
        with self._lock:
            self.was_raised &= failure == self.latest  # one loss fails many calls
            self.latest = failure
            self.count += 1

    def mark_raised(self) -> bool:
        """Notes that the user is being told, and returns whether this is the first time."""
        with self._lock:
            is_first, self.was_raised = not self.was_raised, True
        return is_first

    def require_reset(self) -> None:
        self.needs_reset = True

    def note_new_run(self) -> None:
        self.latest = None

    def note_reset(self) -> None:
        self.latest, self.needs_reset = None, False


class ProgramQueues(NamedTuple):
    """The queues that one program of a run uses, and the device handle that it runs on."""

    handle: int
    uses: Sequence[QueueUse]


@dataclass
class _OpenRun:
    """A run that uses queues, and has not been answered."""

    parts: Sequence[ProgramQueues]
    is_paused: bool = False
    audit_done: Future[None] = field(default_factory=Future)


@dataclass(eq=False)
class _HostWrite:
    """Values that the host is putting into a queue."""

    queue: QueueId
    overtaken_by: Failure | None = None  # a failure whose audit began meanwhile


class _PendingFailure(NamedTuple):
    """A failure that whoever next uses a queue must hear of, unless it has been raised since."""

    failure: Failure
    handle: int
    is_loss: bool


class StaleQueues:
    """One client's record of stale queues. The link's thread calls `note_*`, so they never wait."""

    def __init__(self, session: Session, replicas: int, handles: int) -> None:
        self.failure_logs = [FailureLog() for _ in range(handles)]
        self._session, self._queues = session, WorkerQueues(session, replicas)
        self._lock = threading.RLock()
        self._ends = ChannelEnds()
        self._used = defaultdict[int, set[QueueName]](set)  # by handle, since its last reset
        self._runs: dict[int, _OpenRun] = {}  # by request
        self._writes: set[_HostWrite] = set()
        self._audits: dict[Future[None], set[QueueId]] = {}  # under way, or due after a cancel
        self._stale: dict[QueueId, Failure] = {}  # each with the error for a run that uses it
        self._pending_failures: dict[QueueId, _PendingFailure] = {}
        session.listeners[messages.Paused] = self._note_paused

    def feed(self, queue: QueueId, enqueue: Callable[[], int]) -> int:
        """Calls `enqueue`, unless its values may be meant for a run that has failed."""
        if self._audits:
            self._await_audits({queue})
        self._used[queue.handle].add(queue.name)
        self._writes.add(write := _HostWrite(queue))
        try:
            if self._pending_failures or self._stale:
                self._raise_pending_failure({queue}, only_losses=False)
                self._recount({queue})
            return enqueue()
        finally:
            self._writes.discard(write)
            if write.overtaken_by:  # the count may have missed these values
                with self._lock:
                    self._stale.setdefault(queue, _stale_error(queue, "values", write.overtaken_by))

    def admit_run(self, handle: int, uses: Sequence[QueueUse]) -> None:
        """Raises if a run would take, or add to, values that are not its own."""
        if self._audits or self._pending_failures or self._stale:
            queues = self._queues_of([ProgramQueues(handle, uses)])
            self._await_audits(queues)
            self._raise_pending_failure(queues, only_losses=True)
            if refusal := self._recount(queues):
                raise refusal.error()
        for use in uses:
            if not use.with_host:
                self._take_channel_end(handle, use)
            self._used[handle].add(use.name)

    def require_empty_feeds(self, handle: int) -> None:
        """Raises unless the infeed and outfeed are empty, as a streaming run needs them to be."""
        counts = self._queues.count({QueueId(handle, "infeed"), QueueId(handle, "outfeed")})
        for queue, by_replica in counts.items():
            if held := _describe_held(by_replica):
                raise FailedPreconditionError(
                    f"{queue} holds {held}, but run_steps needs it empty; use them first, drop "
                    "them with reset_device(), or run on another device handle"
                )

    def send(self, run: messages.SubmitRun, parts: Sequence[ProgramQueues]) -> None:
        """Sends a run that uses queues, unless one has become stale since it was admitted."""
        with self._lock:
            is_promoted = run.launches[0].already_started
            if not is_promoted and (refusal := self._refusal(self._queues_of(parts))):
                self._session.refuse(run.request, refusal)
            else:
                self._runs[run.request] = _OpenRun(parts)
                self._session.link.send(run)

    def has_used_channels(self, handle: int) -> bool:
        return any(isinstance(name, int) for name in list(self._used[handle]))

    def kept_by_reset(self, handle: int) -> tuple[QueueName, ...]:
        """The channels whose values on this handle are another's, fetched ahead."""
        with self._lock:
            return tuple(q.name for q, _ in self._ends.fetched_ahead() if q.handle == handle)

    def finish_reset(self, handles: Collection[int]) -> None:
        """Drops what receivers have fetched ahead from handles that have just been reset."""
        with self._lock:
            fetched = [(q, s) for q, s in self._ends.fetched_ahead() if s.intersection(handles)]
            queues = {q for audited in self._audits.values() for q in audited}
        self._queues.empty(queue for queue, _ in fetched)
        # This voids any request that a receiver made in between, whose reply it would drop.
        self._queues.empty(
            QueueId(h, q.name) for q, senders in fetched for h in senders if h in handles
        )
        self._await_audits({queue for queue in queues if queue.handle in handles})
        with self._lock:
            pending = self._pending_failures.items()
            self._pending_failures = {q: each for q, each in pending if each.handle not in handles}
            for handle in handles:
                self._used[handle] = set(self.kept_by_reset(handle))

    def note_cancelled(self, request: int) -> None:
        """Makes later uses of its queues wait, as the run may go on taking values for a moment."""
        with self._lock:
            if run := self._runs.get(request):
                self._audits[run.audit_done] = self._queues_of(run.parts)

    def note_answered(self, request: int, failure: Failure | None) -> None:
        """Begins the audit of a run that failed or was cancelled, and forgets any other."""
        with self._lock:
            if (run := self._runs.pop(request, None)) is None:
                return
            was_cancelled, queues = run.audit_done in self._audits, self._queues_of(run.parts)
            is_skipped = not run.is_paused and self._in_use(queues)
            if not failure and (is_skipped or not was_cancelled):
                return self._end_audit(run.audit_done)
            if is_skipped:  # it never began, and its queues go on serving another run
                uses = [(part.handle, use) for part in run.parts for use in part.uses]
                queues = {QueueId(h, use.name) for h, use in uses if use.reads and use.with_host}
            cause = failure or Failure("", "the run was cancelled")
            for part in () if was_cancelled or is_skipped else run.parts:
                pending = _PendingFailure(cause, part.handle, is_loss=False)
                for queue in self._queues_of([part]):
                    self._pending_failures.setdefault(queue, pending)
            self._begin_audit(run.audit_done, queues, cause)
        self._queues.count_async(
            queues, lambda counts: self._finish_run_audit(request, run, cause, counts)
        )

    def note_loss(self, handle: int, failure: Failure) -> None:
        audit_done = Future[None]()
        with self._lock:
            queues = {QueueId(handle, name) for name in list(self._used[handle])}
            pending = _PendingFailure(failure, handle, is_loss=True)
            self._pending_failures |= dict.fromkeys(queues, pending)
            self._begin_audit(audit_done, queues, failure)
            if queues:
                self.failure_logs[handle].require_reset()

        def finish_audit(counts: Counts) -> None:
            with self._lock:
                self._mark_stale(counts, failure)
                self._end_audit(audit_done)

        self._queues.count_async(queues, finish_audit)

    def _note_paused(self, paused: messages.Paused) -> None:
        if run := self._runs.get(paused.run):
            run.is_paused = True

    def _finish_run_audit(
        self, request: int, run: _OpenRun, cause: Failure, counts: Counts
    ) -> None:
        """Marks the stale queues, cancels the queued runs that use them, and resumes the rest."""
        with self._lock:
            intact = {queue for part in run.parts for queue in self._intact_queues(part, counts)}
            self._mark_stale({q: c for q, c in counts.items() if q not in intact}, cause)
            handles = {part.handle for part in run.parts}
            for later, queued in self._runs.items():
                shares_device = any(part.handle in handles for part in queued.parts)
                is_behind = shares_device and (run.is_paused or later > request)
                if is_behind and (refusal := self._refusal(self._queues_of(queued.parts))):
                    self._session.link.send(messages.Cancel(later, refusal))
            self._session.link.send(messages.Resume(request))
            self._end_audit(run.audit_done)

    def _intact_queues(self, part: ProgramQueues, counts: Counts) -> set[QueueId]:
        """The queues whose values are still good, although the program failed.

        A value of the wrong shape is documented to stay, for a program that takes it. So if that
        ended the program, the queues in which all replicas got equally far are not stale.
        """
        handle, met_other_shape, in_step = part.handle, False, set()
        for use in part.uses:
            queues = self._ends.queues(handle, [use]) & counts.keys()
            fronts = (count.front for queue in queues for count in counts[queue] if count.front)
            met_other_shape |= use.reads and any(front not in use.shapes for front in fronts)
            if queues and len(_values_moved(QueueId(handle, use.name), use, queues, counts)) <= 1:
                in_step |= queues
        return in_step if met_other_shape else set()

    def _mark_stale(self, counts: Counts, cause: Failure) -> None:
        for queue, by_replica in counts.items():
            if held := _describe_held(by_replica):
                self._stale.setdefault(queue, _stale_error(queue, held, cause))

    def _recount(self, queues: set[QueueId]) -> Failure | None:
        """Clears the stale queues that have been emptied, and gives the refusal for any other."""
        with self._lock:
            stale = queues & self._stale.keys()
        counts = self._queues.count(stale)
        with self._lock:
            for queue, by_replica in counts.items():
                if not _describe_held(by_replica):
                    self._stale.pop(queue, None)
            return self._refusal(queues)

    def _refusal(self, queues: set[QueueId]) -> Failure | None:
        return next((refusal for queue, refusal in self._stale.items() if queue in queues), None)

    def _raise_pending_failure(self, queues: set[QueueId], *, only_losses: bool) -> None:
        with self._lock:
            failed = queues & self._pending_failures.keys()
            pending = {queue: self._pending_failures.pop(queue) for queue in failed}
        for queue, (failure, handle, is_loss) in pending.items():
            if (is_loss or not only_losses) and self.failure_logs[handle].mark_raised():
                if is_loss:
                    raise ReplicaLostError(f"{failure.text}; what it held of {queue} went with it")
                raise failure.error()

    def _take_channel_end(self, handle: int, use: QueueUse) -> None:
        """Gives a handle one end of a channel, unless that would strand values on another.

        An end that an unfinished run holds is not checked here: the coordinator refuses that.
        """
        with self._lock:
            earlier = {QueueId(h, use.name) for h in self._ends.predecessors(handle, use)}
            for run in self._runs.values() if earlier else ():
                earlier -= {
                    QueueId(part.handle, other.name)
                    for part in run.parts
                    for other in part.uses
                    if (other.name, other.reads) == (use.name, use.reads)
                }
            fetchers = self._ends.fetchers(use) if earlier and not use.reads else ()
        holders = earlier | {QueueId(fetcher, use.name) for fetcher in fetchers}
        for queue, by_replica in self._queues.count(holders).items():
            if held := _describe_held(by_replica):
                raise FailedPreconditionError(
                    f"{queue} holds {held} that would never be read if device handle {handle} "
                    f"became its {'receiver' if use.reads else 'sender'}; receive them first "
                    f"{'there ' * use.reads}or drop them with reset_device()"
                )
        with self._lock:
            for queue in earlier:
                self._ends.discard(queue.handle, use)
            self._ends.add(handle, use)

    def _in_use(self, queues: set[QueueId]) -> bool:
        return any(queues & self._queues_of(run.parts) for run in self._runs.values())

    def _queues_of(self, parts: Iterable[ProgramQueues]) -> set[QueueId]:
        with self._lock:
            return {q for handle, uses in parts for q in self._ends.queues(handle, uses)}

    def _await_audits(self, queues: set[QueueId]) -> None:
        with self._lock:
            audits = [audit for audit, audited in self._audits.items() if audited & queues]
        for audit in audits:
            self._session.link.wait(audit, None)

    def _begin_audit(self, audit: Future[None], queues: set[QueueId], cause: Failure) -> None:
        self._audits[audit] = queues
        for write in list(self._writes):
            if write.queue in queues:
                write.overtaken_by = cause

    def _end_audit(self, audit: Future[None]) -> None:
        self._audits.pop(audit, None)
        audit.set_result(None)


def _describe_held(by_replica: Sequence[QueueCount]) -> str:
    """Says how many values each replica holds; empty if none holds any."""
    held = [f"{count.held} on replica {r}" for r, count in enumerate(by_replica) if count.held]
    return f"values ({', '.join(held[:4])}{', ...' * (len(held) > 4)})" if held else ""


def _stale_error(queue: QueueId, held: str, cause: Failure) -> Failure:
    error = FailedPreconditionError(
        f"{queue} still holds {held} from before a failure, and a new run would mix them up with "
        "its own. Call reset_device(), after reading any outputs that you want. The failure was: "
        + cause.text.partition("\n")[0]
    )
    return Failure.of(error)


def _values_moved(own: QueueId, use: QueueUse, queues: set[QueueId], counts: Counts) -> set[int]:
    """The distinct numbers of values that replicas have written, or read of those given them."""
    if not use.reads:
        return {count.held + count.taken for count in counts[own]}
    sources = queues - {own} or queues
    given = [sum(c.held + c.taken for c in each) for each in zip(*(counts[q] for q in sources))]
    held = [sum(c.held for c in each) for each in zip(*(counts[q] for q in queues))]
    return {total - left for total, left in zip(given, held) if total}
