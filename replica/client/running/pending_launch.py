"""What a run leaves besides its value: a profile and a snapshot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from replica.client.buffers.global_data import GlobalData
from replica.client.buffers.transfers import download
from replica.client.devices.logical_device import Block, DeviceEpoch
from replica.client.inspection.profile import StepProfile
from replica.client.inspection.snapshot import record
from replica.client.running.executable import Executable
from replica.protocol.messages import RunTiming

if TYPE_CHECKING:
    from replica.client.running.preparation import PreparedLaunch

_COUNTER_BYTES = 16  # cycles and calls


def zeroed_counters(residence: DeviceEpoch, executable: Executable) -> Block | None:
    nbytes = len(executable._program.steps) * _COUNTER_BYTES
    if not (nbytes and executable.options.profile):
        return None
    block = residence.device.allocate(nbytes)
    for access in map(residence.access, range(len(residence.workers))):
        with access.writing(block.offset, nbytes) as counters:
            counters[:] = 0
    return block


def results_of(runs: Sequence[PreparedLaunch], timings: Sequence[RunTiming]) -> list[GlobalData]:
    """Each run's result, with its profile and snapshot. `timings` is by run, then replica."""
    replicas = len(timings) // len(runs)
    for index, run in enumerate(runs):
        own = timings[index * replicas : (index + 1) * replicas]
        slowest = max(own, key=lambda timed: timed.nanoseconds)
        run.result._timing = (slowest.nanoseconds, slowest.cycles, _step_profiles(run))
        if run.executable.options.snapshot:
            results = [download(run.result, replica) for replica in range(replicas)]
            run.result.snapshot = record(
                run.executable, run.launch.seed, run.recorded_arguments, results, own
            )
    return [run.result for run in runs]


def _step_profiles(run: PreparedLaunch) -> tuple[StepProfile, ...]:
    steps, offset = run.executable._program.steps, run.launch.counters
    if offset is None:
        return ()
    accesses = map(run.residence.access, range(len(run.residence.workers)))
    raw = np.stack([access.read(offset, len(steps) * _COUNTER_BYTES) for access in accesses])
    by_step = raw.view(np.uint64).reshape(len(raw), -1, 2).swapaxes(0, 1).tolist()
    return tuple(
        StepProfile(step.name, step.instructions, step.sources, *max(counters))
        for step, counters in zip(steps, by_step)
    )
