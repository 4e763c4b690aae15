"""`Client.run_steps`: checks what the user gave, sets up the run, and shapes its results."""

from __future__ import annotations

import contextlib
import os
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.types import Array
from compiler.options import CompileOptions
from replica.client.executable import Executable, HostFunction
from replica.client.handles import DeviceHandle
from replica.frontend.trees import Tree
from replica.training import checkpoints
from replica.training.chunks import Schema
from replica.training.dataset import Dataset, count, optional_count, source_of
from replica.training.loans import Loan
from replica.training.loop import Loop, Step, hlo_step
from replica.training.outputs import OutputLog, check_row_outputs
from replica.training.progress import progress_bar
from replica.training.resuming import Checkpointer
from replica.training.run import Plan, Run
from replica.training.sources import Position, Stream, Table
from replica.training.state import State

if TYPE_CHECKING:
    from replica.client.core import Client


def run_steps(
    client: Client,
    step: Step | Computation,
    state: Tree,
    data: Dataset | int,
    *,
    callback: Callable[[int, Tree], Any] | None = None,
    keep_outputs: bool | None = None,
    input_order: bool = False,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    max_failures: int = 5,
    device: DeviceHandle | None = None,
    options: CompileOptions | None = None,
) -> tuple[Tree, Tree]:
    """`for batch, mask in data: state, outputs = step(state, batch, mask)` on every replica.

    Returns replica 0's final state, and the outputs stacked as `[step, replica, ...]`. If the run
    was resumed on another number of replicas, the outputs are a list of `Stretch`.

    Args:
        step: A NumPy function, a `replica.jax.step`, or a computation whose parameters are the
            arrays of the state, those of the batch, and perhaps the mask.
        state: Nested containers of arrays. A part in `PerReplica` has a leading replica axis.
        data: Or a number of steps, for which the batch and the mask are None.
        callback: Called on this thread with each step's number and its outputs, as
            `[replica, ...]`. Returning True makes that step the last.
        keep_outputs: If false, None is returned for them. By default, unless there is a callback.
        input_order: Return outputs that have a row for each sample as `[row, ...]`, in the order
            of the source and without padding.
        progress: Whether to show a bar; by default, if standard error is a terminal.
        checkpoint: A folder in which to save the run, and from which to resume it.
        checkpoint_every: Steps between checkpoints; by default, there is one every minute.
        max_failures: How many lost workers in a row, with no progress between, to recover from.
        device: The device handle to run on.
        options: For compiling the loop, such as `trace` or a dump.
    """
    source = source_of(data)
    keeps_outputs = (callback is None or input_order) if keep_outputs is None else keep_outputs
    every = optional_count("checkpoint_every", checkpoint_every, 1)
    max_failures = count("max_failures", max_failures, 0)
    _check_choices(source, callback, checkpoint, every)
    client._cluster.device(device)  # a closed client or a wrong handle is refused before tracing
    with contextlib.ExitStack() as stack:
        folder = None if checkpoint is None else stack.enter_context(checkpoints.opened(checkpoint))
        reader = source.reader()
        program = _Program(step, state, source, reader.schema, client.replicas)
        loop, initial = program.loop, program.state
        if input_order:
            check_row_outputs(loop)
        checkpointer, position, log = None, Position(), OutputLog()
        if folder:
            target = client.target
            checkpointer = Checkpointer(folder, loop, source, target, keeps_outputs=keeps_outputs)
            position, initial, log = checkpointer.restore(initial, program.loop_for)
            reader.seek(position)
        log.begin(loop)
        executable = client.compile(loop.computation(), None, options, callbacks=program.callbacks)
        bar = progress_bar(executable.computation.name, position.step, source.steps, progress)
        plan = Plan(
            client,
            device or client._cluster.handles[executable._handle],
            loop,
            executable,
            Loan(source, client._session.link.shares_memory),
            callback and (lambda number, leaves: callback(number, program.outputs(leaves))),
            keeps_outputs,
            stack.enter_context(bar),
            checkpointer,
            every,
            max_failures,
        )
        final = program.final_state(Run(plan, reader, position, initial, log).complete())
    if not keeps_outputs:
        return final, None
    if input_order:
        return final, program.outputs(log.in_input_order(source))
    return final, program.stacked(log)


def _check_choices(
    source: Table | Stream, callback: object, checkpoint: object, every: int | None
) -> None:
    if callback is not None and not callable(callback):
        raise InvalidArgumentError(f"callback must be a function, got {reprlib.repr(callback)}")
    if checkpoint is None:
        if every is not None:
            raise InvalidArgumentError("checkpoint_every needs checkpoint, the folder to save in")
    elif not isinstance(checkpoint, str | os.PathLike) or checkpoint == "":
        raise InvalidArgumentError(f"checkpoint must be a folder's path, got {checkpoint!r}")
    elif isinstance(source, Stream) and not source.can_rewind:
        raise InvalidArgumentError(
            "a checkpoint needs a source that can be rewound, but this is an iterator, which can "
            "be read only once; give the Dataset a function that makes the iterator"
        )


@dataclass(frozen=True)
class _Plain:
    """A step that needs no translation, in the form that `replica.jax.step` binds itself to."""

    step: Step
    state: Tree
    callbacks: Sequence[HostFunction] = ()

    def restore_state(self, state: Tree) -> Tree:
        return state

    def restore_outputs(self, outputs: Tree) -> Tree:
        return outputs


class _Program:
    """Any kind of step, traced, and the way back from plain arrays to the user's own types."""

    def __init__(
        self, step: Any, state: Tree, source: Table | Stream, schema: Schema, replicas: int
    ) -> None:
        self._given, self._source, self._schema = (step, state), source, schema
        self._bound = self._bind(replicas)
        initial = State.of(self._bound.state, replicas)
        self.loop = Loop.of(self._bound.step, initial, schema, replicas)
        self.state = initial.with_types(self.loop.types)
        self.callbacks: Sequence[HostFunction] = self._bound.callbacks
        self._unflatten = self.loop.output_structure.unflatten

    def loop_for(self, replicas: int) -> Loop:
        bound = self._bind(replicas)
        initial = State.of(bound.state, self.loop.replicas)
        return Loop.of(bound.step, initial, self._schema, replicas)

    def _bind(self, replicas: int) -> Any:
        step, state = self._given
        step = step.computation if isinstance(step, Executable) else step
        if isinstance(step, Computation):
            return _Plain(hlo_step(step, may_pad=self._may_pad(replicas)), state)
        if hasattr(step, "bind"):
            return step.bind(state)
        if not callable(step):
            raise InvalidArgumentError(
                "the step must be a function of (state, batch, mask) or a Computation, "
                f"got {reprlib.repr(step)}"
            )
        return _Plain(step, state)

    def _may_pad(self, replicas: int) -> bool:
        source, size = self._source, self._schema.batch_size
        is_even = source.drop_remainder or (isinstance(source, Table) and source.rows % size == 0)
        return bool(self._schema.rows) and not (is_even and size % replicas == 0)

    def final_state(self, state: State) -> Tree:
        return self._bound.restore_state(state.as_tree(self.loop.replicas))

    def outputs(self, leaves: list[Array]) -> Tree:
        return self._bound.restore_outputs(self._unflatten(leaves))

    def stacked(self, log: OutputLog) -> Tree:
        stretches = [s._replace(outputs=self.outputs(s.outputs)) for s in log.stretches()]
        return stretches[0].outputs if len(stretches) == 1 else stretches
