"""Starts runs, and turns the coordinator's answers into results.

A run starts in one of two ways. `Executor.run_direct` posts it to idle workers through shared
memory. `Executor.submit` has the coordinator queue it. A direct run that fails, or lasts longer
than `DIRECT_SECONDS`, is promoted: it is submitted as already started. So every timeout, cancel,
deadlock and failure is handled in one place, the coordinator.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Generic, TypeVar

from compiler.errors import DeadlockError, ReplicaError
from replica.client.buffers.global_data import GlobalData, donate, pack_arguments
from replica.client.devices import deadlocks
from replica.client.devices.logical_device import LogicalDevice, ValueLayout, claim_devices
from replica.client.devices.stale_queues import ProgramQueues
from replica.client.running.executable import LoadedProgram
from replica.client.running.pending_launch import PendingLaunch, collect_results
from replica.client.running.preparation import PreparedLaunch
from replica.client.session import Results, Session
from replica.protocol import messages
from replica.protocol.messages import Failure
from transport.threads import running_user_code

T = TypeVar("T")

_log = logging.getLogger("replica.client")

DIRECT_SECONDS = 0.1

_DEADLOCK = Failure.of(
    DeadlockError(f"deadlock: the client waits for a run that cannot go on. {deadlocks.ADVICE}")
)


class Executor:
    """Numbers and starts one client's runs, from any thread."""

    def __init__(self, session: Session, last_run: int) -> None:
        self._session, self._seeds = session, session.seeds
        self._numbers = itertools.count(last_run + 1)
        self._sending = threading.Lock()  # so that runs are sent in the order of their numbers

    def run_direct(
        self,
        device: LogicalDevice,
        program: LoadedProgram,
        arguments: Sequence[GlobalData],
        timeout: float | None,
        seed: int | None = None,
        result_layout: ValueLayout | None = None,
        donated: Sequence[GlobalData] = (),
    ) -> GlobalData | None:
        """Posts a run and waits for it. Returns None, having run nothing, if that cannot be done.

        It needs shared memory, an idle device, and arguments that fit as they are, which it checks
        itself. Every line here is paid for by each step of a training loop.
        """
        epoch, gate = device.epoch, device.gate
        if epoch is None or gate.claims or gate.lock.locked() or not program.can_run_direct:
            return None
        if program.queue_uses:
            device.stale_queues.admit_run(device.handle, program.queue_uses)
        signature = program.signature(epoch)
        with gate.lock:
            queue, offsets = epoch.launch_queue, pack_arguments(arguments, signature.keys)
            if queue is None or offsets is None or gate.claims:
                return None
            if _log.isEnabledFor(logging.DEBUG):
                _log.debug("a direct request runs %s on handle %d", program, device.handle)
            block = device.allocator.allocate(signature.result.nbytes)
            layout, number = result_layout or signature.result, next(self._numbers)
            seed = next(self._seeds) if seed is None else seed
            seconds = DIRECT_SECONDS if timeout is None else min(timeout, DIRECT_SECONDS)
            if device.failures.latest:
                device.failures.note_new_run()
            try:
                nanoseconds = queue.run(
                    number, program.slot, seed, block.offset, offsets, seconds, signature.events
                )
            except BaseException:  # Ctrl-C, with the run perhaps under way
                prepared = PreparedLaunch(program, signature, arguments, seed, layout)
                self._send([PendingLaunch(prepared, block, number)], None, _first).cancel()
                raise
            if nanoseconds >= 0:
                profile = (nanoseconds, queue.cycles, ())
            else:
                prepared = PreparedLaunch(program, signature, arguments, seed, layout, (), seconds)
                future = self._send([PendingLaunch(prepared, block, number)], timeout, _first)
        if donated:
            donate(donated)
        return GlobalData(layout, block, None, profile) if nanoseconds >= 0 else future.result()

    def run(self, launch: PreparedLaunch, timeout: float | None) -> GlobalData:
        """Runs and waits: directly if it can, and else through the coordinator."""
        program, signature, arguments, seed, layout, donated, elapsed = launch
        device = signature.epoch.device
        if not elapsed and (
            result := self.run_direct(device, program, arguments, timeout, seed, layout, donated)
        ):
            return result
        return self.submit([launch], timeout, _first).result()

    def submit(
        self,
        launches: Sequence[PreparedLaunch],
        timeout: float | None,
        select: Callable[[list[GlobalData]], T],
    ) -> RunFuture[T]:
        """Has the coordinator start launches together, after all earlier runs on their devices.

        The future gives `select` of their results.
        """
        future = self._send([PendingLaunch(launch) for launch in launches], timeout, select)
        for launch in launches:
            donate(launch.donated)
        return future

    def _send(
        self,
        launches: Sequence[PendingLaunch],
        timeout: float | None,
        select: Callable[[list[GlobalData]], T],
    ) -> RunFuture[T]:
        request, answer = self._session.new_request(is_timed_run=timeout is not None)
        devices = [launch.device for launch in launches]
        future, parts = RunFuture[T](devices, request), []
        for launch, device in zip(launches, devices):
            _log.debug("request %d runs %s on handle %d", request, launch.program, device.handle)
            parts.append(ProgramQueues(device.handle, launch.program.queue_uses))
        elapsed, uses_queues = sum(each.elapsed for each in launches), any(p.uses for p in parts)
        if launches[0].already_started:
            devices[0].gate.claim_with_lock_held(request)
        else:
            claim_devices(devices, request)
        answer.add_done_callback(functools.partial(self._on_answer, launches, future, select))
        with self._sending:
            number = next(self._numbers)
            numbered = tuple(launch.message(number) for launch in launches)
            message = messages.SubmitRun(request, numbered, timeout, elapsed, uses_queues)
            if uses_queues:
                devices[0].stale_queues.send(message, parts)
            else:
                self._session.link.send(message)
        return future

    def _on_answer(
        self,
        launches: Sequence[PendingLaunch],
        future: RunFuture[T],
        select: Callable[[list[GlobalData]], T],
        answer: Future[Results],
    ) -> None:
        error, devices = answer.exception(), future._devices
        failure = Failure.of(error) if error else None
        for device in devices:
            if failure:
                device.failures.record(failure)
        devices[0].stale_queues.note_answered(future._request, failure)
        for device in devices:
            device.gate.release(future._request)
        if future.cancelled():
            future._mark_raised()
        _log.debug("request %d has ended: %s", future._request, error or "ok")

        def resolve() -> None:
            with contextlib.suppress(InvalidStateError):  # it was cancelled
                if error:
                    return future.set_exception(error)
                try:
                    future.set_result(select(collect_results(launches, answer.result())))
                except ReplicaError as unreadable:
                    future.set_exception(unreadable)

        if not error and any(launch.reads_from_workers for launch in launches):
            self._session.background.submit(resolve)  # the link's thread must not wait
        else:
            resolve()


def _first(results: list[GlobalData]) -> GlobalData:
    return results[0]


class RunFuture(Future[T], Generic[T]):
    """The future of a submitted run. `cancel` also stops a program that is running."""

    def __init__(self, devices: Sequence[LogicalDevice], request: int) -> None:
        super().__init__()
        self._devices, self._session, self._request = devices, devices[0].session, request
        self._has_callbacks = False
        self._session.link.track(self, RunFuture._is_awaited)

    def cancel(self) -> bool:
        with self._condition:
            was_done = self.done()
            if super().cancel() and not was_done:
                self.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`
                self._devices[0].stale_queues.note_cancelled(self._request)
                self._session.link.send(messages.Cancel(self._request))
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
        """Has `fn` called when the run ends, on a thread where it is free to use the client."""
        if self.done():
            super().add_done_callback(fn)
        else:
            self._has_callbacks, executor = True, self._session.done_callbacks
            call = running_user_code()(fn)
            super().add_done_callback(lambda _: executor.submit(lambda: call(self)))

    def _is_awaited(self) -> bool:
        """Whether asyncio or `concurrent.futures.wait` waits for it. The latter calls no method."""
        return not self.done() and bool(self._has_callbacks or self._waiters)

    def _wait(self, timeout: float | None) -> None:
        if self._session.is_forked and not self.done():
            self._session.check_open()
        try:
            if timeout is None:
                self._wait_for_end()
            elif not self.done():
                self._session.link.wait(self, timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise
        if self.done() and (self.cancelled() or super().exception()):
            self._mark_raised()

    def _wait_for_end(self) -> None:
        link, seconds = self._session.link, self._session.stall_seconds
        deadlock = deadlocks.ClientDeadlockDetector(self._session)
        while not self.done():
            link.wait(self, seconds)
            seconds = deadlocks.CHECK_SECONDS
            with contextlib.suppress(ReplicaError):  # the link has broken, which ends the run too
                if not self.done() and deadlock.is_proved():
                    link.send(messages.Cancel(self._request, _DEADLOCK))

    def _mark_raised(self) -> None:
        for device in self._devices:
            device.failures.mark_raised()
