"""Refuses a function that draws random numbers in Python, as its program would repeat them."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TypeVar

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Source
from replica.frontend.caching.reads import Reads

# A generator that the function makes for itself may or may not have a seed, so it is traced this
# many times more to see. Where the source shows no seed, even one tossed coin must not go unseen.
_TRIALS, _TRIALS_IF_UNSEEDED = 1, 24

Traced = TypeVar("Traced")


def without_drawing(
    reads: Reads, trace: Callable[[], Traced], fingerprint: Callable[[Traced], str]
) -> Traced:
    """`trace()`, unless it advances a generator, or gives another program each time."""
    states = [pickle.dumps(generator) for generator, _ in reads.generators]
    first = trace()
    for (generator, source), state in zip(reads.generators, states):
        if pickle.dumps(generator) != state:
            raise _refusal(source)
    if reads.seedings:
        is_unseeded, source = max(reads.seedings, key=lambda seeding: seeding[0])
        expected = fingerprint(first)
        for _ in range(_TRIALS_IF_UNSEEDED if is_unseeded else _TRIALS):
            if fingerprint(trace()) != expected:
                raise _refusal(source)
    return first


def _refusal(source: Source) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{source}: random numbers drawn in Python would be the same on every call, step and "
        "replica; draw them from a key with replica.random, or pass them as an argument"
    )
