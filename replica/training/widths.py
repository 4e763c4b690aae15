"""Joins the steps that were traced for each width of `pad_to` into one that chooses among them.

Every batch is fed at the greatest width, so no source has to know what the other replicas hold.
The replicas agree on the least width that holds their rows, and run its branch.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite
from compiler.hlo.shape import Shape
from compiler.ops.control import conditional
from compiler.ops.custom_calls.record import PYTHON_CALLBACKS
from compiler.ops.movement import padded, sliced
from compiler.ops.structure import members, parameter, tuple_
from compiler.transforms.subgraphs import inline_function
from replica.data.columns import Schema
from replica.frontend.communication import pmax
from replica.frontend.tracer import tracing
from replica.frontend.tracer.scope import carrying_narrow_types, current_scope
from replica.frontend.tracer.storage import Tensor
from replica.frontend.tracer.tracing import instructions_of, unpack_arrays
from replica.training.step_loop import StepLoop

_CALLBACK_INDEX = re.compile(r'(\bindex\\?"? ?[=:] ?)(\d+)')


def join_widths(loops: Sequence[StepLoop], schema: Schema, callbacks: Sequence[int]) -> StepLoop:
    """The loop for all widths, whose outputs are padded with zeros to those of the widest.

    Args:
        loops: One for each width, in rising order.
        callbacks: The number that each one's first Python callback is to have.
    """
    widest, count = loops[-1], len(loops[-1].types)
    for loop in loops:
        _check_results(loop, widest)
    steps = [_renumber_callbacks(x.step.computation, n) for x, n in zip(loops, callbacks)]
    # State that no branch changes goes around them, so that it is never copied.
    kept = {n for n in range(count) if all(members(x.root)[n] is x.parameters[n] for x in steps)}
    chosen = [n for n in range(len(widest.step.types)) if n not in kept]
    branches = tuple(_branch(step, steps[-1], chosen) for step in steps)

    def step(*arguments: Tensor) -> list[Any]:
        longest = pmax(np.stack([arguments[count + n] for _, n in schema.ragged]).max())
        [index] = instructions_of([np.sum(longest > np.array(schema.pad_to), dtype=np.int32)])
        operands = [tuple_(*instructions_of(arguments))] * len(branches)
        choice = conditional(index, *operands, branch_computations=branches)
        current_scope().record([choice])
        results = dict(zip(chosen, unpack_arrays(choice)))
        return [arguments[n] if n in kept else results[n] for n in range(len(widest.step.types))]

    shapes, name = steps[-1].program_shape.parameters, steps[-1].name
    with carrying_narrow_types():
        joined = tracing.trace(step, *shapes, replicas=widest.replicas, name=name).computation
    unproven = dict(sorted(item for loop in loops for item in loop.unproven.items()))
    traced = replace(widest.step, computation=joined)
    return replace(widest, step=traced, schema=schema, unproven=unproven, by_width=tuple(loops))


def _branch(step: Computation, widest: Computation, results: Sequence[int]) -> Computation:
    """A step that takes a tuple of the widest one's arguments, and gives some of its results."""
    operand = parameter(number=0, shape=Shape.tuple_of(*widest.program_shape.parameters))
    arguments = [
        x if x.shape == shape else sliced(x, 1, 0, shape.dims[1])
        for x, shape in zip(members(operand), step.program_shape.parameters)
    ]
    body = inline_function(step, arguments)
    pairs = ((body.results[n], widest.root.shape.elements[n].dims) for n in results)
    root = tuple_(
        *(padded(x, 0, [(0, b - a) for a, b in zip(x.shape.dims, dims)]) for x, dims in pairs)
    )
    return Computation(step.name, [operand], root, body.instructions)


def _check_results(loop: StepLoop, widest: StepLoop) -> None:
    (width,), (greatest,) = loop.schema.pad_to, widest.schema.pad_to
    if loop.names != widest.names:
        raise InvalidArgumentError(
            f"the step must have the same outputs at every width, but has "
            f"{loop.names[len(loop.types) :]} at {width}, and {widest.names[len(loop.types) :]} at "
            f"{greatest}"
        )
    for name, (shape, _), (most, _) in zip(loop.names, loop.step.types, widest.step.types):
        is_alike = (shape.type, shape.rank) == (most.type, most.rank)
        if not is_alike or any(a > b for a, b in zip(shape.dims, most.dims)):
            raise InvalidArgumentError(
                f"{name} is {shape} at width {width}, which cannot be padded to the {most} that it "
                f"is at width {greatest}"
            )


def _renumber_callbacks(step: Computation, first: int) -> Computation:
    def renumbered(x: Instruction) -> Instruction | None:
        if x.attributes.get("custom_call_target") not in PYTHON_CALLBACKS:
            return None
        config = _CALLBACK_INDEX.sub(lambda m: f"{m[1]}{int(m[2]) + first}", x["backend_config"])
        return x.clone(x.operands, backend_config=config)

    return rewrite(step, renumbered) if first else step
