"""Gradients of Python functions, in reverse mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.hlo.types import Kind
from compiler.ops import no_ops
from compiler.transforms import autodiff
from compiler.transforms.subgraphs import inline_function
from replica.dispatch.compiled_function import ArgumentKey, replace_arguments
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.mutations import MutationRecorder
from replica.frontend.tracer.registry import Parameters, Result
from replica.frontend.tracer.scope import active_scope, current_scope, trace_error
from replica.frontend.tracer.tracing import Trace, instructions_of, trace_inner, types_of
from replica.frontend.tracer.variables import instruction_of, is_weak
from replica.frontend.transforms.jit import READY_DTYPES, jit
from replica.trees import Tree, TreeT, leaf_name, map_arrays, tree_leaves, tree_map


def grad(
    function: Callable[Parameters, Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[Parameters, Any]:
    """The gradient of a function that returns a real scalar, shaped like the argument `argnums`.

    With `has_aux`, the function returns `(value, aux)` and this one `(gradient, aux)`.
    """
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def gradient(*arguments: Any, **keywords: Any) -> Any:
        value, gradients = both(*arguments, **keywords)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    function: Callable[Parameters, Result],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
) -> Callable[Parameters, tuple[Result, Any]]:
    """Like `grad`, but gives `(value, gradient)`, or `((value, aux), gradient)`.

    Each replica differentiates its own value. Sum the gradients with `psum`.
    """
    numbers = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(function)
    def both(*arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        chosen = _chosen(arguments, numbers)
        # Arrays are passed in, so that writes come back and data stays out of the program.
        kind = Traced if active_scope() else np.ndarray
        call: dict[ArgumentKey, Tree] = dict([*enumerate(arguments), *keywords.items()])
        others = {k: x for k, x in call.items() if k not in chosen and _holds_only(kind, x)}
        keys = [*chosen, *others]
        rest = replace_arguments(arguments, keywords, dict.fromkeys(keys))

        @functools.wraps(function)
        def of_passed(*passed: Tree) -> Any:
            positional, named = replace_arguments(*rest, dict(zip(keys, passed)))
            return function(*positional, **named)

        def differentiate(*passed: Tree) -> Any:
            return _differentiated(of_passed, has_aux, len(numbers), passed)

        run = differentiate if active_scope() else jit(differentiate)
        value, gradients = run(*chosen.values(), *others.values())
        return value, gradients[0] if isinstance(argnums, int) else gradients

    return both


def stop_gradient(tree: TreeT) -> TreeT:
    """The same values, which `grad` takes for constants."""

    def stopped(x: Any) -> Any:
        if not isinstance(x, Traced):
            return x
        return Traced(no_ops.stop_gradient(instruction_of(x)), is_weak=is_weak(x))

    return map_arrays(stopped, tree)


def _chosen(arguments: Sequence[Tree], numbers: Sequence[int]) -> dict[int, Tree]:
    count = len(arguments)
    chosen = {n % count: arguments[n] for n in numbers if -count <= n < count}
    if len(chosen) != len(numbers):
        raise trace_error(
            f"grad: argnums {numbers} must name different ones of the {count} arguments"
        )
    for number, argument in chosen.items():
        types, structure = types_of(argument, f"arguments[{number}]")
        for leaf, (shape, _) in enumerate(types):
            if shape.type.kind not in Kind.INEXACT:
                raise trace_error(
                    f"grad: {leaf_name(f'arguments[{number}]', structure, leaf)} is {shape}, and "
                    "only floats have gradients; convert it, or pass it in another argument"
                )
    return chosen


def _holds_only(kind: type[Any], tree: Tree) -> bool:
    leaves = tree_leaves(tree)
    return bool(leaves) and all(isinstance(x, kind) and x.dtype in READY_DTYPES for x in leaves)


def _differentiated(
    function: Callable[..., Any], has_aux: bool, count: int, arguments: tuple[Tree, ...]
) -> Any:
    """The function's result, and its gradients in the first `count` arguments."""
    forward = trace_inner(function, *arguments, record=MutationRecorder)
    _check_result(forward, has_aux)
    operands, varied = [*instructions_of(arguments), *forward.captured], arguments[:count]
    leaves = len(tree_leaves(varied))
    wanted = [number < leaves for number in range(len(operands))]
    both = inline_function(autodiff.with_gradient(forward.computation, wanted), operands)
    current_scope().record(both.instructions)
    results, slopes = both.results[: len(forward.types)], iter(both.results[len(forward.types) :])
    gradients = tree_map(lambda x: Traced(next(slopes), is_weak=is_weak(x)), varied)
    return forward.result_from(results, arguments), gradients


def _check_result(forward: Trace, has_aux: bool) -> None:
    shapes = [type.shape for type in forward.types]
    result: Any = forward.structure.unflatten(shapes[: forward.structure.num_leaves])
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise trace_error(f"grad: with has_aux the function must return (value, aux), got {result}")
    value = result[0] if has_aux else result
    if getattr(value, "dims", None) != () or not value.type.is_float:
        raise trace_error(
            f"grad: {forward.computation.name} must return one real floating-point number, got "
            f"{value}; reduce it with np.sum, or pass has_aux=True to return more beside it"
        )
