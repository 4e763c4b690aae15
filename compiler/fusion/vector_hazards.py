"""Finds the values that could not be vectorized if inlined, because their reader reshapes them."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import row_major_strides
from compiler.lir.tuning import Tuning
from compiler.ops.traits import Indexed


class VectorHazards:
    """Tracks the loop strides with which each value is read, from readers down to operands.

    An op that finds elements by index is better stored if its readers' loops cannot be split along
    its own axes, or if an axis with an edge would take several loops, since only a single loop can
    be cut there. An axis is the range of row-major strides that it spans, which no reshape changes.
    """

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._strides: dict[Instruction, set[int]] = defaultdict(set)
        self._edged: dict[Instruction, set[range]] = defaultdict(set)

    def add_read(
        self, reader: Instruction, seen: Instruction, x: Instruction, shares_loops: bool
    ) -> None:
        """Records that `reader` reads `seen`, which is `x` or a reshape of it.

        An inlined elementwise reader `shares_loops` with its own readers, and passes theirs on.
        """
        self._strides[x].update(row_major_strides(seen.shape.dims))
        self._edged[x].update(_edged_axes(reader, seen, seen.shape.dims))
        if shares_loops:
            self._strides[x] |= self._strides[reader]
            self._edged[x] |= self._edged[reader]

    def is_hazard(self, x: Instruction) -> bool:
        """Whether `x` should be stored, given the reads of it that have been added."""
        arrays = [operand for operand in x.operands if operand.shape.size > 1]
        is_large = x.shape.size >= self._tuning.min_hazard_elements
        if not (isinstance(x.op, Indexed) and arrays and is_large):
            return False
        dims, read_at, run = x.shape.dims, self._strides[x], self._tuning.min_vector_run_elements
        own_edges = (axis for operand in arrays for axis in _edged_axes(x, operand, dims))
        return (
            any(_is_divided_unevenly(axis, read_at, run) for axis in _axes(dims))
            or any(_is_divided(axis, read_at, run) for axis in own_edges)
            or any(_is_divided(axis, row_major_strides(dims), run) for axis in self._edged[x])
        )


def _axes(dims: Sequence[int]) -> list[range]:
    return [range(low, low * n) for low, n in zip(row_major_strides(dims), dims)]


def _edged_axes(x: Instruction, operand: Instruction, dims: Sequence[int]) -> list[range]:
    """Those of these axes along which `x` has an edge of this operand."""
    if not (isinstance(x.op, Indexed) and x.op.has_edges):
        return []
    return [axis for axis, a, b in zip(_axes(dims), x.shape.dims, operand.shape.dims) if a != b]


def _divisions(axis: range, strides: Iterable[int]) -> list[int]:
    return sorted(stride for stride in strides if axis.start < stride < axis.stop)


def _is_divided(axis: range, strides: Iterable[int], min_run: int) -> bool:
    return axis.start < min_run and bool(_divisions(axis, strides))


def _is_divided_unevenly(axis: range, strides: Iterable[int], min_run: int) -> bool:
    steps = [axis.start, *_divisions(axis, strides), axis.stop]
    uneven = (math.gcd(a, b) for a, b in itertools.pairwise(steps) if b % a)
    return any(run < min_run for run in uneven)
