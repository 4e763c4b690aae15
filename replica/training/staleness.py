"""Notices when a callback or a source changes something that the compiled step was traced with."""

from __future__ import annotations

import time
from typing import Any

from compiler.errors import FailedPreconditionError
from replica.call_site import user_source
from replica.frontend.caching.dependencies import find_dependencies
from replica.frontend.caching.guards import Guard
from replica.training.program import Program

_SHARE_OF_TIME = 0.01  # the most that the checks during a run take


class StepGuard:
    """The replicas run ahead of Python, so such a change could never take effect at its step."""

    def __init__(self, step: Any, program: Program) -> None:
        self._step, self._program = step, program
        self._guard, self._due = Guard(find_dependencies(step)), 0.0

    def check_if_due(self) -> None:
        if (start := time.monotonic()) >= self._due:
            self.check()
            self._due = start + (time.monotonic() - start) / _SHARE_OF_TIME

    def check(self) -> None:
        if self._guard.holds():
            return
        self._guard, loop = Guard(find_dependencies(self._step)), self._program.loop
        if self._program.traced_again(loop.replicas).step.fingerprint() != loop.step.fingerprint():
            raise FailedPreconditionError(
                f"{user_source()}: a value that the step closes over changed during the run, which "
                "goes on with the old one; keep it in the state or the batch, or change it "
                "between calls of run_steps"
            )
