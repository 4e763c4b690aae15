"""Fits the rows of an `--infeed` file to the shapes that a program takes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import optree

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED, Array
from compiler.hlo.values import HostValue, shape_of, unflatten
from placer.placement import natural_order
from replica.data.dataset import Dataset
from replica.training.step_loop import parameter_order
from replica.trees import tree_flatten, tree_leaves


class BatchForm(NamedTuple):
    """How a program takes one replica's rows of a file."""

    order: list[int]  # for each array that it takes, which of a batch's leaves that is
    rows: int
    has_mask: bool

    @property
    def parameters(self) -> int:
        return len(self.order) + self.has_mask


def batch_form(path: Path, shapes: Sequence[Shape], taker: str) -> BatchForm:
    """`shapes` must end with a batch of each of the file's arrays, and perhaps a mask."""
    first = next(iter(Dataset(path, batch_size=1).shards(1)), None)
    if first is None:
        raise InvalidArgumentError(f"{path} has no rows")
    leaves, structure = tree_flatten(first[0][0])
    order = _array_order(path, structure)
    row = [shape_of(leaves[index]) for index in order]
    rows = shapes[-1].dims[0] if shapes and shapes[-1].dims else 1
    batch = [shape.with_dims((rows, *shape.dims[1:])) for shape in row]
    for expected in [*batch, Shape(PRED, (rows,))], batch:
        if rows and list(shapes[-len(expected) :]) == expected:
            return BatchForm(order, rows, len(expected) > len(row))
    raise InvalidArgumentError(
        f"{taker} must end with a batch of the arrays in {path}, such as {Shape.tuple_of(*batch)}, "
        f"and perhaps a mask pred[{rows}]; got {Shape.tuple_of(*shapes)}"
    )


def _array_order(path: Path, batch: optree.PyTreeSpec) -> list[int]:
    keys = [[str(key) for key in leaf_path] for leaf_path in batch.paths()]
    order = parameter_order(batch)
    by_number = sorted(order, key=lambda index: list(map(natural_order, keys[index])))
    for first, second in zip(order, by_number):
        if first != second:
            raise InvalidArgumentError(
                f"{path}: {'.'.join(keys[first])} sorts before {'.'.join(keys[second])} as text "
                "and after it by number, so the order of the arrays is unclear; save them in the "
                "order of the parameters, as in np.savez(file, x, y)"
            )
    return order


def infeed_values(path: Path, shape: Shape, replicas: int) -> Iterator[list[HostValue]]:
    """For each global batch, the value of `shape` that each replica gets."""
    leaves = list(shape.leaves())
    try:
        form = batch_form(path, leaves, "the infeed")
    except InvalidArgumentError as error:  # it may take one row at a time
        try:
            form = batch_form(path, [x.with_dims((1, *x.dims)) for x in leaves], "the infeed")
        except InvalidArgumentError:
            raise error from None
    if len(leaves) != form.parameters:
        raise InvalidArgumentError(
            f"{path} holds {len(form.order)} array(s), but the infeed is {shape}"
        )

    def value(batch: Any, mask: Array) -> HostValue:
        if not form.has_mask and not mask.all():
            raise InvalidArgumentError(
                f"the rows of {path} do not fill whole batches of {form.rows} for each of "
                f"{replicas} replica(s); end the infeed's tuple with a pred mask to allow padding"
            )
        given = tree_leaves(batch)
        arrays = zip([*(given[index] for index in form.order), mask], leaves)
        return unflatten(shape, [array.reshape(leaf.dims) for array, leaf in arrays])

    shards = Dataset(path, batch_size=form.rows * replicas).shards(replicas)
    return ([value(*shard) for shard in each] for each in shards)
