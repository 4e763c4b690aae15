"""`Client.run_steps`: checks what the user gave, sets up the run, and shapes its results."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import reprlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.types import Array
from compiler.options import CompileOptions
from replica.client.core import ClientCore
from replica.client.devices.cluster import DeviceHandle
from replica.data.dataset import Dataset, optional_count, source_of
from replica.data.sources import BatchReader, BatchSource, Position
from replica.training.analysis.padding import PaddingAnalysis
from replica.training.driver import TrainingDriver
from replica.training.outputs import OutputLog, StartPoint, progress_bar
from replica.training.program import StepProgram
from replica.training.state import TrainingState
from replica.training.step_loop import StepFunction, StepLoop
from replica.training.user_code import Stop, may_wait_for, watch_step
from replica.training.writing.formats import RecordLayout
from replica.training.writing.output_file import OutputFile, checked_path
from replica.trees import Tree

_MAX_FAILURES = 5  # with a checkpoint, unless another number is given


def run_steps(
    client: ClientCore,
    step: StepFunction | Computation,
    state: Tree,
    data: Dataset | int,
    *,
    callback: Callable[[int, Any], object] | None,
    on_epoch: Callable[[int, Any], object] | None,
    keep_outputs: bool | None,
    input_order: bool,
    write_to: str | os.PathLike[str] | None,
    progress: bool | None,
    checkpoint: str | os.PathLike[str] | None,
    checkpoint_every: int | None,
    resume: bool,
    max_failures: int | None,
    device: DeviceHandle | None,
    options: CompileOptions | None,
) -> tuple[Any, Any]:
    """Implements `Client.run_steps`, which documents the arguments."""
    source = source_of(data)
    path = None if write_to is None else checked_path(write_to)
    if keep_outputs is None:
        keep_outputs = (callback is None or input_order) and not path
    keeps_outputs = bool(keep_outputs)
    ordered_by = "write_to" if path else "input_order" if input_order else ""
    every = optional_count("checkpoint_every", checkpoint_every, 1)
    max_failures = optional_count("max_failures", max_failures, 0)
    if max_failures is None and checkpoint is not None:
        max_failures = _MAX_FAILURES
    callbacks = _check_callbacks(callback=callback, on_epoch=on_epoch)
    _check_outputs(data, keeps_outputs, ordered_by)
    _check_checkpoint(source, checkpoint, every, resume)
    client.cluster.device(device)  # a closed client or a wrong handle is refused before tracing
    with contextlib.ExitStack() as stack:
        folder = None
        if checkpoint is not None:
            from replica.training.checkpoints import resuming, store  # slow to import

            folder = stack.enter_context(store.open_folder(checkpoint))
        reader, driver = source.reader(), None
        stack.callback(lambda: reader.close(driver.unused_chunks() if driver else []))
        program = StepProgram(step, state, source, reader.schema, client.replicas, options)
        loop = program.loop
        checkpointer, start = None, StartPoint(Position(), program.state, OutputLog())
        loop.refuse_local_state()
        _check_rows(program, reader, ordered_by)
        file = None
        if path:
            layout = RecordLayout.of(program.numbered_outputs(), loop.recorded[1:])
            file = stack.enter_context(OutputFile(path, layout, is_resumable=bool(folder)))
        if folder:
            checkpointer = resuming.Checkpointer(
                folder,
                program,
                reader,
                callbacks,
                target=client.target,
                keeps_outputs=keeps_outputs,
                file=file,
            )
            start = checkpointer.restore(takes_any_state=resume)
        outputs = start.outputs
        outputs.begin(loop.replicas, loop.recorded)
        write = [outputs.append] if keeps_outputs else []
        if file:
            file.begin()
            write.append(file.append)
        function = program.compile(client, device)
        bar = progress_bar(loop.step.computation.name, start.position.step, source.steps, progress)
        guard = watch_step(step, program) if callbacks or source.user_code is not None else None

        def call_back(number: int, leaves: list[Array]) -> Any:
            assert callback and guard
            guard.run_if_due()
            return callback(number, program.outputs(leaves))

        def end_epoch(epoch: int, state: TrainingState) -> tuple[TrainingState | None, bool]:
            assert on_epoch and guard
            answer = on_epoch(epoch, program.user_state(replace(state, is_borrowed=True)))
            tree = answer.state if isinstance(answer, Stop) else answer
            guard.run()
            return None if tree is None else program.replacement(tree), isinstance(answer, Stop)

        driver = TrainingDriver(
            function=function,
            loop=loop,
            reader=reader,
            start=start,
            callback=callback and call_back,
            on_epoch=on_epoch and end_epoch,
            is_in_lockstep=callback is not None and _needs_lockstep(loop, source, callback),
            write=write,
            report=stack.enter_context(bar),
            checkpointer=checkpointer,
            checkpoint_every=every,
            max_failures=max_failures,
        )
        del start  # so that a checkpoint's state goes once the run has a later one
        final = program.user_state(driver.run())
        if guard:
            guard.finish()
        if file:
            _finish_file(file, driver, source if _is_shuffled(data) else None)
    if not keeps_outputs:
        return final, None
    if input_order:
        return final, program.outputs(outputs.in_input_order(source))
    return final, program.stacked_outputs(outputs)


def _is_shuffled(data: Dataset | int) -> bool:
    return isinstance(data, Dataset) and data.shuffle is not None


def _finish_file(file: OutputFile, driver: TrainingDriver, shuffled: BatchSource | None) -> None:
    """The checkpoint learns of the whole file before its rows go, so that no crash loses both."""
    if not file.is_sealed:
        file.seal(shuffled, may_go_on=driver.is_stopped)
        driver.save()
    file.publish(may_go_on=driver.is_stopped)


def _needs_lockstep(loop: StepLoop, source: BatchSource, callback: Callable[..., Any]) -> bool:
    """Whether each batch must wait until the callback has had the step before."""
    if loop.has_outside_effects:  # it may neither run past a stop nor be repeated
        return True
    return source.user_code is not None and may_wait_for(source.user_code, callback)


def _check_callbacks(**options: Any) -> dict[str, Callable[..., Any]]:
    """Returns those that were given."""
    given = {name: function for name, function in options.items() if function is not None}
    for name, function in given.items():
        if not callable(function):
            raise InvalidArgumentError(f"{name} must be a function, got {reprlib.repr(function)}")
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise InvalidArgumentError(
                f"{name} must be a plain function, as the body of one with async or yield does not "
                "run when it is called"
            )
    return given


def _check_outputs(data: Dataset | int, keeps_outputs: bool, ordered_by: str) -> None:
    if ordered_by == "input_order" and not keeps_outputs:
        raise InvalidArgumentError("input_order orders the kept outputs, but keep_outputs is False")
    if ordered_by and not isinstance(data, Dataset):
        raise InvalidArgumentError(
            f"{ordered_by} needs the rows of a Dataset, not a number of steps"
        )


def _check_checkpoint(
    source: BatchSource, checkpoint: object, every: int | None, resume: object
) -> None:
    if resume not in (True, False):
        raise InvalidArgumentError(f"resume must be True or False, got {reprlib.repr(resume)}")
    if checkpoint is None:
        if every is not None or resume:
            option = "resume" if resume else "checkpoint_every"
            raise InvalidArgumentError(f"{option} needs checkpoint, the folder to save in")
    elif not isinstance(checkpoint, str | os.PathLike) or checkpoint == "":
        raise InvalidArgumentError(f"checkpoint must be a folder's path, got {checkpoint!r}")
    elif not source.can_rewind:
        raise InvalidArgumentError(
            "a checkpoint needs a source that can be rewound, but this is an iterator, which can "
            "be read only once; give the Dataset a function that makes the iterator"
        )


def _check_rows(program: StepProgram, reader: BatchReader, ordered_by: str) -> None:
    """Refuses a step in which padding would count, or whose outputs would be misplaced.

    `ordered_by` is the option, if any, that needs the outputs in input order.
    """
    loop = program.loop
    if not loop.schema.rows:
        return
    analyses = padding_analyses(program)

    def check_padding(cause: str) -> None:
        if leak := next((analysis.leak for analysis in analyses if analysis.leak), None):
            raise InvalidArgumentError(
                f"{cause}, so some rows will be padding, and they would reach {loop.label(*leak)} "
                "and change it. Leave them out, as in np.where(mask, x, 0) for a sum or "
                "np.where(mask, x, np.inf) for a minimum; count rows with np.sum(mask), not with "
                "np.mean or len; and do not roll, reverse or look ahead across rows. Or use "
                "drop_remainder=True and a batch size that the replica count divides"
            )

    if ordered_by:
        for branch, analysis in zip(loop.branches, analyses):
            _check_row_outputs(branch, analysis, ordered_by)
    if (size := loop.schema.batch_size) % loop.replicas and reader.source.steps != 0:
        check_padding(f"batches of {size:,} do not divide among {loop.replicas} replicas")
    reader.check_batches(check_padding, refuses_gaps=bool(ordered_by))


def padding_analyses(program: StepProgram) -> list[PaddingAnalysis]:
    """One for each branch of the program's loop."""
    loop = program.loop
    sizes = len(loop.types), loop.width, loop.replicas
    return [
        PaddingAnalysis(x.step.computation, *sizes, functools.partial(program.trace_doubled, x))
        for x in loop.branches
    ]


def _check_row_outputs(loop: StepLoop, analysis: PaddingAnalysis, option: str) -> None:
    """Refuses outputs that cannot be put in input order."""
    for number in range(len(loop.types), len(loop.step.types)):
        if (shape := loop.step.types[number].shape).dims[:1] != (loop.width,):
            problem = f"is {shape}"
        elif not analysis.has_rows_first(number):
            problem = "does not have the samples along its first axis"
        else:
            continue
        raise InvalidArgumentError(
            f"{option} needs a row for each of a replica's {loop.width} samples in every "
            f"output, but {loop.names[number]} {problem}"
        )
