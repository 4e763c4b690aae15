"""Runs a Python function on traced arrays, and gives the computation that it performed."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optree

from compiler.autodiff.splicing import inlined
from compiler.errors import InvalidArgumentError, ReplicaError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.values import as_host_value, shape_of, unflatten
from compiler.ops.structure import members, tuple_
from replica.frontend.array import Tensor, Traced
from replica.frontend.operands import refuse_masked, traced
from replica.frontend.scope import Scope, current_scope, entered, refusal
from replica.frontend.trees import Tree, leaf_name
from replica.frontend.variables import instruction_of, is_weak


class ArrayType(NamedTuple):
    """All that tracing knows of an array."""

    shape: Shape
    is_weak: bool = False


@dataclass(frozen=True)
class Trace:
    """A traced function.

    The computation has a parameter for each leaf of the arguments and then for each captured
    value, and returns one flat tuple of the result's leaves.
    """

    computation: Computation
    structure: optree.PyTreeSpec  # of the result
    types: tuple[ArrayType, ...]  # of the result's leaves
    captured: tuple[Instruction, ...]  # values of the enclosing traced functions

    def result_from(self, instructions: Iterable[Instruction]) -> Tree:
        """The function's result, given what computes each leaf in the current scope."""
        return self.structure.unflatten(arrays_of(instructions, self.types))


def trace(
    function: Callable[..., Tree], *arguments: Tree, replicas: int = 1, name: str | None = None
) -> Trace:
    """Traces a whole program. Each leaf of the arguments is a `Shape` or an example of a value."""
    return _trace(function, arguments, None, replicas, name)


def trace_within(function: Callable[..., Tree], *arguments: Tree) -> Trace:
    """Traces a loop body, a branch or the like, which may use the traced values around it."""
    parent = current_scope()
    return _trace(function, arguments, parent, parent.replicas, None)


def _trace(
    function: Callable[..., Tree],
    arguments: Tree,
    parent: Scope | None,
    replicas: int,
    name: str | None,
) -> Trace:
    name = re.sub(r"\W", "", name or str(getattr(function, "__name__", "")), flags=re.ASCII)
    name = name or "function"
    types, structure = types_of(arguments, "arguments")
    with entered(parent, replicas) as scope:
        inputs = arrays_of([scope.parameter(type.shape) for type in types], types)
        result = _called(function, structure.unflatten(inputs))
        types, structure = types_of(result, f"the result of {name}")
        computation, captured = scope.closed(name, instructions_of(result))
    return Trace(computation, structure, tuple(types), tuple(captured))


def _called(function: Callable[..., Tree], arguments: Tree) -> Tree:
    try:
        return function(*arguments)
    except ValueError as error:
        # On `array[i] = traced`, NumPy hides our refusal behind its own words about sequences.
        if isinstance(error.__cause__, ReplicaError):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise


def types_of(tree: Tree, name: str) -> tuple[list[ArrayType], optree.PyTreeSpec]:
    """The type of each leaf. `name` is what errors call the tree."""
    leaves, structure = optree.tree_flatten(tree, is_leaf=lambda x: isinstance(x, ArrayType))
    types = []
    for number, leaf in enumerate(leaves):
        refuse_masked(leaf)
        try:
            types.append(_type_of(leaf))
        except InvalidArgumentError:
            raise refusal(
                f"{leaf_name(name, structure, number)} must be an array of numbers, or a tuple, "
                f"list or dict of them, got {reprlib.repr(leaf)}; to pass a setting, close over "
                "it, or name it in jit's static_argnums"
            ) from None
    return types, structure


def _type_of(leaf: Any) -> ArrayType:
    if isinstance(leaf, ArrayType):
        return leaf
    if isinstance(leaf, Shape):
        return ArrayType(leaf.without_layout())
    shape = (
        instruction_of(leaf).shape if isinstance(leaf, Traced) else shape_of(as_host_value(leaf))
    )
    return ArrayType(shape, is_weak(leaf))


def instructions_of(tree: Tree) -> list[Instruction]:
    return [instruction_of(traced(leaf)) for leaf in optree.tree_leaves(tree)]


def arrays_of(instructions: Iterable[Instruction], types: Iterable[ArrayType]) -> list[Tensor]:
    return [Traced(x, is_weak=type.is_weak) for x, type in zip(instructions, types, strict=True)]


def call_computation(computation: Computation, *arguments: Tensor) -> list[Tensor]:
    """Makes a ready computation part of the function being traced.

    `arguments` are the leaves of its parameters, and the result is the leaves of its root.
    """
    scope = current_scope("call_computation")
    shapes = Shape.tuple_of(*computation.program_shape.parameters)
    leaves = instructions_of(arguments)
    expected, given = list(shapes.leaves()), [x.shape for x in leaves]
    if given != expected:
        raise refusal(
            f"{computation.name} takes {Shape.tuple_of(*expected)}, got {Shape.tuple_of(*given)}"
        )
    body = inlined(computation, [packed(x) for x in unflatten(shapes, leaves)])
    scope.record(body.instructions)
    return unpacked(body.root)


def packed(value: Any) -> Instruction:
    """Nested Python tuples of instructions, as one instruction."""
    return tuple_(*map(packed, value)) if isinstance(value, tuple) else value


def unpacked(x: Instruction) -> list[Tensor]:
    """The arrays in a value, depth first."""
    if x.shape.is_tuple:
        return [leaf for member in members(x) for leaf in unpacked(member)]
    return [Traced(x)] if x.shape.is_array else []


def host_arrays(leaves: Iterable[Any]) -> list[np.ndarray[Any, Any]]:
    """Leaves whose types `types_of` has accepted, as the arrays that a program takes."""
    return [as_host_value(leaf) for leaf in leaves]
