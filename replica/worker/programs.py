"""The programs that a worker has loaded, and the calls that they make into Python."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import queue
from collections.abc import Callable, Sequence

from compiler.hlo.types import Array
from compiler.runtime import host_calls
from compiler.runtime.abi import Entry
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import Program, Site
from replica.protocol import packing
from replica.protocol.messages import Callback, CallbackResult, Consumed, Load, Message
from transport.device.bindings import StoppedError
from transport.device.executor import DeviceExecutor
from transport.shm.device_memory import DeviceMemory

_log = logging.getLogger("replica.worker")

_ABORT_CHECK_SECONDS = 0.025


class Programs:
    def __init__(self, memory: DeviceMemory, send: Callable[[Message], None]) -> None:
        self.consumed: list[Consumed] = []  # by the present run, if it is recorded
        self._memory, self._send = memory, send
        self._device: DeviceExecutor | None = None
        self._ordinal = 0
        self._unbound: dict[int, Load] = {}  # by slot, until there is a device
        self._sites: dict[int, Sequence[Site]] = {}
        self._calls = itertools.count()
        self._returned: queue.SimpleQueue[CallbackResult] = queue.SimpleQueue()

    def sites(self) -> Sequence[Site]:
        """Of the program that runs, or ran last."""
        return self._sites.get(self._memory.control.request.slot, ())

    def bind_to(self, device: DeviceExecutor, ordinal: int) -> None:
        self._device, self._ordinal = device, ordinal
        for slot in list(self._unbound):
            self.load(self._unbound[slot])
            del self._unbound[slot]

    def load(self, load: Load) -> None:
        if self._device is None:
            self._unbound[load.slot] = load
            return
        program = Program.from_bytes(load.program)
        host_call = functools.partial(self._host_call, load.slot, load.recorded)
        offsets = packing.Packing(program.result).offsets
        on_receive = self._record if load.recorded else None
        self._device.bind(
            load.slot, program, LoadedProgram(program), host_call, offsets, on_receive
        )
        self._sites[load.slot] = program.sites
        _log.debug("loaded %s into slot %d", program.name, load.slot)

    def unload(self, slot: int) -> None:
        self._unbound.pop(slot, None)
        if self._device and (sites := self._sites.pop(slot, None)) is not None:
            self._device.unbind(slot)
            self._drop_unused_channels(sites)
            _log.debug("unloaded slot %d", slot)

    def forget(self) -> None:
        """Unloads everything. What comes later waits for another device."""
        for slot in [*self._unbound, *self._sites]:
            self.unload(slot)
        self._device = None

    def _drop_unused_channels(self, sites: Sequence[Site]) -> None:
        """A channel to or from the host stays, as the client may be using it at any time."""
        if sent := {s.channel for s in sites if s.entry is Entry.SEND and not s.with_host}:
            used = {site.channel for others in self._sites.values() for site in others}
            for channel in sent - used:
                if not len(self._memory.channel(channel)):
                    self._memory.drop_channel(channel)

    def accept(self, returned: CallbackResult) -> None:
        self._returned.put(returned)

    def _record(self, site: int, leaves: list[Array]) -> None:
        self.consumed.append(Consumed(site, tuple(leaf.copy() for leaf in leaves)))

    def _host_call(
        self, slot: int, is_recorded: bool, site: Site, operands: list[Array], results: list[Array]
    ) -> None:
        if site.callback is None:
            host_calls.serve(site, operands, results)
            return
        number, index = next(self._calls), self._sites[slot].index(site)
        self._send(Callback(self._ordinal, number, slot, index, tuple(x.copy() for x in operands)))
        returned = self._await_return(number)
        if returned.failure:
            raise returned.failure.error()
        for result, value in zip(results, packing.arrays_of(returned.results, site.results)):
            result[...] = value
        if is_recorded:
            self._record(index, results)

    def _await_return(self, number: int) -> CallbackResult:
        while not self._memory.control.abort:
            with contextlib.suppress(queue.Empty):
                returned = self._returned.get(timeout=_ABORT_CHECK_SECONDS)
                if returned.number == number:  # others are for runs that were stopped
                    return returned
        raise StoppedError
