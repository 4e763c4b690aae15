"""The outputs of all steps so far, and the forms in which users get them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from replica.data.streams import Stream
from replica.data.tables import Table
from replica.training.step_loop import StepLoop


class Stretch(NamedTuple):
    """The outputs, indexed by step and replica, of steps that ran on one number of replicas.

    Attributes:
        first_step: The number of the first of these steps, in the whole run.
        replicas: How many replicas ran them.
        outputs: In the container that the step returned.
    """

    first_step: int
    replicas: int
    outputs: Any


@dataclass
class Span:
    """How to read the records of consecutive steps. `shapes` is what one replica gave in each."""

    replicas: int
    shapes: tuple[Shape, ...]
    steps: int = 0


@dataclass
class OutputLog:
    """A record of bytes for each step: its leaves in order, each indexed by replica.

    The first leaf is the count of real rows. The log only grows, so a checkpoint writes its end.
    """

    spans: list[Span] = field(default_factory=list)
    records: bytearray = field(default_factory=bytearray)

    def begin(self, loop: StepLoop) -> None:
        """Prepares for steps of this loop."""
        self.spans = [span for span in self.spans if span.steps]
        if not self.spans or self.spans[-1].replicas != loop.replicas:
            self.spans.append(Span(loop.replicas, loop.recorded))

    def append(self, leaves: Sequence[Array]) -> None:
        steps = len(leaves[0])
        parts = [leaf.reshape(steps, -1).view(np.uint8) for leaf in leaves]
        self.records += np.concatenate(parts, axis=1).data
        self.spans[-1].steps += steps

    def stretches(self) -> list[Stretch]:
        """Each with a list of the outputs' leaves."""
        stretches, step = [], 0
        for span, (_, *leaves) in self._unpacked():
            stretches.append(Stretch(step, span.replicas, leaves))
            step += span.steps
        return stretches

    def in_input_order(self, source: Table | Stream) -> list[Array]:
        """Each leaf with a row for every sample that was fed, epoch after epoch."""
        parts = []
        for _, (counts, *leaves) in self._unpacked():
            masks = (np.arange(leaf.shape[2]) < counts[..., np.newaxis] for leaf in leaves)
            parts.append([leaf[mask] for leaf, mask in zip(leaves, masks)])
        leaves = [np.concatenate(leaf) for leaf in zip(*parts)]
        if isinstance(source, Table) and source.seed is not None:
            self._refuse_partial_epoch(source)
            for leaf in leaves:
                _unshuffle(leaf, source)
        return leaves

    def _refuse_partial_epoch(self, table: Table) -> None:
        epoch, steps = divmod(sum(span.steps for span in self.spans), table.steps_per_epoch or 1)
        if steps:
            raise FailedPreconditionError(
                f"input_order needs every row, but the callback stopped the run {steps:,} step(s) "
                f"into shuffled epoch {epoch}; stop at the end of an epoch, or do not shuffle"
            )

    def _unpacked(self) -> Iterator[tuple[Span, list[Array]]]:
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


def _unshuffle(leaf: Array, table: Table) -> None:
    for epoch, start in enumerate(range(0, len(leaf), table.rows or 1)):
        rows = leaf[start : start + table.rows]
        rows[table.order(epoch)] = rows.copy()
