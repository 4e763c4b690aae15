"""What sources with numbered rows share: batch k is a function of the seed and of k alone."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo.types import Array
from replica.data.columns import PADDING, Schema
from replica.data.order import random_state
from replica.data.sources import BatchChunk, BatchReader, BatchSource, Position, past_end_error

_UNSHUFFLED_PARTS = 8  # of each row, so that only so much of an epoch's outputs is ever held twice


@dataclass(frozen=True)
class Settings:
    """The arguments of a `Dataset` that decide its batches."""

    batch_size: int
    epochs: int | None = 1
    seed: int | None = None
    drop_remainder: bool = False
    columns: tuple[str, ...] | None = None
    pad_to: tuple[int, ...] = ()
    window_bytes: int | None = None


class IndexedSource(BatchSource):
    """A known number of rows. Unless a subclass says otherwise, a seed shuffles them fully."""

    def __init__(self, schema: Schema, rows: int, settings: Settings) -> None:
        self.schema, self.rows, self.seed = schema, rows, settings.seed
        self.epochs, self.drop_remainder = settings.epochs, settings.drop_remainder
        self._permutation: tuple[int, Array] | None = None  # and its epoch

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.rows, self.schema.batch_size)
        return whole + bool(rest and not self.drop_remainder)

    @property
    def steps(self) -> int | None:
        if self.epochs is None and self.steps_per_epoch:
            return None
        return self.steps_per_epoch * (self.epochs or 0)

    @property
    def is_always_full(self) -> bool:
        return self.drop_remainder or self.rows % self.schema.batch_size == 0

    def epoch_rows(self, epoch: int, start: int, stop: int) -> Array:
        """The numbers in input order of the rows from `start` to `stop` of an epoch's order."""
        if self.seed is None:
            return np.arange(start, stop)
        if (last := self._permutation) is None or last[0] != epoch:
            last = self._permutation = epoch, random_state(self.seed, epoch).permutation(self.rows)
        return last[1][start:stop]

    def input_rows(self, step: int, count: int) -> Array:
        size, each = self.schema.batch_size, self.steps_per_epoch
        rows, done = np.full(count * size, PADDING), 0
        while done < count:
            epoch, first = divmod(step + done, each)
            last = min(first + count - done, each)
            numbers = self.epoch_rows(epoch, first * size, min(last * size, self.rows))
            rows[done * size :][: len(numbers)] = numbers
            done += last - first
        return rows.reshape(count, size)

    def unshuffle(self, outputs: Sequence[Array], steps: int) -> None:
        if self.seed is None:
            return
        epochs, rest = divmod(steps, self.steps_per_epoch or 1)
        if rest:
            raise FailedPreconditionError(
                f"input_order needs every row, but the callback stopped the run {rest:,} step(s) "
                f"into shuffled epoch {epochs}; stop at the end of an epoch, or do not shuffle"
            )
        for epoch in range(epochs):
            order = self.epoch_rows(epoch, 0, self.rows)
            for output in outputs:
                rows = output[epoch * self.rows : (epoch + 1) * self.rows]
                elements = rows.reshape(len(rows), math.prod(rows.shape[1:]))
                for part in np.array_split(elements, _UNSHUFFLED_PARTS, axis=1):
                    part[order] = part.copy()


class IndexedReader(BatchReader):
    """A pass that is no more than the number of its next step, and so seeks at once."""

    source: IndexedSource

    def __init__(self, source: IndexedSource) -> None:
        self.source, self.schema = source, source.schema
        self._step = self._first_step = 0
        self._remainder = source.rows % source.schema.batch_size if source.steps != 0 else 0

    @abc.abstractmethod
    def chunk(self, step: int, count: int) -> BatchChunk:
        """From 1 to `count` batches of the pass, from `step` on."""

    def sample(self, step: int) -> BatchChunk:
        """One batch, apart from the pass."""
        return self.chunk(step, 1)

    def read(self, limit: int) -> BatchChunk | None:
        steps = self.source.steps
        if not (count := limit if steps is None else min(limit, steps - self._step)):
            return None
        chunk = self.chunk(self._step, count)
        self._step += len(chunk)
        return chunk

    def has_more(self) -> bool:
        return self._step != self.source.steps

    def close(self, unused: Sequence[BatchChunk]) -> None:
        """The next pass starts from the first row anyway."""

    def seek(self, position: Position) -> None:
        if (steps := self.source.steps) is not None and position.step > steps:
            raise past_end_error(steps, position)
        self._step = self._first_step = position.step

    def consumed_checksums(self, steps: int) -> list[int]:
        return []

    def samples(self) -> Sequence[BatchChunk]:
        last = self.source.steps_per_epoch - 1
        return [self.sample(step) for step in ([0, last] if self._remainder else [0])]

    def check_batches(self, on_short: Callable[[str], None], *, refuses_gaps: bool) -> None:
        if self._remainder and not self.source.drop_remainder:
            on_short(f"{self.source.rows:,} rows do not fill batches of {self.schema.batch_size:,}")
        elif self._remainder and refuses_gaps and self.source.seed is not None:
            raise InvalidArgumentError(
                f"input_order needs every row, but shuffle with drop_remainder leaves out "
                f"{self._remainder:,} from anywhere in the data; do without one of the two"
            )

    def watch_for_edits(self, *, calls_user: bool) -> Callable[[], None]:
        return lambda: None
