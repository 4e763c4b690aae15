"""Gradients of Python functions, in reverse mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.autodiff import reverse
from compiler.autodiff.splicing import inlined
from compiler.hlo.types import Kind
from replica.frontend.array import Traced
from replica.frontend.jit import jit
from replica.frontend.registry import Parameters, Result
from replica.frontend.scope import active_scope, current_scope, refusal
from replica.frontend.tracing import Trace, instructions_of, trace_within, types_of
from replica.frontend.trees import Tree, leaf_name, tree_flatten, tree_map
from replica.frontend.variables import instruction_of, is_weak


def grad(
    function: Callable[Parameters, Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[Parameters, Tree]:
    """The gradient of a function that returns a real scalar, shaped like the argument `argnums`.

    With `has_aux`, the function returns `(value, aux)` and this one `(gradient, aux)`.
    """
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def gradient(*arguments: Any, **keywords: Any) -> Tree:
        value, gradients = both(*arguments, **keywords)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    function: Callable[Parameters, Result],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
) -> Callable[Parameters, tuple[Result, Tree]]:
    """Like `grad`, but gives `(value, gradient)`, or `((value, aux), gradient)`.

    Each replica differentiates its own value. Sum the gradients with `psum`.
    """
    numbers = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(function)
    def both(*arguments: Any, **keywords: Any) -> tuple[Any, Tree]:
        chosen = _chosen(arguments, numbers)
        leaves, structure = tree_flatten((arguments, keywords))

        def differentiate(varied: Sequence[Tree], arrays: dict[int, Any]) -> Tree:
            given, named = structure.unflatten(arrays.get(n, x) for n, x in enumerate(leaves))

            @functools.wraps(function)
            def of_chosen(*varied: Tree) -> Any:
                new = dict(zip(chosen, varied))
                return function(*(new.get(n, x) for n, x in enumerate(given)), **named)

            return _differentiated(of_chosen, has_aux, *varied)

        if active_scope():
            value, gradients = differentiate([*chosen.values()], {})
        else:  # data stays out of the program, so that the next call finds it in the cache
            arrays = {n: x for n, x in enumerate(leaves) if isinstance(x, np.ndarray)}
            value, gradients = jit(differentiate)([*chosen.values()], arrays)
        return value, gradients[0] if isinstance(argnums, int) else gradients

    return both


def stop_gradient(tree: Tree) -> Tree:
    """The same values, which `grad` takes for constants."""

    def stopped(x: Any) -> Any:
        if not isinstance(x, Traced):
            return x
        return Traced(reverse.stop_gradient(instruction_of(x)), is_weak=is_weak(x))

    return tree_map(stopped, tree)


def _chosen(arguments: Sequence[Tree], numbers: Sequence[int]) -> dict[int, Tree]:
    count = len(arguments)
    chosen = {n % count: arguments[n] for n in numbers if -count <= n < count}
    if len(chosen) != len(numbers):
        raise refusal(f"grad: argnums {numbers} must name different ones of the {count} arguments")
    for number, argument in chosen.items():
        types, structure = types_of(argument, f"arguments[{number}]")
        for leaf, (shape, _) in enumerate(types):
            if shape.type.kind not in Kind.INEXACT:
                raise refusal(
                    f"grad: {leaf_name(f'arguments[{number}]', structure, leaf)} is {shape}, and "
                    "only floats have gradients; convert it, or pass it in another argument"
                )
    return chosen


def _differentiated(function: Callable[..., Any], has_aux: bool, *arguments: Tree) -> Tree:
    forward = trace_within(function, *arguments)
    _check_result(forward, has_aux)
    varied = instructions_of(arguments)
    wanted = [True] * len(varied) + [False] * len(forward.captured)
    both = inlined(reverse.with_gradient(forward.computation, wanted), [*varied, *forward.captured])
    current_scope().record(both.instructions)
    count = len(forward.types)
    gradients = iter(both.results[count:])
    return forward.result_from(both.results[:count]), tree_map(
        lambda x: Traced(next(gradients), is_weak=is_weak(x)), arguments
    )


def _check_result(forward: Trace, has_aux: bool) -> None:
    result: Tree = forward.structure.unflatten(type.shape for type in forward.types)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise refusal(f"grad: with has_aux the function must return (value, aux), got {result}")
    value = result[0] if has_aux else result
    if getattr(value, "dims", None) != () or not value.type.is_float:
        raise refusal(
            f"grad: {forward.computation.name} must return one real floating-point number, got "
            f"{value}; reduce it with np.sum, or pass has_aux=True to return more beside it"
        )
