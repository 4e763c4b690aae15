"""The lock that keeps a second run out of a checkpoint folder."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from compiler.errors import FailedPreconditionError

_log = logging.getLogger("replica.checkpoints")

_open_locks: set[IO[bytes]] = set()


def _close_in_child() -> None:
    """A forked loader shares its parent's locks, and would hold them on if that were killed."""
    while _open_locks:
        _open_locks.pop().close()


os.register_at_fork(after_in_child=_close_in_child)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / "lock").open("ab", buffering=0)
    except OSError as error:
        raise FailedPreconditionError(
            f"checkpoint must be a folder that can be written, got {folder}: {error.strerror}"
        ) from None
    with file, contextlib.ExitStack() as stack:
        _open_locks.add(file)
        stack.callback(_open_locks.discard, file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(_unlock, file)
        except BlockingIOError:
            raise FailedPreconditionError(
                f"another run is using the checkpoints in {folder}"
            ) from None
        except OSError as error:  # as on some cluster file systems
            _log.info("%s cannot be locked: %s", folder, error.strerror)
        yield


def _unlock(file: IO[bytes]) -> None:
    """Closing is not enough while a child has only just been forked."""
    if not file.closed:
        fcntl.flock(file, fcntl.LOCK_UN)
