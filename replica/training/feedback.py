"""Finds whether a source of batches may wait for the callback, and so cannot be read ahead."""

from __future__ import annotations

import gc
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from replica.frontend.caching.dependencies import objects_reached_from

_WAITABLE_PACKAGES = "threading", "queue", "_queue", "multiprocessing"
_WAITABLE_NAMES = "Queue", "SimpleQueue", "Event", "Condition", "Semaphore", "Barrier"


def may_wait_for(source: object, callback: Callable[..., Any]) -> bool:
    """Whether the two share a queue, an event or the like."""
    signalled = _waitables(callback)
    return bool(signalled) and not signalled.isdisjoint(_waitables(source))


def _waitables(root: object) -> set[int]:
    """Their ids. The search itself does not look into iterators, so it is repeated from each."""
    reached: dict[int, object] = {}
    roots = [root]
    while roots:
        new = {id(x): x for x in objects_reached_from(roots) if id(x) not in reached}
        reached |= new
        roots = [part for x in new.values() if isinstance(x, Iterator) for part in _parts(x)]
    return {key for key, x in reached.items() if _is_waitable(x)}


def _parts(iterator: Iterator[Any]) -> list[object]:
    if not inspect.isgenerator(iterator):
        return gc.get_referents(iterator)
    if (frame := iterator.gi_frame) is None:
        return []
    code, variables = frame.f_code, dict(frame.f_locals)
    cells = tuple(types.CellType(variables.get(name)) for name in code.co_freevars)
    return [types.FunctionType(code, frame.f_globals, closure=cells), *variables.values()]


def _is_waitable(value: object) -> bool:
    return any(
        kind.__name__ in _WAITABLE_NAMES and kind.__module__.startswith(_WAITABLE_PACKAGES)
        for kind in type(value).__mro__
    )
