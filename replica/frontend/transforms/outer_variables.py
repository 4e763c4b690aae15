"""Refuses a loop's step or a branch that changes the Python variables of the code around it.

It is traced exactly once, so the change would happen once, however often the program runs it.
"""

from __future__ import annotations

import contextlib
import numbers
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from compiler.errors import ReplicaError
from replica.frontend.caching.bytecode import rebound_variables
from replica.frontend.caching.objects import cell_contents, own_attributes
from replica.frontend.tracer import tracing
from replica.frontend.tracer.scope import trace_error


@contextlib.contextmanager
def refusing_changes(construct: str, *functions: Any) -> Iterator[None]:
    """Watches the functions while they are traced."""

    def changing(function: Callable[..., Any], name: str) -> ReplicaError:
        return trace_error(
            f"{construct}: {function.__name__} assigns to the outer variable {name}, which would "
            "happen once, however often the program runs it; return the value instead"
        )

    watched, local_names = [], _variables_of_traced_calls()
    for function in (function for function in functions if hasattr(function, "__code__")):
        if names := rebound_variables(function.__code__):
            raise changing(function, names[0])
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if name in local_names:
                watched.append((function, name, value := cell_contents(cell), _numbers_in(value)))
    yield
    for function, name, value, before in watched:
        if any(before.get(key, number) != number for key, number in _numbers_in(value).items()):
            raise changing(function, name)


def _variables_of_traced_calls() -> set[str]:
    """The local variables that the functions now being traced share with their inner functions.

    What they were passed is older than the trace, so changing it is an ordinary side effect.
    """
    names: set[str] = set()
    traced: set[str] = set()
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        names |= set(code.co_cellvars) - set(code.co_varnames)
        if frame.f_globals is vars(tracing):
            traced = names.copy()
    return traced


def _numbers_in(value: Any) -> Mapping[Any, object]:
    """The numbers that an array, list, dict or object holds directly, in a form to compare."""
    if isinstance(value, np.ndarray):
        return {(): hash(value.tobytes())}
    members = dict(enumerate(value)) if isinstance(value, list) else value
    items = (members if isinstance(members, dict) else own_attributes(value)).items()
    return {key: repr(x) for key, x in items if isinstance(x, numbers.Number | np.bool_)}
