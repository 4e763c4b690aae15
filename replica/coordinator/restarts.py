"""Starts workers for vacant devices, and retries failed starts with exponential back-off.

A device is never given up. Only the calls that wait for it are, after several failed starts in a
row or after `join_seconds`, and the next call begins a new series of attempts.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from replica.coordinator.events import Kill, Spawn
from replica.coordinator.membership import Membership

# The failed starts in a row that end a call's wait. A worker that has never run is likely to be
# misconfigured, while one that has is likely to be short of something for a moment.
FIRST_ATTEMPTS, REPLACEMENT_ATTEMPTS = 5, 8
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 30.0
_LEAST_START_SECONDS = 1.0
_OVERDUE_SECONDS = 5.0  # that later calls wait: enough for a worker that has only just been started


@dataclass
class _Vacancy:
    """A device that has no worker."""

    awaited_until: float  # by calls; infinite once they have been told not to wait
    alive_at: float  # when the present attempt began or last used the CPU; infinite in a back-off
    retry_at: float = math.inf
    last_failure: str = ""  # completes a sentence about a worker that was started for it
    is_overdue: bool = False  # a call has waited for all of `join_seconds`


class WorkerStarter:
    """Tracks the attempts to start each device's worker.

    A start has succeeded only once its worker is ready to run, so a crash loop backs off too.
    """

    def __init__(self, members: Membership, now: float) -> None:
        self._members = members
        devices = range(len(members.records))
        self._vacancies = {device: self._new_vacancy(now) for device in devices}
        self._failures = dict.fromkeys(devices, 0)  # in a row, of the devices that are not ready
        self._hangs = dict.fromkeys(devices, 0)  # each doubles the time that a start may take
        self._has_run: set[int] = set()
        self.next_deadline = now + self._join_seconds  # or later; each tick finds the true one

    def note_busy(self, device: int, now: float) -> None:
        if vacancy := self._vacancies.get(device):
            vacancy.alive_at = now
            vacancy.awaited_until = max(vacancy.awaited_until, now + self._join_seconds)

    def note_joined(self, device: int) -> bool:
        """Returns whether every device now has a worker."""
        self._vacancies.pop(device, None)
        self._hangs[device] = 0
        return not self._vacancies

    def note_ready(self, device: int) -> None:
        self._failures.pop(device, None)
        self._has_run.add(device)

    def restart(self, device: int, reason: str, now: float) -> bool:
        """Replaces a worker that has ended. Returns whether calls should go on waiting for one."""
        vacancy = self._vacancies.setdefault(device, self._new_vacancy(now))
        if device not in self._failures:
            self._failures[device] = 0
            self._spawn(device, now)
            return True
        failures = self._failures[device] = self._failures[device] + 1
        backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** min(failures - 1, 32), _MAX_BACKOFF_SECONDS)
        vacancy.alive_at, vacancy.retry_at = math.inf, now + backoff
        vacancy.last_failure = reason
        self._note_deadline(device)
        has_run = device in self._has_run
        text = f"a new worker for {self._members.name(device)} {reason}; retrying in {backoff:g} s"
        self._members.log(logging.WARNING if has_run else logging.INFO, text)
        if failures < (REPLACEMENT_ATTEMPTS if has_run else FIRST_ATTEMPTS):
            return True
        vacancy.awaited_until = math.inf
        return False

    def start_at_new_home(self, device: int, now: float) -> None:
        """Begins afresh, since what went wrong elsewhere says nothing of this host."""
        self._vacancies[device] = self._new_vacancy(now)
        self._failures[device] = self._hangs[device] = 0
        self._spawn(device, now)

    def await_again(self, devices: Iterable[int], now: float) -> None:
        """Begins a new wait for those of these devices that are vacant."""
        for device in self._vacancies.keys() & devices:
            vacancy = self._vacancies[device]
            limit = _OVERDUE_SECONDS if vacancy.is_overdue else math.inf
            vacancy.awaited_until = now + min(self._join_seconds, limit)
            self._note_deadline(device)

    def retry_now(self, devices: Iterable[int], now: float) -> None:
        """Begins a new series of attempts, without the back-off that the last one had reached."""
        for device in sorted(self._vacancies.keys() & devices):
            self._failures[device] = 0
            if self._vacancies[device].retry_at < math.inf:
                self._spawn(device, now)

    def postpone(self, seconds: float) -> None:
        for vacancy in self._vacancies.values():
            vacancy.awaited_until += seconds
            vacancy.alive_at += seconds

    def on_tick(self, now: float) -> Iterator[tuple[int, str]]:
        """Makes the attempts that are due, and yields each device that is overdue, with why."""
        self.next_deadline = math.inf
        for device, vacancy in sorted(self._vacancies.items()):
            if now >= self._hangs_at(device):
                self._hangs[device] += 1
                self._members.actions.append(Kill(device))
                self._spawn(device, now)
            elif now >= vacancy.retry_at:
                self._spawn(device, now)
            if now >= vacancy.awaited_until:
                vacancy.awaited_until, vacancy.is_overdue = math.inf, True
                cause = vacancy.last_failure and f"; the last to fail {vacancy.last_failure}"
                yield device, f"did not join within {self._join_seconds:g} s{cause}"
            self._note_deadline(device)

    @property
    def _join_seconds(self) -> float:
        return self._members.timing.join_seconds

    def _new_vacancy(self, now: float) -> _Vacancy:
        return _Vacancy(now + self._join_seconds, now)

    def _hangs_at(self, device: int) -> float:
        seconds = max(self._join_seconds, _LEAST_START_SECONDS)
        return self._vacancies[device].alive_at + seconds * (1 << self._hangs[device])

    def _note_deadline(self, device: int) -> None:
        vacancy = self._vacancies[device]
        deadlines = vacancy.awaited_until, vacancy.retry_at, self._hangs_at(device)
        self.next_deadline = min(self.next_deadline, *deadlines)

    def _spawn(self, device: int, now: float) -> None:
        vacancy = self._vacancies[device]
        vacancy.alive_at, vacancy.retry_at = now, math.inf
        self._note_deadline(device)
        self._members.actions.append(Spawn(device, self._members.homes[device]))
