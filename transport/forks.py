"""Keeps a forked child, such as a data loader's, from holding its parent's resources.

Such a child may outlive its parent. With copies of the parent's descriptors and mappings it would
keep shared memory allocated, locks held, and connections open whose end says that the parent died.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol


class Holder(Protocol):
    """An object that owns descriptors or mappings which a forked child must give up."""

    def release_in_child(self) -> None:
        """Called just after a fork, in the child. It may take no lock."""


# Held while a child is being spawned. A fork in that moment would inherit the pipe whose closing
# `subprocess` waits for, and so hold the spawning thread for as long as the fork lived.
spawn_lock = threading.RLock()

_holders = weakref.WeakSet[Holder]()


def register(holder: Holder) -> None:
    """Has every forked child release this object, for as long as it lives."""
    _holders.add(holder)


def disown(descriptor: int) -> None:
    """Points a descriptor at /dev/null. Its number stays taken, as its owner may close it."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, descriptor, inheritable=False)
    os.close(null)


def sockets_named(name: object) -> Iterator[int]:
    """The descriptors with this local address: a listening socket, and those that it accepted."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if local_name(descriptor) == name:
            yield descriptor


def local_name(descriptor: int) -> object:
    """Returns what `getsockname` gives, or None for a descriptor that is not an open socket."""
    with contextlib.suppress(OSError):
        # SOCK_NONBLOCK keeps Python from applying its default timeout to the descriptor.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        borrowed = socket.socket(socket.AF_UNIX, kind, 0, descriptor)
        try:
            return borrowed.getsockname()
        finally:
            borrowed.detach()
    return None


def _release_all() -> None:
    spawn_lock.release()
    for holder in list(_holders):
        with contextlib.suppress(OSError):
            holder.release_in_child()
    _holders.clear()


os.register_at_fork(
    before=spawn_lock.acquire, after_in_parent=spawn_lock.release, after_in_child=_release_all
)
