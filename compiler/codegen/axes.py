"""Chooses a nest's loops: which axes there are, and where they are cut."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from compiler.codegen.access_analysis import Probe, Touch
from compiler.codegen.elements import Memory
from compiler.codegen.loop_plan import Axis, Loops
from compiler.codegen.vectors import vectorise
from compiler.fusion.kernels import Nest
from compiler.hlo.instruction import Instruction
from compiler.lir.index import Index, weighted_sum
from compiler.lir.target import Target

MAX_EMITTED_COST = 1500  # of all the copies of a body that cuts make
MAX_SPLITS = 6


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
    return vectorise(numbered, probe, nest, target, is_input)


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
