"""Runs a Python function on traced arrays, and gives the computation that it performed."""

from __future__ import annotations

import functools
import re
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from compiler.errors import InvalidArgumentError, ReplicaError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.values import as_host_value, shape_of
from compiler.ops.structure import flatten_tuple, members, unflatten_tuple
from compiler.runtime.cache import cache_key
from compiler.transforms.subgraphs import inline_function
from replica.frontend.caching.dependencies import Dependencies, find_dependencies
from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.mutations import MutationRecorder, Mutations, nodes_of, store_traced
from replica.frontend.tracer.operands import as_traced, refuse_masked
from replica.frontend.tracer.repeatability import traced_for_every_trip, traced_without_drawing
from replica.frontend.tracer.scope import TraceScope, current_scope, enter_scope, trace_error
from replica.frontend.tracer.variables import instruction_of, is_weak
from replica.trees import (
    Tree,
    TreeDef,
    leaf_name,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)

Record = Callable[
    [Tree, Tree], MutationRecorder
]  # of the caller's arguments and the function's own


class ArrayType(NamedTuple):
    """All that tracing knows of an array."""

    shape: Shape
    is_weak: bool = False


@dataclass(frozen=True)
class Outputs:
    """What the leaves that a computation returns stand for: a result, then changed arguments."""

    structure: TreeDef  # of the result
    mutations: Mutations

    def delivered(
        self, leaves: Sequence[Any], nodes: Sequence[Any], store: Callable[[Any, Any], None]
    ) -> Any:
        """The result, once the caller's arguments, which have these nodes, are changed."""
        count = self.structure.num_leaves
        self.mutations.apply(nodes, leaves[count:], store)
        return self.structure.unflatten(leaves[:count])


@dataclass(frozen=True)
class Trace:
    """A traced function.

    The computation has a parameter for each leaf of the arguments and then for each captured
    value. It returns one flat tuple of the result's leaves, and then the values of the mutations.
    """

    computation: Computation
    structure: TreeDef  # of the result
    types: tuple[ArrayType, ...]  # of all that the computation returns
    captured: tuple[Instruction, ...]  # values of the enclosing traced functions
    mutations: Mutations  # none, unless they were asked for
    assigns: bool  # whether it changes any array in place, so that views and copies differ

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.structure, self.mutations)

    def fingerprint(self) -> str:
        return cache_key(self.computation, [*map(id, self.captured)])

    def result_from(self, instructions: Iterable[Instruction], arguments: Tree) -> Any:
        """Ends a call in the current scope, given what computes each of the returned values."""
        leaves = arrays_of(instructions, self.types)
        return self.outputs.delivered(leaves, nodes_of(arguments), store_traced)


def trace(
    function: Callable[..., object], *arguments: Tree, replicas: int = 1, name: str | None = None
) -> Trace:
    """Traces a whole program or its step, which has its own copies of the arguments.

    Each leaf of the arguments is a `Shape` or an example of a value.
    """
    once = functools.partial(_trace, function, arguments, None, replicas, name)
    return traced_for_every_trip(find_dependencies(function), once)


def trace_call(
    function: Callable[..., object], *arguments: Tree, replicas: int, reads: Dependencies
) -> Trace:
    """Traces a whole program, and what it does to the caller's arguments."""

    def once() -> Trace:
        first = _trace(function, arguments, None, replicas, None, MutationRecorder)
        arrays = [id(x) for x in tree_leaves(arguments) if isinstance(x, np.ndarray)]
        if not first.assigns or len(set(arrays)) == len(arrays):
            return first
        merging = functools.partial(MutationRecorder, merges_repeats=True)
        return _trace(function, arguments, None, replicas, None, merging)

    return traced_without_drawing(reads, once)


def trace_inner(
    function: Callable[..., object], *arguments: Tree, record: Record | None = None
) -> Trace:
    """Traces a loop body, a branch or the like, which may use the traced values around it."""
    parent = current_scope()
    return _trace(function, arguments, parent, parent.replicas, None, record)


def _trace(
    function: Callable[..., object],
    arguments: Tree,
    parent: TraceScope | None,
    replicas: int,
    name: str | None,
    record: Record | None = None,
) -> Trace:
    name = re.sub(r"\W", "", name or str(getattr(function, "__name__", "")), flags=re.ASCII)
    name = name or "function"
    types, structure = types_of(arguments, "arguments")
    with enter_scope(parent, replicas) as scope:
        inputs = tree_unflatten(
            structure, arrays_of([scope.parameter(x.shape) for x in types], types)
        )
        recorder = record and record(arguments, inputs)
        result = _called(function, recorder.arguments if recorder else inputs)
        scope.wrapped.refuse_lost_assignments()
        mutations, values = recorder.mutations() if recorder else (Mutations(), [])
        types, structure = types_of(result, f"the result of {name}")
        types += types_of(values, f"what {name} puts into its arguments")[0]
        computation, captured = scope.closed(name, instructions_of((result, values)))
    return Trace(computation, structure, tuple(types), tuple(captured), mutations, scope.assigns)


def _called(function: Callable[..., object], arguments: Sequence[Tree]) -> Any:
    try:
        return function(*arguments)
    except ValueError as error:
        # On `array[i] = traced`, NumPy hides our refusal behind its own words about sequences.
        if isinstance(error.__cause__, ReplicaError):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise


def types_of(tree: Tree, name: str) -> tuple[list[ArrayType], TreeDef]:
    """The type of each leaf. `name` is what errors call the tree."""
    leaves, structure = tree_flatten(tree, is_leaf=lambda x: isinstance(x, ArrayType))
    types = []
    for number, leaf in enumerate(leaves):
        refuse_masked(leaf)
        try:
            types.append(_type_of(leaf))
        except InvalidArgumentError:
            raise trace_error(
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
    return [instruction_of(as_traced(leaf)) for leaf in tree_leaves(tree)]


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
        raise trace_error(
            f"{computation.name} takes {Shape.tuple_of(*expected)}, got {Shape.tuple_of(*given)}"
        )
    body = inline_function(computation, members(unflatten_tuple(shapes, leaves)))
    scope.record(body.instructions)
    return unpack_arrays(body.root)


def unpack_arrays(x: Instruction) -> list[Tensor]:
    """The arrays in a value, depth first."""
    return [Traced(leaf) for leaf in flatten_tuple(x)]


def host_arrays(leaves: Iterable[Any]) -> list[np.ndarray[Any, Any]]:
    """Leaves whose types `types_of` has accepted, as the arrays that a program takes."""
    return [as_host_value(leaf) for leaf in leaves]
