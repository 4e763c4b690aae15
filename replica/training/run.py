"""Drives a run from its first step to its last, in legs.

A plain run is one leg. With a callback or checkpoints there are more, and each remembers the state
that it began with and the chunks that it was fed. Running those again gives the same bits, which
serves both to recover from a lost worker and to stop at a step that the replicas have passed.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.errors import ReplicaError, ReplicaLostError
from compiler.hlo.types import Array
from replica.client.executable import Executable
from replica.client.global_data import GlobalData
from replica.client.handles import DeviceHandle
from replica.client.preparation import refuse_reentry
from replica.training.chunks import Chunk
from replica.training.leg import Leg, Pace
from replica.training.loans import Loan
from replica.training.loop import Loop
from replica.training.outputs import OutputLog
from replica.training.progress import Report
from replica.training.resuming import Checkpointer
from replica.training.sources import Position, Reader
from replica.training.state import State

if TYPE_CHECKING:
    from replica.client.core import Client

_log = logging.getLogger("replica.training")

CHECKPOINT_SECONDS = 60.0  # unless a number of steps is given
_STOP_SECONDS = 1.0  # the most work that a callback's stop repeats
_JOURNAL_BYTES = 256 << 20


@dataclass(frozen=True)
class Plan:
    """All that stays the same throughout a run."""

    client: Client
    device: DeviceHandle
    loop: Loop
    executable: Executable
    loan: Loan
    callback: Callable[[int, list[Array]], Any] | None
    keeps_outputs: bool
    report: Report
    checkpointer: Checkpointer | None
    checkpoint_every: int | None
    max_failures: int


class Run:
    def __init__(
        self, plan: Plan, reader: Reader, position: Position, state: State, outputs: OutputLog
    ) -> None:
        self._plan, self._reader, self._outputs = plan, reader, outputs
        self._device = plan.client._cluster.device(plan.device)
        link = plan.client._session.link
        self._pace, self._now = Pace(plan.loop, plan.loan, link.shares_memory), link.now
        self._position = position  # at which the current leg began
        self._state = state  # at that position, if there are checkpoints
        self._resident: Sequence[GlobalData] | None = None  # the same, on the devices
        self._leg: Leg | None = None
        self._journal: list[Chunk] = []  # fed to the current leg
        self._backlog = deque[Chunk]()  # read, and yet to be fed
        self._delivered = position.step  # the first step whose outputs the user has not had
        self._end = math.inf  # where the callback has stopped the run
        self._saved_step, self._saved_at = position.step, self._now()
        self._is_dirty = False  # whether the devices may hold a run or its leftovers
        self._user_failed = False

    def complete(self) -> State:
        plan = self._plan
        device = self._device
        refuse_reentry(device)
        with device.lease.held(self._vacate):
            try:
                self._persevere()
            except ReplicaLostError:
                if not self._user_failed:  # a reset would hold the news back until a worker came
                    device.has_leftovers, self._is_dirty = True, False
                raise
            finally:
                with contextlib.suppress(ReplicaError):  # the first error says more
                    self._clean()
        if plan.checkpointer:
            self._save(plan.checkpointer)
        elif self._resident is not None:
            return self._state.downloaded(plan.client, self._resident, exact=False)
        return self._state

    def _persevere(self) -> None:
        failures, reached = 0, None
        while self._has_more():
            try:
                self._is_dirty |= self._device.has_leftovers
                self._clean()
                self._run_leg()
            except ReplicaLostError as error:
                if self._user_failed or not self._plan.checkpointer:
                    raise
                before, reached = reached, (self._position.step, self._delivered)
                failures = failures + 1 if reached == before else 1
                if failures > self._plan.max_failures:
                    raise ReplicaLostError(
                        f"{error}; giving up after {failures} failure(s) without progress, "
                        f"but the same call resumes from step {self._saved_step:,}"
                    ) from None
                _log.warning("%s; going on from step %d", error, self._position.step)
                self._resident = None
                self._rewind()

    def _run_leg(self) -> None:
        plan, client = self._plan, self._plan.client
        self._is_dirty = True
        if self._resident is None:
            self._resident = self._state.uploaded(client, plan.device)
        first = self._position.step
        leg = self._leg = Leg(
            client, plan.device, plan.loop, plan.executable, self._resident, first
        )
        self._feed(leg)
        result = leg.finish()
        self._deliver(leg)
        if leg.fed > self._end:
            self._rewind()
        else:
            self._advance(leg.fed, self._state.leaves_of(client, result))
        self._is_dirty = False

    def _feed(self, leg: Leg) -> None:
        plan = self._plan
        every = plan.checkpoint_every
        boundary = (leg.fed // every + 1) * every if every else math.inf
        deadline, room, then = leg.started_at + self._leg_seconds(), _JOURNAL_BYTES, leg.started_at
        while chunk := self._next_chunk(leg, boundary):
            if plan.callback or plan.checkpointer:
                self._journal.append(chunk)
                room -= chunk.held_bytes
            leg.feed(chunk, plan.loan)
            steps, now = self._deliver(leg), self._now()
            if steps:
                self._pace.observe(steps, now - then)
            if (then := now) > deadline or room < 0:
                break

    def _leg_seconds(self) -> float:
        if self._plan.callback:
            return _STOP_SECONDS
        return CHECKPOINT_SECONDS if self._plan.checkpointer else math.inf

    def _next_chunk(self, leg: Leg, boundary: float) -> Chunk | None:
        wanted = min(boundary, self._end) - leg.fed
        if wanted <= 0 or not self._has_more() or not leg.is_open:  # reading may vacate the leg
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
            with self._user_code():
                if chunk := self._reader.read(self._pace.steps):
                    self._backlog.append(chunk)
        return bool(self._backlog)

    def _deliver(self, leg: Leg) -> int:
        """Hands on the outputs that the user has not had, and says for how many steps any came."""
        steps = 0
        while leg.arrived:
            first, leaves = leg.arrived.popleft()
            start, last = self._delivered, first + len(leaves[0])
            steps += last - first
            if start >= min(last, self._end):
                continue
            self._call_back(range(start, last), [leaf[start - first :] for leaf in leaves[1:]])
            self._delivered = int(min(last, self._end))
            leaves = [leaf[start - first : self._delivered - first] for leaf in leaves]
            if self._plan.keeps_outputs:
                self._outputs.append(leaves)
            self._plan.report(self._delivered, leaves[1:])
        return steps

    def _call_back(self, steps: range, leaves: list[Array]) -> None:
        if (callback := self._plan.callback) is None:
            return
        if self._plan.keeps_outputs:
            leaves = [leaf.copy() for leaf in leaves]  # the callback may change them
        with self._user_code():
            for step, *outputs in zip(steps, *leaves):
                answer = callback(step, outputs)
                if answer is True or answer is np.True_:
                    self._end = step + 1
                    return

    def _advance(self, step: int, resident: Sequence[GlobalData]) -> None:
        plan = self._plan
        if plan.checkpointer:
            self._state = self._state.downloaded(plan.client, resident, exact=True)
        checksums = self._journal[-1].checksums if self._journal else ()
        self._position = Position(step, checksums[-1] if checksums else 0)
        self._resident, self._journal, self._leg = resident, [], None
        if plan.checkpointer and self._is_save_due():
            self._save(plan.checkpointer)

    def _is_save_due(self) -> bool:
        if every := self._plan.checkpoint_every:
            return self._position.step % every == 0
        return self._now() - self._saved_at >= CHECKPOINT_SECONDS

    def _save(self, checkpointer: Checkpointer) -> None:
        # While steps are being repeated, the outputs are ahead of the state.
        if self._saved_step < self._position.step == self._delivered:
            checkpointer.save(self._position, self._state, self._outputs)
            self._saved_step, self._saved_at = self._position.step, self._now()

    def _rewind(self) -> None:
        self._backlog.extendleft(reversed(self._journal))
        self._journal, self._leg = [], None

    def _vacate(self) -> None:
        if self._leg:
            self._leg.vacate()

    def _clean(self) -> None:
        self._leg = None
        if self._is_dirty:
            self._plan.client.reset_device(self._plan.device)
            self._is_dirty = False

    @contextlib.contextmanager
    def _user_code(self) -> Iterator[None]:
        """No error from here is recovered from, since the user's code did not finish."""
        try:
            with self._device.lease.lent(self._vacate):
                yield
        except BaseException:
            self._user_failed = True
            raise
