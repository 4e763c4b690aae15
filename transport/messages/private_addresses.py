"""Listening Unix sockets that only this user can reach, and that no crash can leave behind.

The socket's file is unlinked as soon as it is bound. Peers reach it through `/proc`, by a
descriptor that this process holds, as they do shared memory. This module does not import ZeroMQ, so
that workers can be started before that has loaded.
"""

import contextlib
import os
import socket
import tempfile

from compiler.errors import FailedPreconditionError

_MAX_ROOT_BYTES = 80  # a socket's whole path ends at 107


class PrivateAddress:
    """A listening socket with no file. Peers may dial it before a `Listener` takes it over."""

    def __init__(self, bound: socket.socket, inode: int) -> None:
        self._socket, self._inode = bound, inode
        self._socket.setblocking(False)
        self._socket.listen(socket.SOMAXCONN)
        self._text = f"ipc:///proc/{os.getpid()}/fd/{inode}"

    def __str__(self) -> str:
        return self._text

    def detach(self) -> int:
        """Returns the listening descriptor, which the caller must close."""
        return self._socket.detach()

    def close(self) -> None:
        self._socket.close()
        if self._inode >= 0:
            os.close(self._inode)
            self._inode = -1


def private_address() -> PrivateAddress:
    """Binds a new socket, in the first temporary directory that allows it."""
    problem = ""
    for root in (os.environ.get("TMPDIR"), os.environ.get("XDG_RUNTIME_DIR"), "/tmp", "/dev/shm"):
        if root and len(os.fsencode(root := os.path.abspath(root))) <= _MAX_ROOT_BYTES:
            try:
                return PrivateAddress(*_bind_in(root))
            except OSError as error:
                problem = f" ({error.strerror})"
    raise FailedPreconditionError(
        f"there is nowhere to put a socket{problem}: set TMPDIR to a writable directory whose "
        f"path has at most {_MAX_ROOT_BYTES} bytes"
    )


def _bind_in(root: str) -> tuple[socket.socket, int]:
    """Returns a bound socket, and a descriptor of its unlinked file."""
    with contextlib.ExitStack() as undo:
        bound = undo.enter_context(socket.socket(socket.AF_UNIX))
        with tempfile.TemporaryDirectory(prefix="replica-", dir=root) as directory:
            bound.bind(path := os.path.join(directory, "socket"))
            os.chmod(path, 0o600)
            inode = os.open(path, os.O_PATH)
        undo.pop_all()
    return bound, inode
