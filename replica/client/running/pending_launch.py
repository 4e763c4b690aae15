"""A launch that has been given to the coordinator: the memory it holds, and its result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from replica.client.buffers.global_data import GlobalData, download, pin
from replica.client.devices.allocator import Block
from replica.client.inspection.profile import StepProfile
from replica.client.inspection.snapshot import Snapshot, replica_record
from replica.client.running.preparation import PreparedLaunch
from replica.protocol.messages import Launch, RunTiming

_COUNTER_BYTES = 16  # a step's cycles and calls


class PendingLaunch:
    """Holds every block that a launch uses until the coordinator has answered it.

    For a launch that has already started, give its result's block and its number.
    """

    def __init__(
        self, launch: PreparedLaunch, result: Block | None = None, number: int = 0
    ) -> None:
        self._launch, self._epoch, self._number = launch, launch.signature.epoch, number
        self.program, self.device = launch.program, self._epoch.device
        self.elapsed, self.already_started = launch.elapsed, result is not None
        self._arguments = [pin(data) for data in launch.arguments]
        self._result = result or self.device.allocator.allocate(launch.signature.result.nbytes)
        self._counters = self._allocate_counters()
        self._recorded_arguments = [  # by replica
            [download(data, replica) for data in launch.arguments]
            for replica in (self._epoch.replicas if self.program.options.snapshot else ())
        ]
        self.reads_from_workers = bool(self._counters or self._recorded_arguments)

    def message(self, number: int) -> Launch:
        """The launch as the workers get it, with this number unless it has one already."""
        signature = self._launch.signature
        pinned = zip(signature.parameters, self._arguments)
        return Launch(
            self.device.handle,
            self._epoch.number,
            self._number or number,
            self.program.slot,
            self._launch.seed,
            self._result.offset,
            b"".join([layout.pack_offsets(offsets[0]) for layout, (_, offsets) in pinned]),
            self._counters.offset if self._counters else None,
            signature.events,
            self.already_started,
        )

    def result(self, timings: Sequence[RunTiming]) -> GlobalData:
        """The result, with its profile and snapshot, given each replica's report."""
        slowest = max(timings, key=lambda timing: timing.nanoseconds)
        profile = (slowest.nanoseconds, slowest.cycles, self._read_step_profiles())
        data = GlobalData(self._launch.result_layout, self._result, profile=profile)
        if self.program.options.snapshot:
            data.snapshot = self._take_snapshot(data, timings)
        return data

    def _allocate_counters(self) -> Block | None:
        nbytes = len(self.program.code.steps) * _COUNTER_BYTES
        if not (nbytes and self.program.options.profile):
            return None
        block = self.device.allocator.allocate(nbytes)
        for access in map(self._epoch.access, self._epoch.replicas):
            with access.writing(block.offset, nbytes) as counters:
                counters[:] = 0
        return block

    def _read_step_profiles(self) -> tuple[StepProfile, ...]:
        if self._counters is None:
            return ()
        steps, offset = self.program.code.steps, self._counters.offset
        accesses = map(self._epoch.access, self._epoch.replicas)
        raw = np.stack([access.read(offset, len(steps) * _COUNTER_BYTES) for access in accesses])
        by_step = raw.view(np.uint64).reshape(len(raw), -1, 2).swapaxes(0, 1).tolist()
        return tuple(
            StepProfile(step.name, step.instructions, step.sources, *max(counters))
            for step, counters in zip(steps, by_step)
        )

    def _take_snapshot(self, result: GlobalData, timings: Sequence[RunTiming]) -> Snapshot:
        program, flush = self.program, self.program.options.flush_subnormals
        records = tuple(
            replica_record(program.code, arguments, timing, download(result, replica))
            for replica, (arguments, timing) in enumerate(zip(self._recorded_arguments, timings))
        )
        return Snapshot(program.computation, records, self._launch.seed, program.code.target, flush)


def collect_results(
    launches: Sequence[PendingLaunch], timings: Sequence[RunTiming]
) -> list[GlobalData]:
    """Each launch's result. `timings` is by launch, and then by replica."""
    replicas = len(timings) // len(launches)
    return [
        launch.result(timings[index * replicas : (index + 1) * replicas])
        for index, launch in enumerate(launches)
    ]
