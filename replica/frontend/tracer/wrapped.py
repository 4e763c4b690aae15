"""NumPy arrays that a trace has wrapped, as `replica.asarray` does.

In NumPy the wrapper would be the array itself. Here an assignment cannot reach the array, so it is
refused unless the array is never seen again, as with `replica.asarray(np.zeros(n))`.
"""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Source
from compiler.hlo.types import Array


@dataclass(frozen=True, eq=False)
class _Wrapper:
    owner: weakref.ref[Array]
    bounds: tuple[int, int]
    is_assigned: Callable[[], bool]
    source: Source

    def overlaps(self, bounds: tuple[int, int]) -> bool:
        return max(bounds[0], self.bounds[0]) < min(bounds[1], self.bounds[1])

    def refusal(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self.source}: a NumPy array given here is assigned traced values, which it cannot "
            "hold, and it is also used elsewhere; give a .copy() of it, or make it an argument of "
            "the compiled function"
        )


class WrappedArrays:
    """Those of one traced function, and through `outer` those of the functions around it."""

    def __init__(self, outer: WrappedArrays | None) -> None:
        self._outer = outer
        self._by_owner: dict[int, list[_Wrapper]] = defaultdict(list)

    def add(self, array: Array, is_assigned: Callable[[], bool], source: Source) -> None:
        owner = _owner_of(array)
        wrappers = self._by_owner[id(owner)]
        if wrappers and wrappers[0].owner() is not owner:  # a new array has its address
            self._refuse_shared(wrappers)
            wrappers.clear()
        wrappers.append(_Wrapper(weakref.ref(owner), byte_bounds(array), is_assigned, source))

    def refuse_if_assigned(self, array: Array) -> None:
        """Before the trace reads a NumPy array."""
        owner = _owner_of(array)
        for wrapper in self._by_owner.get(id(owner), ()):
            is_same = wrapper.is_assigned() and wrapper.owner() is owner
            if is_same and wrapper.overlaps(byte_bounds(array)):
                raise wrapper.refusal()
        if self._outer:
            self._outer.refuse_if_assigned(array)

    def refuse_lost_assignments(self) -> None:
        """Once the function has returned, and its own arrays are gone."""
        for wrappers in self._by_owner.values():
            self._refuse_shared(wrappers)
            for wrapper in wrappers:
                if wrapper.is_assigned() and wrapper.owner() is not None:
                    gc.collect()  # only a cycle may be holding it
                    if wrapper.owner() is not None:
                        raise wrapper.refusal()

    @staticmethod
    def _refuse_shared(wrappers: list[_Wrapper]) -> None:
        for assigned in (wrapper for wrapper in wrappers if wrapper.is_assigned()):
            if any(other is not assigned and other.overlaps(assigned.bounds) for other in wrappers):
                raise assigned.refusal()


def _owner_of(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
