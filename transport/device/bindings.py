"""Ties a loaded program's sites to one device's queues, peers and callbacks."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from compiler.errors import ResourceExhaustedError
from compiler.hlo.types import Array
from compiler.runtime import abi
from compiler.runtime.abi import Entry
from compiler.runtime.program import Program, Site
from transport.collectives.cross_host import plan_on_host
from transport.collectives.plan import aligned_offsets
from transport.collectives.plan_tables import build_schedule
from transport.device.cross_host_rounds import Exchange
from transport.native.entries import ENTRY_POINTS
from transport.native.library import address_of
from transport.native.records import Binding, SiteRecord, Tables
from transport.shm.segments import bytes_at
from transport.status import Code

if TYPE_CHECKING:
    from transport.device.executor import DeviceExecutor

HostCall: TypeAlias = Callable[[Site, list[Array], list[Array]], object]
OnReceive: TypeAlias = Callable[[int, list[Array]], object]

_Exchange = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)


class Loaded(Protocol):
    """Object code in this process, such as a `compiler.runtime.loader.LoadedProgram`."""

    @property
    def address(self) -> int: ...

    @property
    def constants_address(self) -> int: ...

    def symbol(self, name: str, /) -> int: ...


class BoundProgram:
    """Owns every table behind one `Binding`."""

    def __init__(
        self,
        device: DeviceExecutor,
        program: Program,
        loaded: Loaded,
        host_call: HostCall,
        result_offsets: Sequence[int],
        on_receive: OnReceive | None,
    ) -> None:
        self._device, self.program, self._loaded = device, program, loaded
        self._is_watched = on_receive is not None
        self._tables = tables = Tables()
        self._formats: list[object] = []
        callback = _site_callback(device, program.sites, host_call, on_receive)
        self._callback = tables.function(callback)
        arena_bytes = program.arena_bytes(device.pool.threads)
        self._workspace = aligned_offsets([arena_bytes], device.memory.arena_offset)[-1]
        self.end_offset = self._workspace  # of the shared memory that a run may touch
        self._record = Binding(
            device=device.address,
            runtime=tables.records([abi.Runtime()]),
            function=loaded.address,
            constants=loaded.constants_address,
            spare_counters=tables.words([0] * 2 * len(program.steps)),
            results=tables.words(result_offsets),
            result_count=len(result_offsets),
            result_bytes=program.result.nbytes,
            arena_bytes=arena_bytes,
            result_offsets=tables.words(result_offsets),
        )
        self.address = ctypes.addressof(self._record)
        self._fill_runtime(abi.Runtime.from_address(self._record.runtime))
        self.bind_sites()

    def _fill_runtime(self, runtime: abi.Runtime) -> None:
        device = self._device
        runtime.context, runtime.replica = self.address, device.replica
        runtime.abort = device.memory.abort_address
        runtime.pool, runtime.parallel_for = device.pool.address, device.pool.parallel_for
        runtime.threads = device.pool.threads
        for entry, routine in ENTRY_POINTS.items():
            setattr(runtime, entry.value, address_of(routine))

    def bind_sites(self) -> None:
        """To be called again when replicas move between hosts."""
        sites = self.program.sites
        self._record.sites = self._tables.records(map(self._site_record, range(len(sites)), sites))
        memory = self._device.memory
        if self.end_offset > memory.window.nbytes:
            raise ResourceExhaustedError(
                f"{self.program.name} needs {self.end_offset - memory.arena_offset:,} bytes of "
                f"temporary memory on each device, and a device has {memory.heap_bytes:,}"
            )

    def _site_record(self, number: int, site: Site) -> SiteRecord:
        if site.entry is Entry.COLLECTIVE:
            return SiteRecord(schedule=self._schedule(number, site))
        if site.entry is Entry.HOST_CALL:
            return SiteRecord(callback=self._callback)
        assert site.shape is not None
        self._formats.append(format := self._device.memory.infeed.format_for(site.shape))
        watched = self._is_watched and site.entry in (Entry.INFEED, Entry.RECEIVE)
        route = self._device.routes.address_for(site)
        return SiteRecord(route=route, format=format.address, callback=self._callback * watched)

    def _schedule(self, number: int, site: Site) -> int:
        device = self._device
        plan, trades = plan_on_host(site, device.replica, device.hosts)
        combiners = [self._loaded.symbol(name) for name in site.combiners]
        schedule, end = build_schedule(site, plan, combiners, self._workspace, self._tables)
        self.end_offset = max(self.end_offset, end)
        if trades:
            run = Exchange(device, number, site, trades, combiners, schedule.table).run
            exchange = _Exchange(functools.partial(device.guarded, run))
            schedule.exchange = self._tables.function(exchange)
        return self._tables.records([schedule])


def _site_callback(
    device: DeviceExecutor, sites: Sequence[Site], host_call: HostCall, on_receive: OnReceive | None
) -> Any:
    """Not a method: a cycle would keep an unbound program's code until the next collection."""

    def call(number: int, buffers: Any) -> Code:
        site = sites[number]
        arrays = [
            bytes_at(buffers[index] or 0, shape.nbytes).view(shape.dtype).reshape(shape.dims)
            for index, shape in enumerate((*site.operands, *site.results))
        ]
        operands, results = arrays[: len(site.operands)], arrays[len(site.operands) :]
        if site.entry is Entry.HOST_CALL:
            host_call(site, operands, results)
        elif on_receive is not None:
            on_receive(number, results)
        return Code.OK

    return abi.EntryPoint(lambda _, number, buffers: device.guarded(call, number, buffers))
