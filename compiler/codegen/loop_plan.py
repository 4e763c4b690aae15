"""The loops of a nest: which axes there are, and where they are cut.

A *cut* splits a loop's index set at the edge of a pad or a concatenation, so that the test of which
side an element is on folds to a constant in each piece.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.codegen.access_analysis import AccessAnalysis, MemoryAccess
from compiler.codegen.elements import StorageOf
from compiler.fusion.kernels import LoopNest
from compiler.hlo.instruction import Instruction
from compiler.lir.index import Index, weighted_sum
from compiler.lir.loops import Strip, strip_mine
from compiler.lir.target import Target


@dataclass(frozen=True)
class Axis:
    """One loop of a nest, and how it is vectorized and unrolled."""

    extent: int
    stride: int  # in the nest's row-major offset
    is_reduced: bool
    cuts: tuple[int, ...] = ()
    lanes: int = 1
    copies: int = 1  # unrolled, to transpose square tiles or to reduce several rows together
    interleaves: bool = False  # whether its strided stores are shuffled into contiguous ones
    band: int = 0  # if reduced: this many rows are added to all the totals before the next ones

    @property
    def strips(self) -> list[Strip]:
        spans, width = itertools.pairwise((0, *self.cuts, self.extent)), self.lanes * self.copies
        return [strip for start, limit in spans for strip in strip_mine(start, limit, width)]


@dataclass(frozen=True)
class LoopPlan:
    axes: Sequence[Axis]  # outermost first
    # Small inputs that are read so often across their rows that a transposed copy pays: each with
    # the length of those rows.
    transposed: Mapping[Instruction, int]


def choose_axes(
    target: Target, storage_of: StorageOf, nest: LoopNest, start: Index, size: int
) -> tuple[dict[int, Axis], AccessAnalysis]:
    """The scalar loops over `size` elements from `start`, by their numbers in the analysis."""
    bounds = sorted({size} | {s for s in nest.strides if size % s == 0})
    axes = [
        Axis(high // low, low, any(low in span for span in nest.reduced))
        for low, high in itertools.pairwise(bounds)
    ][::-1]
    for splits in itertools.count():
        symbols = [Index.symbol(number, axis.extent) for number, axis in enumerate(axes)]
        offset = start + weighted_sum(symbols, [axis.stride for axis in axes])
        analysis = AccessAnalysis(target, storage_of, nest, offset)
        finer = _split_divided_axis(axes, analysis.accesses)
        if not finer or splits == target.tuning.max_axis_splits:
            break
        axes = finer
    return _collapse(_add_cuts(axes, analysis, target.tuning.max_cut_cost), analysis), analysis


def _split_divided_axis(
    axes: Sequence[Axis], accesses: Sequence[MemoryAccess]
) -> list[Axis] | None:
    """Splits an axis in two where an index divides it, as a reshape's does."""
    for atom in (atom for access in accesses for atom in access.offset.atoms()):
        for term, factor in atom.inner.terms.items() if atom.inner else ():
            if term.kind == "symbol" and term.number >= 0:
                axis, inner = axes[term.number], atom.number // math.gcd(atom.number, factor)
                if 1 < inner < axis.extent and axis.extent % inner == 0:
                    outer = replace(axis, extent=axis.extent // inner, stride=axis.stride * inner)
                    halves = outer, replace(axis, extent=inner)
                    return [*axes[: term.number], *halves, *axes[term.number + 1 :]]
    return None


def _add_cuts(axes: Sequence[Axis], analysis: AccessAnalysis, max_cost: int) -> list[Axis]:
    """Cuts the inner axes first, for as long as the code stays small."""
    result, copies = list(axes), 1
    most = max(map(len, analysis.cuts.values()), default=0)
    for number in sorted(analysis.cuts, key=lambda n: (len(analysis.cuts[n]) < most, -n)):
        cuts = analysis.cuts[number]
        emitted = copies * (len(cuts) + 1) * (analysis.cost + 2 * len(analysis.accesses))
        if copies == 1 or emitted <= max_cost:
            result[number] = replace(axes[number], cuts=tuple(sorted(cuts)))
            copies *= len(cuts) + 1
        else:
            analysis.uncut.add(number)
    return result


def _collapse(axes: Sequence[Axis], analysis: AccessAnalysis) -> dict[int, Axis]:
    """Collapses neighbouring loops that every access steps through as one."""
    merged: dict[int, Axis] = {}
    for number, axis in enumerate(axes):
        outer = merged.get(number - 1)
        if (
            outer is not None
            and outer.is_reduced == axis.is_reduced
            and not (outer.cuts or axis.cuts or {number - 1, number} & analysis.uncut)
            and all(access.continues(number, axis.extent) for access in analysis.accesses)
        ):
            axis = replace(axis, extent=merged.pop(number - 1).extent * axis.extent)
        merged[number] = axis
    return merged
