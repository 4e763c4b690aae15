"""The arrays that `run_steps` carries from step to step: shared, or marked as `PerReplica`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import optree

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from compiler.numpy_errors import IntegerOverflowError
from compiler.runtime.loader import aligned_array
from replica.client.buffers.digests import Digests
from replica.dispatch.on_cluster import ClusterFunction, ShardedArray
from replica.dispatch.replicated import fetch_distinct_rows, fetch_rows, put_rows
from replica.frontend.tracer.tracing import ArrayType, types_of
from replica.trees import Tree, leaf_name, tree_leaves, tree_map

_BLOCK_BYTES = 1 << 18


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


def strip_marks(tree: Tree) -> Any:
    """The tree with no `PerReplica` in it."""
    return tree_map(lambda x: strip_marks(x.value) if isinstance(x, PerReplica) else x, tree)


@dataclass(frozen=True)
class TrainingState:
    """The state of a run as flat arrays, each shared by all replicas or with a row for each.

    Attributes:
        types: The type of each leaf, as one replica sees it.
        is_per_replica: Whether the user marked each leaf as `PerReplica`.
        stacks: Each leaf's value by replica, or a single row if all replicas have the same.
        is_borrowed: Whether the stacks may be the user's own arrays.
    """

    structure: optree.PyTreeSpec
    types: Sequence[ArrayType]
    is_per_replica: Sequence[bool]
    stacks: Sequence[Array]
    is_borrowed: bool = True

    @staticmethod
    def of(tree: Tree, replicas: int) -> TrainingState:
        plain = strip_marks(tree)
        marks = [is_marked(x) for x in tree_leaves(tree) for _ in tree_leaves(strip_marks(x))]
        types, structure = types_of(plain, "state")
        stacks = [as_host_value(leaf) for leaf in tree_leaves(plain)]
        for number, (shape, _) in enumerate(types):
            if not marks[number]:
                stacks[number] = stacks[number][np.newaxis]
            elif shape.dims[:1] == (replicas,):
                types[number] = ArrayType(shape.with_dims(shape.dims[1:]))
            else:
                raise InvalidArgumentError(
                    f"{leaf_name('state', structure, number)} is {shape}, but being per replica it "
                    f"needs a first axis with a row for each of the {replicas} replicas"
                )
        return TrainingState(structure, types, marks, stacks)

    def names(self) -> list[str]:
        """How the user would write each leaf, as in `state['w']`."""
        return [accessor.codify("state") for accessor in self.structure.accessors()]

    def with_types(self, types: Sequence[ArrayType]) -> TrainingState:
        """Converts the leaves to the types that the step gives them, unless one would overflow."""
        stacks = [x.astype(type.shape.dtype, copy=False) for x, type in zip(self.stacks, types)]
        for number, (given, stack) in enumerate(zip(self.stacks, stacks)):
            if stack.dtype != given.dtype and stack.dtype.kind in "iu" and (stack != given).any():
                raise IntegerOverflowError(
                    f"{leaf_name('state', self.structure, number)} is {given[0]}, but the step "
                    f"makes it {stack.dtype}, which cannot hold that; start it as a wider array"
                )
        return replace(self, types=types, stacks=stacks)

    def place(self, function: ClusterFunction[None]) -> list[ShardedArray]:
        """Puts the state on a function's workers. A large shared part is uploaded only once."""
        return put_rows(function.client, self.stacks, function.device)

    def as_tree(self, replicas: int) -> Tree:
        """The arrays in the user's containers, for the user to keep."""
        leaves = []
        for stack, is_own in zip(self.owned().stacks, self.is_per_replica):
            rows = replicas if is_own else 1
            stack = stack if len(stack) == rows else np.repeat(stack[:1], rows, 0)
            leaves.append(marked(stack) if is_own else stack[0, ...])
        return self.structure.unflatten(leaves)

    def digests(self) -> dict[str, str]:
        """A hash of each leaf's bits: of all its rows, if it is per replica and they differ."""
        digests = {}
        for name, stack, is_own in zip(self.names(), self.stacks, self.is_per_replica):
            differs = is_own and not _has_equal_rows(stack)
            rows = stack if differs else stack[:1]
            digests[name] = hashlib.sha256(rows.ravel().view(np.uint8).data).hexdigest()
        return digests

    def owned(self) -> TrainingState:
        """The same state in arrays that the user cannot change."""
        if not self.is_borrowed:
            return self
        return replace(self, stacks=[stack.copy() for stack in self.stacks], is_borrowed=False)

    def leaves_on(self, replica: int) -> list[Array]:
        return [stack[replica % len(stack), ...] for stack in self.stacks]

    def fetch(self, leaves: Sequence[ShardedArray], *, exact: bool) -> TrainingState:
        """A later state of the same run, copied from the workers.

        A shared leaf is read from replica 0 alone. With `exact`, the workers compare their copies
        by hash, and rows that differ in the bits of their NaNs or zeros are kept.
        """
        pairs = list(zip(leaves, self.is_per_replica))
        shared = [x.data for x, is_own in pairs if exact and not is_own and len(x) > 1]
        digests = Digests(shared) if shared else None
        stacks = [aligned_array((len(x) if own else 1, *x.shape[1:]), x.dtype) for x, own in pairs]
        fetch_rows(leaves, stacks)
        all_agree = not digests or len(set(digests.result())) == 1
        for n, (leaf, is_own) in enumerate(pairs if exact else ()):
            if is_own and _has_equal_rows(stacks[n]):
                stacks[n] = stacks[n][:1].copy()
            elif not (is_own or all_agree):
                stacks[n] = fetch_distinct_rows(leaf, stacks[n])
        return replace(self, stacks=stacks, is_borrowed=False)


def _has_equal_rows(stack: Array) -> bool:
    return all(_have_the_same_bits(stack[:1], row) for row in stack[1:])


def _have_the_same_bits(a: Array, b: Array) -> bool:
    """Compares in blocks, as NumPy would first make a third array as large."""
    a, b = (x.ravel().view(np.uint8) for x in (a, b))
    blocks = (slice(start, start + _BLOCK_BYTES) for start in range(0, len(a), _BLOCK_BYTES))
    return all(np.array_equal(a[block], b[block]) for block in blocks)
