"""What a run asks of its data, whether that is a table or a stream of batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from compiler.errors import FailedPreconditionError
from replica.data.columns import Chunk, Schema


class Position(NamedTuple):
    """How many batches have been used. That is all a table needs; a stream is also checked."""

    step: int = 0
    checksum: int = 0


class Reader(Protocol):
    """One pass over a source."""

    schema: Schema

    def read(self, limit: int) -> Chunk | None:
        """From 1 to `limit` further batches, or None at the end.

        An error comes only after all the batches before it, and again at each later call.
        """

    def has_more(self) -> bool: ...

    def seek(self, position: Position) -> None:
        """Goes forward from the start, and keeps what later positions need from here on."""

    def samples(self) -> Sequence[Chunk]:
        """A batch or two on which to try a step, before any is read."""

    def on_short_batch(self, check: Callable[[str], None]) -> None:
        """Has `check` called with a description of a short batch, as soon as one is known."""

    def refuse_gaps(self) -> None:
        """Makes it an error to drop rows that others follow, as `input_order` needs."""

    def give_back(self, chunks: Sequence[Chunk]) -> None:
        """Ends the pass. These, the last chunks read, were not used."""


def too_short(steps: int, position: Position) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"the checkpoint is at step {position.step:,}, but the data ends after {steps:,} batches"
    )
