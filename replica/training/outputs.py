"""What a run has produced so far: its outputs, the point from which it resumes, and its bar."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, element_type
from replica.data.sources import BatchSource, Position
from replica.training.state import TrainingState
from replica.training.step_loop import StepLoop

Report: TypeAlias = Callable[[int, Sequence[Array]], None]  # steps done, and the latest outputs


class Stretch(NamedTuple):
    """The outputs of consecutive steps that ran on one number of replicas.

    `run_steps` returns a list of these if a run was resumed on another number.

    Attributes:
        first_step: The number of the first of these steps, in the whole run.
        replicas: How many replicas ran them.
        outputs: Arrays indexed by step and replica, in the container that the step returned.
    """

    first_step: int
    replicas: int
    outputs: Any


@dataclass
class OutputSpan:
    """The layout of consecutive records. `shapes` is what one replica gave in each step."""

    replicas: int
    shapes: tuple[Shape, ...]
    steps: int = 0


@dataclass
class OutputLog:
    """The outputs so far, as a record of bytes for each step: its leaves, each indexed by replica.

    The first leaf is the count of real rows. The log only grows, so a checkpoint writes its end.
    """

    spans: list[OutputSpan] = field(default_factory=list)
    records: bytearray = field(default_factory=bytearray)

    def begin(self, loop: StepLoop) -> None:
        """Prepares for steps of this loop."""
        self.spans = [span for span in self.spans if span.steps]
        if not self.spans or self.spans[-1].replicas != loop.replicas:
            self.spans.append(OutputSpan(loop.replicas, loop.recorded))

    def append(self, leaves: Sequence[Array]) -> None:
        steps = len(leaves[0])
        parts = [leaf.reshape(steps, -1).view(np.uint8) for leaf in leaves]
        self.records += np.concatenate(parts, axis=1).data
        self.spans[-1].steps += steps

    def stretches(self) -> list[Stretch]:
        """The outputs by replica count, each as a list of leaves."""
        stretches, step = [], 0
        for span, (_, *leaves) in self._decode():
            stretches.append(Stretch(step, span.replicas, leaves))
            step += span.steps
        return stretches

    def in_input_order(self, source: BatchSource) -> list[Array]:
        """Each leaf with a row for every sample that was fed, epoch after epoch."""
        parts = []
        for _, (counts, *leaves) in self._decode():
            masks = (np.arange(leaf.shape[2]) < counts[..., np.newaxis] for leaf in leaves)
            parts.append([leaf[mask] for leaf, mask in zip(leaves, masks)])
        leaves = [np.concatenate(leaf) for leaf in zip(*parts)]
        source.unshuffle(leaves, sum(span.steps for span in self.spans))
        return leaves

    def _decode(self) -> Iterator[tuple[OutputSpan, list[Array]]]:
        offset = 0
        for span in [span for span in self.spans if span.steps] or self.spans:
            edges = np.cumsum([0, *(span.replicas * shape.nbytes for shape in span.shapes)])
            records = np.ndarray((span.steps, edges[-1]), np.uint8, self.records, offset)
            offset += records.nbytes
            leaves = []
            for shape, start, stop in zip(span.shapes, edges, edges[1:]):
                flat = records[:, start:stop].flatten().view(shape.dtype)
                leaves.append(flat.reshape(span.steps, span.replicas, *shape.dims))
            yield span, leaves


class StartPoint(NamedTuple):
    """Where a call takes up its run: at the beginning, or at a checkpoint."""

    position: Position
    state: TrainingState
    outputs: OutputLog
    is_stopped: bool = False  # by this call's own callback, in an earlier call


@contextlib.contextmanager
def progress_bar(name: str, done: int, total: int | None, show: bool | None) -> Iterator[Report]:
    """Shows the steps done and the first scalar output's mean, by default only on a terminal."""
    is_terminal = show is None and sys.stderr is not None and sys.stderr.isatty()
    if not (show or is_terminal):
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


def _first_scalar(outputs: Sequence[Array]) -> str:
    for leaf in outputs:
        if leaf.ndim == 2 and element_type(leaf.dtype).is_float:
            with np.errstate(all="ignore"):
                return f"{leaf.astype(np.float64).mean():.4g}"
    return ""
