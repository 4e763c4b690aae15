"""The memory that one device shares with the other processes of its host."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import resource
from collections.abc import Iterable

import numpy as np

from compiler.errors import InvalidArgumentError, ReplicaLostError, ResourceExhaustedError
from compiler.hlo.types import Array
from compiler.runtime.abi import align_up
from transport.native import records
from transport.native.library import native
from transport.native.pages import use_huge_pages
from transport.native.records import HEAP_OFFSET, HUGE_PAGE_BYTES, ControlBlock, StatusRecord
from transport.shm.queues import Queue
from transport.shm.segments import PrivateSegment, SharedSegment
from transport.status import Code, ExecutorState, ExecutorStatus

DEFAULT_QUEUE_BYTES = 16 << 20
MAX_CHANNELS = 4096

_RANGE_SPACING = 1 << 44  # in the sparse file: the main range, and then one for each queue
_FEEDS = 2


class DeviceMemory:
    """A device's segment: control block, barrier slots, heap, arena, and a range for each queue.

    Heap, arena and queues each reserve address space for as much as the host could hold. None of it
    takes memory until it is written.
    """

    def __init__(self, segment: SharedSegment, heap_bytes: int) -> None:
        self._segment, self.heap_bytes = segment, heap_bytes
        self.locator = segment.locator  # what another process of this user and host attaches by
        heap_end = HEAP_OFFSET + self.heap_bytes
        self.arena_offset = align_up(heap_end, HUGE_PAGE_BYTES)
        self.mapping = segment.map(0, self.arena_offset + self.heap_bytes)
        self.address = self.mapping.address
        self.control = ControlBlock.from_buffer(self.mapping.bytes().data)
        self.abort_address = self.address + vars(ControlBlock)["abort"].offset
        self.heap = self.mapping.bytes()[HEAP_OFFSET:heap_end]
        directory = self.mapping.bytes()[records.DIRECTORY_OFFSET :].view(np.int64)
        self._directory = directory[:MAX_CHANNELS]  # a channel's id plus 1, or 0 for a free slot
        self._backoff = ctypes.c_int64()  # for `use_huge_pages`
        self._channels: dict[int, tuple[int, Queue]] = {}

    @staticmethod
    def create(queue_bytes: int = DEFAULT_QUEUE_BYTES) -> DeviceMemory:
        if queue_bytes < mmap.PAGESIZE or queue_bytes.bit_count() != 1:
            raise InvalidArgumentError(
                f"a queue's bytes must be a power of two from {mmap.PAGESIZE}, got {queue_bytes}"
            )
        segment = SharedSegment.create((1 + _FEEDS + MAX_CHANNELS) * _RANGE_SPACING)
        return DeviceMemory(segment, _reservation_bytes())._initialize(queue_bytes)

    @staticmethod
    def create_private(heap_bytes: int) -> DeviceMemory:
        """Makes the memory of a simulated device, to which no other process can attach."""
        return DeviceMemory(PrivateSegment(), heap_bytes)._initialize(DEFAULT_QUEUE_BYTES)

    def _initialize(self, queue_bytes: int) -> DeviceMemory:
        self.control.heap_bytes, self.control.queue_bytes = self.heap_bytes, queue_bytes
        self.control.status = StatusRecord(site=-1, peer=-1, peer_site=-1)
        return self

    @staticmethod
    def attach(locator: str) -> DeviceMemory:
        first_page = (segment := SharedSegment.attach(locator)).map(0, mmap.PAGESIZE)
        return DeviceMemory(segment, ControlBlock.from_address(first_page.address).heap_bytes)

    def prefer_node(self, node: int | None) -> None:
        """Puts its pages on the device's NUMA node, even those that the client writes first."""
        for part in self.mapping, self.infeed, self.outfeed:
            part.prefer_node(node)

    def lend(self) -> None:
        """Lets processes in other containers of this host attach too."""
        self._segment.lend()

    def close(self) -> None:
        """Closes the segment. It is freed once every process has done so and dropped its views."""
        self._segment.close()

    # The heap.

    def bytes(self, offset: int, nbytes: int) -> Array:
        """Returns a view of part of the heap."""
        view = self.heap[offset : offset + nbytes]
        if len(view) != nbytes or offset < 0:
            raise InvalidArgumentError(f"{nbytes:,} bytes at {offset:,} are not within the heap")
        if nbytes >= HUGE_PAGE_BYTES:
            native(use_huge_pages)(view.ctypes.data, nbytes, ctypes.addressof(self._backoff))
        return view

    def release(self, offset: int, nbytes: int) -> None:
        """Gives the pages within part of the heap back to the system."""
        self.mapping.release(HEAP_OFFSET + offset, min(nbytes, self.heap_bytes - offset))

    def detach(self, offset: int, nbytes: int) -> None:
        """Leaves the pages within part of the heap to the other processes that use them."""
        self.mapping.detach(HEAP_OFFSET + offset, nbytes)

    # Queues.

    @functools.cached_property
    def infeed(self) -> Queue:
        return self._feed("infeed", 0)

    @functools.cached_property
    def outfeed(self) -> Queue:
        return self._feed("outfeed", 1)

    def _feed(self, name: str, slot: int) -> Queue:
        with self._segment.locked():  # threads must agree on one object, as it holds their locks
            queue: Queue = self.__dict__.setdefault(name, self._open_queue(name, slot))
        return queue

    def _open_queue(self, name: str, slot: int) -> Queue:
        capacity = self.control.queue_bytes
        margin = max(capacity, HUGE_PAGE_BYTES) + 4 * records.MAX_DESCRIPTION_BYTES
        nbytes = self.heap_bytes + margin
        return Queue(name, self._segment.map((1 + slot) * _RANGE_SPACING, nbytes), capacity)

    def channel(self, channel: int) -> Queue:
        """Returns a channel's queue, which is made by whichever process asks first."""
        known = self._channels.get(channel)
        if known is not None and self._directory[known[0]] == channel + 1:
            return known[1]
        with self._segment.locked():
            return self._open_channel(channel)

    def _open_channel(self, channel: int) -> Queue:
        self._channels = {
            id: known for id, known in self._channels.items() if self._directory[known[0]] == id + 1
        }
        if channel not in self._channels:
            slots = np.flatnonzero(self._directory == channel + 1)
            slots = slots if slots.size else np.flatnonzero(self._directory == 0)
            if not slots.size:
                raise ResourceExhaustedError(f"a device can have {MAX_CHANNELS} channels at once")
            slot = int(slots[0])
            self._channels[channel] = slot, self._open_queue(f"channel {channel}", _FEEDS + slot)
            self._directory[slot] = channel + 1
        return self._channels[channel][1]

    def has_channel(self, channel: int) -> bool:
        return channel + 1 in self._directory

    def drop_channel(self, channel: int) -> None:
        """Frees the queue, and whatever it holds. No run may be using it."""
        with self._segment.locked():
            if self.has_channel(channel):
                self._open_channel(channel).dispose()
                self._directory[self._channels.pop(channel)[0]] = 0

    def queues(self) -> list[Queue]:
        with self._segment.locked():
            ids = self._directory[self._directory != 0] - 1
            channels = [self._open_channel(int(id)) for id in ids]
        return [self.infeed, self.outfeed, *channels]

    def reset(self, kept_channels: Iterable[int] = ()) -> None:
        """Empties and reopens every queue but those of `kept_channels`."""
        kept = [self.channel(channel) for channel in kept_channels if self.has_channel(channel)]
        for queue in self.queues():
            if not any(queue is other for other in kept):
                queue.reset()

    def trim_queues(self) -> None:
        """Releases idle queues' pages. For the device alone; the lock keeps out `drop_channel`."""
        with contextlib.suppress(ReplicaLostError):  # closed meanwhile
            for queue in self.queues():
                with self._segment.locked():
                    queue.trim()

    # The run.

    def abort(self) -> None:
        self.control.abort = 1

    def status(self) -> ExecutorStatus:
        seen = StatusRecord.from_buffer_copy(self.control.status)
        state, code = ExecutorState(seen.state), Code(seen.code)
        where = seen.site, seen.peer, seen.peer_site
        site, peer, peer_site = (n if n >= 0 else None for n in where)
        counts = seen.visits, seen.progress, seen.sleeps
        return ExecutorStatus(seen.run, state, code, site, peer, peer_site, *counts)


def _reservation_bytes() -> int:
    """The size of a heap: the host's memory, or less if many devices would not fit in addresses."""
    physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    addresses, _ = resource.getrlimit(resource.RLIMIT_AS)
    if addresses == resource.RLIM_INFINITY:
        addresses = 1 << 47
    ranges = 8 * max(4, os.cpu_count() or 1)  # four a device, with as much again to spare
    return max(1, min(physical, addresses // ranges) // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
