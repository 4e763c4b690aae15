"""What a run needs to know about the user's callbacks and source, which run beside the replicas."""

from __future__ import annotations

import gc
import inspect
import reprlib
import time
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from replica.call_site import user_source
from replica.frontend.caching.dependencies import find_dependencies, objects_reached_from
from replica.frontend.caching.guards import Guard
from replica.training.program import StepProgram

_WAITABLE_PACKAGES = "threading", "queue", "_queue", "multiprocessing"
_WAITABLE_NAMES = "Queue", "SimpleQueue", "Event", "Condition", "Semaphore", "Barrier"


@dataclass(frozen=True, eq=False)
class Stop:
    """What `on_epoch` returns to end the run.

    Attributes:
        state: The run's final state, such as the best so far. None leaves the state as it is.
    """

    state: Any = None


def asks_to_stop(answer: Any) -> bool:
    """Whether a callback returned a true boolean, of any array library. Other values go on."""
    if answer is None or isinstance(answer, bool | np.bool_):
        return bool(answer)
    if isinstance(answer, Stop):
        raise InvalidArgumentError("replica.Stop is for on_epoch; a callback returns True to stop")
    if not _is_boolean(getattr(answer, "dtype", getattr(answer, "type", None))):
        return False
    truths = np.asarray(answer).astype(bool)
    if truths.any() and not truths.all():
        raise InvalidArgumentError(
            f"the callback returned {reprlib.repr(answer)}, which is partly true; return one "
            "boolean, as from .any() or .all()"
        )
    return bool(truths.any())


def _is_boolean(dtype: Any) -> bool:
    if isinstance(dtype, np.dtype):  # which is slow to print
        return dtype.kind == "b"
    return "bool" in str(dtype).lower()


class PeriodicCheck:
    """Repeats a costly check as often as it can within a share of the run's time."""

    def __init__(self, check: Callable[[], None], share_of_time: float) -> None:
        self._check, self._share, self._due = check, share_of_time, 0.0

    def run_if_due(self) -> None:
        if (start := time.monotonic()) >= self._due:
            self._check()
            self._due = start + (time.monotonic() - start) / self._share

    def run(self) -> None:
        self._check()

    def finish(self) -> None:
        """Checks for the last time."""
        self._check()
        self._check = lambda: None


def watch_step(step: Any, program: StepProgram) -> PeriodicCheck:
    """Returns a check that the values with which the step was traced have not changed.

    The replicas run ahead of Python, so such a change could never take effect at its own step.
    """
    guard, loop = Guard(find_dependencies(step)), program.loop

    def check() -> None:
        nonlocal guard
        if guard.holds():
            return
        guard = Guard(find_dependencies(step))
        if program.retrace(loop.replicas).step.fingerprint() != loop.step.fingerprint():
            raise FailedPreconditionError(
                f"{user_source()}: a value that the step closes over changed during the run, which "
                "goes on with the old one; keep it in the state or the batch, or change it "
                "between calls of run_steps"
            )

    return PeriodicCheck(check, share_of_time=0.01)


def may_wait_for(source: object, callback: Callable[..., Any]) -> bool:
    """Whether a source cannot be read ahead, as it shares a queue or the like with the callback."""
    signalled = _waitables(callback)
    return bool(signalled) and not signalled.isdisjoint(_waitables(source))


def _waitables(root: object) -> set[int]:
    """The ids of the queues and the like that `root` refers to, through iterators too."""
    reached: dict[int, object] = {}
    roots = [root]
    while roots:
        new = {id(x): x for x in objects_reached_from(roots) if id(x) not in reached}
        reached |= new
        roots = [part for x in new.values() if isinstance(x, Iterator) for part in _referents(x)]
    return {key for key, x in reached.items() if _is_waitable(x)}


def _referents(iterator: Iterator[Any]) -> list[object]:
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
