"""Values that stay on the workers, and their way there and back."""

from __future__ import annotations

import array
import functools
import logging
import operator
import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.errors import InvalidArgumentError, NotFoundError, ReplicaLostError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue, as_host_value, flatten, shape_of, unflatten
from placer.assignment import check_index
from replica.client.logical_device import Block, Residence
from replica.client.profile import ExecutionProfile
from replica.protocol import packing
from replica.protocol.packing import EMPTY, packing_of

if TYPE_CHECKING:
    from replica.client.snapshot import Snapshot

_log = logging.getLogger("replica.client")

_REMEMBERED_PLACES = 64
_REMEMBERED_FORMS = 256


class Form:
    """What handles of one shape on one device share, so that each costs little to make."""

    def __init__(self, residence: Residence, shapes: tuple[Shape, ...]) -> None:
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
    def members(self) -> list[tuple[Form, list[int]]]:
        """Of a tuple, each with its offset on every replica. `()` has `()` for every member."""
        members, offsets = [], [0] * len(self.shapes)
        for index in range(len(self.shapes[self.first_replica].elements)):
            parts = tuple(s.elements[index] if s.elements else EMPTY for s in self.shapes)
            members.append((form := form_of(self.residence, parts), offsets))
            offsets = [offset + each.nbytes for offset, each in zip(offsets, form.packings)]
        return members


def form_of(residence: Residence, shapes: tuple[Shape, ...]) -> Form:
    if (form := residence.forms.get(shapes)) is None:
        if len(residence.forms) >= _REMEMBERED_FORMS:
            residence.forms.clear()
        form = residence.forms[shapes] = Form(residence, shapes)
    return form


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

    def __init__(self, form: Form, block: Block, offsets: Sequence[int] | None = None) -> None:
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
        return self._block is None

    def __repr__(self) -> str:
        return f"<GlobalData {self._number}: {self.shape}{', freed' if self.freed else ''}>"

    def __reduce__(self) -> Any:
        raise InvalidArgumentError(f"{self} cannot be copied or pickled; transfer its value")

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy of the array on the first replica that holds one."""
        if not self.shape.is_array:
            raise BufferError(f"DLPack takes one array, not {self.shape}; use deconstruct_tuple")
        if options.get("copy") is False:
            raise BufferError("the buffer belongs to a worker, so DLPack must copy it")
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

    def _free(self, fate: str) -> None:
        self._fate = fate
        self._key, self._block = "", None


def replica_values(values: Any, replicas: int) -> list[HostValue]:
    """What a user passed as one value per replica."""
    is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    if not is_sequence or len(values) != replicas:
        got = len(values) if is_sequence else reprlib.repr(values)
        raise InvalidArgumentError(
            f"expected a list of {replicas} values, one per replica, got {got}"
        )
    checked = []
    for replica, value in enumerate(values):
        try:
            checked.append(as_host_value(value))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"the value for replica {replica}: {error}") from None
    return checked


def upload(
    residence: Residence, values: Sequence[HostValue], form: Form | None = None
) -> GlobalData:
    """Puts `values[r]` on replica r, in the layout of `form` or else row-major."""
    form = form or form_of(residence, tuple(map(shape_of, values)))
    data = GlobalData(form, block := residence.device.allocate(form.nbytes))
    for replica, (value, shape, each) in enumerate(zip(values, form.shapes, form.packings)):
        _log.debug("transfer of %s to replica %d as data handle %d", shape, replica, data._number)
        with residence.access(replica).writing(block.offset, each.nbytes) as target:
            for view, leaf in zip(each.views(target), flatten(value)):
                view[...] = leaf
    return data


def download(
    data: GlobalData, replica: int | None = None, layout: Shape | Sequence[int] | None = None
) -> HostValue:
    block, replica = data._live_block(), data._replica(replica)
    wanted = packing.laid_out(data._form.shapes[replica], layout)
    views = _views(data, block, replica)
    if layout is None:
        return unflatten(wanted, [view.copy("K") for view in views])
    return unflatten(wanted, list(map(packing.copy_in_layout, views, wanted.leaves())))


def download_stacked(data: GlobalData) -> HostValue:
    block, shapes = data._live_block(), data._form.shapes
    for replica, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise InvalidArgumentError(
                f"cannot stack the replicas of data handle {data.number}: "
                f"replica 0 holds {shapes[0]}, but replica {replica} holds {shape}"
            )
    stacks = [np.empty((len(shapes), *leaf.dims), leaf.dtype) for leaf in shapes[0].leaves()]
    for replica in range(len(shapes)):
        for stack, view in zip(stacks, _views(data, block, replica)):
            stack[replica] = view
    return unflatten(shapes[0], stacks)


def _views(data: GlobalData, block: Block, replica: int) -> list[Array]:
    """They are valid while the caller holds the block."""
    form = data._form
    shape, each = form.shapes[replica], form.packings[replica]
    _log.debug("transfer of %s from replica %d of data handle %d", shape, replica, data._number)
    offset = block.offset if data._offsets is None else data._offsets[replica]
    stored = form.residence.access(replica).read(offset, each.nbytes)
    if form.residence.failure:  # these may be the bytes of its worker's successor
        data._live_block()
    return each.views(stored)


def members(data: GlobalData) -> list[GlobalData]:
    """A handle for each member of a tuple."""
    block, shapes, count = data._live_block(), data._form.shapes, len(data.shape.elements)
    for replica, shape in enumerate(shapes):
        if not shape.is_tuple or len(shape.elements) not in (0, count):
            expected = f"a tuple of {count}" if data.shape.is_tuple else "a tuple"
            raise InvalidArgumentError(
                f"expected {expected}, but data handle {data.number} holds {shape} "
                f"on replica {replica}"
            )
    starts = data._offsets or [block.offset] * len(shapes)
    return [
        GlobalData(form, block, list(map(operator.add, starts, offsets)))
        for form, offsets in data._form.members
    ]


def free(data: GlobalData) -> None:
    """Runs that have been given the handle keep its buffers until they end."""
    device = data._form.residence.device
    device.session.check_open()
    with device.exclusive():
        if data.freed:
            data._live_block()
        data._free("unregistered")
