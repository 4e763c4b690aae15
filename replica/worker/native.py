"""`NativeDevice`: a real worker's device, whose runs stay in the transport's native code."""

from __future__ import annotations

import os
import queue
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.types import Array
from compiler.lir.target import native_target
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import Program, Site
from replica import machine
from replica.protocol.messages import Launch, Load, Prepare, WorkerInfo
from replica.protocol.roster import Roster, decode_neighbours
from replica.thread_queues import SerialExecutor
from replica.worker.calls import DeferredCall, HostCalls, QueueCall
from replica.worker.core import OnRunEnd
from transport.device.affinity import CpuDemand
from transport.device.bindings import StoppedError
from transport.device.executor import DeviceExecutor
from transport.net.network import PeerNetwork
from transport.shm.device_memory import DeviceMemory
from transport.shm.launch_queue import LaunchQueue
from transport.status import ExecutorState, ExecutorStatus
from transport.threads import become_service_thread

_ABORT_POLL_SECONDS = 0.02
_LOOPBACK = ("tcp://127.", "tcp://[::1]")


def _demand(worker: WorkerInfo) -> CpuDemand:
    is_allowed = np.unpackbits(np.frombuffer(worker.cpus, np.uint8), bitorder="little")
    return CpuDemand(worker.threads, tuple(np.flatnonzero(is_allowed).tolist()), worker.cores)


class NativeDevice:
    """A `WorkerDevice` in shared memory, with a thread that runs programs and threads that wait."""

    def __init__(self, threads: int, network: PeerNetwork | None) -> None:
        self._network, self.memory = network, DeviceMemory.create()
        if network:  # started by another, and so perhaps in a container of its own
            self.memory.lend()
        self._launches = LaunchQueue([self.memory])
        self._executor: DeviceExecutor | None = None  # made once it is known which replica this is
        self._peers = {self.memory.locator: self.memory}
        self._awaits_client = False  # native code counts the time in a callback as computing
        self._run_waiter = SerialExecutor("replica-run")  # so a stop is answered after its run
        self._queue_pool = ThreadPoolExecutor(sys.maxsize, "replica-queue", become_service_thread)
        self.info = WorkerInfo(
            host=machine.host_name(),
            pid=os.getpid(),
            target=native_target().name,
            threads=threads,
            cores=machine.usable_cores(),
            memory_bytes=machine.usable_memory_bytes(),
            heap_bytes=self.memory.heap_bytes,
            locator=self.memory.locator,
            address=network.address if network else "",
            cpus=np.packbits(np.bincount([*os.sched_getaffinity(0)]), bitorder="little").tobytes(),
        )

    def prepare(self, prepare: Prepare) -> None:
        roster = Roster.from_bytes(prepare.roster)
        neighbours = decode_neighbours(prepare.neighbours)
        replica = prepare.device % len(roster.hosts)
        if self._executor and prepare.forget_client:
            self._executor.close()  # with its routes
            self._executor = None
        if self._executor is None:
            self._executor = DeviceExecutor(self.memory, replica, self.info.threads, self._network)
        living = {worker.locator for worker in neighbours.values()}
        self._peers = {key: memory for key, memory in self._peers.items() if key in living}
        peers = [
            self._attach(neighbours[device]) if device in neighbours else self._checked(*remote)
            for device, remote in enumerate(zip(*roster), prepare.device - replica)
        ]
        first = prepare.device - replica
        demands = {device - first: _demand(worker) for device, worker in neighbours.items()}
        self._executor.connect(peers, roster.hosts, demands)

    def _attach(self, neighbour: WorkerInfo) -> DeviceMemory:
        if neighbour.locator not in self._peers:
            self._peers[neighbour.locator] = DeviceMemory.attach(neighbour.locator)
        return self._peers[neighbour.locator]

    def _checked(self, host: str, address: str) -> str:
        """The address of a worker on another host."""
        if address.startswith(_LOOPBACK) and not self.info.address.startswith(_LOOPBACK):
            raise FailedPreconditionError(
                f"a worker on {host} listens on {address}, which {self.info.host} cannot "
                "reach; give it --listen, or --connect with an address that other hosts share"
            )
        return address

    def load(self, load: Load, calls: HostCalls) -> Program:
        def host_call(site: Site, operands: list[Array], results: list[Array]) -> None:
            ready = queue.SimpleQueue[DeferredCall]()
            calls.start(load, program.sites.index(site), site, (operands, results), ready.put)
            self._awaits_client = site.callback is not None
            try:
                write_results = self._take_unless_aborted(ready)
            finally:
                self._awaits_client = False
            write_results()

        assert self._executor
        program = Program.from_bytes(load.program)
        loaded, number = LoadedProgram(program), load.replica_id(self._executor.replica)
        on_receive = calls.record if load.recorded else None
        self._executor.bind(load.slot, program, loaded, host_call, on_receive, number)
        return program

    def _take_unless_aborted(self, ready: queue.SimpleQueue[DeferredCall]) -> DeferredCall:
        while True:
            try:
                return ready.get(timeout=_ABORT_POLL_SECONDS)
            except queue.Empty:
                if self.memory.control.abort:
                    raise StoppedError from None

    def unload(self, slot: int) -> None:
        assert self._executor
        self._executor.unbind(slot)

    def route(self, channel: int, sender: WorkerInfo) -> DeviceMemory:
        assert self._executor
        is_near = sender.host == self.info.host
        source = self._attach(sender) if is_near else self._checked(sender.host, sender.address)
        self._executor.route(channel, source)
        # Values from another host are fetched into this device's own queue.
        return self.memory if isinstance(source, str) else source

    def start(self, launch: Launch, on_end: OnRunEnd) -> None:
        def await_end() -> None:
            if launch.already_started:
                self._launches.join()
            else:
                self._launches.join_alone()
            [outcome] = self._launches.outcomes()
            assert outcome
            on_end(outcome, self._executor.failure if self._executor else None)

        if not launch.already_started:
            request = (launch.number, launch.slot, launch.seed, launch.results, launch.arguments)
            self._launches.start(*request, launch.counters, launch.events)
        self._run_waiter.submit(await_end)

    def stop(self, on_stopped: Callable[[], None]) -> None:
        def await_stop() -> None:
            while not self._launches.join(_ABORT_POLL_SECONDS):
                self.memory.abort()  # again, in case the run had not yet been taken up
            on_stopped()

        self.memory.abort()
        self._run_waiter.submit(await_stop)

    def status(self) -> ExecutorStatus:
        status = self.memory.status()
        if self._awaits_client and status.state is ExecutorState.COMPUTING:
            return replace(status, state=ExecutorState.WAITING)
        if status.state is ExecutorState.IDLE and not all(self._launches.outcomes()):
            return replace(status, state=ExecutorState.COMPUTING, site=None)  # a run is posted
        return status

    def serve(self, call: QueueCall) -> None:
        self._queue_pool.submit(call.run)

    def deliver_fetched(self) -> None:
        if self._network and self._executor:
            self._network.deliver_fetched()

    def close(self) -> None:
        self._run_waiter.close()
        if self._executor:
            self._executor.close()
        self.memory.close()
