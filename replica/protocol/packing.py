"""How a value lies in memory: its leaves in order, each aligned and in its layout."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape, row_major_strides
from compiler.hlo.types import Array
from compiler.runtime.abi import ALIGNMENT, align_up
from compiler.runtime.serialization import Payload
from replica.protocol.messages import Values

EMPTY = Shape.tuple_of()


class Packing:
    """The sizes and strides of one shape's leaves, and their offsets in one block.

    `packing_of` caches them.
    """

    def __init__(self, shape: Shape) -> None:
        leaves = list(shape.leaves())
        self.sizes = [align_up(leaf.nbytes) or ALIGNMENT for leaf in leaves]
        *self.offsets, self.nbytes = itertools.accumulate(self.sizes, initial=0)
        self.name = str(shape.map_leaves(_without_default_layout))  # equal when the bytes are alike
        self._leaves = [(leaf.dims, leaf.dtype, _strides(leaf)) for leaf in leaves]
        is_row_major = all(_without_default_layout(leaf).layout is None for leaf in leaves)
        self._orders = [] if is_row_major else [leaf.major_to_minor for leaf in leaves]

    def empty(self) -> list[Array]:
        """A new array for each leaf, in its layout."""
        return [np.ndarray(dims, dtype, None, 0, steps) for dims, dtype, steps in self._leaves]

    def as_stored(self, leaves: Iterable[Array]) -> Iterable[Array]:
        """Views of arrays of the leaves' shapes, with their axes from major to minor."""
        return map(np.transpose, leaves, self._orders) if self._orders else leaves

    def views(self, memory: Array) -> list[Array]:
        """Views of the leaves in one block."""
        pairs = zip(self._leaves, self.offsets)
        return [np.ndarray(dims, dtype, memory, at, steps) for (dims, dtype, steps), at in pairs]


packing_of = functools.lru_cache(maxsize=1024)(Packing)


def copy_in_layout(array: Array, leaf: Shape) -> Array:
    """A copy of an array whose strides follow a shape's layout."""
    if not leaf.layout:
        return np.array(array, order="C")
    stored = np.array(array.transpose(leaf.major_to_minor), order="C")
    return stored.transpose(np.argsort(leaf.major_to_minor))


def _strides(leaf: Shape) -> tuple[int, ...]:
    order = leaf.major_to_minor
    steps = dict(zip(order, row_major_strides([leaf.dims[axis] for axis in order])))
    return tuple(steps[axis] * leaf.type.bytes for axis in range(leaf.rank))


def _without_default_layout(leaf: Shape) -> Shape:
    return leaf.with_layout(None) if leaf.major_to_minor == tuple(range(leaf.rank)) else leaf


def apply_layout(shape: Shape, layout: Shape | Sequence[int] | None) -> Shape:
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


def arrays_of(
    frames: Sequence[Payload | Array], leaves: Sequence[Shape], *count: int
) -> list[Array]:
    """Row-major arrays over bytes that came in a message, each with `count` as a leading axis."""
    flat = (
        frame if isinstance(frame, np.ndarray) else np.frombuffer(frame, leaf.dtype)
        for frame, leaf in zip(frames, leaves, strict=True)
    )
    return [array.reshape((*count, *leaf.dims)) for array, leaf in zip(flat, leaves, strict=True)]


def with_arrays(values: Values) -> Values:
    """Values that came in a message, with an array for each leaf."""
    leaves = arrays_of(values.leaves, list(values.shape.leaves()), values.count)
    return Values(values.shape, values.count, tuple(leaves))
