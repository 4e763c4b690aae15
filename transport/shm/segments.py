"""Sparse shared memory with no name in any file system, so that none can be left behind.

A segment is a memfd. Another process of the same user opens it through `/proc`, and maps only the
ranges that it needs. Pages exist from first use until they are released.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import platform
import secrets
import threading
import weakref
from collections.abc import Iterator

import numpy as np

from compiler.errors import ReplicaLostError, ResourceExhaustedError
from compiler.hlo.types import Array
from transport import forks
from transport.native.records import HUGE_PAGE_BYTES
from transport.shm import lending

_NO_ACCESS, _FIXED, _NO_RESERVE = 0, 0x10, 0x4000  # Linux's, which the mmap module lacks
_MBIND_CALL = {"x86_64": 237, "aarch64": 235}
_DEFAULT_POLICY, _PREFERRED_NODE, _MAX_NODES = 0, 1, 1024

# AMD's L1 cache cannot hold two lines whose addresses differ by a multiple of this. An array has
# one offset in every heap, so two heaps mapped that far apart slow an all-reduce threefold.
_ALIASING_BYTES = 1 << 28
_colours = itertools.count(0, 37 * HUGE_PAGE_BYTES)  # of this process's successive mappings

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _map(*arguments: int | None) -> int:
    address: int = _libc.mmap(*arguments)
    if address == -1:
        raise ResourceExhaustedError(
            f"cannot reserve {arguments[1]:,} bytes of address space for shared memory: "
            f"{os.strerror(ctypes.get_errno())}; raise `ulimit -v`"
        )
    return address


class MappedRange:
    """A mapped part of a segment. It is unmapped when the last array that views it has gone."""

    _RELEASE = mmap.MADV_REMOVE

    def __init__(self, descriptor: int, offset: int, nbytes: int) -> None:
        # Huge pages need an aligned address, which Python's own mmap cannot ask for.
        is_large = nbytes >= 4 * _ALIASING_BYTES  # or the gap would take too much of a `ulimit -v`
        period = _ALIASING_BYTES if is_large else HUGE_PAGE_BYTES
        room = nbytes + period
        start = _map(None, room, _NO_ACCESS, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        weakref.finalize(self, _libc.munmap, start, room).atexit = False
        aligned = start + (next(_colours) - start) % period
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address = _map(aligned, nbytes, access, mmap.MAP_SHARED | _FIXED, descriptor, offset)
        self.nbytes = nbytes
        # A core dump would otherwise fill in every page.
        _libc.madvise(self.address, nbytes, mmap.MADV_DONTDUMP)
        forks.register(self)

    def release_in_child(self) -> None:
        """Maps zeros over the range. Its addresses stay reserved, for the finalizer to unmap."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _FIXED
        _libc.mmap(self.address, self.nbytes, mmap.PROT_READ, flags, -1, 0)

    @property
    def __array_interface__(self) -> dict[str, object]:
        data = (self.address, False)
        return {"version": 3, "typestr": "|u1", "shape": (self.nbytes,), "data": data}

    def bytes(self) -> Array:
        return np.asarray(self)

    def release(self, offset: int, nbytes: int) -> None:
        """Frees the pages that lie wholly in a range, in every process. Their contents are lost.

        A sandbox such as gVisor refuses, so nothing may count on reading zeros there afterwards.
        """
        self._advise(offset, nbytes, self._RELEASE)

    def detach(self, offset: int, nbytes: int) -> None:
        """Takes a range's pages out of this process's resident set. They keep their contents."""
        self._advise(offset, nbytes, mmap.MADV_DONTNEED)

    def prefer_node(self, node: int | None) -> None:
        """Has new pages come from a NUMA node, whichever process touches them first.

        With None, or where a sandbox forbids it, they come from that process's node.
        """
        nodes = (0 if node is None else 1 << node).to_bytes(_MAX_NODES // 8, "little")
        policy = _DEFAULT_POLICY if node is None else _PREFERRED_NODE
        words = _MBIND_CALL[platform.machine()], self.address, self.nbytes, policy
        _libc.syscall(*map(ctypes.c_long, words), nodes, *map(ctypes.c_long, (_MAX_NODES, 0)))

    def _advise(self, offset: int, nbytes: int, advice: int) -> None:
        start = -(-offset // mmap.PAGESIZE) * mmap.PAGESIZE
        end = min(offset + nbytes, self.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end:
            _libc.madvise(self.address + start, end - start, advice)


class _PrivateRange(MappedRange):
    """Anonymous memory. The kernel merges adjacent ranges, and so counts them as one mapping."""

    _RELEASE = mmap.MADV_DONTNEED

    def __init__(self, nbytes: int) -> None:
        room = nbytes + -nbytes % HUGE_PAGE_BYTES  # or the kernel's alignment would leave gaps
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        self.address = _map(None, room, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        self.nbytes = nbytes
        weakref.finalize(self, _libc.munmap, self.address, room).atexit = False
        _libc.madvise(self.address, room, mmap.MADV_NOHUGEPAGE)  # most use only a few bytes

    def detach(self, offset: int, nbytes: int) -> None:
        """No other process holds these pages, so they stay."""


class SharedSegment:
    """An open memfd. Other processes attach to it by its `locator`."""

    def __init__(self, descriptor: int, locator: str) -> None:
        self.locator = locator
        self._descriptor = descriptor
        self._lock = threading.Lock()
        self._lender: lending.Lender | None = None
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        forks.register(self)

    def release_in_child(self) -> None:
        if self._close.alive:
            forks.disown(self._descriptor)

    @staticmethod
    def create(nbytes: int) -> SharedSegment:
        name = f"replica-{secrets.token_hex(8)}"
        descriptor = os.memfd_create(name)
        segment = SharedSegment(descriptor, f"{os.getpid()}:{descriptor}:{name}")
        os.fchmod(descriptor, 0o600)
        try:
            os.ftruncate(descriptor, nbytes)
        except OSError as error:
            raise ResourceExhaustedError(
                f"cannot size shared memory: {error.strerror}; it is a sparse file, so "
                "`ulimit -f` must be unlimited"
            ) from None
        return segment

    @staticmethod
    def attach(locator: str) -> SharedSegment:
        """Opens a segment that its creator still holds. The random name guards against reuse."""
        pid, number, name = locator.split(":")
        path = f"/proc/{int(pid)}/fd/{int(number)}"
        try:
            if name in os.readlink(path):
                descriptor = os.open(path, os.O_RDWR)
                segment = SharedSegment(descriptor, locator)
                if name in os.readlink(f"/proc/self/fd/{descriptor}"):
                    return segment
            reason = "it was closed"
        except OSError as error:
            reason = str(error.strerror)
        if (borrowed := lending.borrow(name)) is not None:
            return SharedSegment(borrowed, locator)
        raise ReplicaLostError(
            f"cannot open the shared memory of process {pid}: {reason}. If that process runs in "
            "another network namespace or as another user, give it a REPLICA_HOST of its own"
        )

    def lend(self) -> None:
        """Lets processes in other containers of this host attach too, until it is closed."""
        self._lender = lending.Lender(self.locator.split(":")[-1], self._open_descriptor())

    def map(self, offset: int, nbytes: int) -> MappedRange:
        return MappedRange(self._open_descriptor(), offset, nbytes)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks out other threads and processes. The kernel unlocks for one that dies."""
        with self._lock:
            fcntl.flock(self._open_descriptor(), fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        """Closes the descriptor. Mapped ranges stay valid."""
        with self._lock:
            if self._lender:
                self._lender.close()
            self._close()

    def _open_descriptor(self) -> int:
        if not self._close.alive:
            raise ReplicaLostError("this device's shared memory has been closed")
        return self._descriptor


class PrivateSegment(SharedSegment):
    """A segment for one thread at a time, in which each `map` gives new memory.

    It takes no descriptor and next to no mappings, so a process can have thousands.
    """

    def __init__(self) -> None:
        self.locator = ""

    def map(self, offset: int, nbytes: int) -> MappedRange:
        return _PrivateRange(nbytes)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        yield

    def close(self) -> None:
        pass
