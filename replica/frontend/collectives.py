"""What replicas compute together. Each function takes an array or a nested container of them.

`groups` divides the replicas into lists that each communicate among themselves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import S32
from compiler.numpy_errors import IntegerOverflowError
from compiler.ops.communication import collectives as ops
from compiler.ops.communication import replica_ids
from compiler.ops.elementwise import ScalarOp, add, converted, maximum, minimum
from compiler.ops.structure import reducer, replace_dim, unpack_results
from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.checks import require_within
from replica.frontend.tracer.operands import apply, as_traced, promote_inexact, resolve_axis, widen
from replica.frontend.tracer.overrides import api_call
from replica.frontend.tracer.scope import current_scope
from replica.frontend.tracer.variables import element_type_of, instruction_of, is_weak
from replica.trees import (
    TreeT,
    map_arrays,
    tree_flatten,
    tree_unflatten,
)

Groups: TypeAlias = Iterable[Iterable[int]] | None


def replica_count() -> int:
    """How many replicas run the function being traced. Under `jit` there is one."""
    return current_scope("replica_count").replicas


def replica_id() -> Tensor:
    """The number of the replica that runs this: an int32 that promotes as a Python integer does."""
    current_scope("replica_id")
    return Traced(converted(replica_ids.replica_id(), S32), is_weak=True)


@api_call
def psum(tree: TreeT, *, groups: Groups = None) -> TreeT:
    """The sum over the replicas, with the same bits on each. Bools are counted."""
    members = _groups("psum", groups)
    terms = map_arrays(lambda x: _summable(x, members), tree)
    return map_arrays(_narrowed, _all_reduce("psum", add, terms, members or None), tree)


@api_call
def pmean(tree: TreeT, *, groups: Groups = None) -> TreeT:
    """The mean over the replicas."""
    members = _groups("pmean", groups)

    def term(x: Tensor) -> Tensor:
        return _summable(x, members) if is_weak(x) else widen(promote_inexact(x)[0])

    def mean(total: Tensor, x: Tensor) -> Tensor:
        result = total / _size(members)
        return result if is_weak(x) else as_traced(result, promote_inexact(x)[0].dtype)

    return map_arrays(
        mean, _all_reduce("pmean", add, map_arrays(term, tree), members or None), tree
    )


@api_call
def pmax(tree: TreeT, *, groups: Groups = None) -> TreeT:
    """The elementwise maximum over the replicas."""
    return _all_reduce("pmax", maximum, tree, groups)


@api_call
def pmin(tree: TreeT, *, groups: Groups = None) -> TreeT:
    """The elementwise minimum over the replicas."""
    return _all_reduce("pmin", minimum, tree, groups)


def _summable(x: Tensor, members: Sequence[Sequence[int]]) -> Tensor:
    """`x` in the type in which replicas add it. Two half floats round once as they are."""
    if is_weak(x):
        return x + 0 if as_traced(x).dtype == bool else x
    x = as_traced(x)
    if x.dtype == bool:
        return x.astype(np.int64)
    if x.dtype.kind in "iu" and x.itemsize < 4:
        return x.astype(np.int32)
    return widen(x) if max(map(len, members), default=replica_count()) > 2 else x


def _narrowed(total: Tensor, term: Tensor) -> Tensor:
    """The sum of `_summable` terms, back in their own type."""
    dtype = as_traced(term).dtype
    if dtype in (total.dtype, bool):
        return total
    if dtype.kind in "iu":
        message = f"the sum {{}} does not fit {dtype}; convert with .astype(np.int32) first"
        limits = np.iinfo(dtype)
        require_within(total, limits.min, limits.max + 1, message, IntegerOverflowError)
    return total.astype(dtype)


def _all_reduce(name: str, op: ScalarOp, tree: TreeT, groups: Groups) -> TreeT:
    """One exchange for all the leaves of each type."""
    members = _groups(name, groups)
    leaves, structure = tree_flatten(tree)
    operands = [instruction_of(as_traced(leaf)) for leaf in leaves]
    for type in dict.fromkeys(x.shape.type for x in operands):
        numbers = [n for n, x in enumerate(operands) if x.shape.type is type]
        totals = ops.all_reduce(
            *(operands[n] for n in numbers), to_apply=reducer(op, type), replica_groups=members
        )
        for n, total in zip(numbers, unpack_results(totals)):
            leaves[n] = Traced(total, is_weak=is_weak(leaves[n]))
    reduced: TreeT = tree_unflatten(structure, leaves)
    return reduced


@api_call
def all_gather(tree: TreeT, *, axis: int = 0, tiled: bool = False, groups: Groups = None) -> TreeT:
    """Every replica's array, stacked along a new axis or, if `tiled`, joined along an old one."""
    members = _groups("all_gather", groups)

    def gathered(leaf: Tensor) -> Tensor:
        x, along = resolve_axis(leaf if tiled else np.expand_dims(as_traced(leaf), axis), axis)
        shape = Shape(x.dtype, replace_dim(x.shape, along, x.shape[along] * _size(members)))
        return _along(ops.all_gather, x, along, members, shape=shape)

    return map_arrays(gathered, tree)


@api_call
def reduce_scatter(tree: TreeT, *, axis: int = 0, groups: Groups = None) -> TreeT:
    """The sum over the replicas, cut along `axis` into equal blocks. Replica r keeps block r."""
    members = _groups("reduce_scatter", groups)

    def scattered(leaf: Tensor) -> Tensor:
        x, along = resolve_axis(_summable(as_traced(leaf), members), axis)
        shape = Shape(x.dtype, replace_dim(x.shape, along, _block_length(x, along, members)))
        combine = reducer(add, element_type_of(x))
        total = _along(ops.reduce_scatter, x, along, members, shape=shape, to_apply=combine)
        return _narrowed(total, leaf)

    return map_arrays(scattered, tree)


@api_call
def all_to_all(
    tree: TreeT, split_axis: int = 0, concat_axis: int = 0, *, groups: Groups = None
) -> TreeT:
    """Replica r gets everyone's block r of `split_axis`, joined along `concat_axis`."""
    members = _groups("all_to_all", groups)

    def exchanged(leaf: Tensor) -> Tensor:
        (x, split), (_, joined) = resolve_axis(leaf, split_axis), resolve_axis(leaf, concat_axis)
        count, length = _size(members), _block_length(x, split, members)
        blocks = np.moveaxis(x.reshape(replace_dim(x.shape, split, count, length)), split, 0)
        block = blocks.shape[1:]
        received = np.moveaxis(_along(ops.all_to_all, blocks, 0, members), 0, joined)
        return received.reshape(replace_dim(block, joined, count * block[joined]))

    return map_arrays(exchanged, tree)


@api_call
def ppermute(tree: TreeT, pairs: Iterable[tuple[int, int]]) -> TreeT:
    """Sends the value along each (source, target) pair. A replica with no source gets zeros."""
    count, routes = current_scope("ppermute").replicas, _as_lists(pairs)
    if not all(0 <= end < count for pair in routes for end in pair):
        raise InvalidArgumentError(f"the pairs must name replicas in [0, {count}), got {routes}")
    return map_arrays(
        functools.partial(apply, ops.collective_permute, source_target_pairs=routes), tree
    )


def _along(op: Callable[..., Any], x: Tensor, axis: int, members: Any, **attributes: Any) -> Tensor:
    everybody = (tuple(range(replica_count())),)
    return apply(op, x, dimensions=(axis,), replica_groups=members or everybody, **attributes)


def _groups(user: str, groups: Groups) -> tuple[tuple[int, ...], ...]:
    count = current_scope(user).replicas
    members = () if groups is None else _as_lists(groups)
    if groups is not None and sorted(r for group in members for r in group) != list(range(count)):
        raise InvalidArgumentError(
            f"the groups must hold each of {count} replicas once, got {members}"
        )
    return members


def _as_lists(lists: Iterable[Iterable[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(int, items)) for items in lists)


def _size(members: Sequence[Sequence[int]]) -> int:
    if len(set(map(len, members))) > 1:
        raise InvalidArgumentError(f"the groups must be of equal size, got {members}")
    return len(members[0]) if members else replica_count()


def _block_length(x: Tensor, axis: int, members: Sequence[Sequence[int]]) -> int:
    length: int = x.shape[axis]
    if length % _size(members):
        raise InvalidArgumentError(
            f"axis {axis} of {x.shape} does not divide among {_size(members)} replicas; pad it"
        )
    return length // _size(members)
