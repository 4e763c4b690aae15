"""What a checkpoint records about its run, and whether another run may go on from it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import replica
from compiler.errors import FailedPreconditionError
from replica.training.checkpoints import Checkpoint, CheckpointFolder
from replica.training.loop import Loop
from replica.training.outputs import OutputLog
from replica.training.sources import Position, Stream, Table
from replica.training.state import State

_log = logging.getLogger("replica.checkpoints")


class Checkpointer:
    """Saves and restores one run."""

    def __init__(
        self,
        folder: CheckpointFolder,
        loop: Loop,
        source: Table | Stream,
        target: str,
        *,
        keeps_outputs: bool,
    ) -> None:
        self._folder = folder
        self._run: dict[str, Any] = {
            "release": replica.__version__,
            "replicas": loop.replicas,
            "target": target,
            "program": loop.fingerprint(),
            "keep_outputs": keeps_outputs,
            "data": {
                "row shapes": ", ".join(map(str, loop.schema.rows)),
                "batch_size": loop.schema.batch_size,
                "drop_remainder": source.drop_remainder,
                **source.identity(),
            },
        }

    def save(self, position: Position, state: State, outputs: OutputLog) -> None:
        leaves = dict(zip(state.names(), state.stacks, strict=True))
        stacked = [name for name, stack in leaves.items() if len(stack) > 1]
        arrays = {name: x if len(x) > 1 else x[0, ...] for name, x in leaves.items()}
        self._folder.save(Checkpoint(position, self._run, arrays, stacked, outputs))

    def restore(
        self, state: State, loop_for: Callable[[int], Loop]
    ) -> tuple[Position, State, OutputLog]:
        """Where the run starts. `loop_for` traces the step for another number of replicas."""
        saved = self._folder.latest()
        if saved is None:
            return Position(), state, OutputLog()
        self._check_data(saved)
        self._check_replicas(saved, state)
        stacks = self._stacks(saved, state)
        self._check_program(saved, loop_for)
        if (target := saved.run["target"]) != self._run["target"]:
            self._warn(
                f"was computed with {target} code, and this cluster runs {self._run['target']}"
            )
        _log.info("resuming %s from step %d", self._folder.path, saved.position.step)
        return saved.position, replace(state, stacks=stacks), saved.outputs

    def _check_data(self, saved: Checkpoint) -> None:
        for key, now in self._run["data"].items():
            if (then := saved.run["data"].get(key)) != now:
                change = "differ" if key == "contents" else f"was {then}, and is now {now}"
                raise self._refusal(f"is of another dataset: its {key} {change}")
        if (kept := saved.run["keep_outputs"]) != self._run["keep_outputs"]:
            raise self._refusal(f"needs keep_outputs={kept}, with which it was made")

    def _check_replicas(self, saved: Checkpoint, state: State) -> None:
        then, now = saved.run["replicas"], self._run["replicas"]
        marked = [name for name, mark in zip(state.names(), state.is_per_replica) if mark]
        if then != now and (own := marked + saved.stacked):
            raise self._refusal(
                f"needs {then} replicas, not {now}, because each has its own {own[0]}"
            )

    def _stacks(self, saved: Checkpoint, state: State) -> list[Any]:
        stacks = {k: x if k in saved.stacked else x[np.newaxis] for k, x in saved.state.items()}
        then = {name: replica.Shape(x.dtype, x.shape[1:]) for name, x in stacks.items()}
        now = {name: type.shape for name, type in zip(state.names(), state.types)}
        for name in {**then, **now}:
            if then.get(name) != now.get(name):
                raise self._refusal(
                    f"is of another program: {name} was {then.get(name, 'absent')}, "
                    f"and is now {now.get(name, 'absent')}"
                )
        return [stacks[name] for name in now]

    def _check_program(self, saved: Checkpoint, loop_for: Callable[[int], Loop]) -> None:
        replicas, program = saved.run["replicas"], self._run["program"]
        if replicas != self._run["replicas"]:
            try:
                program = loop_for(replicas).fingerprint()
            except (replica.ReplicaError, ValueError, TypeError) as error:
                raise self._refusal(
                    f"is of another program: this step cannot run on its {replicas} replicas "
                    f"({error})"
                ) from error
        if program == saved.run["program"]:
            return
        if saved.run["release"] == self._run["release"]:
            raise self._refusal("is of another program: the step, or a value in it, has changed")
        self._warn(f"is from release {saved.run['release']}, which traced this or another step")

    def _refusal(self, problem: str) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"the checkpoint in {self._folder.path} {problem}; to start again, name another folder"
        )

    def _warn(self, change: str) -> None:
        _log.warning("the checkpoint in %s %s; results may differ", self._folder.path, change)
