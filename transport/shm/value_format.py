"""How values are laid out in a ring, and the arguments of the native code that moves them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import msgpack
import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.runtime.abi import align_up
from transport.native import rings
from transport.native.records import CACHE_LINE_BYTES, NOT_SHARED, FormatRecord, Tables, ValueHeader
from transport.native.routines import NativeRoutine


class ValueFormat:
    """The layout in a ring of the values of one shape: a header, a description, and the leaves.

    Native code compares the shape's fingerprint, which ignores layouts; Python reads the
    description. A value that refers to shared tables has other parts than its leaves: `part_bytes`
    has their sizes.
    """

    def __init__(self, shape: Shape, part_bytes: tuple[int, ...] | None = None) -> None:
        self.shape, self.leaves = shape, tuple(shape.leaves())
        sizes = [leaf.nbytes for leaf in self.leaves] if part_bytes is None else part_bytes
        self._description = ctypes.create_string_buffer(description := _describe(shape))
        self._tables = Tables()
        digest = hashlib.blake2b(_describe(shape.without_layout()), digest_size=8).digest()
        nbytes = ctypes.sizeof(ValueHeader) + len(description) + sum(sizes)
        self.record = FormatRecord(
            fingerprint=int.from_bytes(digest, "little", signed=True),
            description=ctypes.addressof(self._description),
            description_bytes=len(description),
            leaf_count=len(sizes),
            leaf_bytes=self._tables.words(sizes),
            has_references=part_bytes is not None,
            stride=align_up(nbytes, CACHE_LINE_BYTES),
        )
        self.address = ctypes.addressof(self.record)


format_of = functools.lru_cache(maxsize=256)(ValueFormat)


def _describe(shape: Shape) -> bytes:
    description: bytes = msgpack.packb(shape.to_plain())
    return description


@functools.lru_cache(maxsize=256)
def described_shape(description: bytes) -> Shape:
    return Shape.from_plain(msgpack.unpackb(description))


@dataclass(frozen=True)
class GatheredRows:
    """A lazy `table[rows]`, with zeros wherever the row number is negative.

    The table is row-major. Indexing this selects among the row numbers.

    Attributes:
        shared_offset: Where the table is in the heap of the host's first replica, if it stays
            there until the value is dequeued. The ring then carries only the row numbers, and only
            a device can dequeue the value.
    """

    table: Array
    rows: Array
    shared_offset: int = NOT_SHARED

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.table.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape + self.table.shape[1:]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> GatheredRows:
        return replace(self, rows=self.rows[key])


Leaf: TypeAlias = Array | GatheredRows


class RingCall(NamedTuple):
    """Which routine of `rings` moves some values, and what to pass to it."""

    routine: NativeRoutine
    format: ValueFormat
    words: list[int]
    owners: Sequence[object]  # keep the addresses in `words` valid


def put_transfer(format: ValueFormat, leaves: Sequence[Leaf], batch: tuple[int, ...]) -> RingCall:
    """Checks leaves, whose leading axes are `batch`, as native code trusts what it is given."""
    dense = [_make_contiguous(leaf) for leaf in leaves]
    given = [(leaf.dtype, leaf.shape) for leaf in dense]
    expected = [(leaf.dtype, batch + leaf.dims) for leaf in format.leaves]
    if given != expected:
        raise InvalidArgumentError(f"expected arrays of {expected}, got {given}")
    arrays = [leaf for leaf in dense if not isinstance(leaf, GatheredRows)]
    if len(arrays) == len(dense):
        return RingCall(rings.put, format, _addresses(arrays), arrays)
    tables = [_as_gathered(leaf, batch) for leaf in dense]
    if any(leaf.shared_offset != NOT_SHARED for leaf in tables):
        return _reference_transfer(format, tables, batch)
    return _gather_transfer(format, tables, batch)


def take_transfer(format: ValueFormat, arrays: Sequence[Array]) -> RingCall:
    return RingCall(rings.take, format, _addresses(arrays), arrays)


def _addresses(arrays: Sequence[Array]) -> list[int]:
    return [array.ctypes.data for array in arrays]


def _make_contiguous(leaf: Leaf) -> Leaf:
    if not isinstance(leaf, GatheredRows):
        return np.asarray(leaf, order="C")
    table, rows = leaf.table, np.asarray(leaf.rows, np.int64, order="C")
    if not table.flags.c_contiguous or rows.max(initial=-1) >= len(table):
        raise InvalidArgumentError(
            f"expected a row-major table that has row {rows.max(initial=0)}, "
            f"got one of {table.shape} with strides {table.strides}"
        )
    return replace(leaf, rows=rows)


def _as_gathered(leaf: Leaf, batch: tuple[int, ...]) -> GatheredRows:
    if isinstance(leaf, GatheredRows):
        return leaf
    table = leaf.reshape(math.prod(batch), *leaf.shape[len(batch) :])
    return GatheredRows(table, np.arange(len(table), dtype=np.int64).reshape(batch))


def _row_geometry(leaf: GatheredRows, batch: tuple[int, ...]) -> tuple[int, int]:
    """How many table rows one value has, and the bytes in each."""
    row_bytes = leaf.table.itemsize * math.prod(leaf.table.shape[1:])
    return math.prod(leaf.rows.shape[len(batch) :]), row_bytes


def _gather_transfer(
    format: ValueFormat, leaves: Sequence[GatheredRows], batch: tuple[int, ...]
) -> RingCall:
    words = [n for x in leaves for n in (*_addresses([x.table, x.rows]), *_row_geometry(x, batch))]
    return RingCall(rings.put_gathered, format, words, leaves)


def _reference_transfer(
    format: ValueFormat, leaves: Sequence[GatheredRows], batch: tuple[int, ...]
) -> RingCall:
    """Each leaf becomes a `TableReference`, followed by its row numbers or else its bytes."""
    parts = []
    for leaf in leaves:
        count, row_bytes = _row_geometry(leaf, batch)
        offset = leaf.shared_offset if count * row_bytes else NOT_SHARED
        reference = GatheredRows(np.array([[offset, count]], np.int64), np.zeros(batch, np.int64))
        parts += [reference, leaf if offset == NOT_SHARED else _as_gathered(leaf.rows, batch)]
    sizes = tuple(math.prod(_row_geometry(part, batch)) for part in parts)
    return _gather_transfer(format_of(format.shape, sizes), parts, batch)
