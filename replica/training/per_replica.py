"""Marks the parts of the state in which each replica has a value of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.hlo.types import Array
from replica.trees import Tree


@dataclass(frozen=True, eq=False)
class PerReplica:
    """Marks a part of the state whose arrays have a leading axis with a row for each replica.

    The step sees its own row. `run_steps` returns arrays with all rows, which stay per replica if
    they are passed back in.

    Attributes:
        value: An array, or nested containers of arrays.
    """

    value: Tree


class PerReplicaArray(np.ndarray[Any, Any]):
    """An array of per-replica state as `run_steps` returns it: an ndarray that keeps the mark.

    So does any copy or result of the same shape. `np.asarray` drops it.
    """

    _marked_shape: tuple[int, ...] | None  # a view of another shape inherits it, and is unmarked

    def __array_finalize__(self, source: Any) -> None:
        self._marked_shape = getattr(source, "_marked_shape", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else self._like_this(array)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._like_this(super().__array_function__(func, types, args, kwargs))

    def __getitem__(self, key: Any) -> Any:
        return self._like_this(super().__getitem__(key))

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[[Array], Array], tuple[Array]]:
        return marked if is_marked(self) else np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def _like_this(self, result: Any) -> Any:
        if type(result) not in (np.ndarray, PerReplicaArray) or result is self:
            return result
        return marked(result) if result.shape == self._marked_shape else np.asarray(result)


def marked(array: Array) -> Array:
    view = array.view(PerReplicaArray)
    view._marked_shape = array.shape
    return view


def is_marked(leaf: Any) -> bool:
    if isinstance(leaf, PerReplicaArray):
        return bool(leaf.shape == leaf._marked_shape)
    return isinstance(leaf, PerReplica)
