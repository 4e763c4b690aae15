"""Select-and-scatter, which is the gradient of max-pooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from compiler.hlo.attributes import Attribute, Form, WindowDimension
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.op import Cost
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED, Array
from compiler.hlo.values import HostValue
from compiler.ops.checks import check_signature
from compiler.ops.indexing.scattering import combine_in_order
from compiler.ops.lowering import Routine
from compiler.ops.window import taps, windowed_dims

if TYPE_CHECKING:
    from compiler.evaluator import Evaluation


class SelectAndScatter(Routine):
    """Picks one element in each window of the operand, and adds a source element at its place.

    `select(held, next)` says whether the element held so far stays. Padding is never picked.
    """

    name = "select-and-scatter"
    attributes = {
        "window": Attribute(Form.WINDOW, ()),
        "select": Attribute(Form.COMPUTATION),
        "scatter": Attribute(Form.COMPUTATION),
    }
    arity = 3

    def infer(
        self,
        operand: Shape,
        source: Shape,
        initial: Shape,
        *,
        window: tuple[WindowDimension, ...],
        select: Computation,
        scatter: Computation,
    ) -> Shape:
        counts = windowed_dims(self, operand.dims, window)
        if any(w.base_dilation != 1 or w.window_dilation != 1 or w.reversed for w in window):
            raise self.error(f"the window cannot be dilated or reversed, got {window}")
        if source.dims != counts:
            raise self.error(f"the source needs one element a window, {counts}, got {source}")
        if initial != Shape(source.type):
            raise self.error(f"the initial value must be {Shape(source.type)}, got {initial}")
        check_signature(self, "selector", select, [Shape(operand.type)] * 2, Shape(PRED))
        check_signature(self, "combiner", scatter, [initial] * 2, initial)
        return source.with_dims(operand.dims)

    def evaluate(
        self,
        run: Evaluation,
        instruction: Instruction,
        operand: Array,
        source: Array,
        initial: Array,
    ) -> HostValue:
        result = np.full(operand.size, initial, source.dtype)
        if operand.size and source.size:
            picked = _reference_picks(run, instruction, operand, source.shape)
            found = picked >= 0
            updates = [source.ravel()[found]]
            combine_in_order(run, instruction["scatter"], [result], picked[found], updates)
        return result.reshape(operand.shape)

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        comparisons = math.prod(w.size for w in instruction["window"]) - 1
        each = cost_of(instruction["select"]) * comparisons + cost_of(instruction["scatter"])
        return each * instruction.operands[1].shape.size


select_and_scatter = SelectAndScatter()


def _reference_picks(
    run: Evaluation, instruction: Instruction, operand: Array, counts: tuple[int, ...]
) -> Array:
    """The flat place that each window picks, or -1 where it sees only padding."""
    values, picked = operand.ravel(), np.full(counts, -1)
    places = np.arange(operand.size).reshape(operand.shape)
    for tap in taps(operand.shape, instruction["window"]):
        held, seen = picked[tap.outputs], places[tap.inputs]
        stays = run.apply(instruction["select"], values[held], values[seen])
        picked[tap.outputs] = np.where((held >= 0) & stays, held, seen)
    return picked.ravel()
