"""The worker's side of a device: a native thread that runs bound programs when asked to."""

from __future__ import annotations

import ctypes
import mmap
import threading
from collections.abc import Callable, Hashable, Sequence

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from compiler.runtime.program import Program
from transport.device.affinity import settle
from transport.device.bindings import BoundProgram, HostCall, Loaded, OnReceive
from transport.device.thread_pool import ThreadPool
from transport.native import launches, waits
from transport.native.library import native
from transport.native.records import MAX_REPLICAS, MAX_SLOTS, DeviceRecord, Peer, Tables, Waiter
from transport.native.spin_policy import (
    BETWEEN_RUNS,
    CROWDED,
    IN_A_RUN,
    NAP_SECONDS,
    HostWaiter,
)
from transport.net.network import PeerNetwork, UnreachableError
from transport.shm.device_memory import DeviceMemory
from transport.shm.routes import Routes
from transport.status import Code, ExecutorState

IDLE_SECONDS = 5.0  # after which unused pages are given back


class StoppedError(Exception):
    """Raised by a host call that gave up because its run was stopped, which is no failure."""


class DeviceExecutor:
    """Its methods are for one controlling thread. Runs are started with a `Launcher`."""

    def __init__(
        self,
        memory: DeviceMemory,
        replica: int = 0,
        threads: int = 1,
        crowded: bool = False,
        network: PeerNetwork | None = None,
    ) -> None:
        self.memory, self.replica, self.network = memory, replica, network
        if network is not None:
            network.serve(memory)
        self.addresses: dict[int, str] = {}  # of the replicas on other hosts
        self.hosts: Sequence[Hashable] = ()
        self.failure: BaseException | None = None  # what a callback last raised
        self._patience = patience = CROWDED if crowded else IN_A_RUN
        self.pool = ThreadPool(threads, patience)
        self._peers: Sequence[DeviceMemory | str] = ()  # keeps their memory mapped
        self._peer_records = (Peer * MAX_REPLICAS).from_buffer(_zeros(Peer, MAX_REPLICAS))
        self._slots = (ctypes.c_int64 * MAX_SLOTS).from_buffer(_zeros(ctypes.c_int64, MAX_SLOTS))
        self._tables = Tables()
        self._bound: dict[int, BoundProgram] = {}
        self.routes = Routes(memory)
        self._idler = HostWaiter(BETWEEN_RUNS, IDLE_SECONDS)
        self._record = DeviceRecord(
            memory=memory.address,
            memory_bytes=memory.window.nbytes,
            arena=memory.address + memory.arena_offset,
            replica=replica,
            peers=ctypes.addressof(self._peer_records),
            bindings=ctypes.addressof(self._slots),
            idler=self._idler.address,
            waiter=Waiter(
                spin_ns=patience.spin_ns,
                yield_ns=patience.yield_ns,
                nap_ns=round(NAP_SECONDS * 1e9),
                naps_left=-1,
                abort=memory.abort_address,
                whereabouts=ctypes.addressof(memory.control.whereabouts),
            ),
        )
        self.address = ctypes.addressof(self._record)
        self._recover()
        self._thread = threading.Thread(target=self._serve, name="replica-device", daemon=True)
        self._thread.start()

    def _recover(self) -> None:
        """This memory may have belonged to a worker that died."""
        for queue in self.memory.queues():
            queue.recover()
        control = self.memory.control
        control.whereabouts.activity = ExecutorState.IDLE
        if control.finished.value != control.posted.value:
            control.code = control.whereabouts.code = Code.ABORTED
            native(waits.advance)(ctypes.addressof(control.finished), control.posted.value)

    def _serve(self) -> None:
        while native(launches.serve)(self.address) == Code.TIMED_OUT:
            if not self._idler.stop.value:
                self._release_arena_from(self.memory.arena_offset)
                self.memory.trim_queues()

    def _release_arena_from(self, offset: int) -> None:
        self._record.enlarged_arena_bytes = 0
        self.memory.window.release(offset, self.memory.window.nbytes - offset)

    def connect(
        self, peers: Sequence[DeviceMemory | str], hosts: Sequence[Hashable] | None = None
    ) -> None:
        """Says where each replica lives, this one included. No run may be going on.

        A replica on this host is given by its memory, and any other by its network address.
        `hosts` must be the same list for all replicas; by default they share one host.
        """
        if not self.replica < len(peers) <= MAX_REPLICAS:
            raise InvalidArgumentError(
                f"replica {self.replica} cannot be one of {len(peers)}; the limit is {MAX_REPLICAS}"
            )
        hosts = [None] * len(peers) if hosts is None else list(hosts)
        is_remote = [host != hosts[self.replica] for host in hosts]
        if is_remote != [isinstance(peer, str) for peer in peers]:
            raise InvalidArgumentError(f"exactly the other hosts' replicas need addresses: {hosts}")
        self.addresses = {r: peer for r, peer in enumerate(peers) if isinstance(peer, str)}
        for record, peer in zip(self._peer_records, peers):
            if isinstance(peer, str):
                self._network_to(peer)
            else:
                record.memory = peer.address
        self._peers, self._record.replica_count = tuple(peers), len(peers)
        neighbours = [r for r, remote in enumerate(is_remote) if not remote]
        self._record.waiter.lender = self._peer_records[neighbours[0]].memory
        seat = neighbours.index(self.replica) if self.pool.threads == 1 else None
        thread, waiter = self._thread.native_id or 0, self._record.waiter
        settle(thread, waiter, self._patience, seat, len(neighbours), self._tables)
        if hosts != self.hosts:
            self.hosts = hosts
            for bound in self._bound.values():
                bound.bind_sites()

    def bind(
        self,
        slot: int,
        program: Program,
        loaded: Loaded,
        host_call: HostCall,
        result_offsets: Sequence[int],
        on_receive: OnReceive | None = None,
    ) -> None:
        """Makes a program ready to launch. Its results go to these offsets within one block.

        `host_call(site, operands, results)` and `on_receive(site number, leaves)` run on the
        device's thread, and their arrays are valid only until they return.
        """
        if not 0 <= slot < MAX_SLOTS:
            raise ResourceExhaustedError(f"a device holds {MAX_SLOTS:,} programs at most")
        members = {m for site in program.sites for group in site.groups for m in group}
        if members and max(members) >= len(self.hosts):
            raise FailedPreconditionError(
                f"{program.name} has a collective with replica {max(members)}, but this device "
                f"is connected to {len(self.hosts)} replicas"
            )
        bound = BoundProgram(self, program, loaded, host_call, result_offsets, on_receive)
        self._slots[slot] = bound.address
        self._bound[slot] = bound

    def unbind(self, slot: int) -> None:
        """The program must not be running, though another may be."""
        if (bound := self._bound.pop(slot, None)) is not None:
            self._slots[slot] = 0
            ends = [other.end_offset for other in self._bound.values()]
            if bound.end_offset > (needed := max(ends, default=self.memory.arena_offset)):
                self._release_arena_from(needed)
            self.routes.prune(other.program for other in self._bound.values())

    def route(self, channel: int, sender: DeviceMemory | str | None) -> None:
        """Says where a channel's values come from: a memory on this host, or a network address.

        It may be said during a run, which waits until then. None makes it unknown again.
        """
        if isinstance(sender, str):
            fetch = self._network_to(sender).fetch
            self.routes.fetch_from_afar(channel, lambda: self.guarded(fetch, channel, sender))
        else:
            self.routes.receive_from(channel, sender)

    def _network_to(self, address: str) -> PeerNetwork:
        if self.network is None:
            raise FailedPreconditionError(f"this device has no network to reach {address} by")
        return self.network

    def guarded(self, callback: Callable[..., Code], *arguments: object) -> Code:
        """Calls Python for native code. ctypes would print an exception and let the run go on."""
        try:
            return callback(*arguments)
        except StoppedError:
            return Code.ABORTED
        except BaseException as error:
            self.failure = error
            lost = isinstance(error, UnreachableError)
            return Code.UNREACHABLE if lost else Code.HOST_CALL_FAILED

    def close(self) -> None:
        """Ends any run, and then the threads."""
        self._idler.stop.value = 1
        while self._thread.is_alive():
            self.memory.abort()
            native(waits.rouse)(ctypes.addressof(self.memory.control.posted))
            self._thread.join(0.005)
        self.pool.close()


def _zeros(element: type, count: int) -> mmap.mmap:
    """Room for an array, which costs memory only where it is used."""
    return mmap.mmap(-1, ctypes.sizeof(element) * count, mmap.MAP_PRIVATE)
