"""Passes a segment's descriptor to a process that cannot open it through `/proc`.

That is so between sibling user or PID namespaces, as in rootless containers. The socket is in the
network namespace, which they must share, and so leaves no file. Anyone can see its address, so that
is only a hash of the segment's name. A borrower must give the name itself, and be the same user.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import os
import socket
import struct

from transport import forks
from transport.threads import service_thread

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_REQUEST_SECONDS, _REPLY_SECONDS = 1.0, 10.0


class Lender:
    """Serves one descriptor until it is closed."""

    def __init__(self, name: str, descriptor: int) -> None:
        self._name, self._descriptor = name.encode(), descriptor
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)
        self._socket.bind(_address(name))
        self._socket.listen(socket.SOMAXCONN)
        self._is_closing = False
        forks.register(self)
        self._thread = service_thread("replica-lender", self._serve)
        self._thread.start()

    def _serve(self) -> None:
        while not self._is_closing:
            with contextlib.suppress(OSError), self._socket.accept()[0] as borrower:
                borrower.settimeout(_REQUEST_SECONDS)
                if _is_this_user(borrower) and hmac.compare_digest(borrower.recv(256), self._name):
                    socket.send_fds(borrower, [b"."], [self._descriptor])

    def release_in_child(self) -> None:
        if not self._is_closing:
            forks.disown(self._socket.fileno())

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self._socket.shutdown(socket.SHUT_RDWR)  # which ends an `accept`
            self._thread.join()
            self._socket.close()


def borrow(name: str) -> int | None:
    """Returns a descriptor of the segment, or None if no process of this user lends it."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.settimeout(_REPLY_SECONDS)
        link.connect(_address(name))
        if _is_this_user(link):
            link.send(name.encode())
            for descriptor in socket.recv_fds(link, 1, 1)[1]:
                os.set_inheritable(descriptor, False)
                return descriptor
    return None


def _address(name: str) -> str:
    return f"\0replica-{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def _is_this_user(link: socket.socket) -> bool:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
