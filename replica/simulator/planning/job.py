"""`Job`: a step, its state and its input, compiled and measured once for each replica count."""

from __future__ import annotations

import functools
import itertools
import time
from dataclasses import dataclass
from typing import Any

from compiler.options import CompileOptions
from compiler.runtime.program import Program
from replica.simulator.planning.reading import Input
from replica.simulator.predict.measurement import Measurement, measure
from replica.simulator.predict.single_replica import SingleStepper, compile_to_measure
from replica.training.program import ExternalStep, StepProgram
from replica.training.state import is_marked, strip_marks
from replica.training.step_loop import StepLoop
from replica.training.steps import padding_analyses
from replica.trees import tree_leaves


@dataclass
class CompiledJob:
    """A job's loop for one number of replicas, and the seconds that tracing and compiling took."""

    job: Job
    loop: StepLoop
    program: Program
    seconds: float

    @functools.cached_property
    def measured(self) -> Measurement:
        arrays = zip(self.job.traced.state.leaves_on(0), self.loop.types)
        state = [array.astype(type.shape.dtype, copy=False) for array, type in arrays]
        return measure(
            SingleStepper(self.program, state, self.job.input.reading(self.loop.replicas).batches)
        )


class Job:
    """What `run_steps` was to be given. Per-replica state gives its first row to every replica.

    Attributes:
        steps: Those of all epochs.
        shared_bytes: The size of the state that all replicas have in common.
        own_bytes: The size of each one's part of the rest.
    """

    def __init__(
        self, step: Any, state: Any, input: Input, replicas: int, options: CompileOptions | None
    ) -> None:
        """It is first traced for so many replicas, unless the state has rows for another number."""
        self.input, start = input, time.perf_counter()
        self.steps = input.steps * (input.source.epochs or 1)
        replicas = _rows_of_state(step, state) or replicas
        self.traced = StepProgram(step, state, input.source, input.schema, replicas, options)
        self._tracing_seconds = time.perf_counter() - start
        sizes = [type.shape.nbytes for type in self.traced.loop.types]
        self.own_bytes = sum(itertools.compress(sizes, self.traced.state.is_per_replica))
        self.shared_bytes = sum(sizes) - self.own_bytes
        self._compiled: dict[int, CompiledJob] = {}

    @functools.cached_property
    def padding_leak(self) -> str:
        """The result that rows of padding would change, if there is one."""
        leak = next((each.leak for each in padding_analyses(self.traced) if each.leak), None)
        return self.traced.loop.label(*leak) if leak else ""

    def compiled(self, replicas: int) -> CompiledJob:
        if replicas not in self._compiled:
            start, loop = time.perf_counter(), self.traced.loop
            if replicas == loop.replicas:
                start -= self._tracing_seconds
            else:
                loop = self.traced.retrace(replicas)
            loop.refuse_local_state()
            program = compile_to_measure(loop.computation(), replicas, self.traced.options)
            self._compiled[replicas] = CompiledJob(self, loop, program, time.perf_counter() - start)
        return self._compiled[replicas]


def _rows_of_state(step: Any, state: Any) -> int | None:
    """The number of replicas for which the state has rows, if any of it is per replica."""
    plain = step.bind(state).state if isinstance(step, ExternalStep) else state
    own = tree_leaves(strip_marks([part for part in tree_leaves(plain) if is_marked(part)]))
    return next((len(leaf) for leaf in own if getattr(leaf, "ndim", 0)), None)
