"""Observes whether certain Python functions are called."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType


@contextlib.contextmanager
def calls_among(functions: Sequence[CodeType]) -> Iterator[set[CodeType]]:
    """Collects the functions that this thread calls. If a profiler has the hook, that is all."""
    if not functions or sys.getprofile():
        yield set(functions)
        return
    watched, called = set(map(id, functions)), set[CodeType]()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if id(frame.f_code) in watched:
            called.add(frame.f_code)

    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(None)
