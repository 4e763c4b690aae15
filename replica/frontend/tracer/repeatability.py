"""Refuses a function whose one trace cannot stand for all of its calls."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Source
from replica.call_site import user_source
from replica.frontend.caching.dependencies import Dependencies
from replica.frontend.caching.guards import Guard
from replica.frontend.tracer.scope import trace_error

# A generator that the function makes for itself may or may not have a seed, so it is traced this
# many times more to see. Where the source shows no seed, even one tossed coin must not go unseen.
_TRIALS, _TRIALS_IF_UNSEEDED = 1, 24


class Fingerprinted(Protocol):
    def fingerprint(self) -> Hashable: ...


Result = TypeVar("Result", bound=Fingerprinted)


def traced_without_drawing(reads: Dependencies, trace: Callable[[], Result]) -> Result:
    """`trace()`, unless it draws random numbers in Python, which the program would repeat."""
    states = [pickle.dumps(generator) for generator, _ in reads.generators]
    shared = _shared_states()
    first = trace()
    for (generator, source), state in zip(reads.generators, states):
        if pickle.dumps(generator) != state:
            raise _drawing(source)
    # A library may have drawn from the shared generators, but so may another thread.
    suspects = reads.seedings or ([(False, user_source())] if _shared_states() != shared else [])
    if suspects:
        is_unseeded, source = max(suspects, key=lambda suspect: suspect[0])
        expected = first.fingerprint()
        for _ in range(_TRIALS_IF_UNSEEDED if is_unseeded else _TRIALS):
            if trace().fingerprint() != expected:
                raise _drawing(source)
    return first


def traced_for_every_trip(reads: Dependencies, trace: Callable[[], Result]) -> Result:
    """The same for a loop's step, which also must not advance Python state that it depends on."""
    guard = Guard(reads)
    first = traced_without_drawing(reads, trace)
    if not guard.holds() and trace().fingerprint() != first.fingerprint():
        raise trace_error(
            "the step gives another program each time that it is called, as it reads a clock, an "
            "iterator or a variable that it changes, but it is traced once for all trips; keep "
            "that value in the loop's state, or pass it in with the rows"
        )
    return first


def _shared_states() -> Hashable:
    """Those of the generators behind `random.random` and `np.random.rand`."""
    numpys = np.random.get_state(legacy=False) if "numpy.random" in sys.modules else None
    return random.getstate(), pickle.dumps(numpys)


def _drawing(source: Source) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{source}: random numbers drawn in Python would be the same on every call, step and "
        "replica; draw them from a key with replica.random, or pass them as an argument"
    )
