"""Runs the rounds of a collective that spans hosts, on behalf of its native schedule."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from compiler.hlo.types import Array
from compiler.runtime.program import Site
from transport.collectives.cross_host import Extent, Stage, Trade
from transport.collectives.plan_tables import round_record
from transport.native.collectives import run_round
from transport.native.library import native
from transport.native.records import Tables
from transport.net.network import Task
from transport.shm.segments import bytes_at
from transport.status import Code

if TYPE_CHECKING:
    from transport.device.executor import DeviceExecutor


class Exchange:
    """One site's trades. `table` is where the device lists the site's buffers during a visit."""

    def __init__(
        self,
        device: DeviceExecutor,
        number: int,
        site: Site,
        trades: Sequence[Trade],
        combiners: Sequence[int],
        table: int,
    ) -> None:
        self._device, self._number, self._trades = device, number, trades
        self._tables = tables = Tables()
        self._offsets = ctypes.cast(device.memory.address + table, ctypes.POINTER(ctypes.c_int64))

        def task(stage: Stage) -> Task:
            moves = tables.records([round_record(site, stage.moves, combiners, tables)])
            return Task(stage.due, functools.partial(native(run_round), device.address, moves))

        self._tasks = [[task(stage) for stage in trade.stages] for trade in trades]

    def run(self, round: int) -> Code:
        device, trade = self._device, self._trades[round]
        assert device.network is not None
        sends, receives = self._pieces(trade.sends), self._pieces(trade.receives)
        tasks = self._tasks[round]
        return device.network.trade(self._number, device.addresses, sends, receives, tasks)

    def _pieces(self, extents: dict[int, list[Extent]]) -> dict[int, list[Array]]:
        base, offsets = self._device.memory.address, self._offsets
        return {
            peer: [bytes_at(base + offsets[e.buffer] + e.offset, e.nbytes) for e in listed]
            for peer, listed in extents.items()
        }
