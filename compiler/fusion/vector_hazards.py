"""Finds the values that would be computed one element at a time, because of a reshape above."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import row_major_strides
from compiler.ops.traits import Indexed

MIN_SIZE = 256  # a smaller value is not worth a kernel of its own
MIN_RUN = 8  # with this many elements in order, only the loops outside the vectors suffer


class Misfits:
    """Follows the loops of readers down to the ops that find elements by index.

    Such an op is better stored if those loops cannot be split along its own axes, or if an axis
    with an edge would take several loops, since only a single one can be cut there. An axis is
    given as the range of row-major strides that it spans, which no reshape changes.
    """

    def __init__(self) -> None:
        self._strides: dict[Instruction, set[int]] = defaultdict(set)
        self._edged: dict[Instruction, set[range]] = defaultdict(set)

    def note(self, reader: Instruction, seen: Instruction, x: Instruction, in_step: bool) -> None:
        """`reader` sees `x` in another's shape; `in_step`, if it is inlined and elementwise."""
        self._strides[x].update(row_major_strides(seen.shape.dims))
        self._edged[x].update(_edged_axes(reader, seen, seen.shape.dims))
        if in_step:
            self._strides[x] |= self._strides[reader]
            self._edged[x] |= self._edged[reader]

    def __contains__(self, x: Instruction) -> bool:
        arrays = [operand for operand in x.operands if operand.shape.size > 1]
        if not (isinstance(x.op, Indexed) and arrays and x.shape.size >= MIN_SIZE):
            return False
        dims, read_at = x.shape.dims, self._strides[x]
        own_edges = (axis for operand in arrays for axis in _edged_axes(x, operand, dims))
        return (
            any(_is_divided_unevenly(axis, read_at) for axis in _axes(dims))
            or any(_is_divided(axis, read_at) for axis in own_edges)
            or any(_is_divided(axis, row_major_strides(dims)) for axis in self._edged[x])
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


def _is_divided(axis: range, strides: Iterable[int]) -> bool:
    return axis.start < MIN_RUN and bool(_divisions(axis, strides))


def _is_divided_unevenly(axis: range, strides: Iterable[int]) -> bool:
    steps = [axis.start, *_divisions(axis, strides), axis.stop]
    uneven = (math.gcd(a, b) for a, b in itertools.pairwise(steps) if b % a)
    return any(run < MIN_RUN for run in uneven)
