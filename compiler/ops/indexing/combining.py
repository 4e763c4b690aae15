"""Combines updates into arrays at flat places, in order: in NumPy, and in generated code."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from compiler.hlo.instruction import Computation, Evaluation
from compiler.hlo.types import Array, ElementType
from compiler.lir.index import Index, Point
from compiler.lir.memory import Pointer
from compiler.lir.value import Value
from compiler.ops.traits import KernelBuilder


def combine_in_order(
    run: Evaluation,
    combiner: Computation,
    results: Sequence[Array],
    places: Array,
    updates: Sequence[Array],
) -> None:
    """The reference: `results[places[i]] = combiner(results[places[i]], updates[i])` for each i."""
    for turn in _turns(places):
        olds = [result[places[turn]] for result in results]
        news = run.apply(combiner, *olds, *(update[turn] for update in updates))
        for result, new in zip(results, news):
            result[places[turn]] = new


def _turns(places: Array) -> Iterator[Array]:
    """The positions of each place's first visit, then of each second visit, and so on."""
    if places.size:
        order = np.argsort(places, kind="stable")
        visit = np.arange(places.size) - np.searchsorted(places[order], places[order])
        by_visit = order[np.argsort(visit, kind="stable")]
        yield from np.split(by_visit, np.cumsum(np.bincount(visit))[:-1])


def combine_at(
    work: KernelBuilder,
    combiner: Computation,
    results: Sequence[Pointer],
    place: Index,
    updates: Sequence[Value],
) -> None:
    """One update of each result, or a vector of them at places that all differ."""
    olds = [result[place] for result in results]
    news = work.apply(combiner, *olds, *(update.splat(place.lanes) for update in updates))
    for result, new in zip(results, news):
        result[place] = new


def combine_lanes(
    work: KernelBuilder,
    combiner: Computation,
    results: Sequence[Pointer],
    places: Value,
    updates: Sequence[Value],
) -> None:
    """A vector of updates at places that may repeat, one lane after another. -1 skips a lane."""
    for lane in range(places.lanes):
        place, *news = (vector.splat(places.lanes).lane(lane) for vector in (places, *updates))
        with work.f.when(place >= 0):
            combine_at(work, combiner, results, Index.of(place), news)


_MAX_UNROLLED = 8


def long_sweep(work: KernelBuilder, dims: Sequence[int]) -> Iterator[Point]:
    """`Workspace.sweep`, with its vectors along the last dimension that is longer than 1."""
    long = [extent for extent in dims if extent != 1]
    for at in work.sweep(*long or [1]):
        coordinates = iter(at)
        yield [Index() if extent == 1 else next(coordinates) for extent in dims]


def wide_sweep(work: KernelBuilder, dims: Sequence[int], type: ElementType) -> Iterator[Point]:
    """`long_sweep` for a box inside a hot loop: one of a few vectors gets no loop of its own."""
    lanes, length = work.f.target.lanes(type), math.prod(dims)
    if max(dims, default=1) == length <= _MAX_UNROLLED * lanes:
        for first in range(0, length, lanes):
            part = first + Index.lane(min(lanes, length - first))
            yield [Index() if extent == 1 else part for extent in dims]
    else:
        yield from long_sweep(work, dims)
