"""Identifies the code that this process runs, for the keys of caches of machine code."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_START_FIELD = 19  # of /proc/self/stat, counted from after the name
_MARGIN_SECONDS = 0.05


@functools.cache
def fingerprint(package: ModuleType) -> bytes | None:
    """A digest of all the package's Python files, or None unless they are surely what is running.

    They may not be if one has changed since the process started, or if only bytecode is installed.
    """
    digest, paths = hashlib.sha256(), sorted(_sources(*package.__path__))
    try:
        started_at = _process_start()
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                digest.update(file.readall() + b"\0")
                if os.fstat(file.fileno()).st_ctime >= started_at:
                    return None
    except OSError:
        return None
    return digest.digest() if paths else None


def _sources(root: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = (name for name in subfolders if name != "__pycache__")
        yield from (f"{folder}/{name}" for name in names if name.endswith(".py"))


def _process_start() -> float:
    """In seconds since the epoch, and a little early, as files are stamped by a coarse clock."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    since_boot = int(fields[_START_FIELD]) / os.sysconf("SC_CLK_TCK")
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot - _MARGIN_SECONDS
