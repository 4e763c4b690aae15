"""Takes tuples apart, and stops a member that is kept from holding on to the rest.

A tuple is one block, which its members share. A loop that keeps each step's loss would thus keep
each step's weights. So whenever a tuple is taken apart, a few earlier ones are looked at, and the
last members of one that is mostly gone are moved to blocks of their own.
"""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections import deque

from compiler.errors import InvalidArgumentError, ReplicaError
from replica.client.buffers.global_data import GlobalData
from replica.client.devices.logical_device import Block

_MIN_TRACKED_BYTES = 16 << 10
_LARGE_BYTES = 1 << 20
_MAX_WASTE = 4  # times the bytes that are still wanted
_LOOKS = 4  # for each new tuple; above one, so that the looking keeps up


class TupleCompactor:
    """Of one client."""

    def __init__(self) -> None:
        self._shared: deque[tuple[weakref.ref[Block], int]] = deque()  # each with its size

    def members(self, data: GlobalData) -> list[GlobalData]:
        (block, starts, _), nbytes = data._place(), data._form.nbytes
        _check_is_tuple(data)
        members = [
            GlobalData(form, block, list(map(operator.add, starts, offsets)))
            for form, offsets in data._form.members
        ]
        earlier = getattr(block, "handles", None)
        if earlier is not None:
            block.handles = [*(h for h in earlier if h()), *map(weakref.ref, members)]
        elif nbytes >= _MIN_TRACKED_BYTES:
            block.handles = list(map(weakref.ref, (data, *members)))
            # The step before may be about to lose its last member. Moving that would waste time,
            # which matters more than the memory unless the steps are large.
            self._tidy(spared=int(nbytes < _LARGE_BYTES))
            self._shared.append((weakref.ref(block), nbytes))
        return members

    def _tidy(self, spared: int) -> None:
        with contextlib.suppress(IndexError):  # other threads take from the queue too
            for _ in range(min(len(self._shared) - spared, _LOOKS)):
                reference, nbytes = self._shared.popleft()
                if (block := reference()) and not _vacate(block, nbytes):
                    self._shared.append((reference, nbytes))


def _vacate(block: Block, nbytes: int) -> bool:
    """Moves the block's last values out, if they are few enough, and says whether they were.

    A handle that is missed, as another thread is just making it, merely keeps the block.
    """
    survivors, wanted = [], 0
    for handle in block.handles:
        if (data := handle()) and data._block is block:
            survivors.append(data)
            wanted += data._form.nbytes
            is_distant = not data._form.residence.device.session.link.shares_memory
            if wanted * _MAX_WASTE > nbytes or (is_distant and wanted > _LARGE_BYTES):
                return False
    for data in survivors:
        with contextlib.suppress(ReplicaError):  # it was freed or lost meanwhile, or has no room
            _move(data)
    return True


def _move(data: GlobalData) -> None:
    form, place = data._form, data._place()
    block = form.residence.device.allocate(form.nbytes)
    for replica, (offset, packing) in enumerate(zip(place.offsets, form.packings)):
        access = form.residence.access(replica)
        with access.writing(block.offset, packing.nbytes) as target:
            target[:] = access.read(offset, packing.nbytes)
    data._move_to(block)


def _check_is_tuple(data: GlobalData) -> None:
    count = len(data.shape.elements)
    for replica, shape in enumerate(data._form.shapes):
        if not shape.is_tuple or len(shape.elements) not in (0, count):
            expected = f"a tuple of {count}" if data.shape.is_tuple else "a tuple"
            raise InvalidArgumentError(
                f"expected {expected}, but data handle {data.number} holds {shape} "
                f"on replica {replica}"
            )
