"""How far a run has got: the point from which it starts, and a bar on standard error."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from compiler.hlo.types import Array, element_type
from replica.data.sources import Position
from replica.training.outputs import OutputLog
from replica.training.state import TrainingState

Report: TypeAlias = Callable[[int, Sequence[Array]], None]  # steps done, and the latest outputs


class StartPoint(NamedTuple):
    """Where a call takes up its run: at the beginning, or at a checkpoint."""

    position: Position
    state: TrainingState
    outputs: OutputLog
    is_stopped: bool = False  # by this call's own callback, in an earlier call


@contextlib.contextmanager
def progress_bar(name: str, done: int, total: int | None, show: bool | None) -> Iterator[Report]:
    """Shows the steps done and the first scalar output's mean, by default only on a terminal."""
    if not (_is_terminal() if show is None else show):
        yield lambda done, outputs: None
        return
    from rich import console, progress  # slow to import

    # A notebook understands a terminal's codes, while rich's own display there needs ipywidgets.
    in_notebook = console.Console().is_jupyter or None
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[value]}"),
        console=console.Console(stderr=True, force_jupyter=False, force_terminal=in_notebook),
        refresh_per_second=4,  # it shares the cores with the replicas
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(name, total=total, completed=done, value="")
    with bar:
        yield lambda done, outputs: bar.update(task, completed=done, value=_first_scalar(outputs))


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _first_scalar(outputs: Sequence[Array]) -> str:
    for leaf in outputs:
        if leaf.ndim == 2 and element_type(leaf.dtype).is_float:
            with np.errstate(all="ignore"):
                return f"{leaf.astype(np.float64).mean():.4g}"
    return ""
