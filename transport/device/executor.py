"""Runs programs on a device: a native thread that serves launch requests from shared memory."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from collections.abc import Hashable, Mapping, Sequence

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import Program
from transport.collectives.schedule import CoreSharing
from transport.device.affinity import CpuDemand, Pinning, choose_pinning, is_crowded
from transport.device.bindings import BoundProgram, DeviceContext, HostCall, OnReceive, Routes
from transport.device.thread_pool import ThreadPool
from transport.messages.descriptors import reserve_descriptors
from transport.native import launches, waits
from transport.native.library import native
from transport.native.records import MAX_REPLICAS, MAX_SLOTS, DeviceRecord, Peer, Tables
from transport.native.waits import SLEEP_SECONDS, HostWaiter
from transport.net.network import PeerNetwork
from transport.net.peer_protocol import PeerProtocol
from transport.shm.device_memory import DeviceMemory
from transport.status import Code, ExecutorState
from transport.threads import service_thread

IDLE_SECONDS = 5.0  # after which unused pages are given back
_DESCRIPTORS_PER_DIALED_PEER = 3  # a connection each way, and the socket's own
_PEERS_BEYOND_ONE_PER_HOST = 2 * MAX_REPLICAS.bit_length()  # of halving and doubling, and permutes


class DeviceExecutor:
    """A device's thread, with the programs that are bound to it and the peers that it reaches.

    Its methods are for one controlling thread. Runs are started with a `LaunchQueue`.
    """

    def __init__(
        self,
        memory: DeviceMemory,
        replica: int = 0,
        threads: int = 1,
        network: PeerNetwork | None = None,
    ) -> None:
        self.memory, self.replica = memory, replica
        if network is not None:
            network.attach(memory)
        self._node: int | None = None  # on which its memory is placed
        self._peers: Sequence[DeviceMemory | str] = ()  # keeps their memory mapped
        self._peer_records = (Peer * MAX_REPLICAS).from_buffer(_zeros(Peer, MAX_REPLICAS))
        self._slots = (ctypes.c_int64 * MAX_SLOTS).from_buffer(_zeros(ctypes.c_int64, MAX_SLOTS))
        self._tables = Tables()
        self._bound: dict[int, BoundProgram] = {}
        self._idle_waiter = HostWaiter(waits.BETWEEN_RUNS, IDLE_SECONDS)
        self._record = DeviceRecord(
            memory=memory.address,
            memory_bytes=memory.mapping.nbytes,
            arena=memory.address + memory.arena_offset,
            replica=replica,
            peers=ctypes.addressof(self._peer_records),
            bindings=ctypes.addressof(self._slots),
            idle_waiter=self._idle_waiter.address,
            waiter=waits.IN_A_RUN.waiter(
                memory.abort_address, memory.control.status, SLEEP_SECONDS
            ),
        )
        pool, address = ThreadPool(threads), ctypes.addressof(self._record)
        self._context = DeviceContext(memory, replica, pool, Routes(memory), network, address)
        self._recover()
        self._thread = service_thread("replica-device", self._serve)
        self._thread.start()

    @property
    def failure(self) -> BaseException | None:
        """What a host call or the network last raised during a run."""
        return self._context.failure

    def _recover(self) -> None:
        """Cleans up after a worker that died while it had this memory."""
        for queue in self.memory.queues():
            queue.recover()
        control = self.memory.control
        control.status.state = ExecutorState.IDLE
        if control.finished.value != control.posted.value:
            control.code = control.status.code = Code.ABORTED
            native(waits.advance)(ctypes.addressof(control.finished), control.posted.value)

    def _serve(self) -> None:
        while native(launches.serve)(self._context.address) == Code.TIMED_OUT:
            if not self._idle_waiter.stop.value:
                self._release_arena_from(self.memory.arena_offset)
                self.memory.trim_queues()

    def _release_arena_from(self, offset: int) -> None:
        self._record.huge_arena_bytes = 0
        self.memory.mapping.release(offset, self.memory.mapping.nbytes - offset)

    def connect(
        self,
        peers: Sequence[DeviceMemory | str],
        hosts: Sequence[Hashable] | None = None,
        demands: Mapping[int, CpuDemand] | None = None,
    ) -> None:
        """Sets where each replica lives, this one included. No run may be going on.

        A replica on this host is given by its memory, and any other by its network address. `hosts`
        must be the same list for all replicas; by default they share one host. `demands` are those
        of this host's replicas, by number, and under other numbers those of any other workers
        there. By default each replica's is this one's.
        """
        if not self.replica < len(peers) <= MAX_REPLICAS:
            raise InvalidArgumentError(
                f"replica {self.replica} cannot be one of {len(peers)}; the limit is {MAX_REPLICAS}"
            )
        hosts = [None] * len(peers) if hosts is None else list(hosts)
        is_remote = [host != hosts[self.replica] for host in hosts]
        if is_remote != [isinstance(peer, str) for peer in peers]:
            raise InvalidArgumentError(f"exactly the other hosts' replicas need addresses: {hosts}")
        self._set_addresses({r: p for r, p in enumerate(peers) if isinstance(p, str)}, hosts)
        for record, peer in zip(self._peer_records, peers):
            if not isinstance(peer, str):
                record.memory = peer.address
        self._peers, self._record.replica_count = tuple(peers), len(peers)
        neighbours = [r for r, remote in enumerate(is_remote) if not remote]
        self._record.waiter.table_memory = self._peer_records[neighbours[0]].memory
        demands = demands or dict.fromkeys(neighbours, self._own_demand())
        sharing = self._pin(neighbours, demands)
        if (hosts, sharing) != (self._context.hosts, self._context.sharing):
            self._context.hosts, self._context.sharing = hosts, sharing
            for bound in self._bound.values():
                bound.bind_sites()

    def _set_addresses(self, addresses: dict[int, str], hosts: Sequence[Hashable]) -> None:
        """Peers are dialed when a plan first uses them, but room is made for that now."""
        context, others = self._context, len(set(hosts)) - 1
        if addresses:
            self._network_to(next(iter(addresses.values())))
            dialed = min(len(addresses), others + _PEERS_BEYOND_ONE_PER_HOST)
            count = _DESCRIPTORS_PER_DIALED_PEER * dialed + len(hosts) - len(addresses)
            reserve_descriptors(count, f"a worker's peers on {others + 1:,} hosts")
        if context.network:
            context.network.disconnect(set(context.addresses.values()) - set(addresses.values()))
        context.addresses = addresses

    def _own_demand(self) -> CpuDemand:
        cpus = tuple(sorted(os.sched_getaffinity(0)))
        return CpuDemand(self._context.pool.threads, cpus, len(cpus))

    def _pin(self, neighbours: list[int], demands: Mapping[int, CpuDemand]) -> CoreSharing:
        waiter, pool, own = self._record.waiter, self._context.pool, demands[self.replica]
        policy = waits.OVERSUBSCRIBED if is_crowded(own, demands.values()) else waits.IN_A_RUN
        replicas = [demands[neighbour] for neighbour in neighbours]
        pinning = choose_pinning(replicas, neighbours.index(self.replica), policy)
        pool.set_policy(policy)
        pinning.policy.apply(waiter)
        waiter.pinned_mask = waiter.unpinned_until_ns = 0
        if pinning.policy is waits.ON_A_SHARED_CORE:
            words = own.cpus[-1] // 64 + 1
            waiter.pinned_mask = self._tables.words(_cpu_mask(pinning.cpus, words))
            waiter.unpinned_mask = self._tables.words(_cpu_mask(own.cpus, words))
            waiter.mask_bytes = 8 * words
        for thread in self._thread.native_id or 0, *pool.thread_ids:
            with contextlib.suppress(OSError):  # a sandbox may forbid it
                os.sched_setaffinity(thread, pinning.cpus)
        if pinning.node != self._node:
            self._node = pinning.node
            self.memory.prefer_node(pinning.node)
        return self._share_cores(neighbours, replicas, pinning)

    def _share_cores(
        self, neighbours: list[int], replicas: list[CpuDemand], pinning: Pinning
    ) -> CoreSharing:
        """Every replica on the host comes to the same answer."""
        core_of, kinds = {}, set(replicas)
        if pinning.policy is waits.ON_A_SHARED_CORE and len(kinds) == 1:
            cpus = len(replicas[0].cpus)
            core_of = {r: rank * cpus // len(neighbours) for rank, r in enumerate(neighbours)}
        sharers = {r for r in core_of if core_of[r] == core_of[self.replica]} - {self.replica}
        self._record.core_sharers = len(sharers)
        for neighbour in neighbours:
            self._peer_records[neighbour].shares_core = neighbour in sharers
        return CoreSharing(any(is_crowded(kind, replicas) for kind in kinds), core_of)

    def bind(
        self,
        slot: int,
        program: Program,
        loaded: LoadedProgram,
        host_call: HostCall,
        on_receive: OnReceive | None = None,
        replica_id: int | None = None,
    ) -> None:
        """Makes a program ready to launch. Its `replica-id` is this device's, unless given.

        `host_call(site, operands, results)` and `on_receive(site number, leaves)` run on the
        device's thread, and their arrays are valid only until they return.
        """
        if not 0 <= slot < MAX_SLOTS:
            raise ResourceExhaustedError(f"a device holds {MAX_SLOTS:,} programs at most")
        members = {m for site in program.sites for group in site.groups for m in group}
        if members and max(members) >= len(self._context.hosts):
            raise FailedPreconditionError(
                f"{program.name} has a collective with replica {max(members)}, but this device "
                f"is connected to {len(self._context.hosts)} replicas"
            )
        number = self.replica if replica_id is None else replica_id
        bound = BoundProgram(self._context, program, loaded, host_call, on_receive, number)
        self._slots[slot] = bound.address
        self._bound[slot] = bound

    def unbind(self, slot: int) -> None:
        """Drops a program. It must not be running, though another may be."""
        if (bound := self._bound.pop(slot, None)) is not None:
            self._slots[slot] = 0
            others = self._bound.values()
            if all(other.end_offset < bound.end_offset for other in others):
                ends = (other.end_offset for other in others)
                self._release_arena_from(max(ends, default=self.memory.arena_offset))
            self._context.routes.prune(other.program for other in others)

    def route(self, channel: int, sender: DeviceMemory | str | None) -> None:
        """Sets where a channel's values come from: a memory on this host, or a network address.

        It may be called during a run, which waits until then. None makes the sender unknown again.
        """
        context = self._context
        if isinstance(sender, str):
            call = self._network_to(sender).run, PeerProtocol.fetch, channel, sender
            context.routes.receive_by_fetching(channel, lambda: context.call_python(*call))
        else:
            context.routes.receive_from(channel, sender)

    def _network_to(self, address: str) -> PeerNetwork:
        if self._context.network is None:
            raise FailedPreconditionError(f"this device has no network to reach {address} by")
        return self._context.network

    def close(self) -> None:
        """Ends any run, and then the threads."""
        self._idle_waiter.stop.value = 1
        while self._thread.is_alive():
            self.memory.abort()
            native(waits.wake)(ctypes.addressof(self.memory.control.posted))
            self._thread.join(0.005)
        self._context.pool.close()
        if self._context.progress_thread:
            self._context.progress_thread.close()


def _cpu_mask(cores: Sequence[int], words: int) -> list[int]:
    return [sum(1 << core % 64 for core in cores if core // 64 == word) for word in range(words)]


def _zeros(element: type, count: int) -> mmap.mmap:
    """Allocates a zeroed array, which takes memory only where it is used."""
    return mmap.mmap(-1, ctypes.sizeof(element) * count, mmap.MAP_PRIVATE)
