"""Locks and syncs the files of a run: its checkpoints, and its outputs."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from compiler.errors import FailedPreconditionError

_log = logging.getLogger("replica.checkpoints")

_BLOCK_BYTES = 1 << 20

_open_locks: set[IO[bytes]] = set()


def checksum_of(file: IO[bytes], nbytes: int) -> int | None:
    """The CRC-32 of the file's next bytes, or None if it has too few."""
    checksum = 0
    while block := file.read(min(nbytes, _BLOCK_BYTES)):
        nbytes, checksum = nbytes - len(block), zlib.crc32(block, checksum)
    return None if nbytes else checksum


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Makes the file if need be, and locks it. It is refused if another run has it."""
    with path.open("ab", buffering=0) as file, contextlib.ExitStack() as stack:
        _open_locks.add(file)
        stack.callback(_open_locks.discard, file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(_unlock, file)
        except BlockingIOError:
            raise FailedPreconditionError(refusal) from None
        except OSError as error:  # as on some cluster file systems
            _log.info("%s cannot be locked: %s", path.parent, error.strerror)
        if not (path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())):
            raise FailedPreconditionError(refusal)  # which has just renamed or removed it
        yield


def _unlock(file: IO[bytes]) -> None:
    """Closing would not release the lock while a child that was just forked has the file."""
    if not file.closed:
        fcntl.flock(file, fcntl.LOCK_UN)


def _close_in_child() -> None:
    """A forked child shares its parent's locks, and would keep them if the parent were killed."""
    while _open_locks:
        _open_locks.pop().close()


os.register_at_fork(after_in_child=_close_in_child)
