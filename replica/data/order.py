"""The order in which rows stored in blocks are read: a function of the seed, epoch and step alone.

The rows are cut into strata, which are consecutive runs of blocks. Each epoch shuffles the strata,
and the blocks in each. A window is a run of steps, and takes the next rows of every stratum in
proportion, so it is a fair sample even of sorted data, and each stratum is read sequentially.
Its rows are then shuffled in such a way that a replica needs only its own part of the strata,
whatever the number of replicas.

Checkpoints count on this order, and so on the constants here.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from compiler.hlo.types import Array
from replica.data.windows import Extent, InputOrderPart, ShuffledPart, WindowPart, cut

_STRATA = 32  # or more, in proportion, for a window larger than the largest default
_LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 32 << 20, 128 << 20
_WINDOW_ROWS = 1 << 17  # within those limits; each column of each stratum costs a few calls
_UNSHUFFLED_WINDOW_BYTES = 8 << 20
_ROW_NUMBER_BYTES = 8  # which the client holds to put outputs in input order


def random_state(*seeds: int) -> np.random.RandomState:
    """NumPy promises that these two classes never change what they draw."""
    return np.random.RandomState(np.random.PCG64(seeds))


class BlockOrder:
    """Divides an epoch into windows, and says which rows go where in each.

    Args:
        window_bytes: About the size of a window's rows, or None for one that suits the blocks.
    """

    def __init__(
        self,
        block_rows: Array,
        row_bytes: int,
        batch_size: int,
        seed: int | None,
        window_bytes: int | None = None,
    ) -> None:
        self.block_starts = np.concatenate([[0], np.cumsum(block_rows, dtype=np.int64)])
        self.rows, self.batch_size, self.seed = int(self.block_starts[-1]), batch_size, seed
        self._full_steps = self.rows // batch_size
        row_bytes += _ROW_NUMBER_BYTES
        self.window_bytes = window_bytes or self._default_window(row_bytes)
        windows = -(-self.rows * row_bytes // self.window_bytes)
        self.windows = max(1, min(windows, self._full_steps))
        self._last_layout: tuple[int, _Layout] | None = None
        self._last_rows: tuple[tuple[int, int], Array] | None = None

    def _default_window(self, row_bytes: int) -> int:
        if self.seed is None:
            return _UNSHUFFLED_WINDOW_BYTES
        blocks, total_bytes = len(self.block_starts) - 1, self.rows * row_bytes
        if 3 * blocks <= _STRATA and total_bytes <= 2 * _MOST_WINDOW_BYTES:
            return max(1, total_bytes)  # or strata would begin inside blocks, which is slow
        return min(max(_WINDOW_ROWS * row_bytes, _LEAST_WINDOW_BYTES), _MOST_WINDOW_BYTES)

    def window_of(self, step: int) -> int:
        """The window that holds a step of an epoch."""
        return min(((step + 1) * self.windows - 1) // max(1, self._full_steps), self.windows - 1)

    def steps_of(self, window: int) -> range:
        start, stop = self._rows_before(window), self._rows_before(window + 1)
        return range(start // self.batch_size, -(-stop // self.batch_size))

    def _rows_before(self, window: int) -> int:
        if window == self.windows:
            return self.rows
        return window * self._full_steps // self.windows * self.batch_size

    def part(self, epoch: int, window: int, slots: range) -> WindowPart:
        """What a window puts in some slots. Any that lie past the batch's end stay empty."""
        start, stop = self._rows_before(window), self._rows_before(window + 1)
        if self.seed is None:
            extents = [Extent(0, a, b) for _, a, b in cut(self.block_starts, start, stop)]
            return InputOrderPart(extents, self.batch_size, slots)
        extents = self._layout(epoch).extents(start, stop)
        random = random_state(self.seed, epoch, window + 1)
        return ShuffledPart(extents, self.batch_size, slots, random)

    def input_rows(self, epoch: int, start: int, stop: int) -> Array:
        """The numbers in input order of the rows from `start` to `stop` of an epoch's order."""
        if self.seed is None or start >= stop:
            return np.arange(start, stop)
        first, last = (self.window_of(row // self.batch_size) for row in (start, stop - 1))
        parts = []
        for window in range(first, last + 1):
            offset = self._rows_before(window)
            parts.append(self._window_rows(epoch, window)[max(0, start - offset) : stop - offset])
        return np.concatenate(parts)

    def _window_rows(self, epoch: int, window: int) -> Array:
        if (last := self._last_rows) is None or last[0] != (epoch, window):
            part = self.part(epoch, window, range(self.batch_size))
            rows = np.empty((len(self.steps_of(window)), self.batch_size), int)
            part.place(rows, [np.arange(x.start, x.stop) for x in part.extents])
            last = self._last_rows = (
                (epoch, window),
                rows.ravel()[: self.rows - self._rows_before(window)],
            )
        return last[1]

    def _layout(self, epoch: int) -> _Layout:
        if (last := self._last_layout) is None or last[0] != epoch:
            assert self.seed is not None
            random, (coarse, fine) = random_state(self.seed, epoch, 0), self._strata
            edges = np.union1d(self.block_starts, fine)
            group, stratum = (np.searchsorted(x, edges[:-1], "right") - 1 for x in (coarse, fine))
            ranks = random.permutation(len(coarse) - 1)[group]
            order = np.lexsort((random.permutation(len(stratum)), stratum, ranks))
            layout = _Layout(stratum[order], edges[:-1][order], np.diff(edges)[order])
            last = self._last_layout = epoch, layout
        return last[1]

    @functools.cached_property
    def _strata(self) -> tuple[list[int], list[int]]:
        """The edges of the strata: those between blocks, and all, with any inside large blocks.

        Every stratum has over a row for each window, which `_Layout.extents` needs.
        """
        rows, starts = self.rows, self.block_starts
        wanted = max(_STRATA, _STRATA * self.window_bytes // _MOST_WINDOW_BYTES)
        count = max(1, min(wanted, rows // self.windows // 16))
        coarse = [0]
        for ideal in (rows * n // count for n in range(1, count)):
            edge = int(starts[np.abs(starts - ideal).argmin()])
            if min(edge - coarse[-1], rows - edge) * 4 * count >= rows:
                coarse.append(edge)
        coarse.append(rows)
        fine = []
        for start, stop in itertools.pairwise(coarse):
            parts = max(1, ((stop - start) * count + rows) // (2 * rows)) if self.windows > 1 else 1
            fine += [start + (stop - start) * n // parts for n in range(parts)]
        return coarse, [*fine, rows]


class _Layout:
    """An epoch's blocks, or parts of them, in their shuffled order: stratum after stratum."""

    def __init__(self, strata: Array, starts: Array, lengths: Array) -> None:
        self._strata, self._starts = strata.tolist(), starts.tolist()
        self._edges = np.concatenate([[0], np.cumsum(lengths)])
        firsts = np.flatnonzero(np.diff(strata, prepend=-1, append=-1))
        self._stratum_edges: list[int] = self._edges[firsts].tolist()

    def extents(self, start: int, stop: int) -> list[Extent]:
        """The rows of the window that has those from `start` to `stop` of the epoch."""
        extents, rows = [], self._stratum_edges[-1]
        for low, high in itertools.pairwise(self._stratum_edges):
            first, last = (low + high * n // rows - low * n // rows for n in (start, stop))
            for number, a, b in cut(self._edges, first, last):
                shift = self._starts[number] - int(self._edges[number])
                extents.append(Extent(self._strata[number], a + shift, b + shift))
        return extents
