"""What a run has produced so far: its outputs, the point from which it resumes, and its bar."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, element_type
from replica.data.sources import BatchSource, Position
from replica.training.state import TrainingState

Report: TypeAlias = Callable[[int, Sequence[Array]], None]  # steps done, and the latest outputs

_BLOCK_BYTES = 1 << 20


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

    @property
    def record_bytes(self) -> int:
        return self.replicas * sum(shape.nbytes for shape in self.shapes)

    def blocks(self, first: int = 0) -> Iterator[slice]:
        """Its steps from `first` on, in runs that are small enough to be copied."""
        count = max(1, _BLOCK_BYTES // self.record_bytes)
        return (slice(n, min(n + count, self.steps)) for n in range(first, self.steps, count))


class _GrowingBytes:
    """Bytes that are only appended to. The system moves their pages, so growing copies nothing."""

    def __init__(self) -> None:
        self._memory, self._length = mmap.mmap(-1, _BLOCK_BYTES, mmap.MAP_PRIVATE), 0

    def append(self, array: Array) -> None:
        """No view may be alive."""
        start, end = self._length, self._length + array.nbytes
        if end > len(self._memory):
            try:
                self._memory.resize(end + end // 4)
            except OSError:
                raise MemoryError(f"cannot keep {end:,} bytes of a run's outputs") from None
        self._length = end
        self.view(start, array.shape, array.dtype)[...] = array

    def view(self, start: int, dims: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(dims) * dtype.itemsize
        return np.frombuffer(self._memory, np.uint8, nbytes, start).view(dtype).reshape(dims)


class OutputLog:
    """The outputs so far. Each leaf's lie together, so they are returned without being copied.

    The first leaf is the count of real rows. A checkpoint has a *record* for each step instead:
    all its leaves, each indexed by replica. The log only grows, so a checkpoint writes its end.
    """

    def __init__(self) -> None:
        self.spans: list[OutputSpan] = []
        self._leaves = defaultdict[int, _GrowingBytes](_GrowingBytes)

    def begin(self, replicas: int, shapes: tuple[Shape, ...]) -> None:
        """Prepares for steps in which each of so many replicas gives these shapes."""
        self.spans = [span for span in self.spans if span.steps]
        if not self.spans or self.spans[-1].replicas != replicas:
            self.spans.append(OutputSpan(replicas, shapes))

    def append(self, leaves: Sequence[Array]) -> None:
        for number, leaf in enumerate(leaves):
            self._leaves[number].append(leaf)
        self.spans[-1].steps += len(leaves[0])

    def records(self, start: int) -> Iterator[memoryview]:
        """The records' bytes, from the record that starts at this byte."""
        for span, leaves in self._views():
            for steps in span.blocks(max(0, start) // span.record_bytes):
                parts = [x[steps].reshape(len(x[steps]), -1).view(np.uint8) for x in leaves]
                yield np.concatenate(parts, axis=1).ravel().data
            start -= span.steps * span.record_bytes

    @staticmethod
    def read(file: BinaryIO, spans: Sequence[OutputSpan]) -> OutputLog:
        """The inverse of `records`."""
        log = OutputLog()
        for span in spans:
            log.spans.append(replace(span, steps=0))
            edges = np.cumsum([span.replicas * shape.nbytes for shape in span.shapes[:-1]], 0, int)
            for steps in span.blocks():
                data = file.read((steps.stop - steps.start) * span.record_bytes)
                records = np.frombuffer(data, np.uint8).reshape(-1, span.record_bytes)
                log.append(np.split(records, edges, axis=1))
        return log

    def stretches(self) -> list[Stretch]:
        """The outputs by replica count, each as a list of leaves."""
        stretches, step = [], 0
        for span, (_, *leaves) in self._views():
            stretches.append(Stretch(step, span.replicas, list(map(_for_user, leaves))))
            step += span.steps
        return stretches

    def in_input_order(self, source: BatchSource) -> list[Array]:
        """Each leaf with a row for every sample that was fed, epoch after epoch.

        The rows are moved in place, so the log cannot be used afterwards.
        """
        views = list(self._views())
        leaves = [self._drop_padding(number, views) for number in range(1, len(views[0][1]))]
        source.unshuffle(leaves, sum(span.steps for span in self.spans))
        return list(map(_for_user, leaves))

    def _drop_padding(self, number: int, views: list[tuple[OutputSpan, list[Array]]]) -> Array:
        """Moves the real rows of a leaf together, in place."""
        total = sum(int(counts.sum()) for _, (counts, *_) in views)
        dims, dtype = views[0][1][number].shape[3:], views[0][1][number].dtype
        rows, done = self._leaves[number].view(0, (total, *dims), dtype), 0
        for span, leaves in views:
            counts, leaf = leaves[0], leaves[number]
            if (leaf.shape[3:], leaf.dtype) != (dims, dtype):
                raise InvalidArgumentError(
                    "input_order cannot join outputs whose rows changed with the replica count, "
                    f"from {Shape(dtype, dims)} to {Shape(leaf.dtype, leaf.shape[3:])}"
                )
            for steps in span.blocks():
                is_real = np.arange(leaf.shape[2]) < counts[steps, :, np.newaxis]
                target = rows[done : (done := done + int(counts[steps].sum()))]
                if not is_real.all() or target.ctypes.data != leaf[steps].ctypes.data:
                    target[...] = leaf[steps][is_real]
        return rows

    def _views(self) -> Iterator[tuple[OutputSpan, list[Array]]]:
        """Each span's leaves, indexed by step and replica."""
        starts = Counter[int]()
        for span in [span for span in self.spans if span.steps] or self.spans:
            leaves = []
            for number, shape in enumerate(span.shapes):
                dims = span.steps, span.replicas, *shape.dims
                leaves.append(self._leaves[number].view(starts[number], dims, shape.dtype))
                starts[number] += leaves[-1].nbytes
            yield span, leaves


def _for_user(leaf: Array) -> Array:
    """A small array is copied, so that it does not keep a mapping to itself."""
    return leaf if leaf.nbytes > _BLOCK_BYTES else leaf.copy()


class StartPoint(NamedTuple):
    """Where a call takes up its run: at the beginning, or at a checkpoint."""

    position: Position
    state: TrainingState
    outputs: OutputLog
    stopped_by: str | None = None  # one of this call's own callbacks, in an earlier call
    epoch: int = 0  # the next for `on_epoch`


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
