"""`GlobalData`, the handle to a value on the workers, and all that reads or changes a handle."""

from __future__ import annotations

import contextlib
import logging
import operator
import reprlib
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from compiler.errors import InvalidArgumentError, NotFoundError, ReplicaError, ReplicaLostError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue, flatten, shape_of, unflatten
from compiler.validation import check_index
from replica.client.devices.logical_device import Block, DeviceEpoch, ValueLayout
from replica.client.inspection.profile import ExecutionProfile, StepProfile
from replica.client.inspection.snapshot import Snapshot
from replica.client.session import Session
from replica.protocol.packing import apply_layout, copy_in_layout

ProfileFields: TypeAlias = tuple[int, int, tuple[StepProfile, ...]]  # of an `ExecutionProfile`
_log = logging.getLogger("replica.client")
_MIN_TRACKED_BYTES = 16 << 10
_LARGE_BYTES = 1 << 20
_MAX_WASTE = 4  # times the bytes that are still wanted
_CHECKS_PER_TUPLE = 4  # above one, so that the checks keep up


class GlobalData:
    """A handle to a value on the workers, with one buffer per replica. Dropping it frees them.

    Attributes:
        snapshot: The record of the run that made it, if its executable was compiled to keep one.
    """

    # `_storage` is replaced whole, so any thread may read it. `_key` and `_packed_offsets` are all
    # that a direct launch reads. All three change only while the launch gate excludes those.
    __slots__ = (
        "__weakref__",
        "_freed_as",
        "_key",
        "_layout",
        "_number",
        "_packed_offsets",
        "_profile",
        "_storage",
        "snapshot",
    )
    _freed_as: str

    def __init__(
        self,
        layout: ValueLayout,
        block: Block,
        offsets: Sequence[int] | None = None,
        profile: ProfileFields | None = None,
    ) -> None:
        """`offsets` says where each replica's value starts, if not where the block does."""
        self._layout, self._profile = layout, profile
        self._storage: tuple[Block, Sequence[int] | None] | None = (block, offsets)
        self._key, start = layout.key, block.offset
        if offsets is not None and offsets.count(start := offsets[0]) != len(offsets):
            self._key = ""  # a launch gives all replicas the same offsets
        self._packed_offsets = layout.packed_offsets.get(start) or layout.pack_offsets(start)
        self._number = next(layout.data_numbers)
        self.snapshot: Snapshot | None = None

    @property
    def number(self) -> int:
        """A number that no other handle of this client ever has."""
        return self._number

    @property
    def shape(self) -> Shape:
        """The shape of the value on the first replica that holds anything but `()`."""
        return self._layout.shapes[self._layout.first_replica]

    @property
    def profile(self) -> ExecutionProfile | None:
        """The time taken by the run that made it; None for a value that was transferred."""
        return None if self._profile is None else ExecutionProfile(*self._profile)

    @property
    def freed(self) -> bool:
        """Whether it was unregistered or donated."""
        return self._storage is None

    def __repr__(self) -> str:
        return f"<GlobalData {self._number}: {self.shape}{', freed' if self.freed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(f"{self} cannot be copied or pickled; transfer its value")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a GlobalData has a value on each replica; client.transfer gives one")

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy of the array on the first replica that holds one."""
        if not self.shape.is_array:
            raise BufferError(f"DLPack takes one array, not {self.shape}; use deconstruct_tuple")
        if options.get("copy") is False:
            raise BufferError("the buffer belongs to a worker, so DLPack must copy it")
        return download(self).__dlpack__(**{**options, "copy": None})

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)  # the CPU


def layout_of(data: GlobalData) -> ValueLayout:
    return data._layout


def own_data(session: Session, data: object) -> GlobalData:
    """Returns `data`, or raises unless it is a handle of this open client."""
    session.check_open()
    if not isinstance(data, GlobalData):
        raise InvalidArgumentError(f"expected a GlobalData, got {reprlib.repr(data)}")
    if data._layout.epoch.device.session is not session:
        raise InvalidArgumentError(f"data handle {data.number} belongs to another client")
    return data


def replica_shape(data: GlobalData, replica: int | None) -> Shape:
    check_live(data)
    return data._layout.shapes[_replica_index(data, replica)]


def check_live(data: GlobalData) -> None:
    """Raises if the client has closed, or the value was freed or lost."""
    epoch = data._layout.epoch
    epoch.device.session.check_open()
    if data._storage is None:
        raise _freed_error(data)
    if epoch.failure:
        raise ReplicaLostError(f"data handle {data._number} was lost: {epoch.failure.text}")


def pin(data: GlobalData) -> tuple[Block, Sequence[int]]:
    """The value's block, and its offset on each replica. It stays there while the block is held."""
    if (storage := data._storage) is None:
        raise _freed_error(data)
    block, offsets = storage
    return block, offsets or [block.offset] * len(data._layout.shapes)


def pack_arguments(arguments: Sequence[Any], keys: list[str]) -> bytes | None:
    """The offsets of all leaves, if the arguments are live handles with these layout keys."""
    try:
        if [argument._key for argument in arguments] != keys:
            return None
    except (AttributeError, TypeError):
        return None
    return b"".join([argument._packed_offsets for argument in arguments])


def fits(data: GlobalData, parameter: ValueLayout) -> bool:
    """Whether a launch can take the handle as it is."""
    return data._key == parameter.key


def _split_tuple(data: GlobalData) -> list[GlobalData]:
    """A handle to each member of a tuple, in the tuple's own block."""
    check_live(data)
    (block, starts), count = pin(data), len(data.shape.elements)
    for replica, shape in enumerate(data._layout.shapes):
        if not shape.is_tuple or len(shape.elements) not in (0, count):
            expected = f"a tuple of {count}" if data.shape.is_tuple else "a tuple"
            raise InvalidArgumentError(
                f"expected {expected}, but data handle {data.number} holds {shape} "
                f"on replica {replica}"
            )
    return [
        GlobalData(layout, block, list(map(operator.add, starts, offsets)))
        for layout, offsets in data._layout.members
    ]


def _relocate(data: GlobalData) -> None:
    """Copies the value to a block of its own, and points the handle there."""
    layout, device = data._layout, data._layout.epoch.device
    (_source, offsets), block = pin(data), device.allocator.allocate(layout.nbytes)
    for replica, (offset, packing) in enumerate(zip(offsets, layout.packings)):
        access = layout.epoch.access(replica)
        with access.writing(block.offset, packing.nbytes) as target:
            target[:] = access.read(offset, packing.nbytes)
    with device.gate.exclusive():
        if not data.freed:
            data._storage, data._key = (block, None), layout.key
            data._packed_offsets = layout.pack_offsets(block.offset)


def unregister(data: GlobalData) -> None:
    """Frees a handle. Runs that have been given it keep its buffers until they end."""
    with data._layout.epoch.device.gate.exclusive():
        if data.freed:
            raise _freed_error(data)
        data._freed_as, data._key, data._storage = "unregistered", "", None


def donate(handles: Sequence[GlobalData]) -> None:
    """Frees handles of one device. From here on only their run holds their memory."""
    if handles:
        with handles[0]._layout.epoch.device.gate.exclusive():
            for data in handles:
                if not data.freed:
                    data._freed_as, data._key, data._storage = "donated to a run", "", None


def _freed_error(data: GlobalData) -> NotFoundError:
    return NotFoundError(f"data handle {data._number} was freed: it was {data._freed_as}")


def _replica_index(data: GlobalData, replica: int | None) -> int:
    if replica is None:
        return data._layout.first_replica
    return check_index("replica", replica, len(data._layout.shapes))


def upload(
    epoch: DeviceEpoch, values: Sequence[HostValue], layout: ValueLayout | None = None
) -> GlobalData:
    """Copies `values[r]` to replica r, in this layout or else row-major."""
    layout = layout or epoch.layout(tuple(map(shape_of, values)))
    data = GlobalData(layout, block := epoch.device.allocator.allocate(layout.nbytes))
    for replica, (value, shape, packing) in enumerate(zip(values, layout.shapes, layout.packings)):
        _log.debug("transfer of %s to replica %d as data handle %d", shape, replica, data._number)
        with epoch.access(replica).writing(block.offset, packing.nbytes) as target:
            for view, leaf in zip(packing.views(target), flatten(value)):
                view[...] = leaf
    return data


def download(
    data: GlobalData, replica: int | None = None, layout: Shape | Sequence[int] | None = None
) -> Any:
    """Copies one replica's value to NumPy, in this layout or else its own."""
    check_live(data)
    (_block, offsets), replica = pin(data), _replica_index(data, replica)
    wanted = apply_layout(data._layout.shapes[replica], layout)
    views = _read_leaves(data, replica, offsets[replica])
    if layout is None:
        return unflatten(wanted, [view.copy("K") for view in views])
    return unflatten(wanted, list(map(copy_in_layout, views, wanted.leaves())))


def download_stacked(data: GlobalData) -> Any:
    """Copies every replica's value to NumPy, with the arrays stacked on a new leading axis."""
    check_live(data)
    (_block, offsets), shapes = pin(data), data._layout.shapes
    for replica, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise InvalidArgumentError(
                f"cannot stack the replicas of data handle {data.number}: "
                f"replica 0 holds {shapes[0]}, but replica {replica} holds {shape}"
            )
    stacks = [np.empty((len(shapes), *leaf.dims), leaf.dtype) for leaf in shapes[0].leaves()]
    for replica, offset in enumerate(offsets):
        for stack, view in zip(stacks, _read_leaves(data, replica, offset)):
            stack[replica] = view
    return unflatten(shapes[0], stacks)


def _read_leaves(data: GlobalData, replica: int, offset: int) -> list[Array]:
    """The arrays may be views of the heap, valid only while the caller holds the block."""
    layout = data._layout
    shape, packing = layout.shapes[replica], layout.packings[replica]
    _log.debug("transfer of %s from replica %d of data handle %d", shape, replica, data._number)
    stored = layout.epoch.access(replica).read(offset, packing.nbytes)
    if layout.epoch.failure:  # these bytes may have come from the lost worker's replacement
        check_live(data)
    return packing.views(stored)


class _SharedBlock(NamedTuple):
    nbytes: int
    handles: list[weakref.ref[GlobalData]]


class TupleCompactor:
    """Takes tuples apart, and keeps a small member from holding on to a whole tuple's memory.

    A tuple is one block, which its members share. A loop that keeps each step's loss would thus
    keep each step's weights. So whenever a tuple is taken apart, a few earlier ones are checked,
    and the last members of one that is mostly gone are moved to blocks of their own. There is no
    lock: a handle that is missed in a race merely keeps its block.
    """

    def __init__(self, shares_memory: bool) -> None:
        self._shares_memory = shares_memory
        self._blocks = OrderedDict[weakref.ref[Block], _SharedBlock]()  # next to be checked first

    def deconstruct(self, data: GlobalData) -> list[GlobalData]:
        members, nbytes = _split_tuple(data), data._layout.nbytes
        block = weakref.ref(pin(data)[0])
        if shared := self._blocks.get(block):
            shared.handles[:] = [*(h for h in shared.handles if h()), *map(weakref.ref, members)]
        elif nbytes >= _MIN_TRACKED_BYTES:
            # The step before may be about to lose its last member. Moving that would waste time,
            # which matters more than the memory unless the steps are large.
            self._check_oldest(len(self._blocks) - (nbytes < _LARGE_BYTES))
            self._blocks[block] = _SharedBlock(nbytes, list(map(weakref.ref, (data, *members))))
        return members

    def _check_oldest(self, count: int) -> None:
        with contextlib.suppress(KeyError):  # other threads take entries too
            for _ in range(min(count, _CHECKS_PER_TUPLE)):
                reference, shared = self._blocks.popitem(last=False)
                if (block := reference()) and not self._compact(block, shared):
                    self._blocks[reference] = shared

    def _compact(self, block: Block, shared: _SharedBlock) -> bool:
        """Moves the block's live values out if they are small enough, and says whether it did."""
        live, live_bytes = [], 0
        for handle in shared.handles:
            if (data := handle()) and (storage := data._storage) and storage[0] is block:
                live.append(data)
                live_bytes += data._layout.nbytes
                is_slow = live_bytes > _LARGE_BYTES and not self._shares_memory
                if is_slow or live_bytes * _MAX_WASTE > shared.nbytes:
                    return False
        for data in live:
            with contextlib.suppress(ReplicaError):  # it was freed or lost, or there is no room
                _relocate(data)
        return True
