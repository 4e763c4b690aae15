"""Chooses a nest's loops: which axes there are, where they are cut, and which one gets vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.codegen.elements import Memory
from compiler.codegen.pieces import Piece, split, trips_of
from compiler.codegen.probe import Probe, Touch
from compiler.hlo.instruction import Instruction
from compiler.loops.index import Index, weighted_sum
from compiler.loops.memory import MAX_SHUFFLED_STRIDE
from compiler.loops.target import Target
from compiler.passes.blocking import PARALLEL_CYCLES
from compiler.passes.tasks import Nest

MAX_EMITTED_COST = 1500  # of all the copies of a body that cuts make
MAX_TRANSPOSED_COST = 16  # of a body that is copied once for each lane
MAX_SPLITS = 6
MAX_TURNED_BYTES = 128 << 10
MIN_TURNED_REUSE = 32
LONG_CYCLES = 500_000
# Memory delivers most when a few long runs are read side by side: one is too few, and 16 too many.
ROWS_TOGETHER = 4
BAND_ROWS = 8
MIN_BANDED_STRIDE_BYTES = 1024
MIN_STREAMED_CYCLES = 5000
MAX_STREAMED_COST = 12  # of a body that waits for memory


@dataclass(frozen=True)
class Axis:
    extent: int
    stride: int  # in the nest's row-major offset
    is_reduced: bool
    cuts: tuple[int, ...] = ()
    lanes: int = 1
    copies: int = 1  # unrolled, to transpose square tiles or to reduce several rows together
    weaves: bool = False  # whether stores wait for the few elements that lie between its lanes
    band: int = 0  # if reduced: this many rows are added to all the totals before the next ones

    @property
    def pieces(self) -> list[Piece]:
        spans = itertools.pairwise((0, *self.cuts, self.extent))
        return [p for start, limit in spans for p in split(start, limit, self.lanes * self.copies)]


@dataclass(frozen=True)
class Loops:
    axes: Sequence[Axis]  # outermost first
    # Small inputs that are read so often across their rows that a transposed copy pays: each with
    # the length of those rows.
    turned: Mapping[Instruction, int]


def choose_loops(
    target: Target,
    memory: Memory,
    nest: Nest,
    start: Index,
    size: int,
    is_input: Callable[[Instruction], bool],
) -> Loops:
    """The loops over `size` elements from `start`.

    Any choice computes the same elements. Only the order of a reduction depends on it.
    """
    bounds = sorted({size} | {s for s in nest.strides if size % s == 0})
    axes = [
        Axis(high // low, low, any(low in span for span in nest.reduced))
        for low, high in itertools.pairwise(bounds)
    ][::-1]
    if not axes:
        return Loops([], {})
    for splits in itertools.count():
        symbols = [Index.symbol(number, axis.extent) for number, axis in enumerate(axes)]
        offset = start + weighted_sum(symbols, [axis.stride for axis in axes])
        probe = Probe(target, memory, nest, offset)
        if splits == MAX_SPLITS or not (finer := _split_at_a_division(axes, probe.touches)):
            break
        axes = finer
    numbered = _merged(_with_cuts(axes, probe), probe)
    return _Vectoriser(numbered, probe, nest, target, is_input).loops()


def _split_at_a_division(axes: Sequence[Axis], touches: Sequence[Touch]) -> list[Axis] | None:
    """Makes two axes of one that an index divides, as a reshape's does."""
    for atom in (atom for touch in touches for atom in touch.offset.atoms()):
        for term, factor in atom.inner.terms.items() if atom.inner else ():
            if term.kind == "symbol" and term.number >= 0:
                axis, inner = axes[term.number], atom.number // math.gcd(atom.number, factor)
                if 1 < inner < axis.extent and axis.extent % inner == 0:
                    outer = replace(axis, extent=axis.extent // inner, stride=axis.stride * inner)
                    halves = outer, replace(axis, extent=inner)
                    return [*axes[: term.number], *halves, *axes[term.number + 1 :]]
    return None


def _with_cuts(axes: Sequence[Axis], probe: Probe) -> list[Axis]:
    """Cuts the inner axes first, for as long as the code stays small."""
    result, copies = list(axes), 1
    most = max(map(len, probe.cuts.values()), default=0)
    for number in sorted(probe.cuts, key=lambda n: (len(probe.cuts[n]) < most, -n)):
        cuts = probe.cuts[number]
        emitted = copies * (len(cuts) + 1) * (probe.cost + 2 * len(probe.touches))
        if copies == 1 or emitted <= MAX_EMITTED_COST:
            result[number] = replace(axes[number], cuts=tuple(sorted(cuts)))
            copies *= len(cuts) + 1
        else:
            probe.uncut.add(number)
    return result


def _merged(axes: Sequence[Axis], probe: Probe) -> dict[int, Axis]:
    """Joins neighbours that every touch steps through as one. Keys are the probe's numbers."""
    merged: dict[int, Axis] = {}
    for number, axis in enumerate(axes):
        outer = merged.get(number - 1)
        if (
            outer is not None
            and outer.is_reduced == axis.is_reduced
            and not (outer.cuts or axis.cuts or {number - 1, number} & probe.uncut)
            and all(touch.continues(number, axis.extent) for touch in probe.touches)
        ):
            axis = replace(axis, extent=merged.pop(number - 1).extent * axis.extent)
        merged[number] = axis
    return merged


def _in_runs(rows: Axis) -> list[Axis]:
    """Takes rows together: from places far apart if they divide evenly, and else neighbours."""
    length, rest = divmod(rows.extent, ROWS_TOGETHER)
    if rest:
        return [replace(rows, copies=ROWS_TOGETHER)]
    runs = Axis(ROWS_TOGETHER, length * rows.stride, is_reduced=False, copies=ROWS_TOGETHER)
    return [replace(rows, extent=length), runs]


class _Vectoriser:
    """Puts the vectors on the axis along which they cost least."""

    def __init__(
        self,
        axes: dict[int, Axis],
        probe: Probe,
        nest: Nest,
        target: Target,
        is_input: Callable[[Instruction], bool],
    ) -> None:
        self._axes, self._probe, self._nest, self._is_input = axes, probe, nest, is_input
        self._lanes = target.vector_bytes // probe.widest
        self._work = probe.cost + len(probe.touches)
        is_whole = math.prod(axis.extent for axis in axes.values()) == nest.size
        self._is_shared = is_whole and nest.cycles >= PARALLEL_CYCLES  # its outermost loop is

    def loops(self) -> Loops:
        axes, lanes = dict(self._axes), self._lanes
        allowed = (n for n in reversed(axes) if not (axes[n].is_reduced and self._nest.is_ordered))
        costs = {number: self._cost_per_element(number) for number in allowed}
        best, turned = min(costs, key=costs.__getitem__, default=None), {}
        if best is not None and costs[best] < self._work:
            turned = self._turned(best)
            if (tile := self._tile_axis(best)) is not None:
                axes[tile] = replace(axes[tile], copies=lanes)
            elif (rows := self._rows_together(best)) is not None:
                axes |= dict(zip((rows, -1), _in_runs(axes[rows])))
                lanes *= min(2, self._vectors_per_trip(best))
            else:
                axes |= self._banded(best)
                lanes *= self._vectors_per_trip(best)
            axes[best] = replace(axes[best], lanes=lanes, weaves=self._weaves(best))
        return Loops(sorted(axes.values(), key=lambda axis: axis.is_reduced), turned)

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

    def _cost_per_element(self, number: int) -> float:
        """In instructions."""
        axis, is_tiled = self._axes[number], self._tile_axis(number) is not None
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
                cost += min(shuffled, 4) if is_tiled else shuffled
        return cost / used

    def _weaves(self, vector: int) -> bool:
        """Whether the loops just inside an axis are short, and fill the gaps between its lanes."""
        axis = self._axes[vector]
        if not 1 < axis.stride <= MAX_SHUFFLED_STRIDE or self._tile_axis(vector) is not None:
            return False
        in_order = sorted(self._axes.values(), key=lambda a: a.is_reduced) == [*self._axes.values()]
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

    def _banded(self, vector: int) -> dict[int, Axis]:
        """Sums down long columns take a band of rows at a time, and keep their totals in memory."""
        kept = [number for number, axis in self._axes.items() if not axis.is_reduced]
        tall = {number: axis for number, axis in self._axes.items() if axis.is_reduced}
        if len(tall) != 1 or kept[-1:] != [vector] or self._nest.cycles < MIN_STREAMED_CYCLES:
            return {}
        [(number, axis)], is_shared = tall.items(), self._is_shared and len(kept) == 1
        if is_shared or axis.cuts or axis.extent <= BAND_ROWS or self._nest.is_ordered:
            return {}
        loads = (touch for touch, stride in self._strides(vector) if touch.array and stride == 1)
        apart = max((abs(touch.stride(number) or 0) for touch in loads), default=0)
        is_far = apart * self._probe.widest >= MIN_BANDED_STRIDE_BYTES
        return {number: replace(axis, band=BAND_ROWS)} if is_far else {}

    def _vectors_per_trip(self, number: int) -> int:
        """Several vectors at once hide latency, and cost time to compile."""
        axis, nest, lanes = self._axes[number], self._nest, self._lanes
        strides = [stride for touch, stride in self._strides(number) if not touch.is_free]
        if any(s is None or abs(s) > 1 for s in strides) or nest.cycles < 100 or lanes > 16:
            return 1
        is_light = self._work <= (24 if nest.reduced else 6)
        wanted = (
            4
            if is_light or (nest.cycles >= LONG_CYCLES and self._probe.cost > 8 * len(strides))
            else 2
        )
        while wanted > 1 and axis.extent % (wanted * lanes) and axis.extent < 4 * wanted * lanes:
            wanted //= 2
        return wanted
