"""How large a cluster may be asked to be."""

from compiler.errors import ResourceExhaustedError
from compiler.validation import check_count
from placer.assignment import assign_devices
from transport.native.records import MAX_REPLICAS

MAX_DEVICES = 1 << 16
MAX_THREADS = 1024


def checked_size(replicas: int, devices: int | None) -> tuple[int, int]:
    replicas = _at_most("replicas", replicas, MAX_REPLICAS)
    devices = replicas if devices is None else _at_most("devices", devices, MAX_DEVICES)
    assign_devices(replicas, 1, devices)
    return replicas, devices


def checked_threads(threads: int) -> int:
    return _at_most("threads", threads, MAX_THREADS)


def _at_most(what: str, value: object, limit: int) -> int:
    if (count := check_count(what, value)) > limit:
        raise ResourceExhaustedError(f"{what} may be {limit:,} at most, got {count:,}")
    return count
