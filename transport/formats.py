"""How a value of a given shape is labelled and laid out in a ring."""

from __future__ import annotations

import ctypes
import functools
import hashlib

import msgpack

from compiler.hlo.shape import Shape
from transport.native.records import CACHE_LINE_BYTES, Envelope, Format, Tables


class ValueFormat:
    """Native code compares fingerprints, which ignore layouts; Python reads the description."""

    def __init__(self, shape: Shape) -> None:
        self.leaves = tuple(shape.leaves())
        self._description = ctypes.create_string_buffer(description := _describe(shape))
        self._tables = Tables()
        digest = hashlib.blake2b(_describe(shape.without_layout()), digest_size=8).digest()
        nbytes = ctypes.sizeof(Envelope) + len(description) + shape.nbytes
        self.record = Format(
            fingerprint=int.from_bytes(digest, "little", signed=True),
            description=ctypes.addressof(self._description),
            description_bytes=len(description),
            leaf_count=len(self.leaves),
            leaf_bytes=self._tables.words(leaf.nbytes for leaf in self.leaves),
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
