"""How long the coordinator waits for what."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace

from compiler.errors import InvalidArgumentError

_PROBES_A_SECOND = 250


@dataclass(frozen=True)
class Timing:
    idle_probe_seconds: float = 1.0
    busy_probe_seconds: float = 0.2  # while anything runs
    pulse_seconds: float = 2.0
    settle_seconds: float = 0.35  # a wait must have lasted this long to be part of a proof
    stop_seconds: float = 0.7  # to obey a stop, before being killed
    stop_cpu_seconds: float = 0.2  # that it gets first, if it is kept waiting for the CPU
    heartbeat_seconds: float = 10.0  # of silence, before being killed
    stall_seconds: float = 60.0  # in one wait, before a warning
    join_seconds: float = 60.0  # of vacancy, before calls stop waiting for a worker

    def for_cluster(self, devices: int) -> Timing:
        """Many workers are probed less often, or their answers would keep the coordinator busy."""
        spread = min(self.idle_probe_seconds, devices / _PROBES_A_SECOND)
        return replace(self, busy_probe_seconds=max(self.busy_probe_seconds, spread))

    @staticmethod
    def from_environment() -> Timing:
        return Timing(
            heartbeat_seconds=_seconds("REPLICA_HEARTBEAT_SECONDS", Timing.heartbeat_seconds),
            stall_seconds=_seconds("REPLICA_STALL_SECONDS", Timing.stall_seconds),
            join_seconds=_seconds("REPLICA_JOIN_SECONDS", Timing.join_seconds),
        )


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text) if text else default
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise InvalidArgumentError(f"{variable} must be a positive number of seconds, got {text!r}")
    return seconds
