"""Drives a run from its first step to its last, in segments.

A plain run is one segment. With a callback or checkpoints there are more, and each keeps the state
that it began with and a journal of the chunks that it was fed. Running those again gives the same
bits, which serves to recover from a lost worker, to stop at a step that the replicas have passed,
and to find the step at which they failed. A segment also ends for `on_epoch`, and for SIGTERM.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, Any

from compiler.errors import InvalidArgumentError, ReplicaError, ReplicaLostError
from compiler.hlo.types import Array
from replica.data.sources import BatchChunk, BatchReader, Position
from replica.dispatch.on_cluster import ClusterFunction, ShardedArray
from replica.dispatch.replicated import spread
from replica.training.analysis.divergence import divergence_error, first_difference
from replica.training.feeder import BatchFeeder
from replica.training.outputs import Report, StartPoint
from replica.training.preemption import Terminated, TerminationWatch
from replica.training.segment import Segment
from replica.training.state import TrainingState
from replica.training.step_loop import StepLoop
from replica.training.user_code import PeriodicCheck, asks_to_stop

if TYPE_CHECKING:
    from replica.training.checkpoints.resuming import Checkpointer

_log = logging.getLogger("replica.training")

CHECKPOINT_SECONDS = 60.0  # unless a number of steps is given
_STOP_SECONDS = 1.0  # the most work that a callback's stop repeats
# Or more for a large state, since each segment begins by copying it, 50 times as fast as this.
_STOP_BYTES_PER_SECOND = 100 << 20
JOURNAL_BYTES = 256 << 20
_SEARCH_PARTS = 32  # into which a failed segment is cut; failing costs far more than a segment


@dataclass(kw_only=True, eq=False)
class TrainingDriver:
    """Feeds a run's segments, delivers their outputs, saves checkpoints and recovers.

    Attributes:
        function: The compiled loop, from one state to a later one.
        on_epoch: Returns any state to go on from, and whether to stop.
        is_in_lockstep: Whether each batch is read only once the callback has had the step before.
        write: Each takes the counts of real rows and the outputs of each step, once.
        max_failures: None if a lost worker ends the run.
    """

    function: ClusterFunction[None]
    loop: StepLoop
    reader: BatchReader
    start: InitVar[StartPoint]
    callback: Callable[[int, list[Array]], Any] | None
    on_epoch: Callable[[int, TrainingState], tuple[TrainingState | None, bool]] | None
    is_in_lockstep: bool
    write: Sequence[Callable[[list[Array]], None]]
    report: Report
    checkpointer: Checkpointer | None
    checkpoint_every: int | None
    max_failures: int | None

    def __post_init__(self, start: StartPoint) -> None:
        self._client, self._outputs = self.function.client, start.outputs
        self._device = self._client.cluster.device(self.function.device)
        self._feeder = BatchFeeder(self.loop, self.reader, self._device)
        self._now = self._client.session.link.now
        self._recovers = self.max_failures is not None
        self._keeps_journal = bool(self.callback) or self._recovers
        self._position = start.position  # at which the current segment began
        # At that position, if the run recovers. The user's own arrays may change meanwhile.
        self._state = start.state.owned() if self._recovers else start.state
        self._resident: Sequence[ShardedArray] | None = None  # the same, on the devices
        self._segment: Segment | None = None
        self._segment_steps = math.inf  # the most in a segment that begins before the next
        self._failed_before = 0
        state_bytes = sum(type.shape.nbytes for type in self.loop.types)
        self._stop_seconds = max(_STOP_SECONDS, state_bytes / _STOP_BYTES_PER_SECOND)
        self._journal: list[BatchChunk] = []  # fed to the current segment
        self._backlog = deque[BatchChunk]()  # read, and yet to be fed
        self._delivered = step = start.position.step  # the first step that the user has not had
        self._read = self._state_step = step  # the reader's next, and the one that `_state` is at
        self._epoch = start.epoch  # the next for `on_epoch`
        self._end = step if start.stopped_by else math.inf  # where a callback has stopped the run
        self._stopped_by = start.stopped_by
        self._saved, self._saved_at = (step, self._epoch), self._now()
        self._termination = TerminationWatch(self._device)
        self._is_dirty = False  # whether the devices may hold a run or its leftovers
        self._is_fatal = False  # whether the error on its way up is one not to recover from
        calls_user = bool(self.callback or self.on_epoch or self.function.lowered.callbacks)
        self._edits = PeriodicCheck(self.reader.watch_for_edits(calls_user=calls_user), 0.05)

    def run(self) -> TrainingState:
        """Runs all remaining steps, and returns the final state."""
        self._client.loader.refuse_reentry(self._device)
        with self._termination, contextlib.closing(self._feeder):
            if self.checkpointer:
                self._termination.start()
            self._run_on_device()
            self._edits.finish()
            self._save_if_new()
        return self._fetch_state(exact=False)

    def _run_on_device(self) -> None:
        with self._device.gate.lease.hold(self._preempt):
            # Runs that are under way may yet empty the feeds, and a lost run's values are cleared.
            if not self._device.gate.claims and not self._device.failures.needs_reset:
                self._device.stale_queues.require_empty_feeds(self._device.handle)
            try:
                self._run_with_recovery()
            except ReplicaLostError:
                if not self._is_fatal:  # a reset would hold the news back until a worker came
                    self._device.failures.require_reset()
                    self._is_dirty = False
                raise
            finally:
                if self._termination.is_ending:
                    self._end_process()
                with contextlib.suppress(ReplicaError):  # the first error says more
                    self._reset_if_dirty()

    def save(self) -> None:
        """Writes a checkpoint, if the run has them."""
        if self.checkpointer:
            position, epoch = self._position, self._epoch
            self.checkpointer.save(position, self._state, self._outputs, epoch, self._stopped_by)
            self._saved, self._saved_at = (position.step, epoch), self._now()

    @property
    def is_stopped(self) -> bool:
        """Whether a callback has ended the run."""
        return self._position.step == self._end

    def unused_chunks(self) -> list[BatchChunk]:
        """The batches that were read, and whose outputs the user has not had."""
        chunks, used = [], self._delivered - self._position.step if self._keeps_journal else 0
        for chunk in *self._journal, *self._backlog:
            chunks.append(chunk[max(0, used) :])
            used -= len(chunk)
        return chunks

    def _run_with_recovery(self) -> None:
        failures, reached = 0, None
        while True:
            try:
                if not self._prepare_segment():
                    return
                self._await_workers()
                if self._may_move() and spread(self.function, self._resident or ()):
                    self._resident = None
                    self._await_workers()
                self._is_dirty |= self._device.failures.needs_reset
                self._reset_if_dirty()
                self._run_segment()
            except ReplicaLostError as error:
                limit = self.max_failures
                if self._is_fatal or limit is None or self._termination.is_ending:
                    raise
                before, reached = reached, (self._position.step, self._delivered)
                failures = failures + 1 if reached == before else 1
                if failures > limit:
                    message = f"{error}; giving up after {failures} failure(s) without progress"
                    if self.checkpointer:
                        message += f", but the same call resumes from step {self._saved[0]:,}"
                    raise ReplicaLostError(message) from None
                _log.warning("%s; going on from step %d", error, self._position.step)
                self._resident = None
                self._rewind()
            except ReplicaError as error:
                # A step or its data has failed, but the callback may have wanted to stop before it.
                steps = sum(map(len, self._journal))
                is_of_data = self._segment and self._segment.has_failed_to_feed
                is_of_step = is_of_data or isinstance(error, InvalidArgumentError)
                may_stop = self.callback and not self._is_failing_step_next(steps)
                if self._is_fatal or not (is_of_step and may_stop):
                    raise
                self._segment_steps = max(1, steps // _SEARCH_PARTS)
                self._failed_before = self._position.step + steps
                self._rewind()

    def _await_workers(self) -> None:
        if self._device.epoch is None:
            with self._termination.interruptible():
                self._device.await_workers()

    def _may_move(self) -> bool:
        """Whether the state is safe here, and in its checkpoint, so that workers can be ended."""
        is_saved = not self.checkpointer or self._saved[0] == self._position.step
        return self._resident is None or (self._recovers and is_saved)

    def _prepare_segment(self) -> bool:
        """Does what is due between segments, and returns whether another follows."""
        while True:
            if self._termination.is_requested and self._position.step == self._delivered:
                self._end_process()
            if self._has_more():
                return True
            if not self._end_epoch():
                return False

    def _end_process(self) -> None:
        """Saves, and lets SIGTERM take effect. It returns unless that ends this process."""
        self._save_if_new()
        _log.warning("told to end by SIGTERM; the checkpoint is at step %d", self._saved[0])
        self._termination.proceed()

    def _end_epoch(self) -> bool:
        """Calls `on_epoch` if an epoch has ended, and says whether it did."""
        source, step = self.reader.source, self._position.step
        epochs = source.epochs if source.epochs is not None else math.inf if step else 0
        if not self.on_epoch or step >= self._end or self._epoch >= epochs:
            return False
        state = self._fetch_state(exact=True)
        try:
            with self._user_code(), self._termination.interruptible():
                replacement, stops = self.on_epoch(self._epoch, state)
        except ReplicaLostError:  # as in a validation run; it is asked again, as after any crash
            self._is_fatal = False
            raise
        self._edits.run_if_due()
        if replacement:
            self._state, self._resident = replacement, None
        if stops:
            self._end, self._stopped_by = step, "on_epoch"
        self._epoch += 1
        self._save_if_new()
        return True

    def _fetch_state(self, *, exact: bool) -> TrainingState:
        """The state at the start of the current segment."""
        if self._resident is not None and self._state_step != self._position.step:
            self._state = self._state.fetch(self._resident, exact=exact)
            self._state_step = self._position.step
        return self._state

    def _is_failing_step_next(self, steps_fed: int) -> bool:
        """Whether the callback has had all steps of a segment before one that failed."""
        last = self._position.step + steps_fed - 1
        return steps_fed <= 1 or self._delivered >= last < self._end

    def _run_segment(self) -> None:
        function, loop, first = self.function, self.loop, self._position.step
        self._is_dirty = True
        self._termination.cover(self._device.await_workers())
        if self._resident is None:
            self._resident = self._state.place(function)
        segment = self._segment = Segment(function, loop, function.place(self._resident), first)
        self._feed(segment)
        result = segment.finish()
        if 0 < (steps := self._deliver(segment)) == segment.fed - first:  # as after a preemption
            self._feeder.record_time(steps, self._now() - segment.started_at)
        if segment.fed > self._end:
            self._rewind()
        else:
            self._advance(segment.fed, function.keep(result))
        self._is_dirty = False

    def _feed(self, segment: Segment) -> None:
        every = self.checkpoint_every
        next_save = (segment.fed // every + 1) * every if every else math.inf
        most = self._segment_steps if segment.fed < self._failed_before else math.inf
        boundary = min(next_save, segment.fed + most)
        room, then = JOURNAL_BYTES, segment.started_at
        seconds = CHECKPOINT_SECONDS if self._recovers else math.inf
        deadline = then + (self._stop_seconds if self.callback else seconds)
        while chunk := self._next_chunk(segment, boundary):
            if self._keeps_journal:
                self._journal.append(chunk)
                room -= chunk.held_bytes
            segment.feed(chunk, self._feeder)
            if self.is_in_lockstep:
                segment.wait()
            steps, now = self._deliver(segment), self._now()
            if steps:
                self._feeder.record_time(steps, now - then)
            is_wanted = self._termination.is_requested and segment.fed >= self._delivered
            if (then := now) > deadline or room < 0 or is_wanted:
                break

    def _next_chunk(self, segment: Segment, boundary: float) -> BatchChunk | None:
        if (wanted := min(boundary, self._end) - segment.fed) <= 0:
            return None
        try:
            has_more = self._has_more()
        except (Exception, Terminated):  # it comes again after this segment, unless the run stops
            self._is_fatal = False
            return None
        if not has_more or not segment.is_open:  # reading may preempt the segment
            return None
        chunk = self._backlog.popleft()
        if len(chunk) <= wanted:
            return chunk
        self._backlog.appendleft(chunk[int(wanted) :])
        return chunk[: int(wanted)]

    def _has_more(self) -> bool:
        if self._position.step >= self._end:
            return False
        if not self._backlog:
            is_users = self.reader.source.user_code is not None
            with self._user_code() if is_users else contextlib.nullcontext():
                self._read_chunk()
        return bool(self._backlog)

    def _read_chunk(self) -> None:
        steps = 1 if self.is_in_lockstep else self._feeder.chunk_steps
        with self._termination.interruptible():
            if self.on_epoch:
                chunk = self.reader.read_in_epoch(steps, self._read, self._epoch)
            else:
                chunk = self.reader.read(steps)
        if chunk:
            self._backlog.append(chunk)
            self._read += len(chunk)

    def _deliver(self, segment: Segment) -> int:
        """Delivers the outputs that the user has not had, and returns how many steps arrived."""
        steps, loop = 0, self.loop
        while segment.arrived:
            first, leaves = segment.arrived.popleft()
            steps += len(leaves[0])
            difference = first_difference(leaves.pop()) if loop.unproven else None
            last = first + (difference.step if difference else len(leaves[0]))
            self._deliver_steps(first, last, leaves)
            if difference and last < self._end:
                self._is_fatal = True
                name = loop.label(list(loop.unproven)[difference.array])
                raise divergence_error(name, difference.replica, f"after step {last:,}")
        return steps

    def _deliver_steps(self, first: int, last: int, leaves: list[Array]) -> None:
        """Delivers the steps from `first`, at which the leaves begin, to before `last`."""
        if (start := self._delivered) >= min(last, self._end):
            return
        self._call_back(range(start, last), [leaf[start - first :] for leaf in leaves[1:]])
        self._delivered = int(min(last, self._end))
        leaves = [leaf[start - first : self._delivered - first] for leaf in leaves]
        for write in self.write:
            write(leaves)
        self.report(self._delivered, leaves[1:])

    def _call_back(self, steps: range, leaves: list[Array]) -> None:
        if (callback := self.callback) is None:
            return
        if self.write:
            leaves = [leaf.copy() for leaf in leaves]  # the callback may change them
        last = (self.reader.source.steps or 0) - 1
        with self._user_code():
            for step, *outputs in zip(steps, *leaves):
                if step == last:
                    self._edits.finish()
                if (answer := callback(step, outputs)) is not None and asks_to_stop(answer):
                    self._end, self._stopped_by = step + 1, "callback"
                    return

    def _advance(self, step: int, resident: Sequence[ShardedArray]) -> None:
        """Makes the end of a segment the point from which the run would be repeated."""
        if self._keeps_journal:  # any other run has one segment, and is about to be checked
            self._edits.run_if_due()
        if self._recovers:
            self._state, self._state_step = self._state.fetch(resident, exact=True), step
        checksums = self._journal[-1].checksums if self._journal else ()
        self._position = Position(step, checksums[-1] if checksums else self._position.checksum)
        self._resident, self._journal, self._segment = resident, [], None
        every, unsaved_seconds = self.checkpoint_every, self._now() - self._saved_at
        if (step % every == 0) if every else (unsaved_seconds >= CHECKPOINT_SECONDS):
            self._save_if_new()

    def _save_if_new(self) -> None:
        step = self._position.step
        # While steps are being repeated, the outputs are ahead of the state.
        if self._saved < (step, self._epoch) and step == self._delivered:
            self.save()

    def _rewind(self) -> None:
        """Queues the current segment's chunks to be fed again."""
        self._backlog.extendleft(reversed(self._journal))
        self._journal, self._segment = [], None

    def _preempt(self) -> None:
        if self._segment:
            self._segment.preempt()

    def _reset_if_dirty(self) -> None:
        segment, self._segment = self._segment, None
        if self._is_dirty and not (segment and segment.is_over):  # it cancels others' runs too
            self._client.cluster.reset(self.function.device)
        self._is_dirty = False

    @contextlib.contextmanager
    def _user_code(self) -> Iterator[None]:
        """Lets the user's code use the device. Its errors are fatal, as it cannot be repeated."""
        try:
            with self._device.gate.lease.lend(self._preempt):
                yield
        except BaseException:
            self._is_fatal = True
            raise
