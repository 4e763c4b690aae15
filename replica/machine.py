"""This machine's name, and the cores and memory that this process may use."""

import contextlib
import math
import os
import socket
from collections.abc import Iterator
from pathlib import Path

ONE_BLAS_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")

_CGROUPS = Path("/sys/fs/cgroup")


def host_name() -> str:
    """This machine's name, which is never resolved. Workers with the same one share memory."""
    return os.environ.get("REPLICA_HOST") or socket.gethostname()


def usable_cores() -> int:
    """The cores that affinity and cgroup quotas allow."""
    quotas = [_read_limits(folder / "cpu.max") for folder in _cgroup_folders("")]
    for folder in _cgroup_folders("cpu"):
        quotas.append(
            _read_limits(folder / "cpu.cfs_quota_us") + _read_limits(folder / "cpu.cfs_period_us")
        )
    limits = (math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)
    return min([len(os.sched_getaffinity(0)), *limits])


def usable_memory_bytes() -> int:
    """Physical memory, or less if a cgroup says so."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for controller, file in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        for folder in _cgroup_folders(controller):
            limits += _read_limits(folder / file)
    return min(limits)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors. The controller of cgroup v2 is ""."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                relative = Path(path.lstrip("/"))
                yield from (_CGROUPS / controller / part for part in (relative, *relative.parents))


def _read_limits(file: Path) -> list[int]:
    """The positive numbers in a file; "max" and -1 mean no limit."""
    try:
        return [int(word) for word in file.read_text().split() if word.isdigit() and int(word)]
    except OSError:
        return []
