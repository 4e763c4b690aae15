"""Loops and branches that run inside the compiled program."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import optree

from compiler.autodiff.splicing import extracted, inlined, placeholder
from compiler.autodiff.structured import Scan, branched
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.types import PRED, S32
from compiler.ops.control import while_
from compiler.ops.elementwise import converted
from compiler.ops.structure import full, members, parameter, tuple_
from replica.frontend.array import Tensor, Traced
from replica.frontend.carries import carry_and_output, joined, settled
from replica.frontend.jit import jit
from replica.frontend.operands import traced
from replica.frontend.scope import active_scope, current_scope, refusal
from replica.frontend.tracing import (
    ArrayType,
    Trace,
    arrays_of,
    instructions_of,
    trace_within,
    types_of,
)
from replica.frontend.trees import Tree, leaf_name, sketch
from replica.frontend.variables import instruction_of


def while_loop(
    condition: Callable[[Tree], Tensor], body: Callable[[Tree], Tree], state: Tree
) -> Tree:
    """`while condition(state): state = body(state)`, and then the state.

    The state keeps its structure, shapes and dtypes. The loop has no gradient; `scan` has.
    """
    if not active_scope():
        return jit(lambda state: while_loop(condition, body, state))(state)
    step, types = _settled("while_loop", "state", lambda state: (body(state), None), state)
    structure = optree.tree_structure(state)
    test = trace_within(
        lambda x: _predicate("while_loop", condition(x)), structure.unflatten(types)
    )
    start = tuple_(*_as_types(instructions_of(state), types), *step.captured, *test.captured)
    whole = parameter(number=0, shape=start.shape)
    values, count = members(whole), len(types)
    asked = inlined(test.computation, values[:count] + values[count + len(step.captured) :])
    stepped = inlined(step.computation, values[: count + len(step.captured)])
    root = tuple_(*_as_types(stepped.results, types), *values[count:])
    loop = while_(
        start,
        condition=Computation("condition", [whole], asked.results[0], asked.instructions),
        body=Computation("body", [whole], root, stepped.instructions),
    )
    return structure.unflatten(arrays_of(_recorded(loop)[:count], types))


def scan(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]],
    carry: Tree,
    xs: Tree = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> Any:
    """`for x in xs: carry, y = step(carry, x)`, and then the carry and the stacked `y`s.

    Every array in `xs` is cut along its first axis. Without `xs`, give `length`. With `reverse`,
    the rows are visited from last to first, and each `y` stays in the row of its `x`.
    """
    if not active_scope():
        return jit(lambda *given: scan(step, *given, length=length, reverse=reverse))(carry, xs)
    sliced, row_structure = types_of(xs, "xs")
    length = _length(sliced, row_structure, length)
    row = row_structure.unflatten(x.shape.with_dims(x.shape.dims[1:]) for x in sliced)
    body, types = _settled("scan", "carry", step, carry, row)
    start = _as_types(instructions_of(carry), types)
    outputs = [
        ArrayType(y.shape.with_dims((length, *y.shape.dims))) for y in body.types[len(types) :]
    ]
    if length == 0:
        results = [*start, *(full(y.shape, 0) for y in outputs)]
    else:
        function = _adapted(body, [*types, *body.types[len(types) :]], body.captured)
        loop = Scan(function, len(types), len(sliced), length, bool(reverse))
        results = loop.results(_recorded(loop([*start, *instructions_of(xs), *body.captured])))
    return body.structure.unflatten(arrays_of(results, [*types, *outputs]))


def cond(
    predicate: Tensor, if_true: Callable[..., Tree], if_false: Callable[..., Tree], *operands: Tree
) -> Tree:
    """`if_true(*operands) if predicate else if_false(*operands)`. Only that branch runs."""
    if not active_scope():
        return jit(lambda chosen, *given: cond(chosen, if_true, if_false, *given))(
            predicate, *operands
        )
    chosen = instruction_of(_predicate("cond", predicate))
    first, second = branches = [trace_within(branch, *operands) for branch in (if_true, if_false)]
    if first.structure != second.structure:
        raise refusal(
            "cond: the branches must return the same structure, "
            f"got {sketch(first.structure)} and {sketch(second.structure)}"
        )
    types = []
    for number, (a, b) in enumerate(zip(first.types, second.types)):
        if (both := joined(a, b)) is None:
            raise refusal(
                f"cond: {leaf_name('result', first.structure, number)} is {a.shape} in one branch "
                f"and {b.shape} in the other; make them agree with astype or broadcast_to"
            )
        types.append(both)
    captured = list(dict.fromkeys(first.captured + second.captured))
    functions = [_adapted(branch, types, captured) for branch in branches]
    choice = branched(chosen, functions, [*instructions_of(operands), *captured])
    return first.structure.unflatten(arrays_of(_recorded(choice), types))


def _settled(
    loop: str, name: str, step: Callable[..., Any], state: Tree, *others: Tree
) -> tuple[Trace, list[ArrayType]]:
    """A loop's step, traced within the running function, and the types of its state."""

    def paired(*arguments: Tree) -> tuple[Tree, Tree]:
        return carry_and_output(loop, "carry, output", step(*arguments))

    paired.__name__ = getattr(step, "__name__", "step")
    types, structure = types_of(state, name)
    return settled(loop, name, structure, types, lambda carry: trace_within(paired, carry, *others))


def _as_types(values: Sequence[Instruction], types: Sequence[ArrayType]) -> list[Instruction]:
    return [converted(x, type.shape.type) for x, type in zip(values, types, strict=True)]


def _adapted(
    function: Trace, types: Sequence[ArrayType], captured: Sequence[Instruction]
) -> Computation:
    """The function with results of these types, and parameters for all of these captured values."""
    shapes = function.computation.program_shape.parameters
    own = [placeholder(shape) for shape in shapes[: len(shapes) - len(function.captured)]]
    outer = {x: placeholder(x.shape) for x in captured}
    body = inlined(function.computation, [*own, *(outer[x] for x in function.captured)])
    results = _as_types(body.results, types)
    return extracted(function.computation.name, [*own, *outer.values()], results, body.instructions)


def _recorded(control: Instruction) -> list[Instruction]:
    """Its results. It runs for its effects even if there are none."""
    current_scope().record([control])
    return members(control)


def _predicate(user: str, value: Tensor) -> Traced:
    predicate: Traced = traced(value)
    if predicate.size != 1:
        raise refusal(
            f"{user}: the condition must be one value, got {instruction_of(predicate).shape}; "
            "reduce it with np.any or np.all, or choose element by element with np.where"
        )
    return Traced(converted(instruction_of(predicate.reshape(())), PRED))


def _length(sliced: Sequence[ArrayType], structure: optree.PyTreeSpec, length: int | None) -> int:
    known = None if length is None else ("length", operator.index(length))
    for number, (shape, _) in enumerate(sliced):
        name = leaf_name("xs", structure, number)
        if not shape.dims:
            raise refusal(f"scan: {name} is {shape}, and has no first axis to loop over")
        known = known or (f"the length of {name}", shape.dims[0])
        if shape.dims[0] != known[1]:
            raise refusal(f"scan: {name} has {shape.dims[0]} rows, but {known[0]} is {known[1]}")
    if known is None or not 0 <= known[1] <= S32.highest:
        raise refusal(f"scan: give xs, or a length from 0 to {S32.highest}; got {length}")
    return known[1]
