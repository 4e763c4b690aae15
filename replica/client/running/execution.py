"""Starts runs: straight through shared memory when it can, and else through the coordinator."""

from __future__ import annotations

import functools
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from compiler.errors import ReplicaError
from replica.client.buffers.global_data import GlobalData
from replica.client.devices.logical_device import DeviceEpoch, LogicalDevice
from replica.client.devices.stale_queues import Part
from replica.client.running.executable import Executable
from replica.client.running.future import RunFuture
from replica.client.running.pending_launch import results_of
from replica.client.running.preparation import PreparedLaunch
from replica.client.session import Results, Session
from replica.protocol import messages
from replica.protocol.messages import Failure, Launch

T = TypeVar("T")

_log = logging.getLogger("replica.client")

# A direct run that lasts longer is handed to the coordinator, which watches over it from then on.
DIRECT_SECONDS = 0.1


class Executor:
    def __init__(self, session: Session, last_run: int) -> None:
        self._session = session
        self._numbers = itertools.count(last_run + 1)
        self._sending = threading.Lock()  # so that runs are sent in the order of their numbers
        self._seeds = session.seeds

    def run_directly(
        self,
        device: LogicalDevice,
        executable: Executable,
        arguments: Sequence[Any],
        timeout: float | None,
        prepared: PreparedLaunch | None = None,
    ) -> GlobalData | None:
        """Runs and waits, if the device is idle and the arguments fit as they are; else None.

        Every line here is paid for by each step of a training loop.
        """
        residence, gate = device.residence, device.gate
        if residence is None or device.claims or gate.locked() or not executable._is_direct:
            return None
        if executable._queues and prepared is None:
            device.leftovers.admit_run(device, executable._queues)
        signature = executable._signature(residence)
        with gate:
            try:
                if [argument._key for argument in arguments] != signature.keys:
                    return None
            except (AttributeError, TypeError):
                return None
            launcher = residence.launcher
            if launcher is None or device.claims:
                return None
            words = b"".join([argument._words for argument in arguments])
            if prepared is None:
                block = device.allocate(signature.result.nbytes)
                result, offset = GlobalData(signature.result, block), block.offset
                seed = next(self._seeds)
            else:
                result, offset, seed = prepared.result, prepared.launch.result, prepared.launch.seed
            if _log.isEnabledFor(logging.DEBUG):
                _log.debug("a direct request runs %s on handle %d", executable, device.handle)
            request = (next(self._numbers), executable._slot, seed, offset, words)
            patience = DIRECT_SECONDS if timeout is None else min(timeout, DIRECT_SECONDS)
            device.last_failure = None
            try:
                nanoseconds = launcher.run(*request, patience, signature.events)
            except BaseException:  # Ctrl-C, with the run perhaps under way
                self._hand_over(residence, executable, arguments, result, request, None).cancel()
                raise
            if nanoseconds >= 0:
                result._timing = (nanoseconds, launcher.cycles)
                return result
            execution = self._hand_over(residence, executable, arguments, result, request, timeout)
        return execution.result()

    def run(self, prepared: PreparedLaunch, timeout: float | None) -> GlobalData:
        device, arguments = prepared.residence.device, prepared.arguments
        try:
            if not prepared.elapsed and (
                result := self.run_directly(
                    device, prepared.executable, arguments, timeout, prepared
                )
            ):
                return result
            return self.submit([prepared], timeout, _only).result()
        finally:
            if prepared.donated:
                with device.exclusive():
                    prepared.donate()

    def submit(
        self,
        runs: Sequence[PreparedLaunch],
        timeout: float | None,
        outcome: Callable[[list[GlobalData]], T],
    ) -> RunFuture[T]:
        """Has the coordinator start these together, after all that it was given before."""
        request, answer = self._session.expect()
        devices = [run.residence.device for run in runs]
        execution = RunFuture[T](devices, request)
        if timeout is not None:
            self._session.timed_runs.add(request)
        answer.add_done_callback(functools.partial(self._on_answer, runs, execution, outcome))
        try:
            for run, device in zip(runs, devices):
                _log.debug(
                    "request %d runs %s on handle %d", request, run.executable, device.handle
                )
                if run.launch.already_started:
                    device.claims.add(request)  # this thread has the gate already
                else:
                    device.claim(request)
                    run.donate()
        finally:  # even on Ctrl-C, since only an answer gives the claims back
            with self._sending:
                number = next(self._numbers)
                launches = tuple(replace(r.launch, number=r.launch.number or number) for r in runs)
                parts = [Part(device, run.executable._queues) for run, device in zip(runs, devices)]
                elapsed, uses_queues = sum(r.elapsed for r in runs), any(p.uses for p in parts)
                message = messages.SubmitRun(request, launches, timeout, elapsed, uses_queues)
                if uses_queues:
                    devices[0].leftovers.send(message, parts)
                else:
                    self._session.link.send(message)
        return execution

    def _hand_over(
        self,
        residence: DeviceEpoch,
        executable: Executable,
        arguments: Sequence[GlobalData],
        result: GlobalData,
        request: tuple[int, int, int, int, bytes],
        timeout: float | None,
    ) -> RunFuture[GlobalData]:
        launch = Launch(residence.device.handle, residence.epoch, *request, already_started=True)
        blocks = [data._block for data in (result, *arguments)]
        prepared = PreparedLaunch(executable, residence, launch, result, blocks)
        prepared.elapsed = min(timeout or 0.0, DIRECT_SECONDS)
        return self.submit([prepared], timeout, _only)

    def _on_answer(
        self,
        runs: Sequence[PreparedLaunch],
        execution: RunFuture[T],
        outcome: Callable[[list[GlobalData]], T],
        answer: Future[Results],
    ) -> None:
        error = answer.exception()
        self._session.timed_runs.discard(execution._request)
        failure, devices = Failure.of(error) if error else None, execution._devices
        for device in devices:
            if failure:
                device.note_failure(failure)
        devices[0].leftovers.note_answered(execution._request, failure)
        for device in devices:
            device.claims.discard(execution._request)
        if execution.cancelled():
            execution._note_raised()
        _log.debug("request %d has ended: %s", execution._request, error or "ok")

        def conclude() -> None:
            try:
                execution._settle(error or outcome(results_of(runs, answer.result())))
            except ReplicaError as unreadable:
                execution._settle(unreadable)

        is_read = any(r.executable.options.snapshot or r.launch.counters is not None for r in runs)
        if error or not is_read:
            conclude()
        else:
            self._session.background.submit(
                conclude
            )  # it reads from the workers, so not on this thread


def _only(results: list[GlobalData]) -> GlobalData:
    return results[0]
