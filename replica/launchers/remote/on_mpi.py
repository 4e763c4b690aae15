"""One rank of an MPI job: a worker, and on rank 0 also the coordinator and the user's script."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from compiler.errors import FailedPreconditionError
from placer.topology import Topology
from replica.coordinator import events
from replica.coordinator.settings import checked_size, checked_threads
from replica.launchers.remote.addresses import ADDRESS_VARIABLE, KEYS_VARIABLE
from replica.launchers.remote.server import CoordinatorServer
from replica.machine import host_name
from replica.protocol.messages import Failure, Hello, LogMessage, Message, WorkerLost
from replica.thread_queues import PollableQueue
from replica.worker.process import CoordinatorConnection, serve
from transport.messages.private_addresses import private_address
from transport.messages.sockets import Dialer, Listener
from transport.messages.wire import Packet
from transport.net.backend import MpiBackend, NetBackend
from transport.net.network import PeerNetwork
from transport.threads import service_thread

# With the first three, an MPI library in the script would take itself for rank 0, which is taken.
_NOT_FOR_THE_SCRIPT = ("OMPI_", "PMIX_", "PMI_", KEYS_VARIABLE)
_POLL_SECONDS = 0.05
_SCHEME = "mpi://"
_FIRST_RANK = f"{_SCHEME}0"
_MAX_CPUS = 8192  # Linux's
# What says how many ranks were started. `mpirun` within a Slurm job sets the last as well.
_SIZE_VARIABLES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"


def run_rank(
    command: Sequence[str],
    environment: Mapping[str, str],
    replicas: int | None,
    threads: int,
    topology: Topology | None,
) -> int:
    """Runs this rank until the script ends. Returns its exit status on rank 0, and else 0."""
    world = _world()
    replicas, devices = checked_size(world.size if replicas is None else replicas, world.size)
    threads = checked_threads(threads)
    if topology:
        topology.check_room("workers", devices)
    logging.getLogger("replica").propagate = False  # every line goes to the script's logging
    signal.signal(signal.SIGINT, lambda *_: None)  # the script decides what Ctrl-C stops
    # Every rank must outlive the script, which may write a checkpoint, so it only tells rank 0.
    signal.signal(signal.SIGTERM, lambda *_: world.Isend(b"", 0).Free())
    host_cpus = _cpus_of_this_host(world)
    control, network = MpiBackend(world.Dup()), PeerNetwork(MpiBackend(world.Dup()))
    try:
        if world.rank:
            _work(world.rank, connect_to_coordinator(control), threads, network)
            return 0
        job = _JobServer(world, RankListener(control, world.size), replicas, topology)
        with _running_on(host_cpus):  # or a bound rank 0 would share its core with them
            job.begin(command, environment)
        _work(world.rank, Dialer(job.address), threads, network)
        return job.end()
    except Exception as error:  # the other ranks would wait for this one for ever
        _abort(world, f"rank {world.rank} failed: {Failure.of(error).text}")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # MPI is about to be finalized


def _world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise FailedPreconditionError(
            f"`replica launch` needs an MPI library, and replica's extra `mpi`: {error}"
        ) from None
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise FailedPreconditionError("`replica launch` needs an MPI with MPI_THREAD_MULTIPLE")
    variable = next((name for name in _SIZE_VARIABLES if name in os.environ), None)
    if MPI.COMM_WORLD.size == 1 and variable and (tasks := os.environ[variable]) != "1":
        library = MPI.get_vendor()[0]
        raise FailedPreconditionError(
            f"{tasks} ranks were started ({variable}), but {library}, which mpi4py uses, sees each "
            f"alone. Start them with {library}'s own mpirun, or give srun the option that it "
            "needs, usually --mpi=pmix (`srun --mpi=list` shows the choices)"
        )
    return MPI.COMM_WORLD


def _cpus_of_this_host(world: Any) -> list[int]:
    """The CPUs on which any of this host's ranks may run."""
    from mpi4py import MPI

    is_allowed = np.isin(np.arange(_MAX_CPUS), list(os.sched_getaffinity(0)))
    neighbours = world.Split_type(MPI.COMM_TYPE_SHARED)
    neighbours.Allreduce(MPI.IN_PLACE, is_allowed, MPI.LOR)
    neighbours.Free()
    return np.flatnonzero(is_allowed).tolist()


@contextlib.contextmanager
def _running_on(cpus: Sequence[int]) -> Iterator[None]:
    """Threads and processes that are started in the block keep these CPUs."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def _work(rank: int, connection: CoordinatorConnection, threads: int, network: PeerNetwork) -> None:
    serve(connection, f"{rank:09}", threads, lambda: False, network)
    network.close()
    connection.close()


def _abort(world: Any, reason: str) -> NoReturn:
    print(f"replica: error: {reason}", file=sys.stderr, flush=True)
    world.Abort(1)
    os._exit(1)  # the standard lets an abort return


class _JobServer(CoordinatorServer):
    """Rank 0's coordinator, which serves while the script runs. A lost rank ends the whole job."""

    def __init__(
        self, world: Any, listener: RankListener, replicas: int, topology: Topology | None
    ) -> None:
        super().__init__(listener, replicas, world.size, topology)
        self._world, self.address = world, listener.address
        self._missing_ranks = set(range(world.size))
        self._all_joined = threading.Event()

    def begin(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        kept = {k: v for k, v in environment.items() if not k.startswith(_NOT_FOR_THE_SCRIPT)}
        self._script = subprocess.Popen(command, env=kept | {ADDRESS_VARIABLE: self.address})
        self.open(self._fail)
        threading.Thread(target=self._close_after_script, daemon=True).start()

    def end(self) -> int:
        self.close()
        status = self._script.wait()
        return status if status >= 0 else 128 - status

    def _close_after_script(self) -> None:
        self._await_script()
        # Only a rank that has joined can be told to shut down.
        if not self._all_joined.wait(min(self._timing.join_seconds, threading.TIMEOUT_MAX)):
            rank, seconds = min(self._missing_ranks), self._timing.join_seconds
            self._abort(f"the worker of rank {rank} did not start within {seconds:g} s")
        self.close()

    def _admit(self, peer: bytes, hello: Hello) -> None:
        super()._admit(peer, hello)
        self._missing_ranks.discard(int(hello.name))
        if not self._missing_ranks:
            self.shares_memory = len(self._core.hosts) == 1  # the script is rank 0's child
            self._all_joined.set()

    def _await_script(self) -> None:
        """Passes SIGTERM on to it, once, when any rank has had that signal."""
        is_told = False
        while self._script.poll() is None:
            if not is_told and (is_told := self._world.Iprobe()):
                self._script.terminate()
            time.sleep(_POLL_SECONDS)

    def _fail(self, failure: Message) -> None:
        assert isinstance(failure, Failure)
        self._abort(f"{failure.text}. The job ends; run it again to resume a checkpoint")

    def _abort(self, reason: str) -> None:
        self._script.kill()
        _abort(self._world, reason)

    def _perform(self, action: events.Action) -> None:
        match action:
            case events.ToClient(WorkerLost(failure=failure)):
                self._fail(failure)
            case events.Kill():
                pass  # its `WorkerLost` follows
            case events.Log(level, text, logger):  # this process's own log goes to the coordinator
                self._send_to_client(LogMessage(level, logger, text))
            case _:
                super()._perform(action)


def connect_to_coordinator(backend: NetBackend) -> CoordinatorConnection:
    """Connects a rank other than 0, once rank 0 has sent it the coordinator's address.

    MPI has to be polled, so a rank that can see the coordinator's socket takes that instead.
    """
    while not (announcement := backend.receive(_POLL_SECONDS)):
        pass
    host, address = announcement.header["host"], announcement.header["address"]
    if host == host_name() and os.path.exists(address.removeprefix("ipc://")):
        return Dialer(address)
    return RankDialer(backend)


class _ReceiverThread:
    """Receives from MPI, which has no descriptor that a poller could wait for."""

    def __init__(self, backend: NetBackend, deliver: Callable[[Packet], None]) -> None:
        self._backend, self._deliver = backend, deliver
        self._closed = threading.Event()
        self._thread = service_thread("replica-mpi", self._run)
        self._thread.start()

    def _run(self) -> None:
        while not self._closed.is_set():
            if message := self._backend.receive(_POLL_SECONDS):
                self._deliver(message)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._backend.close()


class RankListener(Listener):
    """On rank 0: a private socket, on which the ranks of other hosts appear as peers too."""

    def __init__(self, backend: NetBackend, ranks: int) -> None:
        super().__init__(private_address())
        self._backend = backend
        self._loopback = Dialer(self.address, beside=self)
        self._receiver = _ReceiverThread(backend, self._loopback.send)
        announcement = Packet({"host": host_name(), "address": self.address})
        for rank in range(1, ranks):
            backend.send(f"{_SCHEME}{rank}", announcement)

    def send(self, peer: bytes, message: Packet) -> bool:
        if not peer.startswith(_SCHEME.encode()):  # ZeroMQ's own names begin with a zero
            return super().send(peer, message)
        self._backend.send(peer.decode(), message)
        return True

    def receive(self, timeout: float | None = None) -> tuple[bytes, Packet] | None:
        match received := super().receive(timeout):
            case (_, Packet({"from": str(rank), "header": dict(header)}, frames)):
                return rank.encode(), Packet(header, frames)
        return received

    def close(self) -> None:
        self._receiver.close()
        self._loopback.close()
        super().close()


class RankDialer:
    """A worker's connection to the `RankListener` of another host."""

    def __init__(self, backend: NetBackend) -> None:
        self._backend = backend
        self._inbox: PollableQueue[Packet] = PollableQueue()
        self._receiver = _ReceiverThread(backend, self._inbox.put)
        self.socket = self._inbox.fileno()

    def send(self, message: Packet) -> None:
        header = {"from": self._backend.address, "header": message.header}
        self._backend.send(_FIRST_RANK, Packet(header, message.frames))

    def receive(self, timeout: float | None = None) -> Packet | None:
        """The next packet, without waiting. Call it until None before polling `socket` again."""
        return next(self._inbox.drain(), None)

    def close(self) -> None:
        self._receiver.close()
        self._inbox.close()
