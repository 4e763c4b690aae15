"""The interface between a run and its data. A new kind of data subclasses both protocols here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from replica.data.columns import PADDING, Column, Schema, gather_shard
from replica.protocol.messages import FileColumn


class Position(NamedTuple):
    """How many batches have been used, and their checksum if the source is a stream."""

    step: int = 0
    checksum: int = 0


@dataclass(frozen=True)
class BatchChunk:
    """Consecutive global batches, as row numbers into columns. It fits any number of replicas.

    Attributes:
        rows: Indexed by step and place in the batch. A short batch ends in `PADDING`.
        held_bytes: The memory that stays in use for as long as the chunk does.
        checksums: For each step, that of the `Position` after it; empty if none is kept.
        files: Describes the columns' files, if workers are to read them for themselves.
        is_reread: Whether this and all later chunks have the same columns, and will go over them
            often enough to repay a copy.
    """

    columns: Sequence[Column]
    rows: Array
    held_bytes: int
    checksums: Sequence[int] = ()
    files: Callable[[], tuple[FileColumn, ...]] | None = None
    is_reread: bool = False

    @staticmethod
    def of_batches(
        columns: Sequence[Array], counts: Sequence[int] | Array, size: int
    ) -> BatchChunk:
        """Batches that lie `size` rows apart in the columns, each with its count of real rows."""
        rows = np.arange(len(counts) * size).reshape(-1, size)
        rows[np.arange(size) >= np.asarray(counts)[:, np.newaxis]] = PADDING
        return BatchChunk(columns, rows, rows.nbytes + sum(column.nbytes for column in columns))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, steps: slice) -> BatchChunk:
        return replace(self, rows=self.rows[steps], checksums=self.checksums[steps])

    def row_numbers(self, replica: int, width: int) -> Array:
        """One replica's part of `rows`, padded to `width` for each step."""
        own = self.rows[:, replica * width : (replica + 1) * width]
        if missing := width - own.shape[1]:
            return np.pad(own, ((0, 0), (0, missing)), constant_values=PADDING)
        return own.copy()

    def first_batch(self, schema: Schema, replicas: int) -> list[tuple[list[Array], Array]]:
        """For each replica, its arrays of the first batch and its mask."""
        width, batch = schema.width(replicas), []
        for replica in range(replicas):
            shard = gather_shard(self.columns, self.row_numbers(replica, width))
            count, *arrays = (stack[0] for stack in as_host_value(shard))
            batch.append((arrays, np.arange(width) < count))
        return batch


class BatchSource(Protocol):
    """A sequence of global batches. It holds no position: each pass has its own `BatchReader`."""

    epochs: int | None
    drop_remainder: bool

    @property
    def steps(self) -> int | None:
        """The number of batches in all epochs, if it is known. A stream's is an estimate."""

    @property
    def steps_per_epoch(self) -> int | None:
        """None for a stream."""
        return None

    @property
    def is_always_full(self) -> bool:
        """Whether it is certain that no batch is short."""
        return self.drop_remainder

    @property
    def can_rewind(self) -> bool:
        """Whether it can be read again from its start, as resuming needs."""
        return True

    @property
    def user_code(self) -> object | None:
        """The user's iterable or function, if reading runs one."""
        return None

    def reader(self) -> BatchReader: ...

    def identity(self) -> dict[str, Any]:
        """JSON values, by the names that errors give them, which a checkpoint's must equal."""

    def input_rows(self, step: int, count: int) -> Array:
        """The number in input order of each row of some batches, by step and slot, or `PADDING`."""
        raise TypeError("the rows of a stream have no numbers")

    def unshuffle(self, outputs: Sequence[Array], steps: int) -> None:
        """Reorders in place arrays that have a row for each sample of the first `steps` batches."""


class BatchReader(Protocol):
    """One pass over a source, through all its epochs."""

    source: BatchSource
    schema: Schema

    def read(self, limit: int) -> BatchChunk | None:
        """Returns from 1 to `limit` further batches, or None at the end.

        An error comes only after all the batches before it, and again at each later call.
        """

    def read_in_epoch(self, limit: int, step: int, epoch: int) -> BatchChunk | None:
        """As `read`, when `step` is the next, but it ends with that epoch."""
        left = (epoch + 1) * (self.source.steps_per_epoch or 0) - step
        return self.read(min(limit, left)) if left > 0 else None

    def last_epoch(self, step: int) -> int:
        """The epoch of the batch before `step`, or else 0, just after `seek` has gone there."""
        return max(0, step - 1) // (self.source.steps_per_epoch or 1)

    def has_more(self) -> bool: ...

    def leave_to_workers(self) -> bytes | None:
        """Describes the data to `ShardReader`s, if workers can read it. It comes before any read.

        From then on chunks have no columns, and stand only for their steps. The description may
        hold credentials, so it must never be stored or logged.
        """
        return None

    def close(self, unused: Sequence[BatchChunk]) -> None:
        """Ends the pass. `unused` are the last chunks read, which a later pass must not lose."""

    # For checkpoints.

    def seek(self, position: Position) -> None:
        """Skips to a position, before any read. From then on, chunks have any `checksums`."""

    def consumed_checksums(self, steps: int) -> list[int]:
        """Checksums of the first `steps` batches, as far as `identity` and `Position` miss them.

        `steps` never falls from one call to the next.
        """

    def samples(self) -> Sequence[BatchChunk]:
        """A batch or two on which to try a step, before any is read."""

    # Checks, which are set up before any read.

    def check_batches(self, on_short: Callable[[str], None], *, refuses_gaps: bool) -> None:
        """Has `on_short` called with a description of a short batch, as soon as one is known.

        `refuses_gaps` makes it an error to drop rows that others follow, as `input_order` needs.
        """

    def watch_for_edits(self, *, calls_user: bool) -> Callable[[], None]:
        """Returns a check that the data has not changed, which may take as long as reading it.

        Rows are read ahead of the step, so which steps saw an edit would depend on timing. Data
        in memory is watched only if the run calls the user's code.
        """


def past_end_error(steps: int, position: Position) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"the checkpoint is at step {position.step:,}, but the data ends after {steps:,} batches"
    )
