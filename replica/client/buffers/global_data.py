"""`GlobalData`, the handle to a value on the workers, and all that reads or changes a handle."""

from __future__ import annotations

import logging
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from sys import getrefcount
from typing import Any, NoReturn, TypeAlias

import numpy as np

from compiler.errors import InvalidArgumentError, NotFoundError, ReplicaLostError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue, flatten, shape_of, unflatten
from compiler.validation import check_index
from replica.client.devices.allocator import Block, unpack_offsets
from replica.client.devices.logical_device import DeviceEpoch, ValueLayout
from replica.client.inspection.profile import ExecutionProfile, StepProfile
from replica.client.inspection.snapshot import Snapshot
from replica.client.session import Session
from replica.device_access import Placed
from replica.protocol.packing import apply_layout, packing_of

ProfileFields: TypeAlias = tuple[int, int, tuple[StepProfile, ...]]  # of an `ExecutionProfile`
Storage: TypeAlias = Block | list[Block]  # the blocks that hold a value's slots, in their order
# For each parameter that a program overwrites: each leaf of it, the result leaf that takes its
# place, and their size.
Aliases: TypeAlias = Mapping[int, Sequence[tuple[int, int, int]]]

_log = logging.getLogger("replica.client")
_DONATED = "donated to a run"
_SOLE_OWNER = 2  # the reference count of an object with one owner, as `getrefcount` sees it


class GlobalData:
    """A handle to a value on the workers, with one buffer per replica. Dropping it frees them.

    Attributes:
        snapshot: The record of the run that made it, if its executable was compiled to keep one.
    """

    # `_key` and `_offsets` are all that a direct launch reads. `_key` and `_storage` are cleared
    # only while the launch gate excludes those. Any thread may pin the value by reading `_storage`.
    __slots__ = (
        "__weakref__",
        "_freed_as",
        "_key",
        "_layout",
        "_number",
        "_offsets",
        "_profile",
        "_storage",
        "snapshot",
    )
    _freed_as: str

    def __init__(
        self,
        layout: ValueLayout,
        blocks: list[Block],
        offsets: bytes,
        profile: ProfileFields | None = None,
    ) -> None:
        """`offsets` has the packed heap offset of each of the layout's slots."""
        self._layout, self._profile = layout, profile
        self._offsets = offsets if layout.sizes else b""  # no replica may have kept a result
        self._storage: Storage | None = blocks[0] if len(blocks) == 1 else blocks
        self._key, self._number = layout.key, next(layout.data_numbers)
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
        raise _lost_error(data)


def pin(data: GlobalData) -> Storage:
    """The value's blocks. It stays in them, unchanged, for as long as they are held."""
    if (storage := data._storage) is None:
        raise _freed_error(data)
    return storage


def block_of(array: GlobalData) -> Block:
    """Pins an array that has a block to itself, as a function's arguments and results have."""
    block = pin(array)
    assert isinstance(block, Block) and block.extent.packed == array._offsets
    return block


def offsets_of(handles: Sequence[GlobalData]) -> bytes:
    """The packed heap offsets of all their slots."""
    return b"".join([data._offsets for data in handles])


def pack_arguments(
    arguments: Sequence[Any], keys: list[str], parameters: Sequence[ValueLayout]
) -> bytes | None:
    """The offsets of all leaves, if the arguments are live handles that fit the parameters."""
    try:
        if [argument._key for argument in arguments] != keys and not (
            len(arguments) == len(keys) and all(map(fits, arguments, parameters))
        ):
            return None
    except (AttributeError, TypeError):
        return None
    return b"".join([argument._offsets for argument in arguments])


def fits(data: GlobalData, parameter: ValueLayout) -> bool:
    """Whether a launch can take the handle as it is."""
    return data._key == parameter.key or (data._key != "" and data._layout.covers(parameter))


def split_tuple(data: GlobalData) -> list[GlobalData]:
    """A handle to each member of a tuple, in the blocks that hold that member."""
    check_live(data)
    layout, count = data._layout, len(data.shape.elements)
    for replica, shape in enumerate(() if layout.has_members else layout.shapes):
        if not shape.is_tuple or len(shape.elements) not in (0, count):
            expected = f"a tuple of {count}" if data.shape.is_tuple else "a tuple"
            raise InvalidArgumentError(
                f"expected {expected}, but data handle {data.number} holds {shape} "
                f"on replica {replica}"
            )
    blocks, members = list(_slot_blocks(pin(data), data._offsets)), []
    for member, first in layout.members:
        end = first + len(member.sizes)
        own = blocks[first:end] if end == first + 1 else list(dict.fromkeys(blocks[first:end]))
        members.append(GlobalData(member, own, data._offsets[8 * first : 8 * end]))
    return members


def _slot_blocks(storage: Storage, offsets: bytes) -> Iterator[Block]:
    """The block that holds each slot."""
    blocks, index = [storage] if isinstance(storage, Block) else storage, 0
    for offset in unpack_offsets(offsets):
        extent = blocks[index].extent
        index += not 0 <= offset - extent.offset < extent.nbytes
        yield blocks[index]


def into_arrays(data: GlobalData) -> list[GlobalData]:
    """Takes apart and frees a flat tuple that no run has seen, with a block for each array."""
    storage = pin(data)
    data._freed_as, data._key, data._storage = "taken apart", "", None
    blocks = [storage] if isinstance(storage, Block) else storage
    return arrays_in(blocks, data._layout.member_layouts)


def arrays_in(blocks: Sequence[Block], layouts: Sequence[ValueLayout]) -> list[GlobalData]:
    """A handle to the array in each block. It is twice as quick as the constructor."""
    arrays, new = [], GlobalData.__new__
    for block, layout in zip(blocks, layouts):
        array = new(GlobalData)
        array._layout, array._key, array._number = layout, layout.key, next(layout.data_numbers)
        array._storage, array._offsets = block, block.extent.packed
        array._profile = array.snapshot = None
        arrays.append(array)
    return arrays


def unregister(data: GlobalData) -> None:
    """Frees a handle. Runs that have been given it keep its buffers until they end."""
    with data._layout.epoch.device.gate.exclusive():
        if data.freed:
            raise _freed_error(data)
        data._freed_as, data._key, data._storage = "unregistered", "", None


def donate(
    arguments: Sequence[GlobalData], numbers: Collection[int], aliases: Aliases
) -> tuple[list[Storage | None], dict[int, Block]]:
    """Frees a run's arguments with these numbers. The caller holds the launch gate's lock.

    Returns their storage, which the run must hold, and by result leaf the blocks that it may
    overwrite. Those are the ones that no other handle, view or run refers to. A handle loses its
    storage before the references are counted, so no thread can add one afterwards.
    """
    held: list[Storage | None] = []
    reused: dict[int, Block] = {}
    if len(set(arguments)) < len(arguments):  # one passed twice is read while it is overwritten
        repeated = [data._storage for data, uses in Counter(arguments).items() if uses > 1]
        held += [each.copy() if isinstance(each, list) else each for each in repeated]
        del repeated
    for number in numbers:
        data = arguments[number]
        held.append(data._storage)
        data._freed_as, data._key, data._storage = _DONATED, "", None
        if number in aliases and getrefcount(held[-1]) == _SOLE_OWNER:
            storage = held[-1]
            if isinstance(storage, Block):
                for _, result, nbytes in aliases[number]:
                    if storage.extent.nbytes == nbytes:  # or else it holds other leaves too
                        reused[result] = storage
            elif storage:
                reused |= _reusable_blocks(storage, data._offsets, aliases[number])
    return held, reused


def _reusable_blocks(
    blocks: list[Block], offsets: bytes, aliases: Sequence[tuple[int, int, int]]
) -> dict[int, Block]:
    indices = [n for n in range(len(blocks)) if getrefcount(blocks[n]) == _SOLE_OWNER]
    unshared = {(blocks[n].offset, blocks[n].extent.nbytes): blocks[n] for n in indices}
    starts = unpack_offsets(offsets)
    found = ((result, unshared.get((starts[leaf], nbytes))) for leaf, result, nbytes in aliases)
    return {result: block for result, block in found if block}


def _lost_error(data: GlobalData) -> ReplicaLostError:
    epoch = data._layout.epoch
    epoch.device.session.check_open()
    assert epoch.failure
    return ReplicaLostError(f"data handle {data._number} was lost: {epoch.failure.text}")


def _freed_error(data: GlobalData) -> NotFoundError:
    return NotFoundError(f"data handle {data._number} was freed: it was {data._freed_as}")


def _replica_index(data: GlobalData, replica: int | None) -> int:
    if replica is None:
        return data._layout.first_replica
    return check_index("replica", replica, len(data._layout.shapes))


def _placed(data: GlobalData, replica: int, leaves: Iterable[Array]) -> list[Placed]:
    """Arrays that are shaped as a replica's leaves, each with that leaf's place."""
    offsets, layout = unpack_offsets(data._offsets), data._layout
    packing = layout.packings[replica]
    if len(offsets) != len(packing.sizes):
        offsets = [offsets[slot] for slot in layout.slots_on(replica)]
    return list(zip(offsets, packing.as_stored(leaves)))


def upload(
    epoch: DeviceEpoch, values: Sequence[HostValue], layout: ValueLayout | None = None
) -> GlobalData:
    """Copies `values[r]` to replica r, in this layout or else row-major."""
    layout = layout or epoch.layout(tuple(map(shape_of, values)))
    blocks = epoch.device.allocator.allocate_all(layout.allocation.sizes, layout.share)
    data = GlobalData(layout, blocks, layout.allocation.offsets(blocks))
    for replica, shape in enumerate(layout.shapes):
        _log.debug("transfer of %s to replica %d as data handle %d", shape, replica, data._number)
    epoch.store_each((r, _placed(data, r, flatten(value))) for r, value in enumerate(values))
    return data


def download(
    data: GlobalData, replica: int | None = None, layout: Shape | Sequence[int] | None = None
) -> Any:
    """Copies one replica's value to NumPy, in this layout or else its own."""
    replica = _replica_index(data, replica)
    shape, packing = data._layout.shapes[replica], data._layout.packings[replica]
    leaves = (packing if layout is None else packing_of(apply_layout(shape, layout))).empty()
    download_into([([data], replica, [leaves])])
    return unflatten(shape, leaves)


def download_stacked(data: GlobalData, replicas: Sequence[int] | None = None) -> Any:
    """Copies these replicas' values, or all, to NumPy, with arrays stacked on a leading axis."""
    check_live(data)
    _pinned, shapes = pin(data), data._layout.shapes
    replicas = replicas or range(len(shapes))
    shape = shapes[replicas[0]]
    for replica in replicas:
        if shapes[replica] != shape:
            raise InvalidArgumentError(
                f"cannot stack the replicas of data handle {data.number}: replica {replicas[0]} "
                f"holds {shape}, but replica {replica} holds {shapes[replica]}"
            )
    stacks = [np.empty((len(replicas), *leaf.dims), leaf.dtype) for leaf in shape.leaves()]
    download_into(([data], r, [[x[row, ...] for x in stacks]]) for row, r in enumerate(replicas))
    return unflatten(shape, stacks)


def download_into(
    downloads: Iterable[tuple[Sequence[GlobalData], int, Sequence[Sequence[Array]]]],
) -> None:
    """Copies values to arrays, in one transfer that holds only some megabytes at a time.

    Each download has handles of one epoch, a replica, and for each handle its leaves' targets.
    """
    _pinned, parts = [], []
    for handles, replica, targets in downloads:
        placed = []
        for data, leaves in zip(handles, targets):
            check_live(data)
            _pinned.append(pin(data))
            shape, number = data._layout.shapes[replica], data._number
            _log.debug("transfer of %s from replica %d of data handle %d", shape, replica, number)
            placed += _placed(data, replica, leaves)
        if placed:
            parts.append((replica, placed))
    if parts:
        for target, stored in (epoch := data._layout.epoch).scan_each(parts):
            target[...] = stored
        if epoch.failure:  # these bytes may have come from the lost worker's replacement
            raise _lost_error(data)
