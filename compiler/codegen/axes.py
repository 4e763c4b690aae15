"""Chooses a nest's loops: which axes there are, where they are cut, and which one gets vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.codegen.elements import Memory
from compiler.codegen.pieces import Piece, split
from compiler.codegen.probe import Probe, Touch
from compiler.loops.index import Index, weighted_sum
from compiler.loops.memory import MAX_SHUFFLED_STRIDE
from compiler.loops.target import Target
from compiler.passes.tasks import Nest

MAX_EMITTED_COST = 1500  # of all the copies of a body that cuts make
MAX_TRANSPOSED_COST = 16  # of a body that is copied once for each lane
MAX_SPLITS = 6


@dataclass(frozen=True)
class Axis:
    extent: int
    stride: int  # in the nest's row-major offset
    is_reduced: bool
    cuts: tuple[int, ...] = ()
    lanes: int = 1
    copies: int = 1  # unrolled, so that loads can transpose square tiles

    @property
    def pieces(self) -> list[Piece]:
        spans = itertools.pairwise((0, *self.cuts, self.extent))
        return [p for start, limit in spans for p in split(start, limit, self.lanes * self.copies)]


def choose_axes(target: Target, memory: Memory, nest: Nest, start: Index, size: int) -> list[Axis]:
    """The loops, outermost first, over `size` elements from `start`.

    Any choice computes the same elements. Only the order of a reduction depends on it.
    """
    bounds = sorted({size} | {s for s in nest.strides if size % s == 0})
    axes = [
        Axis(high // low, low, any(low in span for span in nest.reduced))
        for low, high in itertools.pairwise(bounds)
    ][::-1]
    if not axes:
        return []
    for splits in itertools.count():
        symbols = [Index.symbol(number, axis.extent) for number, axis in enumerate(axes)]
        offset = start + weighted_sum(symbols, [axis.stride for axis in axes])
        probe = Probe(target, memory, nest, offset)
        if splits == MAX_SPLITS or not (finer := _split_at_a_division(axes, probe.touches)):
            break
        axes = finer
    numbered = _merged(_with_cuts(axes, probe), probe)
    return _vectorised(numbered, probe, nest, target.vector_bytes // max(probe.widest, 1))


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
            and all(_continues(touch, number, axis.extent) for touch in probe.touches)
        ):
            axis = replace(axis, extent=merged.pop(number - 1).extent * axis.extent)
        merged[number] = axis
    return merged


def _continues(touch: Touch, inner: int, extent: int) -> bool:
    stride = touch.stride(inner)
    return stride is not None and touch.stride(inner - 1) == stride * extent


def _vectorised(axes: dict[int, Axis], probe: Probe, nest: Nest, lanes: int) -> list[Axis]:
    candidates = [n for n in reversed(axes) if not (axes[n].is_reduced and nest.is_ordered)]
    costs = {n: _cost_per_element(axes, n, probe, nest, lanes) for n in candidates}
    best = min(costs, key=costs.__getitem__, default=None)
    if best is not None and costs[best] < probe.cost + len(probe.touches):
        tile = _tile_axis(axes, best, probe, nest, lanes)
        if tile is not None:
            axes[tile] = replace(axes[tile], copies=lanes)
        else:
            lanes *= _vectors_per_trip(axes[best], best, probe, nest, lanes)
        axes[best] = replace(axes[best], lanes=lanes)
    return sorted(axes.values(), key=lambda axis: axis.is_reduced)


def _cost_per_element(
    axes: dict[int, Axis], number: int, probe: Probe, nest: Nest, lanes: int
) -> float:
    """In instructions, if vectors follow this axis."""
    axis = axes[number]
    used = axis.extent / sum(piece.trips for piece in replace(axis, lanes=lanes).pieces)
    is_tiled = _tile_axis(axes, number, probe, nest, lanes) is not None
    depth = math.prod(a.extent for a in axes.values() if a.is_reduced)
    cost = 1.0 + probe.cost + 4 * used * (number in probe.uncut)
    for touch in probe.touches:
        stride = touch.stride(number)
        if touch.is_free and touch.is_store:  # a reduction's result, stored once for `depth`
            cost += (8 * used if axis.is_reduced else 1 if stride == 1 else 2 * used) / depth
        elif stride is None:
            cost += 3 * used
        elif touch.is_free or stride == 0:
            cost += 0.25
        elif abs(stride) == 1:
            cost += 1
        elif touch.is_store:
            cost += 2 * used
        else:
            shuffled = 2 * abs(stride) if abs(stride) <= MAX_SHUFFLED_STRIDE else 2 * used
            cost += min(shuffled, 4) if is_tiled else shuffled
    return cost / used


def _tile_axis(
    axes: dict[int, Axis], vector: int, probe: Probe, nest: Nest, lanes: int
) -> int | None:
    """An axis along which a load is contiguous that is far from it along the vector's."""
    if axes[vector].is_reduced or axes[vector].extent < lanes or lanes > 16:
        return None
    if probe.cost + len(probe.touches) > MAX_TRANSPOSED_COST or nest.size < 16 * lanes * lanes:
        return None
    for touch in probe.touches:
        if not touch.is_store and not touch.is_free and (touch.stride(vector) or 0) >= lanes:
            for number, axis in axes.items():
                is_plain = axis.extent >= lanes and not axis.cuts
                if touch.stride(number) == 1 and is_plain and axis.is_reduced == bool(nest.reduced):
                    return number
    return None


def _vectors_per_trip(axis: Axis, number: int, probe: Probe, nest: Nest, lanes: int) -> int:
    """Several vectors at once hide latency, and cost time to compile."""
    strides = [touch.stride(number) for touch in probe.touches if not touch.is_free]
    if any(stride is None or abs(stride) > 1 for stride in strides) or nest.cycles < 100:
        return 1
    load = probe.cost + len(probe.touches)
    wanted = 4 if load <= (24 if nest.reduced else 6) and lanes <= 16 else 2 if lanes <= 16 else 1
    while wanted > 1 and axis.extent % (wanted * lanes) and axis.extent < 4 * wanted * lanes:
        wanted //= 2
    return wanted
