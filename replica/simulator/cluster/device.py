"""`SimulatedDevice`: what the real worker core controls in a simulated cluster."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from compiler.hlo.shape import Shape
from compiler.runtime.program import Program, Site
from replica.protocol.messages import Launch, Load, Prepare, WorkerInfo
from replica.simulator.cluster.hardware import Hardware
from replica.simulator.cluster.programs import SharedProgram
from replica.simulator.cluster.run import SimulatedRun
from replica.simulator.fibers import Fiber
from replica.worker.calls import HostCalls, QueueCall
from replica.worker.core import OnRunEnd
from transport.status import Code, DeviceStatus, ExecutorState

_NEVER_RUN = DeviceStatus(0, ExecutorState.IDLE, Code.OK, None, None, None, 0, 0, 0)


class SimulatedDevice:
    """A `Device` that runs programs on fibers, in virtual time.

    Args:
        devices: The latest device of each ordinal, which is also its `locator`.
        share: Gives the one copy of a program that all devices use.
    """

    def __init__(
        self,
        info: WorkerInfo,
        hardware: Hardware,
        devices: Mapping[int, SimulatedDevice],
        share: Callable[[Load], SharedProgram],
    ) -> None:
        self.info, self.hardware, self.ordinal = info, hardware, int(info.locator)
        self.memory = hardware.memory
        self._devices, self._share = devices, share
        self._programs: dict[int, tuple[SharedProgram, HostCalls]] = {}  # by slot
        self._fiber: tuple[SharedProgram, Fiber] | None = None  # of the last program run
        self._run: SimulatedRun | None = None

    def prepare(self, prepare: Prepare) -> None:
        pass  # the replicas find each other through their shared program

    def deliver_fetched(self) -> None:
        pass  # they are put in their queue as they are sent

    def load(self, load: Load, calls: HostCalls) -> Program:
        shared = self._share(load)
        for format in shared.formats.values():
            self.memory.infeed.format_for(format.shape)  # refuses a value too large for a queue
        self._programs[load.slot] = shared, calls
        return shared.program

    def unload(self, slot: int) -> None:
        del self._programs[slot]

    def route(self, channel: int, sender: WorkerInfo) -> None:
        self.hardware.senders[channel] = self._devices[int(sender.locator)].hardware

    def start(self, launch: Launch, on_end: OnRunEnd) -> None:
        program, calls = self._programs[launch.slot]
        if not self._fiber or self._fiber[0] is not program:
            self._fiber = program, program.new_fiber(self.hardware.replica)
        self._run = SimulatedRun(self.hardware, *self._fiber, launch, calls, on_end)
        self._run.start()

    def stop(self, on_stopped: Callable[[], None]) -> None:
        if self._run:
            self._run.stop()
        on_stopped()

    def status(self) -> DeviceStatus:
        return self._run.status() if self._run else _NEVER_RUN

    def current_slot(self) -> int:
        return self._run.launch.slot if self._run else -1

    def peek(self, site: Site) -> Shape | None:
        return holder.queue(site).peek() if (holder := self.hardware.holder(site)) else None

    def serve(self, call: QueueCall) -> None:
        def poll() -> None:
            if call.poll():
                call.queue.release_taken()
                hardware.notify()
            if call.is_over:
                hardware.clock.cancel(timer)
            else:
                hardware.watch(poll)

        hardware, seconds = self.hardware, call.operation.timeout
        timer = None if seconds is None else hardware.clock.after(seconds, call.end, is_work=False)
        poll()

    def close(self) -> None:
        self.stop(self._programs.clear)
        self._run = self._fiber = None
        self.hardware.senders.clear()
