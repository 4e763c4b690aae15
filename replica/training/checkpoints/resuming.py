"""What a checkpoint records about its run, and whether a call may go on from it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import replica
from compiler.errors import FailedPreconditionError, ReplicaError
from compiler.hlo.shape import Shape
from replica.data.sources import BatchReader, Position
from replica.training.analysis.divergence import divergence_error
from replica.training.checkpoints import stored_step
from replica.training.checkpoints.callback_fingerprint import callback_fingerprint
from replica.training.checkpoints.store import Checkpoint, CheckpointFolder
from replica.training.checkpoints.stored_step import Arguments, StoredStep
from replica.training.outputs import OutputLog, StartPoint
from replica.training.program import StepProgram
from replica.training.state import TrainingState
from replica.training.step_loop import StepLoop
from replica.training.writing.output_file import OutputFile

_log = logging.getLogger("replica.checkpoints")

_LATER_STATES = 3
_OTHER_FOLDER = "to start again, name another folder"


class Checkpointer:
    """Saves one run's checkpoints, and restores the latest if it is of that same run."""

    def __init__(
        self,
        folder: CheckpointFolder,
        program: StepProgram,
        reader: BatchReader,
        callbacks: Mapping[str, Callable[..., Any]],
        *,
        target: str,
        keeps_outputs: bool,
        file: OutputFile | None,
    ) -> None:
        """`callbacks` are those that can stop the run, by the name of their option."""
        self._folder, self._program, self._reader = folder, program, reader
        self._callbacks, self._file, source = callbacks, file, reader.source
        self._fingerprints = {name: callback_fingerprint(f) for name, f in callbacks.items()}
        self._call: dict[str, Any] = {
            "length": [source.epochs, source.steps],
            "state": program.state.digests(),
        }
        loop = program.loop
        self._run: dict[str, Any] = {
            "release": replica.__version__,
            "tracer": program.tracer,
            "replicas": loop.replicas,
            "target": target,
            "program": stored_step.fingerprint(loop.step.computation),
            "flush_subnormals": program.options.flush_subnormals,
            "keep_outputs": keeps_outputs,
            "data": {
                "row shapes": ", ".join(map(str, loop.schema.rows)),
                "batch_size": loop.schema.batch_size,
                "drop_remainder": source.drop_remainder,
                **source.identity(),
            },
            # The call that began the run, and the latest that went on from a checkpoint's state.
            "calls": [self._call],
            "saves": 0,
        }

    @functools.cached_property
    def _step(self) -> StoredStep:
        return StoredStep.of(self._program.loop.step.computation)

    def save(
        self,
        position: Position,
        state: TrainingState,
        outputs: OutputLog,
        epoch: int,
        stopped_by: str | None,
    ) -> None:
        """`epoch` is the next for `on_epoch`, and `stopped_by` names one of the callbacks."""
        self._run["saves"] += 1
        leaves = dict(zip(state.names(), state.stacks, strict=True))
        stacked = [name for name, stack in leaves.items() if len(stack) > 1]
        arrays = {name: x if len(x) > 1 else x[0, ...] for name, x in leaves.items()}
        consumed = self._reader.consumed_checksums(position.step)
        run = {**self._run, "consumed": consumed, "stopped_by": []}
        if self._file:
            run["write_to"] = self._file.sync()
        if "on_epoch" in self._callbacks:
            run["epoch"] = epoch
        if stopped_by:  # one that counts, say, has other values by now
            now = callback_fingerprint(self._callbacks[stopped_by])
            run["stopped_by"] = [self._fingerprints[stopped_by], now]
        self._folder.save(Checkpoint(position, run, arrays, stacked, outputs, self._step))

    def restore(self, *, takes_any_state: bool) -> StartPoint:
        """Checks that any checkpoint is of this run, and moves the reader on to it."""
        saved = self._folder.latest()
        if saved is None:
            self._reader.seek(Position())
            return StartPoint(Position(), self._program.state, OutputLog())
        self._check_options(saved)
        self._check_replicas(saved)
        state = self._restore_state(saved)
        self._check_program(saved, state)
        self._reader.seek(saved.position)
        epoch = saved.run.get("epoch", self._reader.last_epoch(saved.position.step))
        self._run["saves"] = saved.run.get("saves", 0)
        stopped_by = None
        if saved.step:  # version 1 recorded none of this
            if saved.run["consumed"] != self._reader.consumed_checksums(saved.position.step):
                raise self._resume_error("is of another dataset: its contents differ")
            goes_on = self._check_call(saved, state, takes_any_state)
            stoppers = [] if goes_on else saved.run["stopped_by"]
            stopped_by = next((k for k, x in self._fingerprints.items() if x in stoppers), None)
        self._restore_file(saved, bool(stopped_by))
        if (then := saved.run["target"]) != (now := self._run["target"]):
            self._warn(f"was computed with {then} code, and this cluster runs {now}")
        path, step = self._folder.path, saved.position.step
        if stopped_by:
            news = f"this callback stopped the run in {path} after {step} steps"
            _log.warning("%s; to go on, pass the state that is now returned", news)
        else:
            _log.info("resuming %s from step %d", path, step)
        return StartPoint(saved.position, state, saved.outputs, stopped_by, epoch)

    def _restore_file(self, saved: Checkpoint, is_stopped: bool) -> None:
        if self._file:
            has_more = (lambda: False) if is_stopped else self._reader.has_more
            written, steps = saved.run["write_to"], saved.position.step
            if problem := self._file.restore(written, steps, has_more):
                raise self._resume_error(problem)

    def _check_options(self, saved: Checkpoint) -> None:
        if bool(written := saved.run.get("write_to")) != bool(self._file):
            then = written and written["path"]
            raise self._resume_error(f"needs write_to={then!r}, with which it was made")
        for key, now in self._run["data"].items():
            if (then := saved.run["data"].get(key)) != now:
                change = "differ" if key == "contents" else f"was {then}, and is now {now}"
                raise self._resume_error(f"is of another dataset: its {key} {change}")
        for key in "keep_outputs", "flush_subnormals":
            if (then := saved.run.get(key, self._run[key])) != self._run[key]:
                raise self._resume_error(f"needs {key}={then}, with which it was made")

    def _check_replicas(self, saved: Checkpoint) -> None:
        then, now = saved.run["replicas"], self._run["replicas"]
        state, labels = self._program.state, self._program.loop.names
        for name, label, is_own in zip(state.names(), labels, state.is_per_replica):
            if then != now and (is_own or name in saved.stacked):
                raise self._resume_error(
                    f"needs {then} replicas, not {now}, because each has its own {label}"
                )

    def _restore_state(self, saved: Checkpoint) -> TrainingState:
        given, labels = self._program.state, self._program.loop.names
        stacks = {k: x if k in saved.stacked else x[np.newaxis] for k, x in saved.state.items()}
        then = {name: Shape(x.dtype, x.shape[1:]) for name, x in stacks.items()}
        now = {name: type.shape for name, type in zip(given.names(), given.types)}
        for name in {**then, **now}:
            if then.get(name) != now.get(name):
                raise self._resume_error(
                    f"is of another program: {name} was {then.get(name, 'absent')}, "
                    f"and is now {now.get(name, 'absent')}"
                )
        for name, label, is_own in zip(now, labels, given.is_per_replica):
            for number, row in enumerate(() if is_own else stacks[name][1:], 1):
                if not np.array_equal(row, stacks[name][0], equal_nan=True):
                    where = f"in the checkpoint in {self._folder.path}"
                    raise divergence_error(label, number, where)
        return replace(given, stacks=[stacks[name] for name in now], is_borrowed=False)

    def _check_program(self, saved: Checkpoint, state: TrainingState) -> None:
        loop = self._loop_for(saved.run["replicas"])
        span = saved.outputs.spans[-1]
        if span.steps and span.replicas == loop.replicas and span.shapes != loop.recorded:
            then, now = (Shape.tuple_of(*shapes[1:]) for shapes in (span.shapes, loop.recorded))
            raise self._resume_error(f"is of another program: its outputs were {then}, not {now}")
        step = loop.step.computation
        is_alike = stored_step.fingerprint(step) == saved.run["program"]
        if is_alike and (saved.step is None or saved.step.confirms(step)):
            return
        release, tracer = saved.run["release"], saved.run.get("tracer")
        if (release, tracer) == (self._run["release"], self._run["tracer"]):
            raise self._resume_error(
                "is of another program: the step, or a value in it, has changed"
            )
        if saved.step is None:
            self._warn(f"is from release {release}, which traced this or another step")
        elif change := self._find_change(saved, saved.step, loop, state):
            raise self._resume_error(f"is of another program: the step has changed, for {change}")
        else:
            self._warn(f"is from release {release} with {tracer}, which traced the step otherwise")

    def _loop_for(self, replicas: int) -> StepLoop:
        loop = self._program.loop
        try:
            return loop if replicas == loop.replicas else self._program.retrace(replicas)
        except (ReplicaError, ValueError, TypeError) as error:
            raise self._resume_error(
                f"is of another program: this step cannot run on its {replicas} replicas ({error})"
            ) from error

    def _find_change(
        self, saved: Checkpoint, stored: StoredStep, loop: StepLoop, state: TrainingState
    ) -> str | None:
        """Compares the steps on the checkpoint's state, later ones, and the first if known."""
        starts = [state, *_later_states(state, saved.position.step, self._reader.source.steps)]
        if self._call["state"] == saved.run["calls"][0]["state"]:
            starts.append(self._program.state)
        batches = [x.first_batch(loop.schema, loop.replicas) for x in self._reader.samples()]
        probes: list[Arguments] = [
            [
                [*start.leaves_on(number), *batch, *([mask] if batch else [])]
                for number, (batch, mask) in enumerate(shards)
            ]
            for start in starts
            for shards in batches
        ]
        try:
            return stored_step.find_difference(stored, loop.step.computation, probes, loop.names)
        except ReplicaError as error:
            raise self._resume_error(
                f"is of a step that was traced otherwise, and the two cannot be compared ({error})"
            ) from error

    def _check_call(self, saved: Checkpoint, state: TrainingState, takes_any_state: bool) -> bool:
        """Refuses a state that is not this run's. True if the call goes on from the saved one."""
        first, *later = self._run["calls"] = saved.run["calls"]
        given = self._call["state"]
        if given == first["state"] or self._call in later:
            return False
        own = state.digests()
        if given == own and self._reader.has_more():
            self._run["calls"] = [first, self._call]
            return True
        if takes_any_state:
            return False
        # Of the two states that would do, the one that the user is nearer to having passed.
        labels = dict(zip(given, self._program.loop.names))
        unlike_first, unlike_own = (
            [labels[name] for name in given if given[name] != other[name]]
            for other in (first["state"], own)
        )
        if not unlike_own:
            problem = f"has no steps left, and did not begin with this {unlike_first[0]}"
        elif len(unlike_own) < len(unlike_first):
            problem = f"has another {unlike_own[0]} than the one passed"
        else:
            problem = f"is of a run that began with another {unlike_first[0]}"
        raise self._resume_error(
            problem,
            "to run from this state, name another folder, or to take the checkpoint's, pass "
            "resume=True",
        )

    def _resume_error(self, problem: str, advice: str = _OTHER_FOLDER) -> FailedPreconditionError:
        return FailedPreconditionError(f"the checkpoint in {self._folder.path} {problem}; {advice}")

    def _warn(self, change: str) -> None:
        _log.warning("the checkpoint in %s %s; results may differ", self._folder.path, change)


def _later_states(state: TrainingState, step: int, steps: int | None) -> Iterator[TrainingState]:
    """The state with its step counters moved on, so that the rest of a schedule is tried too."""
    is_counter = [
        x.ndim == 1 and x.dtype.kind in "iuf" and bool((x == step).all()) for x in state.stacks
    ]
    if any(is_counter) and steps is not None and steps > step:
        for later in np.unique(np.linspace(step, steps - 1, _LATER_STATES + 1, dtype=int)[1:]):
            stacks = [np.full_like(x, later) if c else x for x, c in zip(state.stacks, is_counter)]
            yield replace(state, stacks=stacks)
