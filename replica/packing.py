"""How a value lies in one block of memory: its leaves in order, each aligned and in its layout.

A member of a tuple is thus packed just as it would be alone, and can share the tuple's block.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.abi import ALIGNMENT
from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array

EMPTY = Shape.tuple_of()


def packed_bytes(shape: Shape) -> int:
    return sum(map(_aligned_bytes, shape.leaves()))


def leaf_offsets(shape: Shape) -> list[int]:
    return list(itertools.accumulate(map(_aligned_bytes, shape.leaves()), initial=0))[:-1]


def _aligned_bytes(leaf: Shape) -> int:
    return -(-leaf.nbytes // ALIGNMENT) * ALIGNMENT


def leaf_views(block: Array, shape: Shape) -> list[Array]:
    """The leaves of the value that starts at the first of these bytes."""
    return [
        _in_logical_order(np.ndarray(_stored_dims(leaf), leaf.dtype, block, offset), leaf)
        for leaf, offset in zip(shape.leaves(), leaf_offsets(shape))
    ]


def copy_in_layout(array: Array, leaf: Shape) -> Array:
    copy = _in_logical_order(np.empty(_stored_dims(leaf), leaf.dtype), leaf)
    copy[...] = array
    return copy


def _stored_dims(leaf: Shape) -> tuple[int, ...]:
    return leaf.dims if leaf.layout is None else tuple(leaf.dims[d] for d in leaf.major_to_minor)


def _in_logical_order(stored: Array, leaf: Shape) -> Array:
    return stored if leaf.layout is None else stored.transpose(np.argsort(leaf.major_to_minor))


def canonical(shape: Shape) -> Shape:
    """With row-major layouts left unsaid, so that shapes are equal when their bytes are alike."""
    return shape.map_leaves(
        lambda leaf: leaf.with_layout(None) if leaf.layout and _is_row_major(leaf) else leaf
    )


def _is_row_major(leaf: Shape) -> bool:
    return leaf.major_to_minor == tuple(range(leaf.rank))


def laid_out(shape: Shape, layout: Shape | Sequence[int] | None) -> Shape:
    """`shape` in the layout that a user asks for: as a shape, or from minor to major."""
    if layout is None:
        return shape
    if not isinstance(layout, Shape):
        if not shape.is_array:
            raise InvalidArgumentError(
                f"the layout of {shape} must be a tuple Shape with laid-out members, got {layout!r}"
            )
        return shape.with_layout(layout)
    if layout.without_layout() != shape.without_layout():
        raise InvalidArgumentError(
            f"the layout {layout} does not fit the shape {shape.without_layout()}"
        )
    return layout


def arrays_of(frames: Sequence[Any], leaves: Sequence[Shape], *count: int) -> list[Array]:
    """Row-major arrays over bytes that came in a message, each with `count` as a leading axis."""
    return [
        (frame if isinstance(frame, np.ndarray) else np.frombuffer(frame, leaf.dtype)).reshape(
            (*count, *leaf.dims)
        )
        for frame, leaf in zip(frames, leaves, strict=True)
    ]
