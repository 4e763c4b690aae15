"""Decides whether rows of padding would change a step's results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from replica.training.analysis import row_count
from replica.training.analysis.dataflow import Use
from replica.training.analysis.row_axes import RowAnalysis, RowUse
from replica.training.analysis.row_count import CountAnalysis, CountUse


class PaddingLeak(NamedTuple):
    """A result of the step that padding would change, and the instruction to blame if known."""

    result: int
    cause: Instruction | None


@dataclass(frozen=True)
class PaddingAnalysis:
    """What becomes of a batch's rows in a step. Each part is computed when it is first needed.

    Attributes:
        step: From the leaves of the state, those of the batch and the mask, to a flat tuple of the
            state's leaves and the outputs'.
        width: The rows that each replica has.
        trace_doubled: Traces the step for twice as many.
    """

    step: Computation
    state_leaves: int
    width: int
    replicas: int
    trace_doubled: Callable[[], Computation]

    @functools.cached_property
    def leak(self) -> PaddingLeak | None:
        return next(self._mixed_results(), None) or next(self._miscounted_results(), None)

    def has_rows_first(self, result: int) -> bool:
        """False if the samples are known not to lie along the first axis of a result."""
        use = self._row_uses[result]
        return not use.uses_batch or use.is_untracked or 0 in use.axes or self.width == 1

    @functools.cached_property
    def _rows(self) -> RowAnalysis:
        return RowAnalysis(self.width)

    @functools.cached_property
    def _row_uses(self) -> Sequence[RowUse]:
        rows, columns = self._rows, len(self.step.parameters) - self.state_leaves - 1
        arguments = [rows.STATE] * self.state_leaves + [rows.BATCH] * columns + [rows.MASK]
        uses: Sequence[RowUse] = rows.call(self.step, *arguments)
        return uses

    def _results(self) -> Iterator[tuple[int, Shape, RowUse]]:
        pairs = enumerate(zip(self.step.root.shape.elements, self._row_uses))
        return ((number, shape, use) for number, (shape, use) in pairs if shape.size)

    def _mixed_results(self) -> Iterator[PaddingLeak]:
        """The results that the values of padding reach."""
        is_mask_used = any(use.uses_mask for use in self._row_uses)
        for number, shape, use in self._results():
            if use.fault:
                yield PaddingLeak(number, use.fault)
            elif use.uses_batch and not use.uses_mask:
                # The caller takes the padding out of outputs. A mask in the state may do so there.
                may_keep_rows = number >= self.state_leaves or is_mask_used
                keeps_rows = may_keep_rows and self._rows.can_hold_rows(shape.dims)
                if use.mixer or (use.has_rows and (use.is_displaced or not keeps_rows)):
                    yield PaddingLeak(number, use.mixer)

    def _miscounted_results(self) -> Iterator[PaddingLeak]:
        """The results that depend on the number of rows, padding included."""
        try:
            doubled = self.trace_doubled()
        except Exception:  # the step takes one number of rows only
            guessed = row_count.guessed_degrees(self.step, self.width, self.replicas)
            yield from self._leaks(guessed, lambda use: use.uses_batch)
            any_factor = dict.fromkeys(self._rows.factors, row_count.IRREGULAR)
            yield from self._leaks(any_factor, _is_unmasked_total)
        else:
            degrees = row_count.measured_degrees(self.step, doubled)
            for instruction in self._rows.reached:  # padding in a sum of rows is judged above
                degrees.pop((instruction, row_count.TERMS), None)
            # What is made of the mask and not of the batch describes the padding on purpose.
            yield from self._leaks(degrees, lambda use: use.uses_batch or not use.uses_mask)

    def _leaks(
        self, degrees: Mapping[Use, float], applies_to: Callable[[RowUse], bool]
    ) -> Iterator[PaddingLeak]:
        if any(degrees.values()):
            counts = CountAnalysis(degrees).call(
                self.step, *[CountUse()] * len(self.step.parameters)
            )
            for number, shape, use in self._results():
                may_be_indices = shape.type.is_integer and 0 in use.axes
                if counts[number].degree and applies_to(use) and not may_be_indices:
                    yield PaddingLeak(number, counts[number].cause)


def _is_unmasked_total(use: RowUse) -> bool:
    return use.uses_batch and not use.uses_mask and not use.has_rows
