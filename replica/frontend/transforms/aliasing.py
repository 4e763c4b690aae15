"""Marks the results of an inner function that may share memory with the caller's arrays.

In Python a branch can return its operand, and a loop its starting state. In the program every
result is a new value, so a later write must be told which other arrays it may concern.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from replica.call_site import user_source
from replica.frontend.tracer import storage
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.storage import Conditions, Tensor
from replica.frontend.tracer.tracing import Trace
from replica.frontend.tracer.views import mark_alias

NEVER: Conditions = (lambda: False,)


class _Shared(NamedTuple):
    """An array of the caller's whose memory a result may have."""

    array: Tensor
    is_same: bool  # whether the function returned that very array
    argument: int | None = None  # its number among the leaves of the arguments, if it is one


def alias_results(
    construct: str,
    trace: Trace,
    arguments: Sequence[Any],
    results: Sequence[Tensor],
    conditions: Conditions = (),
) -> None:
    """Marks the results of a function that ran once, if the conditions hold, on these leaves."""
    for result, shared in zip(results, _find_shared(trace, arguments, results)):
        for array, is_same, _ in shared:
            mark_alias(result, array, _origin(construct), conditions if is_same else None)


def alias_final_state(
    construct: str,
    step: Trace,
    arguments: Sequence[Any],
    final: Sequence[Tensor],
    never_ran: Conditions | None,
) -> None:
    """Marks a loop's final state. `arguments` are the leaves of the start, and then of any rows.

    `never_ran` says when the loop made no trip. It is None if that cannot be traced again.
    """
    direct, origin = [*_find_shared(step, arguments, final)], _origin(construct)
    for place, (result, start) in enumerate(zip(final, arguments)):
        if result is start:
            continue
        if [(x.is_same, x.argument) for x in direct[place]] == [(True, place)]:
            mark_alias(result, start, origin, ())
            continue
        if storage.is_mutable_array(start) and never_ran != NEVER:
            mark_alias(result, start, origin, never_ran)
        reached = [place]  # what one trip is given, the trip before it returned
        for earlier in reached:
            for array, _, argument in direct[earlier]:
                mark_alias(result, array, origin)
                if argument is not None and argument < len(final) and argument not in reached:
                    reached.append(argument)


def _find_shared(
    trace: Trace, arguments: Sequence[Any], results: Sequence[Tensor]
) -> Iterator[list[_Shared]]:
    """For each result, the arguments, outer arrays and earlier results whose memory it may have.

    It also forgets the layout of a result that was not row-major.
    """
    pairs = enumerate(zip(trace.inputs, arguments))
    known = {id(inner): (inner, _Shared(outer, True, n)) for n, (inner, outer) in pairs}
    for x, result in zip(trace.returned, results):
        if not storage.is_mutable_array(x):
            yield []
            continue
        if not storage.is_row_major(x):
            storage.forget_layout(result)
        shared = []
        owners = (
            [*storage.possible_owners(x), *storage.unwatched_arrays(x)]
            if isinstance(x, Traced)
            else [x]
        )
        for owner in owners:
            if id(owner) in known:
                inner, found = known[id(owner)]
                shared.append(found._replace(is_same=inner is x))
            elif not isinstance(owner, Traced) or storage.is_defined(owner):
                shared.append(_Shared(owner, owner is x))
            else:
                known[id(owner)] = x, _Shared(result, True)
        yield [each for each in shared if storage.is_mutable_array(each.array)]


def _origin(construct: str) -> str:
    return f"a result of the {construct} at {user_source()} may be an array that it was given"
