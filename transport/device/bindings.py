"""Binds a loaded program's sites to one device's queues, peers and callbacks."""

from __future__ import annotations

import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from compiler.errors import ResourceExhaustedError
from compiler.hlo.types import Array
from compiler.runtime import abi
from compiler.runtime.abi import Entry
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import Program, Site, bytes_at
from transport.collectives import schedule
from transport.collectives.plans import aligned_offsets
from transport.collectives.schedule import CoreSharing, Extent, SendRecvRound, Stage, round_record
from transport.device.progress_thread import ProgressThread
from transport.device.thread_pool import ThreadPool
from transport.native import waits
from transport.native.collectives import run_round
from transport.native.entries import ENTRY_POINTS
from transport.native.library import address_of, native
from transport.native.records import (
    HUGE_PAGE_BYTES,
    AliasRecord,
    Binding,
    BucketRecord,
    RouteRecord,
    SiteRecord,
    Tables,
    function_address,
)
from transport.net.network import PeerNetwork
from transport.net.peer_protocol import EarlySends, OnArrival, PeerProtocol, UnreachableError
from transport.shm.device_memory import DeviceMemory
from transport.shm.queues import Queue
from transport.status import Code

HostCall: TypeAlias = Callable[[Site, list[Array], list[Array]], object]
OnReceive: TypeAlias = Callable[[int, list[Array]], object]
_Extents: TypeAlias = dict[int, list[Extent]]  # by peer
_Round: TypeAlias = tuple[SendRecvRound, list[OnArrival]]

_Words = ctypes.POINTER(ctypes.c_int64)
_Fetch = ctypes.CFUNCTYPE(ctypes.c_int32)
_ExchangeFunction = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)


class _Route:
    """A `RouteRecord`, and the objects that keep its addresses valid."""

    def __init__(self) -> None:
        self.record = RouteRecord()
        self.memory: DeviceMemory | None = None
        self.queue: Queue | None = None
        self.fetch: Callable[[], Code] | None = None
        # The trampoline is never replaced, as a run may be inside it when the route is set again.
        self.trampoline = _Fetch(lambda: self.fetch() if self.fetch else Code.OK)

    def point_at(self, memory: DeviceMemory | None, queue: Queue | None) -> None:
        self.memory, self.queue = memory, queue
        address = 0 if queue is None else queue.address
        native(waits.advance)(ctypes.addressof(self.record.ring), address)


class Routes:
    """The routes of one device, which all its programs share."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._routes: dict[tuple[Entry, int], _Route] = defaultdict(_Route)

    def address_for(self, site: Site) -> int:
        """Returns a site's `RouteRecord`. Only a receive from a device uses another's queue."""
        route, memory = self._routes[site.entry, site.channel], self._memory
        if site.entry in (Entry.INFEED, Entry.OUTFEED):
            route.point_at(memory, memory.infeed if site.entry is Entry.INFEED else memory.outfeed)
        elif site.entry is Entry.SEND or site.with_host:
            route.point_at(memory, memory.channel(site.channel))
        return ctypes.addressof(route.record)

    def receive_from(self, channel: int, sender: DeviceMemory | None) -> None:
        """Reads a channel from the queue of a sender on this host, or waits if that is None."""
        route = self._routes[Entry.RECEIVE, channel]
        route.fetch, route.record.fetch = None, 0
        route.point_at(sender, None if sender is None else sender.channel(channel))

    def receive_by_fetching(self, channel: int, fetch: Callable[[], Code]) -> None:
        """Reads a channel from this device's own queue, which `fetch` fills from another host."""
        route = self._routes[Entry.RECEIVE, channel]
        route.fetch, route.record.fetch = fetch, function_address(route.trampoline)
        route.point_at(self._memory, self._memory.channel(channel))

    def prune(self, programs: Iterable[Program]) -> None:
        """Forgets the channels that have been dropped, unless these programs still name them."""
        dropped = {
            (entry, channel)
            for (entry, channel), route in self._routes.items()
            if entry in (Entry.SEND, Entry.RECEIVE)
            and (route.memory is None or not route.memory.has_channel(channel))
        }
        if dropped:
            named = {(site.entry, site.channel) for program in programs for site in program.sites}
            for key in dropped - named:
                self._routes.pop(key).point_at(None, None)


class StoppedError(Exception):
    """Raised by a host call that gave up because its run was stopped, which is not a failure."""


@dataclass
class DeviceContext:
    """The parts of a device that its programs use."""

    memory: DeviceMemory
    replica: int
    pool: ThreadPool
    routes: Routes
    network: PeerNetwork | None
    address: int  # of its `DeviceRecord`
    hosts: Sequence[Hashable] = ()  # of each replica
    sharing: CoreSharing = field(default_factory=lambda: CoreSharing(False, {}))
    addresses: dict[int, str] = field(default_factory=dict)  # of the replicas on other hosts
    failure: BaseException | None = None  # what a callback last raised
    progress_thread: ProgressThread | None = None

    def call_python(self, callback: Callable[..., Code], *arguments: object) -> Code:
        """Calls Python for native code. ctypes would print an exception and let the run go on."""
        try:
            return callback(*arguments)
        except StoppedError:
            return Code.ABORTED
        except BaseException as error:
            self.failure = error
            lost = isinstance(error, UnreachableError)
            return Code.UNREACHABLE if lost else Code.HOST_CALL_FAILED


class BoundProgram:
    """A program that is ready to run on a device. It owns every table behind its `Binding`."""

    def __init__(
        self,
        device: DeviceContext,
        program: Program,
        loaded: LoadedProgram,
        host_call: HostCall,
        on_receive: OnReceive | None,
        replica_id: int,
    ) -> None:
        self._device, self.program, self._loaded = device, program, loaded
        self._has_receive_hook = on_receive is not None
        self._tables = tables = Tables()
        self._formats: list[object] = []
        self._first_sends: dict[int, _Extents] = {}  # of each bucket, by the site of its start
        callback = _site_callback(device, program.sites, host_call, on_receive)
        self._callback = tables.function(callback)
        arena_bytes = program.arena_bytes(device.pool.threads)
        self._workspace = aligned_offsets([arena_bytes], device.memory.arena_offset)[-1]
        self.end_offset = self._workspace  # of the shared memory that a run may touch
        runtime = abi.Runtime(
            replica=replica_id,
            abort=device.memory.abort_address,
            pool=device.pool.address,
            parallel_for=device.pool.parallel_for,
            threads=device.pool.threads,
            **{entry.value: address_of(routine) for entry, routine in ENTRY_POINTS.items()},
        )
        sizes = [leaf.nbytes for leaf in program.result.leaves()]
        aliases = [AliasRecord(*pair, sizes[pair[0]]) for pair in program.aliases]
        aliased = {result for result, _ in program.aliases}
        fresh = [0 if leaf in aliased else size for leaf, size in enumerate(sizes)]
        self._record = Binding(
            device=device.address,
            runtime=tables.records([runtime]),
            function=loaded.address,
            constants=loaded.constants_address,
            spare_counters=tables.words([0] * 2 * len(program.steps)),
            alias_count=len(aliases),
            aliases=tables.records(aliases),
            fresh_count=len(fresh) if sum(fresh) >= HUGE_PAGE_BYTES else 0,
            fresh_bytes=tables.words(fresh),
            arena_bytes=arena_bytes,
        )
        self.address = ctypes.addressof(self._record)
        abi.Runtime.from_address(self._record.runtime).context = self.address
        self.bind_sites()

    def bind_sites(self) -> None:
        """Builds each site's record. Call it again when replicas move between hosts."""
        records: list[SiteRecord] = []
        for site in self.program.sites:
            records.append(self._site_record(site, records))
        self._record.sites = self._tables.records(records)
        memory = self._device.memory
        if self.end_offset > memory.mapping.nbytes:
            raise ResourceExhaustedError(
                f"{self.program.name} needs {self.end_offset - memory.arena_offset:,} bytes of "
                f"temporary memory on each device, and a device has {memory.heap_bytes:,}"
            )

    def _site_record(self, site: Site, earlier: Sequence[SiteRecord]) -> SiteRecord:
        number = len(earlier)
        if site.entry is Entry.COLLECTIVE:
            if site.is_bucketed and self._spans_hosts(site):
                return SiteRecord()
            return SiteRecord(schedule=self._schedule(number, site))
        if site.entry is Entry.START:
            return self._start_record(number, site) if self._spans_hosts(site) else SiteRecord()
        if site.entry is Entry.WAIT:
            return SiteRecord(bucket=earlier[site.start].bucket)
        if site.entry is Entry.HOST_CALL:
            return SiteRecord(callback=self._callback)
        assert site.shape is not None
        self._formats.append(format := self._device.memory.infeed.format_for(site.shape))
        is_hooked = self._has_receive_hook and site.entry in (Entry.INFEED, Entry.RECEIVE)
        route = self._device.routes.address_for(site)
        return SiteRecord(route=route, format=format.address, callback=self._callback * is_hooked)

    def _spans_hosts(self, site: Site) -> bool:
        return site.spans_hosts(self._device.replica, self._device.hosts)

    def _start_record(self, number: int, site: Site) -> SiteRecord:
        device, tables, count = self._device, self._tables, 2 * len(site.operands)
        device.progress_thread = device.progress_thread or ProgressThread(device.address)
        bucket = BucketRecord(buffer_count=count, buffers=tables.words([0] * count))
        return SiteRecord(schedule=self._schedule(number, site), bucket=tables.records([bucket]))

    def _schedule(self, number: int, site: Site) -> int:
        device = self._device
        plan, exchanges = schedule.plan_on_host(site, device.replica, device.hosts)
        combiners = [self._loaded.symbol(name) for name in site.combiners]
        record, end = schedule.build_schedule(
            site, plan, combiners, self._workspace, self._tables, device.replica, device.sharing
        )
        self.end_offset = max(self.end_offset, end)
        if exchanges:
            stages = [[self._on_arrival(site, s, combiners) for s in e.stages] for e in exchanges]
            peek = None
            if site.entry is Entry.START:
                self._first_sends[number] = _sent_operands(site, exchanges[0])
                peek = functools.partial(_early_sends, device, self._first_sends)
            rounds = list(zip(exchanges, stages))
            run = _exchange_callback(device, number, rounds, record.table, peek)
            record.exchange = self._tables.function(run)
        return self._tables.records([record])

    def _on_arrival(self, site: Site, stage: Stage, combiners: Sequence[int]) -> OnArrival:
        moves = self._tables.records([round_record(site, stage.moves, combiners, self._tables)])
        run = functools.partial(native(run_round), self._device.address, moves)
        return OnArrival(stage.due, run)


def _views(extents: _Extents, base: int, offsets: Any) -> dict[int, list[Array]]:
    return {
        peer: [bytes_at(base + offsets[e.buffer] + e.offset, e.nbytes) for e in listed]
        for peer, listed in extents.items()
    }


def _sent_operands(site: Site, exchange: SendRecvRound) -> _Extents:
    """The sends of a first round that read only operands, and so could be made before it."""
    count, sends = len(site.operands), exchange.sends.items()
    return {peer: listed for peer, listed in sends if all(e.buffer < count for e in listed)}


def _early_sends(device: DeviceContext, first_sends: dict[int, _Extents]) -> EarlySends | None:
    assert device.progress_thread
    if (bucket := device.progress_thread.next_bucket()) is None:
        return None
    addresses = ctypes.cast(bucket.buffers, _Words)
    return EarlySends(bucket.site, _views(first_sends[bucket.site], 0, addresses))


def _exchange_callback(
    device: DeviceContext,
    site: int,
    rounds: Sequence[_Round],
    table: int,
    peek: Callable[[], EarlySends | None] | None,
) -> Any:
    """Returns the function through which a collective that spans hosts runs each of its rounds.

    `table` is where the device lists the offsets of the site's buffers during a visit. `peek`
    serves the last round.
    """
    base = device.memory.address
    offsets = ctypes.cast(base + table, _Words)

    def run(round: int) -> Code:
        assert device.network is not None
        exchange, stages = rounds[round]
        sends, receives = (_views(x, base, offsets) for x in (exchange.sends, exchange.receives))
        arguments = site, device.addresses, sends, receives, stages
        is_last = round == len(rounds) - 1
        return device.network.run(PeerProtocol.send_recv, *arguments, peek if is_last else None)

    return _ExchangeFunction(functools.partial(device.call_python, run))


def _site_callback(
    device: DeviceContext, sites: Sequence[Site], host_call: HostCall, on_receive: OnReceive | None
) -> Any:
    """Returns the entry point through which sites call `host_call` and `on_receive`.

    It is not a method, as a cycle would keep an unbound program's code until the next collection.
    """

    def call(number: int, buffers: Any) -> Code:
        site = sites[number]
        operands, results = site.arrays(buffers)
        if site.entry is Entry.HOST_CALL:
            host_call(site, operands, results)
        elif on_receive is not None:
            on_receive(number, results)
        return Code.OK

    return abi.EntryPoint(lambda _, number, buffers: device.call_python(call, number, buffers))
