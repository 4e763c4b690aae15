"""Fits the rows of an `--infeed` file to the shapes that a program takes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED, Array
from compiler.hlo.values import HostValue, shape_of, unflatten
from replica.frontend.trees import tree_leaves
from replica.training.dataset import Dataset


class BatchForm(NamedTuple):
    """How a program takes one replica's rows of a file."""

    arrays: int  # how many the file holds
    rows: int
    has_mask: bool


def batch_form(path: Path, shapes: Sequence[Shape], taker: str) -> BatchForm:
    """`shapes` must end with a batch of each of the file's arrays, and perhaps a mask."""
    first = next(iter(Dataset(path, batch_size=1).shards(1)), None)
    if first is None:
        raise InvalidArgumentError(f"{path} has no rows")
    row = [shape_of(array) for array in tree_leaves(first[0][0])]
    rows = shapes[-1].dims[0] if shapes and shapes[-1].dims else 1
    batch = [shape.with_dims((rows, *shape.dims[1:])) for shape in row]
    for expected in [*batch, Shape(PRED, (rows,))], batch:
        if rows and list(shapes[-len(expected) :]) == expected:
            return BatchForm(len(row), rows, len(expected) > len(row))
    raise InvalidArgumentError(
        f"{taker} must end with a batch of the arrays in {path}, such as {Shape.tuple_of(*batch)}, "
        f"and perhaps a mask pred[{rows}]; got {Shape.tuple_of(*shapes)}"
    )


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
    if len(leaves) != form.arrays + form.has_mask:
        raise InvalidArgumentError(
            f"{path} holds {form.arrays} array(s), but the infeed is {shape}"
        )

    def value(batch: Any, mask: Array) -> HostValue:
        if not form.has_mask and not mask.all():
            raise InvalidArgumentError(
                f"the rows of {path} do not fill whole batches of {form.rows} for each of "
                f"{replicas} replica(s); end the infeed's tuple with a pred mask to allow padding"
            )
        arrays = zip([*tree_leaves(batch), mask], leaves)
        return unflatten(shape, [array.reshape(leaf.dims) for array, leaf in arrays])

    shards = Dataset(path, batch_size=form.rows * replicas).shards(replicas)
    return ([value(*shard) for shard in each] for each in shards)
