"""Loops and branches that run inside the compiled program."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVarTuple, overload

import numpy as np

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.types import PRED, S32, S64
from compiler.numpy_errors import IntegerOverflowError
from compiler.ops.control import while_
from compiler.ops.elementwise import converted
from compiler.ops.scan import scan as scan_op
from compiler.ops.structure import full, members, parameter, scalar, tuple_, uniform_value
from compiler.transforms.subgraphs import extract_function, if_else, inline_function, placeholder
from replica.frontend.caching.dependencies import find_dependencies
from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.mutations import MutationRecorder, nodes_of, store_traced
from replica.frontend.tracer.operands import as_traced
from replica.frontend.tracer.python_integers import is_traced_integer, require_fits
from replica.frontend.tracer.repeatability import traced_for_every_trip
from replica.frontend.tracer.scope import active_scope, current_scope, trace_error
from replica.frontend.tracer.tracing import (
    ArrayType,
    Trace,
    arrays_of,
    instructions_of,
    trace_inner,
    types_of,
)
from replica.frontend.tracer.variables import instruction_of
from replica.frontend.transforms.carries import join_types
from replica.frontend.transforms.jit import jit
from replica.frontend.transforms.loop_steps import LoopStep
from replica.frontend.transforms.outer_variables import refusing_changes
from replica.trees import (
    SupportsArray,
    Tree,
    TreeDef,
    TreeT,
    format_structure,
    leaf_name,
    tree_leaves,
    tree_map,
    tree_structure,
    tree_unflatten,
)

Predicate: TypeAlias = SupportsArray | complex  # one value, which is tested as Python would
Operands = TypeVarTuple("Operands")


@overload
def while_loop(
    condition: Callable[[TreeT], Predicate], body: Callable[[TreeT], TreeT], state: TreeT
) -> TreeT: ...
@overload
def while_loop(
    condition: Callable[[TreeT], Predicate], body: Callable[[TreeT], TreeT], state: complex
) -> TreeT: ...
def while_loop(
    condition: Callable[[Any], Predicate], body: Callable[[Any], Tree], state: Tree
) -> Any:
    """`while condition(state): state = body(state)`, and then the state.

    The state keeps its structure, shapes and dtypes. The loop has no gradient; `scan` has.
    """
    if not active_scope():
        return jit(lambda state: while_loop(condition, body, state))(state)
    with refusing_changes("while_loop", condition, body):
        step = LoopStep.of("while_loop", "state", lambda state, _: (body(state), None), state, None)
    types, structure, captured = step.types, tree_structure(state), step.trace.captured
    trace_test = functools.partial(
        trace_inner,
        lambda x: _predicate("while_loop", condition(x)),
        structure.unflatten(types),
        record=lambda _, own: MutationRecorder((state,), own),
    )
    test = traced_for_every_trip(find_dependencies(condition), trace_test)
    if test.mutations:
        raise trace_error("while_loop: the condition changes the state; do that in the body")
    operands, counters = [*_started(state, types), *captured], [scalar(S64, 0)] * step.needs_trips
    start = tuple_(*operands, *test.captured, *counters)
    whole = parameter(number=0, shape=start.shape)
    values, count, end = members(whole), len(types), len(operands) + len(test.captured)
    asked = inline_function(test.computation, values[:count] + values[len(operands) : end])
    stepped = inline_function(step.trace.computation, values[: len(operands)])
    advanced = _as_types(stepped.results[:count], types)
    root = tuple_(*advanced, *values[count:end], *(trips + 1 for trips in values[end:]))
    loop = while_(
        start,
        condition=Computation("condition", [whole], asked.results[0], asked.instructions),
        body=Computation("body", [whole], root, stepped.instructions),
    )
    results = _recorded(loop)
    final = structure.unflatten(arrays_of(results[:count], types))
    return step.finish(final, Traced(results[-1]) if counters else None, operands)


@overload
def scan(
    step: Callable[[TreeT, Any], tuple[TreeT, Tree]],
    carry: TreeT,
    xs: Tree = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[TreeT, Any]: ...
@overload
def scan(
    step: Callable[[TreeT, Any], tuple[TreeT, Tree]],
    carry: complex,
    xs: Tree = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[TreeT, Any]: ...
def scan(
    step: Callable[[Any, Any], tuple[Tree, Tree]],
    carry: Tree,
    xs: Tree = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`for x in xs: carry, y = step(carry, x)`, and then the carry and the stacked `y`s.

    Every array in `xs` is cut along its first axis. Without `xs`, give `length`. With `reverse`,
    the rows are visited from last to first, and each `y` stays in the row of its `x`.
    """
    if not active_scope():
        return jit(lambda *given: scan(step, *given, length=length, reverse=reverse))(carry, xs)
    sliced, row_structure = types_of(xs, "xs")
    length = _length(sliced, row_structure, length)
    first = length - 1 if reverse else 0
    row = tree_map(lambda x: x[first] if length else np.zeros(x.shape[1:], x.dtype), xs)
    with refusing_changes("scan", step):
        body = LoopStep.of("scan", "carry", step, carry, row)
    types, captured, count = body.types, body.trace.captured, body.result_count
    start, places = _started(carry, types), [*range(len(types), count), *body.written_rows.values()]
    rows = [body.trace.types[place] for place in places]
    stacks = [ArrayType(y.shape.with_dims((length, *y.shape.dims))) for y in rows]
    if length == 0:
        results = arrays_of([*start, *(full(y.shape, 0) for y in stacks)], [*types, *stacks])
        final, outputs = tree_unflatten(body.trace.structure, results[:count])
        return final, outputs
    function = _adapted(body.trace, [*types, *rows], captured, [*range(len(types)), *places])
    counts = {"carries": len(types), "sliced": len(sliced), "length": length}
    scanned = [*start, *instructions_of(xs), *captured]
    loop = scan_op(*scanned, step=function, reverse=bool(reverse), **counts)
    results = arrays_of(_recorded(loop), [*types, *stacks])
    operands = [*start, *instructions_of(row), *captured] if body.needs_trips else []
    for number, new in zip(body.written_rows, results[count:]):
        store_traced(nodes_of(xs)[number], new)
    final, outputs = tree_unflatten(body.trace.structure, results[:count])
    return body.finish(final, length, operands), outputs


def cond(
    predicate: Predicate,
    if_true: Callable[[*Operands], TreeT],
    if_false: Callable[[*Operands], TreeT],
    *operands: *Operands,
) -> TreeT:
    """`if_true(*operands) if predicate else if_false(*operands)`. Only that branch runs."""
    if not active_scope():
        return jit(lambda chosen, *rest: cond(chosen, if_true, if_false, *rest))(
            predicate, *operands
        )
    given: tuple[Any, ...] = operands
    chosen = instruction_of(_predicate("cond", predicate))
    with refusing_changes("cond", if_true, if_false):
        first, second = branches = _branches([if_true, if_false], given)
    if first.structure != second.structure:
        raise trace_error(
            "cond: the branches must return the same structure, "
            f"got {format_structure(first.structure)} and {format_structure(second.structure)}"
        )
    if first.mutations != second.mutations:
        raise trace_error(
            "cond: the branches must leave a list or dict that they edit with equal keys"
        )
    types = []
    for number, (a, b) in enumerate(zip(first.types, second.types)):
        if (both := join_types(a, b)) is None:
            is_result = number < first.structure.num_leaves
            name = leaf_name("result", first.structure, number) if is_result else "an edited item"
            raise trace_error(
                f"cond: {name} is {a.shape} in one branch and {b.shape} in the other; "
                "make them agree with astype or broadcast_to"
            )
        types.append(both)
    captured = list(dict.fromkeys(first.captured + second.captured))
    functions = [_adapted(branch, types, captured, range(len(types))) for branch in branches]
    choice = if_else(chosen, functions, [*instructions_of(given), *captured])
    result: TreeT = replace(first, types=tuple(types)).result_from(_recorded(choice), given)
    return result


def _branches(functions: Sequence[Callable[..., Tree]], operands: Sequence[Tree]) -> list[Trace]:
    """Each also returns what any of them changes in the operands."""
    branches = [trace_inner(function, *operands, record=MutationRecorder) for function in functions]
    if changed := {n for x in branches for n in x.mutations.written + x.mutations.edited}:
        record = functools.partial(MutationRecorder, forced=changed)
        return [trace_inner(function, *operands, record=record) for function in functions]
    return branches


def _started(state: Tree, types: Sequence[ArrayType]) -> list[Instruction]:
    for leaf, type in zip(tree_leaves(state), types):
        if is_traced_integer(leaf):
            require_fits(leaf, type.shape.dtype)
    return _as_types(instructions_of(state), types)


def _as_types(values: Sequence[Instruction], types: Sequence[ArrayType]) -> list[Instruction]:
    """Only Python numbers change their type here."""
    for x, (shape, _) in zip(values, types, strict=True):
        number = uniform_value(x) if x.shape != shape and shape.type.is_integer else None
        if number is not None and not shape.type.lowest <= number <= shape.type.highest:
            problem = f"the Python integer {number} does not fit {shape.dtype}, which it meets here"
            raise trace_error(f"{problem}; widen the array with astype", IntegerOverflowError)
    return [converted(x, type.shape.type) for x, type in zip(values, types)]


def _adapted(
    function: Trace,
    types: Sequence[ArrayType],
    captured: Sequence[Instruction],
    places: Iterable[int],
) -> Computation:
    """The function's results in these places as these types, with parameters for `captured`."""
    shapes = function.computation.program_shape.parameters
    own = [placeholder(shape) for shape in shapes[: len(shapes) - len(function.captured)]]
    outer = {x: placeholder(x.shape) for x in captured}
    body = inline_function(function.computation, [*own, *(outer[x] for x in function.captured)])
    returned = body.results
    results = _as_types([returned[place] for place in places], types)
    return extract_function(
        function.computation.name, [*own, *outer.values()], results, body.instructions
    )


def _recorded(control: Instruction) -> list[Instruction]:
    """Its results. It runs for its effects even if there are none."""
    current_scope().record([control])
    return members(control)


def _predicate(user: str, value: Tensor) -> Traced:
    predicate: Traced = as_traced(value)
    if predicate.size != 1:
        raise trace_error(
            f"{user}: the condition must be one value, got {instruction_of(predicate).shape}; "
            "reduce it with np.any or np.all, or choose element by element with np.where"
        )
    return Traced(converted(instruction_of(predicate.reshape(())), PRED))


def _length(sliced: Sequence[ArrayType], structure: TreeDef, length: int | None) -> int:
    known = None if length is None else ("length", operator.index(length))
    for number, (shape, _) in enumerate(sliced):
        name = leaf_name("xs", structure, number)
        if not shape.dims:
            raise trace_error(f"scan: {name} is {shape}, and has no first axis to loop over")
        known = known or (f"the length of {name}", shape.dims[0])
        if shape.dims[0] != known[1]:
            raise trace_error(
                f"scan: {name} has {shape.dims[0]} rows, but {known[0]} is {known[1]}"
            )
    if known is None or not 0 <= known[1] <= S32.highest:
        raise trace_error(f"scan: give xs, or a length from 0 to {S32.highest}; got {length}")
    return known[1]
