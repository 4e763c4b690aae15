"""Starts runs: straight through shared memory when it can, and else through the coordinator."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from compiler.errors import FailedPreconditionError, ReplicaError
from compiler.hlo.values import HostValue
from placer.assignment import check_index
from replica import protocol
from replica.client import timeline
from replica.client.arguments import placed_arguments
from replica.client.executable import Executable
from replica.client.global_data import GlobalData, download, form_of
from replica.client.handles import ExecutionOptions
from replica.client.link import Results, Session
from replica.client.logical_device import Block, LogicalDevice, Residence
from replica.client.profile import StepProfile
from replica.client.snapshot import record
from replica.protocol import Failure, Launch, Timed
from replica.protocol.packing import EMPTY

T = TypeVar("T")

_log = logging.getLogger("replica.client")

# A direct run that lasts longer is handed to the coordinator, which watches over it from then on.
DIRECT_SECONDS = 0.1

_SEED_MASK = (1 << 64) - 1
_COUNTER_BYTES = 16  # cycles and calls


@dataclass
class Prepared:
    """A launch, and all that must stay alive until it ends."""

    executable: Executable
    residence: Residence
    launch: Launch
    result: GlobalData
    blocks: list[Block | None]
    arguments: Sequence[GlobalData] = ()  # as they lie on the device
    donated: Sequence[GlobalData] = ()
    recorded_arguments: Sequence[Sequence[HostValue]] = ()  # by replica


class Execution(Future[T], Generic[T]):
    """A run's future. `cancel` also stops a program that is running."""

    def __init__(self, devices: Sequence[LogicalDevice], request: int) -> None:
        super().__init__()
        self._devices, self._session, self._request = devices, devices[0].session, request

    def cancel(self) -> bool:
        with self._condition:
            was_done = self.done()
            if super().cancel() and not was_done:
                self.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`
                self._session.link.send(protocol.Cancel(self._request))
            return self.cancelled()

    def running(self) -> bool:
        return not self.done()

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """`fn` gets a thread on which it is free to use the client."""
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda _: self._session.done_callbacks.add(lambda: fn(self)))

    def _settle(self, outcome: T | BaseException) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            if isinstance(outcome, BaseException):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)

    def _wait(self, timeout: float | None) -> None:
        if self._session.pid != os.getpid() and not self.done():
            self._session.check_open()
        try:
            if not self.done():
                self._session.link.wait(self, timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise
        if self.done() and (self.cancelled() or super().exception()):
            self._note_raised()

    def _note_raised(self) -> None:
        for device in self._devices:
            device.failure_was_raised = True


class Executor:
    def __init__(self, session: Session, last_run: int) -> None:
        self._session = session
        self._numbers = itertools.count(last_run + 1)
        self._sending = threading.Lock()  # so that runs are sent in the order of their numbers
        self._seeds = itertools.count(session.link.first_seed())

    def run_directly(
        self,
        device: LogicalDevice,
        executable: Executable,
        arguments: Sequence[Any],
        timeout: float | None,
        prepared: Prepared | None = None,
    ) -> GlobalData | None:
        """Runs and waits, if the device is idle and the arguments fit as they are; else None.

        Every line here is paid for by each step of a training loop.
        """
        residence, gate = device.residence, device.gate
        if residence is None or device.claims or gate.locked() or not executable._is_direct:
            return None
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
                nanoseconds = launcher.run(*request, patience)
            except BaseException:  # Ctrl-C, with the run perhaps under way
                self._hand_over(residence, executable, arguments, result, request, None).cancel()
                raise
            if nanoseconds >= 0:
                result._timing = (nanoseconds, launcher.cycles)
                return result
            execution = self._hand_over(residence, executable, arguments, result, request, timeout)
        return execution.result()

    def run(self, prepared: Prepared, timeout: float | None) -> GlobalData:
        device, arguments = prepared.residence.device, prepared.arguments
        try:
            result = self.run_directly(device, prepared.executable, arguments, timeout, prepared)
            return result or self.submit([prepared], timeout, _only).result()
        finally:
            if prepared.donated:
                with device.exclusive():
                    _donate(prepared)

    def prepare(
        self,
        residence: Residence,
        executable: Executable,
        arguments: Sequence[GlobalData | HostValue],
        options: ExecutionOptions,
    ) -> Prepared:
        device, replicas = residence.device, range(len(residence.workers))
        _refuse_reentry(device)
        numbers = [check_index("an argument to donate", n, len(arguments)) for n in options.donate]
        donated = [arguments[n] for n in numbers if isinstance(arguments[n], GlobalData)]
        form = executable._signature(residence).result
        if options.keep is not None:
            kept = {check_index("a replica to keep", r, len(replicas)) for r in options.keep}
            form = form_of(
                residence, tuple(form.shapes[r] if r in kept else EMPTY for r in replicas)
            )
        placed = placed_arguments(residence, executable, arguments)
        result = device.allocate(executable._signature(residence).result.nbytes)
        counters = _zeroed_counters(residence, executable)
        launch = Launch(
            device.handle,
            residence.epoch,
            0,  # numbered as it is sent
            executable._slot,
            next(self._seeds) if options.seed is None else int(options.seed) & _SEED_MASK,
            result.offset,
            b"".join([argument._words for argument in placed]),
            counters.offset if counters else None,
        )
        blocks = [result, counters, *(argument._live_block() for argument in placed)]
        prepared = Prepared(executable, residence, launch, GlobalData(form, result), blocks)
        prepared.arguments, prepared.donated = placed, donated
        if executable.options.snapshot:
            prepared.recorded_arguments = [[download(a, r) for a in placed] for r in replicas]
        return prepared

    def submit(
        self,
        runs: Sequence[Prepared],
        timeout: float | None,
        outcome: Callable[[list[GlobalData]], T],
        elapsed: float = 0.0,
    ) -> Execution[T]:
        """Has the coordinator start these together, after all that it was given before."""
        request, answer = self._session.expect()
        devices = [run.residence.device for run in runs]
        execution = Execution[T](devices, request)
        answer.add_done_callback(functools.partial(self._on_answer, runs, execution, outcome))
        try:
            for run, device in zip(runs, devices):
                _log.debug(
                    "request %d runs %s on handle %d", request, run.executable, device.handle
                )
                if run.launch.posted:
                    device.claims.add(request)  # this thread has the gate already
                else:
                    device.claim(request)
                    _donate(run)
        finally:  # even on Ctrl-C, since only an answer gives the claims back
            with self._sending:
                number = next(self._numbers)
                launches = tuple(replace(r.launch, number=r.launch.number or number) for r in runs)
                self._session.link.send(protocol.Run(request, launches, timeout, elapsed))
        return execution

    def _hand_over(
        self,
        residence: Residence,
        executable: Executable,
        arguments: Sequence[GlobalData],
        result: GlobalData,
        request: tuple[int, int, int, int, bytes],
        timeout: float | None,
    ) -> Execution[GlobalData]:
        launch = Launch(residence.device.handle, residence.epoch, *request, posted=True)
        blocks = [data._block for data in (result, *arguments)]
        prepared = Prepared(executable, residence, launch, result, blocks)
        return self.submit([prepared], timeout, _only, min(timeout or 0.0, DIRECT_SECONDS))

    def _on_answer(
        self,
        runs: Sequence[Prepared],
        execution: Execution[T],
        outcome: Callable[[list[GlobalData]], T],
        answer: Future[Results],
    ) -> None:
        error = answer.exception()
        for run in runs:
            if error:
                run.residence.device.note_failure(Failure.of(error))
            run.residence.device.claims.discard(execution._request)
        if execution.cancelled():
            execution._note_raised()
        _log.debug("request %d has ended: %s", execution._request, error or "ok")

        def conclude() -> None:
            try:
                execution._settle(error or outcome(_results(runs, answer.result())))
            except ReplicaError as unreadable:
                execution._settle(unreadable)

        is_read = any(r.executable.options.snapshot or r.launch.counters is not None for r in runs)
        if error or not is_read:
            conclude()
        else:
            self._session.errands.add(conclude)  # it reads from the workers, so not on this thread


def _only(results: list[GlobalData]) -> GlobalData:
    return results[0]


def _refuse_reentry(device: LogicalDevice) -> None:
    thread, ordinal = device.session.called_back or (None, -1)
    if thread == threading.get_ident() and ordinal in device.ordinals:
        raise FailedPreconditionError(
            f"a callback cannot start a run on device handle {device.handle}, "
            "whose program is waiting for that callback"
        )


def _donate(run: Prepared) -> None:
    for data in run.donated:
        if not data.freed:
            data._free("donated to a run")


def _zeroed_counters(residence: Residence, executable: Executable) -> Block | None:
    """They are followed by the record of events, which has room only if the run is traced."""
    device, options, replicas = residence.device, executable.options, len(residence.workers)
    nbytes = len(executable._program.steps) * _COUNTER_BYTES
    if not (nbytes and (options.profile or options.trace)):
        return None
    capacity = device.session.timeline.capacity(replicas) if options.trace else 0
    block = device.allocate(nbytes + timeline.record_bytes(capacity))
    for access in map(residence.access, range(replicas)):
        with access.writing(block.offset, nbytes + timeline.HEADER_BYTES) as counters:
            counters[:] = 0
            counters[nbytes:].view(np.int64)[0] = capacity
    return block


def _results(runs: Sequence[Prepared], timings: Sequence[Timed]) -> list[GlobalData]:
    replicas = len(timings) // len(runs)
    for index, run in enumerate(runs):
        own = timings[index * replicas : (index + 1) * replicas]
        slowest = max(own, key=lambda timed: timed.nanoseconds)
        run.result._timing = (slowest.nanoseconds, slowest.cycles, _step_profiles(run))
        if run.executable.options.trace and run.launch.counters is not None:
            program, session = run.executable._program, run.residence.device.session
            events = run.launch.counters + len(program.steps) * _COUNTER_BYTES
            session.timeline.add(program, run.residence, events, own)
        if run.executable.options.snapshot:
            results = [download(run.result, replica) for replica in range(replicas)]
            run.result.snapshot = record(
                run.executable, run.launch.seed, run.recorded_arguments, results, own
            )
    return [run.result for run in runs]


def _step_profiles(run: Prepared) -> tuple[StepProfile, ...]:
    steps, offset = run.executable._program.steps, run.launch.counters
    if offset is None:
        return ()
    accesses = map(run.residence.access, range(len(run.residence.workers)))
    raw = np.stack([access.read(offset, len(steps) * _COUNTER_BYTES) for access in accesses])
    by_step = raw.view(np.uint64).reshape(len(raw), -1, 2).swapaxes(0, 1).tolist()
    return tuple(
        StepProfile(step.name, step.instructions, step.sources, *max(counters))
        for step, counters in zip(steps, by_step)
    )
