"""A cluster's settings: its timeouts, and the limits on its size."""

from __future__ import annotations

import math
import numbers
import os
from dataclasses import dataclass, replace

from compiler.errors import InvalidArgumentError, ResourceExhaustedError
from compiler.validation import check_count
from placer.assignment import assign_devices
from transport.native.records import MAX_REPLICAS

MAX_DEVICES = 1 << 16
MAX_THREADS = 1024
_PROBES_A_SECOND = 250
_USE_THREADS = "; the limit is fixed, so give each replica more threads to use more cores"


@dataclass(frozen=True)
class Timing:
    """How often the coordinator probes its workers, and how long it waits for what."""

    idle_probe_seconds: float = 1.0
    busy_probe_seconds: float = 0.2  # while anything runs
    client_heartbeat_seconds: float = 2.0  # between heartbeats to the client
    settle_seconds: float = 0.35  # a wait must have lasted this long to count in a deadlock
    stop_seconds: float = 0.7  # to obey a stop, before being killed
    stop_cpu_seconds: float = 0.2  # that it gets first, if it is kept waiting for the CPU
    heartbeat_seconds: float = 10.0  # of silence, before being killed
    stall_seconds: float = 60.0  # in one wait, before a warning
    join_seconds: float = 60.0  # of vacancy, before calls stop waiting for a worker
    spare_seconds: float = 10.0  # for a spare to come, before a lost host's replicas are moved
    gather_seconds: float = 10.0  # without a new host, before starting on too few devices

    def for_cluster(self, devices: int) -> Timing:
        """Probes a large cluster less often, as its answers would keep the coordinator busy."""
        spread = min(self.idle_probe_seconds, devices / _PROBES_A_SECOND)
        return replace(self, busy_probe_seconds=max(self.busy_probe_seconds, spread))

    @staticmethod
    def from_environment() -> Timing:
        return Timing(**settings_in_environment())


def settings_in_environment() -> dict[str, float]:
    """The fields of `Timing` for which a variable is set."""
    settings = {}
    for name in ("heartbeat_seconds", "stall_seconds", "join_seconds", "spare_seconds"):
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


def checked_timeout(timeout: float | None) -> float | None:
    """Returns seconds, or None for no limit."""
    if timeout is None or timeout == math.inf:
        return None
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise InvalidArgumentError(f"timeout must be None or seconds, at least 0; got {timeout!r}")
    return float(timeout)


def checked_size(replicas: int, devices: int | None) -> tuple[int, int]:
    """Returns the numbers of replicas and devices. By default there is a device per replica."""
    replicas = _at_most("replicas", replicas, MAX_REPLICAS, _USE_THREADS)
    devices = replicas if devices is None else checked_devices(devices)
    assign_devices(replicas, 1, devices)
    return replicas, devices


def checked_devices(devices: int) -> int:
    return _at_most("devices", devices, MAX_DEVICES, _USE_THREADS)


def checked_threads(threads: int) -> int:
    return _at_most("threads", threads, MAX_THREADS)


def _at_most(what: str, value: object, limit: int, advice: str = "") -> int:
    if (count := check_count(what, value)) > limit:
        raise ResourceExhaustedError(f"{what} may be {limit:,} at most, got {count:,}{advice}")
    return count
