"""The on-disk cache of machine code: compiled programs, and the transport's native library."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import platformdirs

MAX_BYTES = 1 << 30
_EVICTIONS_PER_FILLING = 64
_DIGEST_BYTES = 32
_START_TIME_FIELD = 19  # of /proc/self/stat, counted from after the name
_CLOCK_MARGIN_SECONDS = 0.05

_log = logging.getLogger("replica.compiler")


@dataclass(frozen=True)
class Cache:
    """A folder of entries, of which the least recently used are evicted.

    A key is a hexadecimal digest, and names its entry's file. The file starts with a checksum of
    key and contents. Entries hold code that will be run, so a folder that others can write is not
    used. No failure here is an error: the code is just compiled again.
    """

    folder: Path
    max_bytes: int = MAX_BYTES

    @staticmethod
    def default() -> Cache:
        """The one under `REPLICA_CACHE_DIR`, or else under the user's cache folder."""
        root = os.environ.get("REPLICA_CACHE_DIR") or platformdirs.user_cache_dir("replica")
        return Cache(Path(root, "programs"))

    @property
    def max_entry_bytes(self) -> int:
        """The size beyond which an entry would evict too many others to be worth storing."""
        return self.max_bytes // 8

    def get(self, key: str) -> bytes | None:
        try:
            self._check_private()
            entry = (self.folder / key).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(self.folder / key)
        checksum, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return data if checksum == _checksum(key, data) else None

    def put(self, key: str, data: bytes) -> None:
        try:
            self._create()
            descriptor, unfinished = tempfile.mkstemp(dir=self.folder)
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, data) + data)
            os.replace(unfinished, self.folder / key)
            # Listing the folder is slow, so it is done at random, more often after a large entry.
            if int(key, 16) % self.max_bytes < len(data) * _EVICTIONS_PER_FILLING:
                self._evict()
        except OSError as error:
            _warn_once(self.folder, error.strerror or str(error))

    def get_or_build(self, key: str, build: Callable[[], bytes]) -> bytes:
        """An entry that many processes want at once: one builds it, while the others wait."""
        if (data := self.get(key)) is not None:
            return data
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # without the lock, each builds its own
                self._create()
                lock = stack.enter_context(open(self.folder / "lock", "wb"))
                fcntl.flock(lock, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # even if a fork shares the file
            if (data := self.get(key)) is None:
                self.put(key, data := build())
        return data

    def _create(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._check_private()

    def _check_private(self) -> None:
        status = self.folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError("others own it or can write to it")

    def _evict(self) -> None:
        """Deletes the least recently used entries, leaving room until the next eviction."""
        entries = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self.max_bytes * 3 // 4:
                Path(path).unlink(missing_ok=True)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    advice = "REPLICA_CACHE_DIR names another place"
    _log.warning("cannot use %s as the compile cache (%s); %s", folder, reason, advice)


@functools.cache
def source_digest(package: ModuleType) -> bytes | None:
    """A digest of a package's Python files, for keys; None unless they are surely what is running.

    They may not be if one has changed since the process started, or if only bytecode is installed.
    """
    digest, paths = hashlib.sha256(), sorted(_source_files(*package.__path__))
    try:
        started_at = _process_start_time()
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                digest.update(file.readall() + b"\0")
                if os.fstat(file.fileno()).st_ctime >= started_at:
                    return None
    except OSError:
        return None
    return digest.digest() if paths else None


def _source_files(root: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = (name for name in subfolders if name != "__pycache__")
        yield from (f"{folder}/{name}" for name in names if name.endswith(".py"))


def _process_start_time() -> float:
    """In seconds since the epoch, and a little early, as files are stamped by a coarse clock."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    since_boot = int(fields[_START_TIME_FIELD]) / os.sysconf("SC_CLK_TCK")
    boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return boot_time + since_boot - _CLOCK_MARGIN_SECONDS
