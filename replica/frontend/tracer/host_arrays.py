"""Tracks the NumPy arrays whose memory a traced array would share in Python.

Such a traced array is the result of `replica.asarray`, or of a loop or branch that may return a
NumPy array. NumPy reports neither reads nor writes. So a write to the NumPy array is found by a
checksum, and a write to the traced one is refused if the user's code could still read NumPy's.
"""

from __future__ import annotations

import gc
import inspect
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from compiler.errors import InvalidArgumentError, ReplicaError
from compiler.hlo.instruction import Source
from compiler.hlo.types import Array
from replica.call_site import is_users_frame
from replica.frontend.caching.bytecode import is_live
from replica.frontend.caching.objects import Origin, origin_of, parts_of


class HostArray:
    """Watches a NumPy array for writes. `source` is the line that gave it to the front end."""

    def __init__(self, array: Array, source: Source) -> None:
        self.array: Array | None = array  # None once its changes no longer matter
        self.owner, self.source = weakref.ref(host_owner(array)), source
        self._checksum, self._checked_in = _checksum(array), source

    def checksum(self, call: Source | None) -> int:
        """The checksum of its contents, which is computed once in each call of the user's."""
        if self.array is not None and call is not self._checked_in:
            self._checksum, self._checked_in = _checksum(self.array), call or self.source
        return self._checksum

    def release_if_unshared(self) -> None:
        """Frees the array if ours is the last reference, as nobody can then write to it."""
        if self.array is not None and self.array.base is None:
            self.array = None
            self.array = self.owner()

    def note_assignment(self, watched: Iterable[HostArray]) -> None:
        """Stops watching an array that has missed a write, and refuses it if it could be read."""
        if self.array is None:
            return
        if host_owner(self.array).base is not None:  # its memory is another library's or a file's
            raise self._lost_write_error()
        bounds, self.array = byte_bounds(self.array), None
        if self.owner() is not None:
            others = (x.array for x in watched)
            if any(_overlaps(x, bounds) for x in _arrays_within([*others, *_live_variables()])):
                raise self._lost_write_error()

    def require_dropped(self) -> None:
        """Refuses an array that has missed a write, and outlives the function that made it."""
        if self.owner() is not None:
            gc.collect()  # only a cycle may be holding it
        if self.owner() is not None:
            raise self._lost_write_error()

    def _lost_write_error(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self.source}: a NumPy array given here is assigned traced values, which it cannot "
            "hold, and it is also used elsewhere; give a .copy() of it, or make it an argument of "
            "the compiled function"
        )


def call_traced(function: Callable[..., object], arguments: Sequence[object]) -> Any:
    """Calls the function that is being traced. Its variables are in the frames within this one."""
    try:
        return function(*arguments)
    except ValueError as error:
        # On `array[i] = traced`, NumPy hides our error behind its own words about sequences.
        if isinstance(error.__cause__, ReplicaError):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise


def _live_variables() -> Iterable[object]:
    """The values of the variables that the traced function and its callees may read again."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is call_traced.__code__:
            return
        for name, value in frame.f_locals.items() if is_users_frame(frame) else ():
            if is_live(name, frame.f_code, frame.f_lasti):
                yield value


def _arrays_within(pending: list[Any]) -> Iterable[Array]:
    """The NumPy arrays that these objects hold. Globals are left to `require_dropped`."""
    seen = {}
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, type | ModuleType | FrameType):
            continue
        seen[id(value)] = value
        if isinstance(value, np.ndarray):
            yield value
            pending += parts_of(value)
        elif isinstance(value, np.flatiter):
            yield value.base
        elif isinstance(value, FunctionType):
            pending += value.__closure__, value.__defaults__, value.__kwdefaults__
        elif origin_of(value) is not Origin.REPLICA:
            pending += gc.get_referents(value)


def _overlaps(array: Array, bounds: tuple[int, int]) -> bool:
    low, high = byte_bounds(array)
    return max(low, bounds[0]) < min(high, bounds[1])


def _checksum(array: Array) -> int:
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return zlib.crc32(np.ascontiguousarray(distinct).view(np.uint8).data)


def host_owner(array: Array) -> Array:
    """The NumPy array that owns this one's memory."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
