"""Checks, quickly, that what a function can read is as it was when the function was traced."""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from compiler.hlo.types import Array
from replica.frontend.caching.dependencies import Dependencies

MAX_COPIED_BYTES = 1 << 30  # a function that can read more than this is traced on every call
MIN_TRUSTED_BYTES = 1 << 20  # from this size on, a read-only array is taken not to change

_MAX_SMALL_BYTES = 4096
_MAX_OUTDATED_BYTES = 1 << 20

Check = Callable[[], bool]


class Guard:
    """A copy of everything in a `Dependencies`, to compare with."""

    def __init__(self, reads: Dependencies) -> None:
        self._bindings = reads.bindings
        self._bound = list(map(operator.call, reads.bindings))
        self.arrays: list[Array] = [x for x in reads.arrays if isinstance(x, np.ndarray)]
        self._sizes = {id(x): _size_in_bytes(x) for x in (*reads.arrays, *reads.sized)}
        self.is_volatile = (
            reads.is_volatile or sum(map(_copied_bytes, reads.arrays)) > MAX_COPIED_BYTES
        )
        self._elements = [] if self.is_volatile else [*map(_same_elements, reads.arrays)]
        self._checks = [
            *map(_same_size, reads.sized),
            *map(_same_members, reads.containers),
            *self._elements,
        ]

    def holds(self) -> bool:
        is_bound = not self.is_volatile and (
            all(map(operator.is_, map(operator.call, self._bindings), self._bound))
            or all(map(_is_same, map(operator.call, self._bindings), self._bound))
        )
        return is_bound and all(map(operator.call, self._checks))

    def is_worth_keeping(self, newer: Guard) -> bool:
        """Whether it may hold again, and keeps no large array, or copy of one, that is outdated."""
        if self.is_volatile or sum(self._sizes.values()) <= _MAX_OUTDATED_BYTES:
            return not self.is_volatile
        own = sum(size for key, size in self._sizes.items() if key not in newer._sizes)
        return own <= _MAX_OUTDATED_BYTES and all(map(operator.call, self._elements))


def _is_same(a: object, b: object) -> bool:
    """Whether they are one object, or equal numbers or strings. 1, 1.0 and True differ."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is float or isinstance(a, np.number):
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()  # so do 0.0 and -0.0
    return type(a) in (int, str) and a == b


def _same_size(x: Any) -> Check:
    size: Callable[[Any], object] = len
    if isinstance(x, np.ndarray):
        size = operator.attrgetter("shape", "dtype")
    before = size(x)
    return lambda: size(x) == before


def _same_members(x: Any) -> Check:
    if not isinstance(x, Mapping):
        members = list(x)
        return lambda: len(x) == len(members) and all(map(operator.is_, x, members))
    keys, values = list(x), list(x.values())
    return lambda: list(x) == keys and all(map(operator.is_, x.values(), values))


def _same_elements(x: Any) -> Check:
    if not isinstance(x, np.ndarray):
        return _same_conversion(x)
    shape, dtype = x.shape, x.dtype
    if _is_trusted(x):
        return lambda: x.shape == shape and _is_trusted(x)
    if x.nbytes <= _MAX_SMALL_BYTES or dtype.hasobject or not x.flags.forc:
        before = np.array(x)  # which keeps any objects, and so their addresses
        data, read = before.tobytes(), np.ndarray.tobytes  # not a subclass's method
        return lambda: x.shape == before.shape and x.dtype == dtype and read(x) == data
    memory = np.asarray(x).ravel("K").view(np.uint8).data
    is_equal = functools.partial(operator.eq, bytearray(memory), memory)  # by `memcmp`
    return lambda: x.shape == shape and x.dtype == dtype and is_equal()


def _same_conversion(x: Any) -> Check:
    """For another library's array or table. One that NumPy cannot read counts as changed."""

    def contents() -> object:
        try:
            array = np.asarray(x)
            data = pickle.dumps(array) if array.dtype.hasobject else array.tobytes()
        except (TypeError, ValueError, RuntimeError, AttributeError, pickle.PicklingError):
            return object()
        return array.shape, array.dtype, data

    def labels() -> list[object]:
        return list(x.axes) if hasattr(type(x), "axes") else []  # pandas never changes one in place

    before, axes = contents(), labels()
    return lambda: all(map(operator.is_, labels(), axes)) and contents() == before


def _is_trusted(x: Array) -> bool:
    """Whether it is large, and nothing on the way to its memory allows writing."""
    owner: Any = x
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    return isinstance(owner, bytes | None) and x.nbytes >= MIN_TRUSTED_BYTES


def _copied_bytes(x: Any) -> int:
    return 0 if isinstance(x, np.ndarray) and _is_trusted(x) else _size_in_bytes(x)


def _size_in_bytes(x: Any) -> int:
    return int(x.nbytes) if hasattr(type(x), "nbytes") else 0
