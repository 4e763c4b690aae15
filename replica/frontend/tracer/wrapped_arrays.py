"""Tracks the NumPy arrays that `replica.asarray` has wrapped in traced ones.

In NumPy the wrapper would be the array itself. Here the wrapper sees writes to the array by reading
it again. Writes to the wrapper cannot reach the array, so they are refused unless the array is
never used again, as with `replica.asarray(np.zeros(n))`.
"""

from __future__ import annotations

import gc
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.array_utils import byte_bounds

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Instruction, Source
from compiler.hlo.types import Array


class WrappedArray:
    """One NumPy array behind a traced one. `to_constant` gives an array's present contents."""

    def __init__(
        self, array: Array, to_constant: Callable[[Array], Instruction], source: Source
    ) -> None:
        self.owner, self.is_assigned = weakref.ref(host_owner(array)), False
        self.is_frozen = False  # whether the array is read-only for now, at our request
        self._bounds, self._to_constant, self._source = byte_bounds(array), to_constant, source
        self._array: Array | None = array  # None once its changes no longer matter
        self._checksum, self._checked_in = _checksum(array), source

    def follow(self, wrapper: object) -> None:
        """Keeps the array alive no longer than its wrapper."""
        self._wrapper = weakref.ref(wrapper, lambda _: self.release())

    def new_contents(self, call: Source | None) -> Instruction | None:
        """A constant, if the array has been written. It looks once in each call of the user's."""
        if self._array is None or call is self._checked_in:
            return None
        self._checked_in, contents = call or self._source, None
        if (checksum := _checksum(self._array)) != self._checksum:
            if self.is_assigned:
                raise self.error()
            self._checksum, contents = checksum, self._to_constant(self._array)
        if self._array.base is None:  # if ours was the last reference, nobody can write to it
            self._array = None
            self._array = self.owner()
        return contents

    def note_assignment(self) -> None:
        """Freezes the array, as a checksum would miss a write of the values that it still has."""
        self.is_assigned = True
        if self._array is not None and self._array.flags.owndata and self._array.flags.writeable:
            self._array.flags.writeable, self.is_frozen = False, True

    def release(self) -> None:
        if self.is_frozen and self._array is not None:
            self._array.flags.writeable = True
        self._array, self.is_frozen = None, False

    def overlaps(self, bounds: tuple[int, int]) -> bool:
        return max(bounds[0], self._bounds[0]) < min(bounds[1], self._bounds[1])

    def error(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._source}: a NumPy array given here is assigned traced values, which it cannot "
            "hold, and it is also used elsewhere; give a .copy() of it, or make it an argument of "
            "the compiled function"
        )


class WrappedArrays:
    """The wrapped arrays of one traced function. `outer` has those of the functions around it."""

    def __init__(self, outer: WrappedArrays | None) -> None:
        self._outer = outer
        self._by_owner: dict[int, list[WrappedArray]] = defaultdict(list)

    def __iter__(self) -> Iterator[WrappedArray]:
        return (wrapped for group in self._by_owner.values() for wrapped in group)

    def add(self, wrapped: WrappedArray) -> None:
        group = self._by_owner[id(wrapped.owner())]
        if group and group[0].owner() is None:  # the new array has a dead one's address
            _refuse_shared(group)
            group.clear()
        group.append(wrapped)

    def refuse_if_assigned(self, array: Array) -> None:
        """Refuses to read a NumPy array that has missed an assignment to its wrapper."""
        owner = host_owner(array)
        for wrapped in self._by_owner.get(id(owner), ()):
            is_stale = wrapped.is_assigned and wrapped.owner() is owner
            if is_stale and wrapped.overlaps(byte_bounds(array)):
                raise wrapped.error()
        if self._outer:
            self._outer.refuse_if_assigned(array)

    def refuse_lost_assignments(self) -> None:
        """Refuses an assigned array that outlives the function, which has just returned."""
        for group in self._by_owner.values():
            _refuse_shared(group)
        for wrapped in self:
            wrapped.release()
        for wrapped in self:
            if wrapped.is_assigned and wrapped.owner() is not None:
                gc.collect()  # only a cycle may be holding it
                if wrapped.owner() is not None:
                    raise wrapped.error()


def _refuse_shared(group: list[WrappedArray]) -> None:
    for assigned in (wrapped for wrapped in group if wrapped.is_assigned):
        if any(other is not assigned and other.overlaps(assigned._bounds) for other in group):
            raise assigned.error()


def _checksum(array: Array) -> int:
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return zlib.crc32(np.ascontiguousarray(distinct).view(np.uint8).data)


def host_owner(array: Array) -> Array:
    """The NumPy array that owns this one's memory."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
