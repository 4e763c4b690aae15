"""The table from NumPy's functions to their traced implementations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from compiler.errors import ReplicaError, UnimplementedError
from replica.frontend.tracer.scope import trace_error

Function = TypeVar("Function", bound=Callable[..., Any])
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Implementation(NamedTuple):
    """A function on traced arrays, and how the results of NumPy's lie in memory."""

    function: Callable[..., Any]
    gives_views: bool  # whether NumPy's result may share memory with its argument
    order: str = ""  # its default `order=`, if it has one; "?" if its result may lie in any order
    gives_scalars: bool = True  # at rank 0, rather than arrays that can be changed in place


# Keyed by the name that users write: "np.sum", "np.linalg.solve", "np.add". The modules of
# `replica.frontend.numpy` fill it as they load, and nothing changes it afterwards.
IMPLEMENTATIONS: dict[str, Implementation] = {}

_MASK = "keep every element and mask the unwanted ones with np.where(mask, x, 0)"
_COUNT = "use np.sort, or np.bincount(x, minlength=n) to count"
_SHAPE_DEPENDS_ON_VALUES = {
    **dict.fromkeys(["nonzero", "flatnonzero", "argwhere", "extract", "trim_zeros"], _MASK),
    **dict.fromkeys(["unique", "unique_all", "unique_counts", "unique_inverse"], _COUNT),
    **dict.fromkeys(["unique_values", "union1d", "setxor1d"], _COUNT),
    **dict.fromkeys(["intersect1d", "setdiff1d"], "make a mask with np.isin"),
}
_ALTERNATIVES = {
    "place": "assign to a traced array, as in x[index] = value",
    "apply_over_axes": "write the function on whole arrays, or loop with replica.scan",
    **dict.fromkeys(["save", "savez", "savetxt", "array2string"], "send it with replica.outfeed"),
    "array_equiv": "write np.all(a == b)",
}


def implements(
    *names: str, gives_views: bool = False, order: str = "", gives_scalars: bool = True
) -> Callable[[Function], Function]:
    """Registers the decorated function as the `Implementation` of these NumPy functions."""

    def register(function: Function) -> Function:
        for name in names:
            IMPLEMENTATIONS[name] = Implementation(function, gives_views, order, gives_scalars)
        return function

    return register


def implementation_of(name: str) -> Implementation:
    if name not in IMPLEMENTATIONS:
        raise _unsupported_error(name)
    return IMPLEMENTATIONS[name]


def _unsupported_error(name: str) -> ReplicaError:
    short = name.removeprefix("np.")
    if short in _SHAPE_DEPENDS_ON_VALUES:
        reason = "the shape of its result depends on the values; " + _SHAPE_DEPENDS_ON_VALUES[short]
    else:
        reason = _ALTERNATIVES.get(
            short,
            "write it with the functions listed in docs/numpy.md, "
            "or call it outside the traced function and pass the result in",
        )
    return trace_error(f"{name} cannot be traced: {reason}", UnimplementedError)
