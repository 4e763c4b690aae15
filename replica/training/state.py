"""The state of a run: shared or per replica, on the host and on the devices."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import optree

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array
from compiler.numpy_errors import IntegerOverflowError
from replica.client.core import ClientCore
from replica.frontend.tracer.tracing import ArrayType, host_arrays, types_of
from replica.training.per_replica import PerReplica, is_marked, marked
from replica.trees import Tree, leaf_name, tree_leaves, tree_map

if TYPE_CHECKING:
    from replica.client.buffers.global_data import GlobalData
    from replica.client.handles import DeviceHandle

_BLOCK_BYTES = 1 << 18


def unwrapped(tree: Tree) -> Any:
    return tree_map(lambda x: unwrapped(x.value) if isinstance(x, PerReplica) else x, tree)


def _marks(tree: Tree) -> list[bool]:
    marks = []
    for leaf in tree_leaves(tree):
        marks += [is_marked(leaf)] * len(tree_leaves(unwrapped(leaf)))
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
                    f"{leaf_name('state', structure, number)} is {shape}, but being per replica it "
                    f"needs a first axis with a row for each of the {replicas} replicas"
                )
        return State(structure, types, marks, stacks)

    def names(self) -> list[str]:
        return [accessor.codify("state") for accessor in self.structure.accessors()]

    def with_types(self, types: Sequence[ArrayType]) -> State:
        stacks = [x.astype(type.shape.dtype, copy=False) for x, type in zip(self.stacks, types)]
        for number, (given, stack) in enumerate(zip(self.stacks, stacks)):
            if stack.dtype != given.dtype and stack.dtype.kind in "iu" and (stack != given).any():
                raise IntegerOverflowError(
                    f"{leaf_name('state', self.structure, number)} is {given[0]}, but the step "
                    f"makes it {stack.dtype}, which cannot hold that; start it as a wider array"
                )
        return replace(self, types=types, stacks=stacks)

    def as_tree(self, replicas: int) -> Tree:
        return self.structure.unflatten(
            marked(np.array(_rows(stack, replicas))) if is_own else np.array(stack[0])
            for stack, is_own in zip(self.stacks, self.is_per_replica)
        )

    def digests(self) -> dict[str, str]:
        """A hash of each leaf's bits: of all its rows, if it is per replica and they differ."""
        digests = {}
        for name, stack, is_own in zip(self.names(), self.stacks, self.is_per_replica):
            differs = is_own and not all(_have_the_same_bits(stack[:1], row) for row in stack[1:])
            rows = stack if differs else stack[:1]
            digests[name] = hashlib.sha256(rows.ravel().view(np.uint8).data).hexdigest()
        return digests

    def copied(self) -> State:
        return replace(self, stacks=[stack.copy() for stack in self.stacks])

    def of_replica(self, replica: int) -> list[Array]:
        return [stack[replica % len(stack), ...] for stack in self.stacks]

    def uploaded(self, client: ClientCore, device: DeviceHandle | None) -> list[GlobalData]:
        values = [tuple(self.of_replica(r)) for r in range(client.replicas)]
        return self.leaves_of(client, client.transfer_to_replicas(values, device))

    def leaves_of(self, client: ClientCore, data: GlobalData) -> list[GlobalData]:
        return client.deconstruct_tuple(data) if self.stacks else []

    def downloaded(self, client: ClientCore, leaves: Sequence[GlobalData], *, exact: bool) -> State:
        """With `exact`, it also keeps the rows of shared leaves whose NaNs or zeros differ."""
        stacks = [
            _stack_of(client, leaf, client.replicas if is_own or exact else 1)
            for leaf, is_own in zip(leaves, self.is_per_replica)
        ]
        return replace(self, stacks=stacks)


def _rows(stack: Array, replicas: int) -> Array:
    return np.broadcast_to(stack, (replicas, *stack.shape[1:]))


def _stack_of(client: ClientCore, leaf: GlobalData, replicas: int) -> Array:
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
