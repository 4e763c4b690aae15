"""Puts the rows of a window, as they are read, in their places in one replica's batches.

To shuffle, the rows are cut into one lane for each slot of the batch, and each lane is shuffled
over the window's steps. A replica has consecutive slots, and so needs only consecutive lanes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from compiler.hlo.types import Array

_TILE_ROWS = 1 << 13  # whose numbers stay in the cache while they are worked out
_CACHE_LINE_BYTES = 64


class Extent(NamedTuple):
    """Consecutive rows of one block, by their numbers in input order."""

    stratum: int
    start: int
    stop: int


def cut(edges: Array, start: int, stop: int) -> list[tuple[int, int, int]]:
    """Cuts a range at the edges. Each part comes after the number of the interval that it is in."""
    if start >= stop:
        return []
    first, last = int(np.searchsorted(edges, start, "right")), np.searchsorted(edges, stop)
    cuts = itertools.pairwise([start, *edges[first:last].tolist(), stop])
    return [(number, a, b) for number, (a, b) in enumerate(cuts, first - 1)]


class WindowPart(Protocol):
    """The rows that some slots of a window's batches need."""

    extents: list[Extent]

    def place(self, target: Array, pieces: Sequence[Array]) -> None:
        """Fills one column's batches, by step and slot, and may put anything in their padding.

        Args:
            pieces: The rows of the extents, in any number of consecutive arrays.
        """


class InputOrderPart(WindowPart):
    """A part of a window that is not shuffled. It needs all the rows."""

    def __init__(self, extents: list[Extent], size: int, slots: range) -> None:
        self.extents, self._size, self._slots = extents, size, slice(slots.start, slots.stop)

    def place(self, target: Array, pieces: Sequence[Array]) -> None:
        rows = np.concatenate(pieces)
        steps = len(rows) // self._size
        whole, rest = np.split(rows, [steps * self._size])
        own = whole.reshape(steps, self._size, *rows.shape[1:])[:, self._slots]
        target[:steps, : own.shape[1]] = own
        target[steps:, : len(rest[self._slots])] = rest[self._slots]


class ShuffledPart(WindowPart):
    """A part of a shuffled window. Every replica draws the same numbers, and uses its own."""

    def __init__(
        self, extents: list[Extent], size: int, slots: range, random: np.random.RandomState
    ) -> None:
        edges = np.cumsum([0, *(extent.stop - extent.start for extent in extents)])
        steps, longer = divmod(int(edges[-1]), size)  # the first lanes have a row for a short batch
        lanes = np.arange(size + 1)
        starts = lanes * steps + np.minimum(lanes, longer)
        # Lanes within one extent may change places, as that gives no replica more to decode.
        inside = np.searchsorted(edges, starts[:-1], "right") + np.searchsorted(edges, starts[1:])
        own = np.lexsort((random.permutation(size), inside, lanes[:-1] >= longer))
        own = own[slots.start : slots.stop if steps else min(slots.stop, longer)]
        low, high = (int(starts[own.min()]), int(starts[own.max() + 1])) if len(own) else (0, 0)
        self._starts, self._rows = starts[own] - low, high - low  # the first is by slot
        self._shape, self._longer = (steps + bool(longer), len(slots)), int(np.sum(own < longer))
        # One permutation of the steps serves all lanes, each of which begins at its own point.
        self._orders = random.permutation(steps + 1), random.permutation(steps)
        self._turns = random.randint(steps + 1, size=size)[own]
        self.extents = []
        for number, start, stop in cut(edges, low, high):
            shift = extents[number].start - int(edges[number])
            self.extents.append(Extent(extents[number].stratum, start + shift, stop + shift))

    def place(self, target: Array, pieces: Sequence[Array]) -> None:
        """Small rows are gathered, to write whole cache lines. Large ones are copied just once."""
        if target[0, 0].nbytes < _CACHE_LINE_BYTES:
            np.concatenate(pieces).take(self._sources, axis=0, out=target, mode="wrap")
            return
        row = np.dtype((np.void, target[0, 0].nbytes))
        flat, done = target.reshape(-1).view(row), 0
        for piece in pieces:
            rows = np.ascontiguousarray(piece).reshape(-1).view(row)
            places, done = self._places[done : done + len(rows)], done + len(rows)
            if not (is_own := places >= 0).all():
                rows, places = rows.compress(is_own), places[is_own]
            flat.put(places, rows, mode="clip")

    @functools.cached_property
    def _sources(self) -> Array:
        """For each step and slot, its row's number among those of the extents, or -1."""
        sources = np.empty(self._shape, np.intp)
        groups = slice(self._longer), slice(self._longer, len(self._starts))
        sources[:, len(self._starts) :] = sources[len(self._orders[1]) :, self._longer :] = -1
        for order, slots in zip(self._orders, groups):
            if len(starts := self._starts[slots]):
                twice, tile = np.tile(order, 2), max(1, _TILE_ROWS // len(starts))
                turns = np.add.outer(np.arange(tile), self._turns[slots])
                for step in range(0, len(order), tile):
                    within = twice[step:].take(turns[: len(order) - step], mode="wrap")
                    np.add(within, starts, out=sources[step : step + len(within), slots])
        return sources

    @functools.cached_property
    def _places(self) -> Array:
        """For each row of the extents, its step times the width plus its slot, or -1."""
        places = np.full(self._rows + 1, -1)
        places[self._sources.ravel()] = np.arange(self._sources.size)
        return places
