"""Addresses for sockets that only this user can reach. Making one needs no socket library."""

import contextlib
import os
import tempfile

from compiler.errors import FailedPreconditionError

_IPC = "ipc://"
_DIRECTORY_PREFIX, _SOCKET_NAME = "replica-", "socket"
_MAX_IPC_ROOT_BYTES = 80  # a socket's whole path ends at 107


def private_address() -> str:
    """An ipc address in a new directory that only this user can enter."""
    for root in (tempfile.gettempdir(), os.environ.get("XDG_RUNTIME_DIR"), "/tmp", "/dev/shm"):
        if root and len(os.fsencode(root)) <= _MAX_IPC_ROOT_BYTES:
            with contextlib.suppress(OSError):
                directory = tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX, dir=root)
                return f"{_IPC}{directory}/{_SOCKET_NAME}"
    raise FailedPreconditionError(
        "there is nowhere to put a socket: set TMPDIR to a writable directory whose path has at "
        f"most {_MAX_IPC_ROOT_BYTES} bytes"
    )


def remove_private_address(address: str) -> None:
    """Removes what `private_address` made, if it is still there. Other addresses are left alone."""
    path = address.removeprefix(_IPC)
    directory = os.path.dirname(path)
    if address.startswith(_IPC) and os.path.basename(directory).startswith(_DIRECTORY_PREFIX):
        with contextlib.suppress(OSError):
            os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(directory)
