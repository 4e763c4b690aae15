"""The update loops that scatter and select-and-scatter share: in NumPy, and as generated code."""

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
    for batch in _conflict_free_rounds(places):
        olds = [result[places[batch]] for result in results]
        news = run.apply(combiner, *olds, *(update[batch] for update in updates))
        for result, new in zip(results, news):
            result[places[batch]] = new


def _conflict_free_rounds(places: Array) -> Iterator[Array]:
    """Yields the positions of each offset's first update, then of its second, and so on."""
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
    """Emits one update of each result, or a vector of them at distinct offsets."""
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
    """Emits a vector of updates lane by lane, as offsets may repeat. An offset of -1 is skipped."""
    for lane in range(places.lanes):
        place, *news = (vector.splat(places.lanes).lane(lane) for vector in (places, *updates))
        with work.f.when(place >= 0):
            combine_at(work, combiner, results, Index.of(place), news)


_MAX_UNROLLED = 8


def long_sweep(work: KernelBuilder, dims: Sequence[int]) -> Iterator[Point]:
    """Like `KernelBuilder.sweep`, but vectorised along the last dimension longer than 1."""
    long = [extent for extent in dims if extent != 1]
    for at in work.sweep(*long or [1]):
        coordinates = iter(at)
        yield [Index() if extent == 1 else next(coordinates) for extent in dims]


def wide_sweep(work: KernelBuilder, dims: Sequence[int], type: ElementType) -> Iterator[Point]:
    """Like `long_sweep`, for use in a hot loop: a row of a few vectors is unrolled."""
    lanes, length = work.f.target.lanes(type), math.prod(dims)
    if max(dims, default=1) == length <= _MAX_UNROLLED * lanes:
        for first in range(0, length, lanes):
            part = first + Index.lane(min(lanes, length - first))
            yield [Index() if extent == 1 else part for extent in dims]
    else:
        yield from long_sweep(work, dims)
