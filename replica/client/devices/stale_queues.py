"""Keeps the values that a failed run leaves in its queues from passing for a later run's.

A run is stopped at a different point on each replica, and a lost worker takes its queues with it.
So after either, the queues concerned are counted. Those that hold anything are *stale*, and runs
that use them are refused until they are empty. The coordinator pauses the failed run's device
handles during the count, so that the runs queued behind it can be refused too.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from compiler.errors import FailedPreconditionError, ReplicaLostError
from replica.client.devices.queue_counts import Counts, WorkerQueues, describe_held
from replica.client.devices.queue_uses import ChannelEnds, QueueId, QueueUse
from replica.client.session import Session
from replica.protocol import messages
from replica.protocol.messages import Failure, QueueName

if TYPE_CHECKING:
    from replica.client.devices.logical_device import LogicalDevice


class Part(NamedTuple):
    """One program of a run."""

    device: LogicalDevice
    uses: Sequence[QueueUse]


@dataclass
class _Run:
    parts: Sequence[Part]
    is_paused: bool = False
    audited: Future[None] = field(default_factory=Future)


@dataclass(eq=False)
class _Feed:
    """Values on their way from the host."""

    queue: QueueId
    overtaken_by: Failure | None = None


class _Notice(NamedTuple):
    """A failure that whoever next uses a queue must hear of, unless it has been raised since."""

    failure: Failure
    device: LogicalDevice
    is_loss: bool


class StaleQueues:
    """Of one client. Its `note_` methods never wait, as the link's thread calls them."""

    def __init__(self, session: Session, replicas: int) -> None:
        self._session, self._queues = session, WorkerQueues(session, replicas)
        self._lock = threading.RLock()
        self._ends = ChannelEnds()
        self._used = defaultdict[int, set[QueueName]](set)  # by handle, since its last reset
        self._runs: dict[int, _Run] = {}  # that use queues and are unanswered, by request
        self._feeds: set[_Feed] = set()
        self._audits: dict[Future[None], set[QueueId]] = {}  # under way, or due after a cancel
        self._stale: dict[QueueId, Failure] = {}  # with the refusal of a run
        self._notices: dict[QueueId, _Notice] = {}
        session.listeners[messages.Paused] = self._note_paused

    def feed(self, queue: QueueId, enqueue: Callable[[], int]) -> int:
        """Has the host's values enqueued, unless they may be meant for a run that has failed."""
        if self._audits:
            self._await_audits({queue})
        self._used[queue.handle].add(queue.name)
        self._feeds.add(feed := _Feed(queue))
        try:
            if self._notices or self._stale:
                self._raise_notice({queue}, only_losses=False)
                self._recount({queue})
            return enqueue()
        finally:
            self._feeds.discard(feed)
            if feed.overtaken_by:  # the count may have missed these values
                with self._lock:
                    self._stale.setdefault(queue, _staleness(queue, "values", feed.overtaken_by))

    def admit_run(self, device: LogicalDevice, uses: Sequence[QueueUse]) -> None:
        """Raises if a run would take, or add to, values that are not its own."""
        if self._audits or self._notices or self._stale:
            queues = self._queues_of([Part(device, uses)])
            self._await_audits(queues)
            self._raise_notice(queues, only_losses=True)
            if refusal := self._recount(queues):
                raise refusal.error()
        for use in uses:
            if not use.with_host:
                self._take_end(device.handle, use)
            self._used[device.handle].add(use.name)

    def require_empty_feeds(self, handle: int) -> None:
        """For `run_steps`, which would take any values there for its own."""
        counts = self._queues.counted({QueueId(handle, "infeed"), QueueId(handle, "outfeed")})
        for queue, by_replica in counts.items():
            if held := describe_held(by_replica):
                raise FailedPreconditionError(
                    f"{queue} holds {held}, but run_steps needs it empty; use them first, drop "
                    "them with reset_device(), or run on another device handle"
                )

    def send(self, run: messages.SubmitRun, parts: Sequence[Part]) -> None:
        """Sends a run that uses queues, unless one has become stale since it was admitted."""
        with self._lock:
            if not run.launches[0].already_started and (
                refusal := self._refusal(self._queues_of(parts))
            ):
                self._session.refuse(run.request, refusal)
            else:
                self._runs[run.request] = _Run(parts)
                self._session.link.send(run)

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
            self._notices = {
                q: n for q, n in self._notices.items() if n.device.handle not in handles
            }
            for handle in handles:
                self._used[handle] = set(self.kept_by_reset(handle))

    def note_cancelled(self, request: int) -> None:
        """The user has moved on, though the run may go on taking values for a moment."""
        with self._lock:
            if run := self._runs.get(request):
                self._audits[run.audited] = self._queues_of(run.parts)

    def note_answered(self, request: int, failure: Failure | None) -> None:
        with self._lock:
            if (run := self._runs.pop(request, None)) is None:
                return
            was_cancelled, queues = run.audited in self._audits, self._queues_of(run.parts)
            is_skipped = not run.is_paused and self._in_use(queues)
            if not failure and (is_skipped or not was_cancelled):
                return self._end_audit(run.audited)
            if is_skipped:  # it never began, and its queues go on serving another run
                queues = _fed_by_host(run.parts)
            cause = failure or Failure("", "the run was cancelled")
            for part in () if was_cancelled or is_skipped else run.parts:
                notice = _Notice(cause, part.device, is_loss=False)
                for queue in self._queues_of([part]):
                    self._notices.setdefault(queue, notice)
            self._begin_audit(run.audited, queues, cause)
        self._queues.count(queues, lambda counts: self._judge_run(request, run, cause, counts))

    def note_loss(self, device: LogicalDevice, failure: Failure) -> None:
        audited = Future[None]()
        with self._lock:
            queues = {QueueId(device.handle, name) for name in list(self._used[device.handle])}
            self._notices |= dict.fromkeys(queues, _Notice(failure, device, is_loss=True))
            self._begin_audit(audited, queues, failure)
            device.has_leftovers |= bool(queues)

        def judge(counts: Counts) -> None:
            with self._lock:
                self._mark_stale(counts, failure)
                self._end_audit(audited)

        self._queues.count(queues, judge)

    def _note_paused(self, paused: messages.Paused) -> None:
        if run := self._runs.get(paused.run):
            run.is_paused = True

    def _judge_run(self, request: int, run: _Run, cause: Failure, counts: Counts) -> None:
        with self._lock:
            intact = {queue for part in run.parts for queue in self._intact(part, counts)}
            self._mark_stale({q: c for q, c in counts.items() if q not in intact}, cause)
            handles = {part.device.handle for part in run.parts}
            for later, queued in self._runs.items():
                shares_device = any(part.device.handle in handles for part in queued.parts)
                is_behind = shares_device and (run.is_paused or later > request)
                if is_behind and (refusal := self._refusal(self._queues_of(queued.parts))):
                    self._session.link.send(messages.Cancel(later, refusal))
            self._session.link.send(messages.Resume(request))
            self._end_audit(run.audited)

    def _intact(self, part: Part, counts: Counts) -> set[QueueId]:
        """If a program ended at a value of another shape, the queues where replicas are in step.

        That value is documented to stay, for a program that takes it.
        """
        handle, met_other_shape, in_step = part.device.handle, False, set()
        for use in part.uses:
            queues = self._ends.queues(handle, [use]) & counts.keys()
            fronts = (count.front for queue in queues for count in counts[queue] if count.front)
            met_other_shape |= use.reads and any(front not in use.shapes for front in fronts)
            if len(_progress(QueueId(handle, use.name), use, queues, counts)) <= 1:
                in_step |= queues
        return in_step if met_other_shape else set()

    def _mark_stale(self, counts: Counts, cause: Failure) -> None:
        for queue, by_replica in counts.items():
            if held := describe_held(by_replica):
                self._stale.setdefault(queue, _staleness(queue, held, cause))

    def _recount(self, queues: set[QueueId]) -> Failure | None:
        """Clears the stale queues that have been emptied, and gives the refusal for any other."""
        with self._lock:
            stale = queues & self._stale.keys()
        counts = self._queues.counted(stale)
        with self._lock:
            for queue, by_replica in counts.items():
                if not describe_held(by_replica):
                    self._stale.pop(queue, None)
            return self._refusal(queues)

    def _refusal(self, queues: set[QueueId]) -> Failure | None:
        return next((refusal for queue, refusal in self._stale.items() if queue in queues), None)

    def _raise_notice(self, queues: set[QueueId], *, only_losses: bool) -> None:
        with self._lock:
            notices = {q: self._notices.pop(q) for q in queues & self._notices.keys()}
        for queue, (failure, device, is_loss) in notices.items():
            if not device.failure_was_raised and (is_loss or not only_losses):
                device.failure_was_raised = True
                if is_loss:
                    raise ReplicaLostError(f"{failure.text}; what it held of {queue} went with it")
                raise failure.error()

    def _take_end(self, handle: int, use: QueueUse) -> None:
        """The coordinator refuses a run while an unfinished one holds the end."""
        with self._lock:
            earlier = {QueueId(h, use.name) for h in self._ends.predecessors(handle, use)}
            for run in self._runs.values() if earlier else ():
                earlier -= {
                    QueueId(part.device.handle, other.name)
                    for part in run.parts
                    for other in part.uses
                    if (other.name, other.reads) == (use.name, use.reads)
                }
            fetchers = self._ends.fetchers(use) if earlier and not use.reads else ()
        holders = earlier | {QueueId(fetcher, use.name) for fetcher in fetchers}
        for queue, by_replica in self._queues.counted(holders).items():
            if held := describe_held(by_replica):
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

    def _queues_of(self, parts: Iterable[Part]) -> set[QueueId]:
        with self._lock:
            return {q for device, uses in parts for q in self._ends.queues(device.handle, uses)}

    def _await_audits(self, queues: set[QueueId]) -> None:
        with self._lock:
            audits = [audit for audit, audited in self._audits.items() if audited & queues]
        for audit in audits:
            self._session.link.wait(audit, None)

    def _begin_audit(self, audit: Future[None], queues: set[QueueId], cause: Failure) -> None:
        self._audits[audit] = queues
        for feed in list(self._feeds):
            if feed.queue in queues:
                feed.overtaken_by = cause

    def _end_audit(self, audit: Future[None]) -> None:
        self._audits.pop(audit, None)
        audit.set_result(None)


def _fed_by_host(parts: Iterable[Part]) -> set[QueueId]:
    return {
        QueueId(device.handle, use.name)
        for device, uses in parts
        for use in uses
        if use.reads and use.with_host
    }


def _staleness(queue: QueueId, held: str, cause: Failure) -> Failure:
    error = FailedPreconditionError(
        f"{queue} still holds {held} from before a failure, and a new run would mix them up with "
        "its own. Call reset_device(), after reading any outputs that you want. The failure was: "
        + cause.text.partition("\n")[0]
    )
    return Failure.of(error)


def _progress(own: QueueId, use: QueueUse, queues: set[QueueId], counts: Counts) -> set[int]:
    """How many values the replicas have written, or read of those that they were given."""
    if not use.reads:
        return {count.held + count.taken for count in counts[own]}
    sources = queues - {own} or queues
    given = [sum(c.held + c.taken for c in each) for each in zip(*(counts[q] for q in sources))]
    held = [sum(c.held for c in each) for each in zip(*(counts[q] for q in queues))]
    return {total - left for total, left in zip(given, held) if total}
