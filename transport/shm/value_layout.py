"""How a value of a given shape is labelled and laid out in a ring."""

from __future__ import annotations

import ctypes
import functools
import hashlib

import msgpack

from compiler.hlo.shape import Shape
from transport.native.records import CACHE_LINE_BYTES, Envelope, Format, Tables


class ValueFormat:
    """Native code compares fingerprints, which ignore layouts; Python reads the description.

    A value with lent leaves consists of other parts than its leaves, whose sizes are then given.
    """

    def __init__(self, shape: Shape, part_bytes: tuple[int, ...] | None = None) -> None:
        self.shape, self.leaves = shape, tuple(shape.leaves())
        sizes = [leaf.nbytes for leaf in self.leaves] if part_bytes is None else part_bytes
        self._description = ctypes.create_string_buffer(description := _describe(shape))
        self._tables = Tables()
        digest = hashlib.blake2b(_describe(shape.without_layout()), digest_size=8).digest()
        nbytes = ctypes.sizeof(Envelope) + len(description) + sum(sizes)
        self.record = Format(
            fingerprint=int.from_bytes(digest, "little", signed=True),
            description=ctypes.addressof(self._description),
            description_bytes=len(description),
            leaf_count=len(sizes),
            leaf_bytes=self._tables.words(sizes),
            has_loans=part_bytes is not None,
            stride=-(-nbytes // CACHE_LINE_BYTES) * CACHE_LINE_BYTES,
        )
        self.address = ctypes.addressof(self.record)


format_of = functools.lru_cache(maxsize=256)(ValueFormat)


def _describe(shape: Shape) -> bytes:
    description: bytes = msgpack.packb(shape.to_plain())
    return description


@functools.lru_cache(maxsize=256)
def described_shape(description: bytes) -> Shape:
    return Shape.from_plain(msgpack.unpackb(description))
