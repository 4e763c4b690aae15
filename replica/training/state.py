"""The state of a run: shared or per replica, on the host and on the devices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import optree

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array
from replica.frontend.tracing import ArrayType, host_arrays, types_of
from replica.frontend.trees import Tree, leaf_name, tree_leaves

if TYPE_CHECKING:
    from replica.client.core import Client
    from replica.client.global_data import GlobalData
    from replica.client.handles import DeviceHandle

_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True, eq=False)
class PerReplica:
    """Marks a part of the state whose arrays have a leading axis with a row for each replica.

    The step sees its own row, and `run_steps` returns all rows. Neither is wrapped.
    """

    value: Tree


def unwrapped(tree: Tree) -> Tree:
    return optree.tree_map(lambda x: unwrapped(x.value) if isinstance(x, PerReplica) else x, tree)


def _marks(tree: Tree) -> list[bool]:
    marks = []
    for leaf in tree_leaves(tree):
        is_marked = isinstance(leaf, PerReplica)
        marks += [is_marked] * len(tree_leaves(unwrapped(leaf)))
    return marks


@dataclass(frozen=True)
class State:
    """The state on the host.

    Attributes:
        types: Of each leaf, as one replica sees it.
        is_per_replica: Whether the user marked the leaf.
        stacks: Each leaf's value by replica, or a single row if all replicas have the same.
    """

    structure: optree.PyTreeSpec
    types: Sequence[ArrayType]
    is_per_replica: Sequence[bool]
    stacks: Sequence[Array]

    @staticmethod
    def of(tree: Tree, replicas: int) -> State:
        plain, marks = unwrapped(tree), _marks(tree)
        types, structure = types_of(plain, "state")
        stacks = host_arrays(tree_leaves(plain))
        for number, (shape, _) in enumerate(types):
            if not marks[number]:
                stacks[number] = stacks[number][np.newaxis]
            elif shape.dims[:1] == (replicas,):
                types[number] = ArrayType(shape.with_dims(shape.dims[1:]))
            else:
                raise InvalidArgumentError(
                    f"{leaf_name('state', structure, number)} is {shape}, but in PerReplica it "
                    f"needs a first axis with a row for each of the {replicas} replicas"
                )
        return State(structure, types, marks, stacks)

    def names(self) -> list[str]:
        return [accessor.codify("state") for accessor in self.structure.accessors()]

    def with_types(self, types: Sequence[ArrayType]) -> State:
        stacks = [x.astype(type.shape.dtype, copy=False) for x, type in zip(self.stacks, types)]
        return replace(self, types=types, stacks=stacks)

    def as_tree(self, replicas: int) -> Tree:
        """Replica 0's state, but for the parts that are per replica."""
        return self.structure.unflatten(
            np.array(_rows(stack, replicas) if is_marked else stack[0])
            for stack, is_marked in zip(self.stacks, self.is_per_replica)
        )

    def uploaded(self, client: Client, device: DeviceHandle | None) -> list[GlobalData]:
        stacks = [_rows(stack, client.replicas) for stack in self.stacks]
        values = [tuple(stack[r, ...] for stack in stacks) for r in range(client.replicas)]
        return self.leaves_of(client, client.transfer_to_replicas(values, device))

    def leaves_of(self, client: Client, data: GlobalData) -> list[GlobalData]:
        return client.deconstruct_tuple(data) if self.stacks else []

    def downloaded(self, client: Client, leaves: Sequence[GlobalData], *, exact: bool) -> State:
        """With `exact`, it also keeps the rows of unmarked leaves in which replicas differ."""
        stacks = [
            _stack_of(client, leaf, client.replicas if is_marked or exact else 1)
            for leaf, is_marked in zip(leaves, self.is_per_replica)
        ]
        return replace(self, stacks=stacks)


def _rows(stack: Array, replicas: int) -> Array:
    return np.broadcast_to(stack, (replicas, *stack.shape[1:]))


def _stack_of(client: Client, leaf: GlobalData, replicas: int) -> Array:
    """One row if the first `replicas` agree. Finding that out holds only two at a time."""
    first = client.transfer(leaf, 0)
    others = (client.transfer(leaf, replica) for replica in range(1, replicas))
    is_shared = all(_have_the_same_bits(first, other) for other in others)
    stack: Array = first[np.newaxis] if is_shared else client.transfer_from_replicas(leaf)
    return stack


def _have_the_same_bits(a: Array, b: Array) -> bool:
    """Compares in blocks, as NumPy would first make a third array as large."""
    a, b = (x.ravel().view(np.uint8) for x in (a, b))
    blocks = (slice(start, start + _BLOCK_BYTES) for start in range(0, len(a), _BLOCK_BYTES))
    return all(np.array_equal(a[block], b[block]) for block in blocks)
