"""Type inference for a loop's state, in which Python numbers take the type that they meet."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replica.frontend.tracer.scope import trace_error
from replica.frontend.tracer.tracing import ArrayType, Trace
from replica.trees import (
    Tree,
    TreeDef,
    format_structure,
    leaf_name,
    tree_unflatten,
)


def split_step_result(loop: str, names: str, result: object) -> tuple[Any, Any]:
    """Checks that a step returned a pair, and gives it. `names` is what errors call the two."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise trace_error(
            f"{loop}: the step must return ({names}), got {reprlib.repr(result)}; "
            "either may be None"
        )
    return result[0], result[1]


def trace_to_fixed_point(
    loop: str,
    name: str,
    structure: TreeDef,
    types: Sequence[ArrayType],
    trace_step: Callable[[Tree], Trace],
) -> tuple[Trace, list[ArrayType]]:
    """Traces a step to (carry, output) until the carry's types are stable, and returns both."""
    while True:
        step = trace_step(tree_unflatten(structure, types))
        if (returned := step.structure.child(0)) != structure:
            raise trace_error(
                f"{loop}: the {name} must keep its structure, "
                f"but {format_structure(structure)} became {format_structure(returned)}"
            )
        joined = []
        for number, (before, after) in enumerate(zip(types, step.types)):
            if (both := join_types(before, after)) is None:
                raise trace_error(
                    f"{loop}: {leaf_name(name, structure, number)} must keep its type, but "
                    f"{before.shape} became {after.shape}; start it so, or convert it with astype"
                )
            joined.append(both)
        if joined == list(types):
            return step, joined
        types = joined


def join_types(a: ArrayType, b: ArrayType) -> ArrayType | None:
    """The type that can hold both without changing a dtype that the user chose, if there is one."""
    if a.shape.dims != b.shape.dims:
        return None
    dtype = np.result_type(
        *(x.shape.dtype.type().item() if x.is_weak else x.shape.dtype for x in (a, b))
    )
    if any(not x.is_weak and x.shape.dtype != dtype for x in (a, b)):
        return None
    return ArrayType(a.shape.with_type(dtype), a.is_weak and b.is_weak)
