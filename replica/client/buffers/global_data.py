"""Handles to values that stay on the workers."""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from compiler.errors import InvalidArgumentError, NotFoundError, ReplicaLostError
from compiler.hlo.shape import Shape
from compiler.validation import check_index
from replica.client.devices.logical_device import Block, DeviceEpoch
from replica.client.inspection.profile import ExecutionProfile
from replica.protocol.packing import EMPTY, packing_of

if TYPE_CHECKING:
    from replica.client.inspection.snapshot import Snapshot

_REMEMBERED_PLACES = 64
_REMEMBERED_FORMS = 256


class ValueLayout:
    """What handles of one shape on one device share, so that each costs little to make."""

    def __init__(self, residence: DeviceEpoch, shapes: tuple[Shape, ...]) -> None:
        self.residence, self.shapes = residence, shapes
        self.packings = [packing_of(shape) for shape in shapes]
        self.nbytes = max(each.nbytes for each in self.packings)
        self.first_replica = next((r for r, shape in enumerate(shapes) if shape != EMPTY), 0)
        # A handle can be passed as it is to a parameter with the same key.
        is_uniform = len({each.name for each in self.packings}) == 1
        self.key = f"{residence.name} {self.packings[0].name}" if is_uniform else ""
        self.words: dict[int, bytes] = {}  # by offset; repeated runs reuse a few

    def words_at(self, offset: int) -> bytes:
        if len(self.words) >= _REMEMBERED_PLACES:
            self.words.clear()
        offsets = [offset + relative for relative in self.packings[0].offsets]
        words = self.words[offset] = array.array("Q", offsets).tobytes()
        return words

    @functools.cached_property
    def members(self) -> list[tuple[ValueLayout, list[int]]]:
        """Of a tuple, each with its offset on every replica. `()` has `()` for every member."""
        members, offsets = [], [0] * len(self.shapes)
        for index in range(len(self.shapes[self.first_replica].elements)):
            parts = tuple(s.elements[index] if s.elements else EMPTY for s in self.shapes)
            members.append((form := form_of(self.residence, parts), offsets))
            offsets = [offset + each.nbytes for offset, each in zip(offsets, form.packings)]
        return members


def form_of(residence: DeviceEpoch, shapes: tuple[Shape, ...]) -> ValueLayout:
    if (form := residence.forms.get(shapes)) is None:
        if len(residence.forms) >= _REMEMBERED_FORMS:
            residence.forms.clear()
        form = residence.forms[shapes] = ValueLayout(residence, shapes)
    return form


class Place(NamedTuple):
    """Where a value lies. Its bytes stay there while this is held, even if the handle moves on."""

    block: Block
    offsets: Sequence[int]  # by replica
    words: bytes  # the offset of each leaf, as a launch wants them


class GlobalData:
    """A value on the workers, with one buffer per replica. Dropping it frees them.

    Attributes:
        snapshot: The record of the run that made it, if its executable was compiled to keep one.
    """

    # `_key` and `_words` (the heap offset of each leaf) are all that a launch reads.
    __slots__ = (
        "__weakref__",
        "_block",
        "_fate",
        "_form",
        "_key",
        "_number",
        "_offsets",
        "_timing",
        "_words",
        "snapshot",
    )

    def __init__(
        self, form: ValueLayout, block: Block, offsets: Sequence[int] | None = None
    ) -> None:
        """`offsets` says where each replica's value starts, if not where the block does."""
        self._form = form
        self._block: Block | None = block
        self._offsets = offsets
        self._key, start = form.key, block.offset
        if offsets is not None and offsets.count(start := offsets[0]) != len(offsets):
            self._key = ""  # a launch gives all replicas the same offsets
        self._words = form.words.get(start) or form.words_at(start)
        self._number = next(form.residence.data_numbers)
        self._timing: tuple[Any, ...] | None = None
        self.snapshot: Snapshot | None = None

    @property
    def number(self) -> int:
        """Never given to another handle of this client."""
        return self._number

    @property
    def shape(self) -> Shape:
        """Of the first replica that holds anything but `()`."""
        return self._form.shapes[self._replica(None)]

    @property
    def profile(self) -> ExecutionProfile | None:
        """What the run that made it took; None for a value that was transferred."""
        return None if self._timing is None else ExecutionProfile(*self._timing)

    @property
    def freed(self) -> bool:
        """Whether it was unregistered or donated."""
        return self._block is None

    def __repr__(self) -> str:
        return f"<GlobalData {self._number}: {self.shape}{', freed' if self.freed else ''}>"

    def __reduce__(self) -> Any:
        raise InvalidArgumentError(f"{self} cannot be copied or pickled; transfer its value")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a GlobalData has a value on each replica; client.transfer gives one")

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy of the array on the first replica that holds one."""
        if not self.shape.is_array:
            raise BufferError(f"DLPack takes one array, not {self.shape}; use deconstruct_tuple")
        if options.get("copy") is False:
            raise BufferError("the buffer belongs to a worker, so DLPack must copy it")
        from replica.client.buffers.transfers import download  # which is built on this class

        return download(self).__dlpack__(**{**options, "copy": None})

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)  # the CPU

    def _replica(self, replica: int | None) -> int:
        if replica is None:
            return self._form.first_replica
        return check_index("replica", replica, len(self._form.shapes))

    def _live_block(self) -> Block:
        block, residence = self._block, self._form.residence
        residence.device.session.check_open()
        if block is None:
            raise NotFoundError(f"data handle {self._number} was freed: it was {self._fate}")
        if residence.failure:
            raise ReplicaLostError(f"data handle {self._number} was lost: {residence.failure.text}")
        return block

    def _place(self) -> Place:
        with self._form.residence.device.moving:
            block, offsets, words = self._live_block(), self._offsets, self._words
        return Place(block, offsets or [block.offset] * len(self._form.shapes), words)

    def _move_to(self, block: Block) -> None:
        """The block must hold a copy of the value."""
        device = self._form.residence.device
        with device.exclusive(), device.moving:
            if not self.freed:
                self._block, self._offsets = block, None
                self._key, self._words = self._form.key, self._form.words_at(block.offset)

    def _unregister(self) -> None:
        """Runs that have been given the handle keep its buffers until they end."""
        with self._form.residence.device.exclusive():
            if self.freed:
                self._live_block()
            self._free("unregistered")

    def _free(self, fate: str) -> None:
        with self._form.residence.device.moving:
            self._fate = fate
            self._key, self._block = "", None
