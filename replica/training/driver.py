"""Drives a run from its first step to its last, in legs.

A plain run is one leg. With a callback or checkpoints there are more, and each remembers the state
that it began with and the chunks that it was fed. Running those again gives the same bits, which
serves to recover from a lost worker, to stop at a step that the replicas have passed, and to find
the step at which they failed.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from compiler.errors import InvalidArgumentError, ReplicaError, ReplicaLostError
from compiler.hlo.types import Array
from replica.client.buffers.global_data import GlobalData
from replica.client.core import ClientCore
from replica.client.handles import DeviceHandle
from replica.client.running.executable import Executable, loaded_program
from replica.data.checksums import EditWatch
from replica.data.columns import Chunk
from replica.data.shared_table import SharedTable
from replica.data.sources import Position, Reader
from replica.data.streams import Stream
from replica.data.tables import Table
from replica.training.analysis.divergence import divergence, first_difference
from replica.training.outputs import OutputLog
from replica.training.progress import Report
from replica.training.segment import Pace, Segment
from replica.training.state import State
from replica.training.step_loop import StepLoop
from replica.training.stopping import asks_to_stop

if TYPE_CHECKING:
    from replica.training.checkpoints.resuming import Checkpointer

_log = logging.getLogger("replica.training")

CHECKPOINT_SECONDS = 60.0  # unless a number of steps is given
_STOP_SECONDS = 1.0  # the most work that a callback's stop repeats
_JOURNAL_BYTES = 256 << 20
_SEARCH_PARTS = 32  # into which a leg that failed is cut; a failure costs far more than a leg


class Start(NamedTuple):
    """Where a call takes up its run."""

    position: Position
    state: State
    outputs: OutputLog
    is_stopped: bool = False  # by this call's own callback, in an earlier call


@dataclass(frozen=True)
class RunConfig:
    """All that stays the same throughout a run.

    Attributes:
        is_in_lockstep: Whether each batch is read only once the callback has had the step before.
        max_failures: None if a lost worker ends the run.
    """

    client: ClientCore
    device: DeviceHandle
    source: Table | Stream
    loop: StepLoop
    executable: Executable
    callback: Callable[[int, list[Array]], Any] | None
    is_in_lockstep: bool
    keeps_outputs: bool
    report: Report
    checkpointer: Checkpointer | None
    checkpoint_every: int | None
    max_failures: int | None

    @property
    def recovers(self) -> bool:
        return self.max_failures is not None


class TrainingDriver:
    def __init__(self, plan: RunConfig, reader: Reader, start: Start) -> None:
        self._plan, self._reader, self._outputs = plan, reader, start.outputs
        self._device = plan.client.cluster.device(plan.device)
        link, source = plan.client.session.link, plan.source
        self._loan = SharedTable(source, link.shares_memory)
        self._pace, self._now = Pace(plan.loop, self._loan, link.shares_memory), link.now
        self._position = start.position  # at which the current leg began
        # At that position, if the run recovers. The user's own arrays may change meanwhile.
        self._state = start.state.copied() if plan.recovers else start.state
        self._resident: Sequence[GlobalData] | None = None  # the same, on the devices
        self._leg: Segment | None = None
        self._leg_steps = math.inf  # the most in a leg
        self._journal: list[Chunk] = []  # fed to the current leg
        self._backlog = deque[Chunk]()  # read, and yet to be fed
        self._delivered = step = start.position.step  # the first whose outputs the user has not had
        self._end = step if start.is_stopped else math.inf  # where the callback has stopped the run
        self._saved_step, self._saved_at = step, self._now()
        self._is_dirty = False  # whether the devices may hold a run or its leftovers
        self._is_fatal = False  # whether the error on its way up is one not to recover from
        calls_user = plan.callback or loaded_program(plan.executable).callbacks
        self._edits = EditWatch(source.checksums if calls_user else dict)

    def complete(self) -> State:
        plan = self._plan
        plan.client.loader.refuse_reentry(self._device)
        with self._device.gate.lease.hold(self._vacate):
            # Runs that are under way may yet empty the feeds, and a lost run's values are cleared.
            if not self._device.gate.claims and not self._device.failures.needs_reset:
                self._device.stale_queues.require_empty_feeds(self._device.handle)
            try:
                self._persevere()
            except ReplicaLostError:
                if not self._is_fatal:  # a reset would hold the news back until a worker came
                    self._device.failures.require_reset()
                    self._is_dirty = False
                raise
            finally:
                with contextlib.suppress(ReplicaError):  # the first error says more
                    self._clean()
        self._edits.end()
        if plan.checkpointer:
            self._save(plan.checkpointer)
        if self._resident is None or plan.recovers:
            return self._state
        return self._state.downloaded(plan.client, self._resident, exact=False)

    def unused_chunks(self) -> list[Chunk]:
        """The batches that were read, and whose outputs the user has not had."""
        chunks, used = [], self._delivered - self._position.step if self._keeps_journal else 0
        for chunk in *self._journal, *self._backlog:
            chunks.append(chunk[max(0, used) :])
            used -= len(chunk)
        return chunks

    @property
    def _keeps_journal(self) -> bool:
        return bool(self._plan.callback) or self._plan.recovers

    def _persevere(self) -> None:
        failures, reached = 0, None
        while self._has_more():
            try:
                self._is_dirty |= self._device.failures.needs_reset
                self._clean()
                self._run_leg()
            except InvalidArgumentError:
                # A step has failed, but the callback may have wanted to stop before it.
                steps = sum(map(len, self._journal))
                if self._is_fatal or not self._plan.callback or self._is_failing_step_next(steps):
                    raise
                self._leg_steps = max(1, steps // _SEARCH_PARTS)
                self._rewind()
            except ReplicaLostError as error:
                if self._is_fatal or (limit := self._plan.max_failures) is None:
                    raise
                before, reached = reached, (self._position.step, self._delivered)
                failures = failures + 1 if reached == before else 1
                if failures > limit:
                    raise self._given_up(error, failures) from None
                _log.warning("%s; going on from step %d", error, self._position.step)
                self._resident = None
                self._rewind()

    def _is_failing_step_next(self, steps_fed: int) -> bool:
        """Whether the callback has had all steps of a leg before one that failed."""
        last = self._position.step + steps_fed - 1
        return steps_fed <= 1 or self._delivered >= last < self._end

    def _given_up(self, error: ReplicaLostError, failures: int) -> ReplicaLostError:
        message = f"{error}; giving up after {failures} failure(s) without progress"
        if self._plan.checkpointer:
            message += f", but the same call resumes from step {self._saved_step:,}"
        return ReplicaLostError(message)

    def _run_leg(self) -> None:
        plan, client = self._plan, self._plan.client
        self._is_dirty = True
        if self._resident is None:
            self._resident = self._state.uploaded(client, plan.device)
        first, mapped = self._position.step, plan.source.mapped
        leg = self._leg = Segment(
            client, plan.device, plan.loop, plan.executable, self._resident, first, mapped
        )
        self._feed(leg)
        result = leg.finish()
        if (steps := self._deliver(leg)) and steps == leg.fed - first:  # as when it was vacated
            self._pace.observe(steps, self._now() - leg.started_at)
        if leg.fed > self._end:
            self._rewind()
        else:
            self._advance(leg.fed, self._state.leaves_of(client, result))
        self._is_dirty = False

    def _feed(self, leg: Segment) -> None:
        every = self._plan.checkpoint_every
        boundary = min(
            (leg.fed // every + 1) * every if every else math.inf, leg.fed + self._leg_steps
        )
        deadline, room, then = leg.started_at + self._leg_seconds(), _JOURNAL_BYTES, leg.started_at
        while chunk := self._next_chunk(leg, boundary):
            if self._keeps_journal:
                self._journal.append(chunk)
                room -= chunk.held_bytes
            leg.feed(chunk, self._loan)
            if self._plan.is_in_lockstep:
                leg.wait()
            steps, now = self._deliver(leg), self._now()
            if steps:
                self._pace.observe(steps, now - then)
            if (then := now) > deadline or room < 0:
                break

    def _leg_seconds(self) -> float:
        if self._plan.callback:
            return _STOP_SECONDS
        return CHECKPOINT_SECONDS if self._plan.recovers else math.inf

    def _next_chunk(self, leg: Segment, boundary: float) -> Chunk | None:
        if (wanted := min(boundary, self._end) - leg.fed) <= 0:
            return None
        try:
            has_more = self._has_more()
        except Exception:  # it comes again after this leg, unless the callback stops the run first
            self._is_fatal = False
            return None
        if not has_more or not leg.is_open:  # reading may vacate the leg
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
            is_users = isinstance(self._plan.source, Stream)
            with self._user_code() if is_users else contextlib.nullcontext():
                if chunk := self._reader.read(1 if self._plan.is_in_lockstep else self._pace.steps):
                    self._backlog.append(chunk)
        return bool(self._backlog)

    def _deliver(self, leg: Segment) -> int:
        """Hands on the outputs that the user has not had, and says for how many steps any came."""
        steps, loop = 0, self._plan.loop
        while leg.arrived:
            first, leaves = leg.arrived.popleft()
            steps += len(leaves[0])
            difference = first_difference(leaves.pop()) if loop.unproven else None
            last = first + (difference.step if difference else len(leaves[0]))
            self._hand_on(first, last, leaves)
            if difference and last < self._end:
                self._is_fatal = True
                name = loop.label(list(loop.unproven)[difference.array])
                raise divergence(name, difference.replica, f"after step {last:,}")
        return steps

    def _hand_on(self, first: int, last: int, leaves: list[Array]) -> None:
        """The leaves begin at step `first`, and are good up to step `last`."""
        if (start := self._delivered) >= min(last, self._end):
            return
        self._call_back(range(start, last), [leaf[start - first :] for leaf in leaves[1:]])
        self._delivered = int(min(last, self._end))
        leaves = [leaf[start - first : self._delivered - first] for leaf in leaves]
        if self._plan.keeps_outputs:
            self._outputs.append(leaves)
        self._plan.report(self._delivered, leaves[1:])

    def _call_back(self, steps: range, leaves: list[Array]) -> None:
        if (callback := self._plan.callback) is None:
            return
        if self._plan.keeps_outputs:
            leaves = [leaf.copy() for leaf in leaves]  # the callback may change them
        last = (self._plan.source.steps or 0) - 1
        with self._user_code():
            for step, *outputs in zip(steps, *leaves):
                if step == last:
                    self._edits.end()
                if (answer := callback(step, outputs)) is not None and asks_to_stop(answer):
                    self._end = step + 1
                    return

    def _advance(self, step: int, resident: Sequence[GlobalData]) -> None:
        plan = self._plan
        self._edits.check_if_due()
        if plan.recovers:
            self._state = self._state.downloaded(plan.client, resident, exact=True)
        checksums = self._journal[-1].checksums if self._journal else ()
        self._position = Position(step, checksums[-1] if checksums else self._position.checksum)
        self._resident, self._journal, self._leg = resident, [], None
        if plan.checkpointer and self._is_save_due():
            self._save(plan.checkpointer)

    def _is_save_due(self) -> bool:
        if every := self._plan.checkpoint_every:
            return self._position.step % every == 0
        return self._now() - self._saved_at >= CHECKPOINT_SECONDS

    def _save(self, checkpointer: Checkpointer) -> None:
        # While steps are being repeated, the outputs are ahead of the state.
        if self._saved_step < (step := self._position.step) == self._delivered:
            is_stopped = step == self._end
            checkpointer.save(self._position, self._state, self._outputs, is_stopped=is_stopped)
            self._saved_step, self._saved_at = step, self._now()

    def _rewind(self) -> None:
        self._backlog.extendleft(reversed(self._journal))
        self._journal, self._leg = [], None

    def _vacate(self) -> None:
        if self._leg:
            self._leg.vacate()

    def _clean(self) -> None:
        leg, self._leg = self._leg, None
        if self._is_dirty and not (leg and leg.is_over):  # a reset would cancel others' runs too
            self._plan.client.cluster.reset(self._plan.device)
        self._is_dirty = False

    @contextlib.contextmanager
    def _user_code(self) -> Iterator[None]:
        """Lends it the device. No error from it is recovered from, since it did not finish."""
        try:
            with self._device.gate.lease.lend(self._vacate):
                yield
        except BaseException:
            self._is_fatal = True
            raise
