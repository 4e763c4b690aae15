"""Scatter: windows of updates, combined into an operand where an index array says."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.hlo.attributes import Attribute, Form
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.op import Cost
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, ElementType
from compiler.hlo.values import HostValue, flatten
from compiler.ops.checks import check_signature, one_or_tuple
from compiler.ops.indexing.windows import SCATTER_NAMES, Windows
from compiler.ops.lowering import Routine
from compiler.ops.structure import computation_of

if TYPE_CHECKING:
    from compiler.evaluator import Evaluation


class Scatter(Routine):
    """Combines windows of updates into the operands in index order, skipping any not inside.

    Its operands are n arrays, the indices, and n arrays of updates.
    """

    name = "scatter"
    attributes = {
        **dict.fromkeys(SCATTER_NAMES, Attribute(Form.INTS, ())),
        "index_vector_dim": Attribute(Form.INT),
        "indices_are_sorted": Attribute(Form.BOOL, False),
        "unique_indices": Attribute(Form.BOOL, False),
        "to_apply": Attribute(Form.COMPUTATION),
    }

    def infer(self, *shapes: Shape, to_apply: Computation, **attributes: Any) -> Shape:
        count = len(shapes) // 2
        if not count or len(shapes) % 2 == 0:
            raise self.error(f"takes n arrays, indices and n updates, got {len(shapes)} operands")
        operands, indices, updates = shapes[:count], shapes[count], shapes[count + 1 :]
        for operand, update in zip(operands, updates):
            if operand.dims != operands[0].dims or update != operand.with_dims(updates[0].dims):
                raise self.error(
                    f"the operands must share their dimensions, as must the updates, and agree "
                    f"with them in type; got {Shape.tuple_of(*operands)} and "
                    f"{Shape.tuple_of(*updates)}"
                )
        windows = Windows.of(operands[0], indices, SCATTER_NAMES, attributes)
        windows.check(self, SCATTER_NAMES)
        self._check_updates(windows, updates[0])
        scalars = [Shape(operand.type) for operand in operands]
        check_signature(self, "combiner", to_apply, scalars * 2, one_or_tuple(scalars))
        return one_or_tuple(operands)

    def _check_updates(self, windows: Windows, updates: Shape) -> None:
        largest = [windows.operand.dims[d] for d in windows.spanned]
        limits = windows.stacked(windows.counts, largest)
        if updates.rank != len(limits) or not all(
            size <= limit if d in windows.window_dims else size == limit
            for d, (size, limit) in enumerate(zip(updates.dims, limits))
        ):
            raise self.error(
                f"the updates must have the dimensions {limits}, or less along "
                f"update_window_dims={windows.window_dims}, got {updates}"
            )

    def evaluate(self, run: Evaluation, instruction: Instruction, *values: Array) -> HostValue:
        count, windows = len(values) // 2, _windows(instruction)
        results = [value.flatten() for value in values[:count]]
        if windows.operand.size and values[-1].size:
            places, inside = windows.locate(values[count], instruction.operands[-1].shape)
            order = windows.counting_dims + windows.window_dims
            places, *updates = (
                x.transpose(order)[inside.transpose(order)] for x in (places, *values[count + 1 :])
            )
            combine_in_order(run, instruction["to_apply"], results, places, updates)
        shaped = tuple(result.reshape(windows.operand.dims) for result in results)
        return shaped if count > 1 else shaped[0]

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        return cost_of(instruction["to_apply"]) * instruction.operands[-1].shape.size


scatter = Scatter()


def _windows(instruction: Instruction) -> Windows:
    operands = instruction.operands
    indices = operands[len(operands) // 2]
    return Windows.of(operands[0].shape, indices.shape, SCATTER_NAMES, instruction.attributes)


def overwriter(type: ElementType) -> Computation:
    """The combiner that keeps the update."""
    return computation_of("overwrite", lambda old, new: new, Shape(type), Shape(type))


def combine_in_order(
    run: Evaluation,
    combiner: Computation,
    results: list[Array],
    places: Array,
    updates: list[Array],
) -> None:
    """The reference: `results[places[i]] = combiner(results[places[i]], updates[i])` for each i."""
    for turn in _turns(places):
        olds = [result[places[turn]] for result in results]
        news = run.apply(combiner, *olds, *(update[turn] for update in updates))
        for result, new in zip(results, flatten(news)):
            result[places[turn]] = new


def _turns(places: Array) -> Iterator[Array]:
    """The positions of each place's first visit, then of each second visit, and so on."""
    if places.size:
        order = np.argsort(places, kind="stable")
        visit = np.arange(places.size) - np.searchsorted(places[order], places[order])
        by_visit = order[np.argsort(visit, kind="stable")]
        yield from np.split(by_visit, np.cumsum(np.bincount(visit))[:-1])
