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
        return Timing(**settings_in_environment())


def settings_in_environment() -> dict[str, float]:
    """The fields of `Timing` for which a variable is set."""
    settings = {}
    for name in ("heartbeat_seconds", "stall_seconds", "join_seconds"):
        if text := os.environ.get(variable := f"REPLICA_{name.upper()}", "").strip():
            settings[name] = _seconds(variable, text)
    return settings


def _seconds(variable: str, text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise InvalidArgumentError(f"{variable} must be a positive number of seconds, got {text!r}")
    return seconds
