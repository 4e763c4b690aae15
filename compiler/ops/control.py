"""Calls and control flow: the ops that run other computations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from compiler.hlo.attributes import TO_APPLY, Attribute, AttrType
from compiler.hlo.instruction import Computation, Cost, Evaluation, Instruction, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED, S32, S64, Array
from compiler.hlo.values import HostValue
from compiler.ops import structure
from compiler.ops.checks import check_signature, listed
from compiler.ops.dynamic_slice import dynamic_slice, dynamic_update_slice
from compiler.ops.elementwise import clamp, compared, select
from compiler.ops.structure import computation_of, constant, full, member, members, reshaped, tuple_
from compiler.ops.traits import Pointwise

_MAX_SELECTED_INSTRUCTIONS = 100


class Call(Op):
    """Calls a computation on the operands."""

    name = "call"
    attributes = TO_APPLY
    takes_tuples = True

    def infer(self, *operands: Shape, **attributes: Any) -> Shape:
        callee: Computation = attributes[self.computation_attributes[0]]
        check_signature(self, "computation", callee, operands)
        return callee.root.shape

    def evaluate(self, run: Evaluation, instruction: Instruction, *values: HostValue) -> HostValue:
        return run.call(next(instruction.called), *values)

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        return cost_of(next(instruction.called))


class Fusion(Call):
    """A call that XLA would compile as one kernel. It is inlined and fused afresh."""

    name = "fusion"
    attributes = {"kind": Attribute(AttrType.WORD), "calls": Attribute(AttrType.COMPUTATION)}


class Map(Op):
    """Applies a function of scalars to the operands, element by element."""

    name = "map"
    attributes = {"dimensions": Attribute(AttrType.INTS, ()), **TO_APPLY}

    def infer(self, *operands: Shape, dimensions: tuple[int, ...], to_apply: Computation) -> Shape:
        if len({x.dims for x in operands}) != 1:
            raise self.error(f"needs operands of equal dimensions, got {listed(operands)}")
        if dimensions not in ((), tuple(range(operands[0].rank))):
            raise self.error(f"must cover all dimensions of {operands[0]}, got {dimensions}")
        result = to_apply.root.shape
        if not result.is_array or result.rank:
            raise self.error(f"the function {to_apply.name} must return a scalar, got {result}")
        check_signature(self, "function", to_apply, [x.with_dims(()) for x in operands])
        return result.with_dims(operands[0].dims)

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Array) -> HostValue:
        return run.apply(instruction["to_apply"], *operands)[0]

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        return cost_of(instruction["to_apply"]) * instruction.shape.size

    def expand(self, instruction: Instruction) -> Instruction | None:
        whole = vectorize(instruction["to_apply"], instruction.operands, instruction.shape.dims)
        return whole or _map_as_loop(instruction)


def _map_as_loop(mapping: Instruction) -> Instruction:
    """Expands a map to a loop, for a function that has effects, loops or arrays in it."""
    size = mapping.shape.size
    flat = [reshaped(x, [size]) for x in mapping.operands]
    start = tuple_(structure.scalar(S64, 0), full(mapping.shape.with_dims([size]), 0), *flat)

    def advance(state: Instruction) -> Instruction:
        n, results, *arrays = members(state)
        arguments = (reshaped(dynamic_slice(x, n, dynamic_slice_sizes=(1,)), ()) for x in arrays)
        value = reshaped(call(*arguments, to_apply=mapping["to_apply"]), [1])
        return tuple_(n + 1, dynamic_update_slice(results, value, n), *arrays)

    if not size:
        return full(mapping.shape, 0)
    condition = computation_of("more", lambda s: compared(member(s, 0), size, "LT"), start.shape)
    final = while_(start, condition=condition, body=computation_of("map", advance, start.shape))
    return reshaped(member(final, 1), mapping.shape.dims)


class While(Op):
    """Runs `while condition(state): state = body(state)`, and gives the final state."""

    name = "while"
    attributes = {
        "condition": Attribute(AttrType.COMPUTATION),
        "body": Attribute(AttrType.COMPUTATION),
    }
    arity = 1
    takes_tuples = True

    def infer(self, state: Shape, *, condition: Computation, body: Computation) -> Shape:
        check_signature(self, "condition", condition, [state], Shape(PRED))
        check_signature(self, "body", body, [state], state)
        return state

    def evaluate(self, run: Evaluation, instruction: Instruction, state: HostValue) -> HostValue:
        while run.call(instruction["condition"], state):
            state = run.call(instruction["body"], state)
        return state

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        return cost_of(instruction["condition"]) + cost_of(instruction["body"])


class Conditional(Op):
    """Runs one branch on its own operand, chosen by a pred or by an index.

    True picks the first branch. An index out of range picks the last.
    """

    name = "conditional"
    attributes = {
        "true_computation": Attribute(AttrType.COMPUTATION, None),
        "false_computation": Attribute(AttrType.COMPUTATION, None),
        "branch_computations": Attribute(AttrType.COMPUTATIONS, ()),
    }
    takes_tuples = True

    def infer(
        self,
        *operands: Shape,
        true_computation: Computation | None,
        false_computation: Computation | None,
        branch_computations: tuple[Computation, ...],
    ) -> Shape:
        pair = [c for c in (true_computation, false_computation) if c is not None]
        if len(pair) != (0 if branch_computations else 2):
            raise self.error("needs either a true and a false computation, or a list of branches")
        choices = branch_computations or pair
        if len(operands) != 1 + len(choices):
            raise self.error(
                f"needs a selector and an operand for each of its {len(choices)} branches, "
                f"got {listed(operands)}"
            )
        if operands[0] != Shape(S32) and (operands[0] != Shape(PRED) or len(choices) != 2):
            raise self.error(
                f"the selector must be s32[], or pred[] for two branches, got {operands[0]}"
            )
        for branch, operand in zip(choices, operands[1:]):
            check_signature(self, "branch", branch, [operand], choices[0].root.shape)
        return choices[0].root.shape

    def evaluate(
        self, run: Evaluation, instruction: Instruction, selector: Array, *operands: HostValue
    ) -> HostValue:
        index = _branch_number(selector.item(), len(operands))
        return run.call(branches(instruction)[index], operands[index])

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        costs = [cost_of(branch) for branch in instruction.called]
        return Cost(max(c.flop_count for c in costs), max(c.transcendental_count for c in costs))

    def simplify(self, instruction: Instruction) -> Instruction | None:
        """Inlines a branch known at compile time, or turns small scalar branches into selects."""
        (selector, *operands), choices = instruction.operands, branches(instruction)
        if (known := structure.uniform_value(selector)) is not None:
            number = _branch_number(known, len(choices))
            return call(operands[number], to_apply=choices[number])
        body = [x for choice in choices for x in choice.instructions]
        if len(body) > _MAX_SELECTED_INSTRUCTIONS or not all(map(_is_scalar_arithmetic, body)):
            return None
        *others, result = (call(x, to_apply=choice) for x, choice in zip(operands, choices))
        for number, other in enumerate(others):
            is_taken = selector if selector.shape.type is PRED else compared(selector, number, "EQ")
            result = _select_value(is_taken, other, result)
        return result


def _branch_number(selector: bool | int, count: int) -> int:
    number = int(not selector) if isinstance(selector, bool) else selector
    return number if 0 <= number < count else count - 1


def _is_scalar_arithmetic(x: Instruction) -> bool:
    is_plain = x.op in (structure.parameter, constant, tuple_, structure.get_tuple_element)
    return not x.shape.rank and (is_plain or isinstance(x.op, Pointwise))


def _select_value(choice: Instruction, a: Instruction, b: Instruction) -> Instruction:
    if a.shape.is_tuple:
        return tuple_(*(_select_value(choice, x, y) for x, y in zip(members(a), members(b))))
    return a if a.shape.is_token else select(choice, a, b)


call = Call()
fusion = Fusion()
map_ = Map()
while_ = While()
conditional = Conditional()


def branches(instruction: Instruction) -> list[Computation]:
    """A conditional's computations, in the order of their operands."""
    return list(instruction.called)


def vectorize(
    function: Computation, arguments: Sequence[Instruction], dims: Sequence[int]
) -> Instruction | None:
    """Applies a function of scalars to arrays of `dims`. Returns None unless it is pointwise."""
    if function.has_effect:
        return None
    arrays = dict(zip(function.parameters, arguments))
    for old in function.instructions:
        if old not in arrays:
            new = _vectorize_instruction(old, [arrays[x] for x in old.operands], dims)
            if new is None:
                return None
            arrays[old] = new
    return arrays[function.root]


def _vectorize_instruction(
    old: Instruction, operands: list[Instruction], dims: Sequence[int]
) -> Instruction | None:
    if old.shape.rank:
        return None
    if old.op is constant:
        return structure.broadcast_to(old, dims)
    if old.op in (structure.broadcast, structure.reshape, structure.transpose):
        return operands[0]
    if old.op is structure.get_tuple_element:
        return member(operands[0], old["index"])
    if isinstance(old.op, Call | Map):
        return vectorize(next(old.called), operands, dims)
    is_pointwise = isinstance(old.op, Pointwise) or old.op in (clamp, tuple_)
    return old.clone(operands) if is_pointwise else None
