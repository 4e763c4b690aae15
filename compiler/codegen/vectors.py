"""Arranges a nest's axes for the machine: which gets the vectors, and which are unrolled."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from compiler.codegen.access_analysis import Probe, Touch
from compiler.codegen.loop_plan import Axis, Loops
from compiler.codegen.strip_mining import trips_of
from compiler.fusion.kernels import Nest
from compiler.hlo.instruction import Instruction
from compiler.lir.memory import MAX_SHUFFLED_STRIDE
from compiler.lir.target import Target
from compiler.passes.blocking import PARALLEL_CYCLES

MAX_TRANSPOSED_COST = 16  # of a body that is copied once for each lane
MAX_TURNED_BYTES = 128 << 10
MIN_TURNED_REUSE = 32
LONG_CYCLES = 500_000
# Memory delivers most when a few long runs are read side by side: one is too few, and 16 too many.
ROWS_TOGETHER = 4
BAND_ROWS = 8
MIN_BANDED_STRIDE_BYTES = 1024
MIN_STREAMED_CYCLES = 5000
COST_PER_STRIDED = 64  # the arithmetic that outweighs a load or store made lane by lane
MAX_STREAMED_COST = 12  # of a body that waits for memory


def vectorise(
    axes: dict[int, Axis],
    probe: Probe,
    nest: Nest,
    target: Target,
    is_input: Callable[[Instruction], bool],
) -> Loops:
    """Takes the width of vector, and the axis for it, with which an element costs least."""
    allowed = [n for n in reversed(axes) if not (axes[n].is_reduced and nest.is_ordered)]
    widths = [_Vectors(axes, probe, nest, n // probe.widest, is_input) for n in target.widths]
    costs = {(v, n): v.cost_per_element(n) for v in widths for n in allowed}
    best = min(costs, key=costs.__getitem__, default=None)
    if best is None or costs[best] >= probe.cost + len(probe.touches):
        return Loops(_kept_first(axes.values()), {})
    vectors, number = best
    return vectors.loops_along(number)


class _Vectors:
    """A nest with vectors of one width. Its axes go by their numbers."""

    def __init__(
        self,
        axes: dict[int, Axis],
        probe: Probe,
        nest: Nest,
        lanes: int,
        is_input: Callable[[Instruction], bool],
    ) -> None:
        self._axes, self._probe, self._nest, self._is_input = axes, probe, nest, is_input
        self._lanes, self._work = lanes, probe.cost + len(probe.touches)
        is_whole = math.prod(axis.extent for axis in axes.values()) == nest.size
        self._is_shared = is_whole and nest.cycles >= PARALLEL_CYCLES  # its outermost loop is

    def loops_along(self, number: int) -> Loops:
        axes, vectors = dict(self._axes), self._vectors_per_trip(number)
        runs: list[Axis] = []
        if (tile := self._tile_axis(number)) is not None:
            axes[tile], vectors = replace(axes[tile], copies=self._lanes), 1
        elif (rows := self._rows_together(number)) is not None:
            (axes[rows], *runs), vectors = _in_runs(axes[rows]), min(2, vectors)
        elif (tall := self._banded_axis(number)) is not None:
            axes[tall] = replace(axes[tall], band=BAND_ROWS)
        lanes = self._lanes * vectors
        axes[number] = replace(axes[number], lanes=lanes, weaves=self._weaves(number))
        return Loops(_kept_first([*axes.values(), *runs]), self._turned(number))

    def _turned(self, number: int) -> dict[Instruction, int]:
        turned = {}
        for touch in self._probe.touches:
            x, stride = touch.array, touch.stride(number) or 0
            if x is None or stride < 2 or x.shape.size % stride or not self._is_input(x):
                continue
            is_reused = x.shape.size * MIN_TURNED_REUSE <= self._nest.size
            if is_reused and x.shape.nbytes <= MAX_TURNED_BYTES:
                turned[x] = stride
        for touch in self._probe.touches:
            if touch.array in turned and touch.stride(number) not in (0, turned[touch.array]):
                del turned[touch.array]
        return turned

    def _strides(self, number: int) -> list[tuple[Touch, int | None]]:
        """Each touch's stride along an axis, once the small inputs are turned."""
        turned = self._turned(number)
        strides = ((touch, touch.stride(number)) for touch in self._probe.touches)
        return [(t, 1 if stride and t.array in turned else stride) for t, stride in strides]

    def cost_per_element(self, number: int) -> float:
        """In instructions."""
        axis, tile = self._axes[number], self._tile_axis(number)
        across = 1 if tile is None else self._axes[tile].extent
        tiled = 1 - across % self._lanes / across  # the share that whole tiles cover
        used = axis.extent / trips_of(replace(axis, lanes=self._lanes).pieces)
        depth = math.prod(a.extent for a in self._axes.values() if a.is_reduced)
        cost = 1.0 + self._probe.cost + 4 * used * (number in self._probe.uncut)
        for touch, stride in self._strides(number):
            if touch.is_free and touch.is_store:  # a reduction's result
                cost += (8 * used if axis.is_reduced else 1 if stride == 1 else 2 * used) / depth
            elif stride is None:
                cost += 3 * used
            elif touch.is_free or stride == 0:
                cost += 0.25
            elif abs(stride) == 1:
                cost += 1
            elif touch.is_store:
                cost += 1 + stride if self._weaves(number) else 2 * used
            else:
                shuffled = 2 * abs(stride) if abs(stride) <= MAX_SHUFFLED_STRIDE else 2 * used
                cost += tiled * min(shuffled, 4) + (1 - tiled) * shuffled
        return cost / used

    def _weaves(self, vector: int) -> bool:
        """Whether the loops just inside an axis are short, and fill the gaps between its lanes."""
        axis = self._axes[vector]
        if not 1 < axis.stride <= MAX_SHUFFLED_STRIDE or self._tile_axis(vector) is not None:
            return False
        in_order = _kept_first(self._axes.values()) == [*self._axes.values()]
        is_last_kind = axis.is_reduced == bool(self._nest.reduced)
        return axis.extent >= self._lanes and in_order and is_last_kind

    def _tile_axis(self, vector: int) -> int | None:
        """An axis along which a load is contiguous that is far from it along the vector's."""
        axis, lanes = self._axes[vector], self._lanes
        if axis.is_reduced or axis.extent < lanes or lanes > 16:
            return None
        if self._work > MAX_TRANSPOSED_COST or self._nest.size < 16 * lanes * lanes:
            return None
        far = (t for t, stride in self._strides(vector) if t.array and (stride or 0) >= lanes)
        for touch, (number, other) in itertools.product(far, self._axes.items()):
            fits = other.extent >= lanes and other.is_reduced == bool(self._nest.reduced)
            if touch.stride(number) == 1 and fits and not other.cuts:
                return number
        return None

    def _rows_together(self, vector: int) -> int | None:
        """The axis along which several light reductions, each along its row, can share a loop."""
        kept = [number for number, axis in self._axes.items() if not axis.is_reduced]
        if not self._axes[vector].is_reduced or not kept or self._work > MAX_STREAMED_COST:
            return None
        if self._nest.cycles < MIN_STREAMED_CYCLES or any(a.cuts for a in self._axes.values()):
            return None
        is_dense = all(stride in (0, 1) for t, stride in self._strides(vector) if not t.is_free)
        return kept[-1] if is_dense and self._axes[kept[-1]].extent >= 4 * ROWS_TOGETHER else None

    def _banded_axis(self, vector: int) -> int | None:
        """The axis of long columns, which are summed a band at a time into totals in memory."""
        kept = [number for number, axis in self._axes.items() if not axis.is_reduced]
        tall = {number: axis for number, axis in self._axes.items() if axis.is_reduced}
        if len(tall) != 1 or kept[-1:] != [vector] or self._nest.cycles < MIN_STREAMED_CYCLES:
            return None
        [(number, axis)], is_shared = tall.items(), self._is_shared and len(kept) == 1
        if is_shared or axis.cuts or axis.extent <= BAND_ROWS or self._nest.is_ordered:
            return None
        loads = (touch for touch, stride in self._strides(vector) if touch.array and stride == 1)
        apart = max((abs(touch.stride(number) or 0) for touch in loads), default=0)
        is_far = apart * self._probe.widest >= MIN_BANDED_STRIDE_BYTES
        return number if is_far else None

    def _vectors_per_trip(self, number: int) -> int:
        """Several vectors at once hide latency, and cost time to compile."""
        axis, nest, lanes = self._axes[number], self._nest, self._lanes
        strides = [stride for touch, stride in self._strides(number) if not touch.is_free]
        if None in strides or nest.cycles < 100 or lanes > 16:
            return 1
        if self._probe.cost < COST_PER_STRIDED * sum(abs(stride or 0) > 1 for stride in strides):
            return 1
        is_light = self._work <= (24 if nest.reduced else 6)
        streams = sum(stride != 0 for stride in strides)
        is_long_chain = nest.cycles >= LONG_CYCLES and self._probe.cost > 8 * streams
        wanted = 4 if is_light or is_long_chain else 2
        while wanted > 1 and axis.extent % (wanted * lanes) and axis.extent < 4 * wanted * lanes:
            wanted //= 2
        return wanted


def _kept_first(axes: Iterable[Axis]) -> list[Axis]:
    return sorted(axes, key=lambda axis: axis.is_reduced)


def _in_runs(rows: Axis) -> list[Axis]:
    """Takes rows together: from places far apart if they divide evenly, and else neighbours."""
    length, rest = divmod(rows.extent, ROWS_TOGETHER)
    if rest:
        return [replace(rows, copies=ROWS_TOGETHER)]
    runs = Axis(ROWS_TOGETHER, length * rows.stride, is_reduced=False, copies=ROWS_TOGETHER)
    return [replace(rows, extent=length), runs]
