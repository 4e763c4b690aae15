"""The outputs of all steps so far, and the forms in which users get them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from replica.data.sources import Source
from replica.training.step_loop import StepLoop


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

    def in_input_order(self, source: Source) -> list[Array]:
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
