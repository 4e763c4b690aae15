"""Refuses a function whose one trace cannot stand for all of its calls.

Its Python code runs once, so random draws and side effects would happen once too.
"""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Protocol, TypeVar

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Source
from replica.call_site import user_source
from replica.frontend.caching.dependencies import Dependencies, find_dependencies
from replica.frontend.caching.guards import Guard
from replica.frontend.tracer.scope import trace_error

# A generator that the function makes for itself may or may not have a seed, so it is traced this
# many times more to see. Where the source shows no seed, even one tossed coin must not go unseen.
_TRIALS, _TRIALS_IF_UNSEEDED = 1, 24


class Fingerprinted(Protocol):
    def fingerprint(self) -> Hashable: ...


TraceT = TypeVar("TraceT", bound=Fingerprinted)


def trace_without_randomness(dependencies: Dependencies, trace: Callable[[], TraceT]) -> TraceT:
    """Returns `trace()`, and refuses it if it draws random numbers in Python."""
    states = [pickle.dumps(generator) for generator, _ in dependencies.generators]
    shared = _shared_states()
    first = trace()
    for (generator, source), state in zip(dependencies.generators, states):
        if pickle.dumps(generator) != state:
            raise _randomness_error(source)
    # A library may have drawn from the shared generators, but so may another thread.
    suspects = dependencies.seedings or (
        [(False, user_source())] if _shared_states() != shared else []
    )
    if suspects:
        is_unseeded, source = max(suspects, key=lambda suspect: suspect[0])
        expected = first.fingerprint()
        for _ in range(_TRIALS_IF_UNSEEDED if is_unseeded else _TRIALS):
            if trace().fingerprint() != expected:
                raise _randomness_error(source)
    return first


@contextlib.contextmanager
def forbid_side_effects(construct: str, function: object) -> Iterator[Guard]:
    """Refuses a loop body or branch that changes any Python object or variable outside itself."""
    guard = Guard(find_dependencies(function, with_writes=True))
    yield guard
    if source := guard.find_change():
        changed = f"{source.op_name!r} ({source})" if source.op_name else "an object that it holds"
        raise trace_error(
            f"{construct}: the function changes {changed}, which would happen once, however often "
            "the program runs it; return the value or keep it in the state, or change it beforehand"
        )


def trace_for_every_trip(
    function: object, trace: Callable[[], TraceT], loop: str | None = None
) -> TraceT:
    """Returns `trace()` for a step that runs many times, and refuses one that would differ.

    The step of a `loop` within a traced function must also have no side effects.
    """
    with contextlib.ExitStack() as stack:
        if loop:
            guard = stack.enter_context(forbid_side_effects(loop, function))
        else:
            guard = Guard(find_dependencies(function))
        first = trace_without_randomness(guard.dependencies, trace)
    if not guard.holds() and trace().fingerprint() != first.fingerprint():
        raise trace_error(
            "the step gives another program each time that it is called, as it reads a clock, an "
            "iterator or a variable that it changes, but it is traced once for all trips; keep "
            "that value in the loop's state, or pass it in with the rows"
        )
    return first


def _shared_states() -> Hashable:
    """The states of the generators behind `random.random` and `np.random.rand`."""
    numpys = np.random.get_state(legacy=False) if "numpy.random" in sys.modules else None
    return random.getstate(), pickle.dumps(numpys)


def _randomness_error(source: Source) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{source}: random numbers drawn in Python would be the same on every call, step and "
        "replica; draw them from a key with replica.random, or pass them as an argument"
    )
