"""Measures a job's input: how long an epoch is, and how long its batches take to read."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from replica.data.columns import PADDING, Schema, gather_rows, gather_shard
from replica.data.dataset import Dataset, source_of
from replica.data.indexed import IndexedSource
from replica.data.lists import BatchList
from replica.data.shards.reader import ShardReader
from replica.data.shards.source import ShardSet
from replica.data.shards.storage import is_local
from replica.data.sources import BatchChunk, BatchReader, BatchSource
from replica.data.streams import GATHER_SECONDS, Stream
from replica.data.tables import MAX_COPIED_BYTES, Table, repays_a_copy
from replica.simulator.predict.measurement import NO_TIME, Timing

_READING_SECONDS = 0.5
_DECODING_SECONDS = 0.15  # of shards, for each replica count
_COUNTING_SECONDS = 3.0  # for an iterable with no length
_CHUNK_BYTES = 4 << 20
_MAX_HELD_BYTES = 256 << 20  # of an iterator's batches, which are kept for the run
_SAMPLES = 4
_WINDOWS_HELD = 2  # the one that is fed, and the next


class Reading(NamedTuple):
    """How the batches reach some number of replicas.

    Attributes:
        batches: The first few, as the first replica's infeed gives them.
        is_by_workers: Whether each worker reads its own rows, or else the client reads all.
        timing: The reader's time for each step.
        opening_seconds: Its time until the first step.
        held_bytes: The memory that the data takes in the reader.
        journal_bytes: The memory that the client takes to keep one step for a recovery.
        most_steps: The most that the source gives in one read.
    """

    batches: Sequence[Sequence[Array]]
    is_by_workers: bool
    timing: Timing
    opening_seconds: float
    held_bytes: int
    journal_bytes: int = 0
    most_steps: float = math.inf


@dataclass(frozen=True)
class Input:
    """A source, the steps and rows of one epoch, and its reading for any number of replicas."""

    source: BatchSource
    schema: Schema
    steps: int
    rows: float
    reading: Callable[[int], Reading]
    listing_seconds: float = 0.0  # to find and open its files

    def is_padded(self, replicas: int) -> bool:
        """Whether some replica is known to get rows of padding."""
        size = self.schema.batch_size
        return bool(self.schema.rows) and bool(size % replicas or self.rows < self.steps * size)

    def longest_rows(self) -> list[int]:
        """The length of the longest ragged row in each of the first few global batches."""
        numbers, batches = [n for _, n in self.schema.ragged], self.reading(1).batches
        return [max(int(leaves[n].max()) for n in numbers) for _, *leaves in batches]

    @property
    def repays_a_copy(self) -> bool:
        """Whether replicas on the client's host gather their rows from a copy in shared memory."""
        is_reread = isinstance(self.source, Table | BatchList) and repays_a_copy(self.source.epochs)
        nbytes = self.rows * sum(row.nbytes for row in self.schema.rows)
        return is_reread and 0 < nbytes <= MAX_COPIED_BYTES

    @property
    def is_remote(self) -> bool:
        shards = self.source.description.shards if isinstance(self.source, ShardSet) else ()
        return not all(is_local(shard.file.url) for shard in shards)


class _Reads:
    """The seconds and steps of consecutive reads."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.counts: list[int] = []
        self._began = self._last = time.perf_counter()

    def add(self, steps: int) -> None:
        self.seconds.append((now := time.perf_counter()) - self._last)
        self.counts.append(steps)
        self._last = now

    def have_lasted(self, seconds: float) -> bool:
        return len(self.counts) > 1 and self._last - self._began > seconds

    def per_step(self, steps: int) -> Timing:
        """The first read, which opens or shuffles, comes once in so many. The rest are typical."""
        first, rest = self.seconds[0], steps - self.counts[0]
        reads = np.array([self.seconds, self.counts]).T[len(self.counts) > 1 :]
        rates = [np.divide(*part.sum(axis=0)) for part in np.array_split(reads, min(4, len(reads)))]
        later = np.divide(*reads.sum(axis=0)), min(rates), max(rates)
        typical, low, high = (float(first + rate * rest) / steps for rate in later)
        return Timing(typical, low, high)


def measure_input(data: Dataset | int, steps: int | None) -> Input:
    """Reads the start of a source, or all of an epoch if only that tells its length."""
    start, source = time.perf_counter(), source_of(data)
    listing = time.perf_counter() - start
    input = replace(_measure(source, steps), listing_seconds=listing)
    if len(input.schema.pad_to) > 1:
        return replace(input, reading=functools.partial(_read_at_global_widths, input))
    return input


def _read_at_global_widths(input: Input, replicas: int) -> Reading:
    """Any replica's row may set a batch's width, so the one that is timed gets the longest."""
    reading, (_, lengths) = input.reading(replicas), input.schema.ragged[0]
    batches = [[np.array(leaf) for leaf in batch] for batch in reading.batches]
    for (_, *leaves), longest in zip(batches, input.longest_rows()):
        leaves[lengths][0] = longest
    return reading._replace(batches=batches)


def _measure(source: BatchSource, steps: int | None) -> Input:
    if source.epochs is None:
        raise InvalidArgumentError(
            "the Dataset has epochs=None, so the job has no end to plan for; give it a number of "
            "epochs, such as epochs=1"
        )
    if source.steps == 0:
        raise InvalidArgumentError(
            "the job has no steps; give the Dataset an epoch or more, and rows enough for a batch"
        )
    if steps and source.steps_per_epoch not in (None, steps):
        raise InvalidArgumentError(
            f"steps_per_epoch is {steps:,}, but an epoch has {source.steps_per_epoch:,} steps; "
            "leave it out, as it is for an iterable"
        )
    if isinstance(source, ShardSet):
        reading = _shard_readings(source)
        return Input(source, source.schema, source.steps_per_epoch, _rows_in(source), reading)
    steps = steps or (source.steps and source.steps // source.epochs)
    reads, held = _Reads(), list[BatchChunk]()
    reader = (replace(source, epochs=1) if isinstance(source, Stream) else source).reader()
    try:
        return _read_in_client(source, reader, steps, reads, held)
    finally:
        reader.close(held)


def _rows_in(source: IndexedSource) -> int:
    return min(source.rows, source.steps_per_epoch * source.schema.batch_size)


def _read_in_client(
    source: BatchSource,
    reader: BatchReader,
    steps: int | None,
    reads: _Reads,
    held: list[BatchChunk],
) -> Input:
    """Adds to `held` the chunks that the source could not give again."""
    schema, samples, rows = reader.schema, list[BatchChunk](), 0
    batch_bytes = schema.batch_size * (8 + sum(row.nbytes for row in schema.rows))
    while (left := (steps or math.inf) - sum(reads.counts)) > 0:
        wanted = 1 if len(samples) < _SAMPLES else max(1, _CHUNK_BYTES // batch_bytes)
        if not (chunk := reader.read(int(min(wanted, left)))):
            break
        for column in chunk.columns:
            as_host_value(gather_rows(column, chunk.rows))
        reads.add(len(chunk))
        rows += int((chunk.rows != PADDING).sum())
        samples += [chunk][: _SAMPLES - len(samples)]
        held += [] if source.can_rewind else [chunk]
        is_full = sum(x.held_bytes for x in held) > _MAX_HELD_BYTES
        if is_full or reads.have_lasted(_READING_SECONDS if steps else _COUNTING_SECONDS):
            if not steps and reader.has_more():
                raise InvalidArgumentError(
                    f"the Dataset's iterable has no length, and had not ended after "
                    f"{sum(reads.counts):,} batches; give plan steps_per_epoch, the number of "
                    "batches in an epoch"
                )
            break
    if not samples:
        raise InvalidArgumentError("the job has no steps, as drop_remainder leaves out every batch")
    steps = steps or sum(reads.counts)
    timing = reads.per_step(steps) if schema.rows else NO_TIME
    columns = source.columns if isinstance(source, Table) else ()
    resident = sum(column.nbytes for column in columns if isinstance(column, np.ndarray))
    kept, most = samples[0].held_bytes, math.inf
    if isinstance(source, Stream) and timing.seconds:
        most = 1 + GATHER_SECONDS // timing.seconds

    def reading(replicas: int) -> Reading:
        width, is_by_workers = schema.width(replicas), bool(samples[0].files)
        shards = (gather_shard(x.columns, x.row_numbers(0, width)) for x in samples)
        batches = [[stack[0] for stack in as_host_value(shard)] for shard in shards]
        own = timing.times(1 / replicas) if is_by_workers else timing
        return Reading(batches, is_by_workers, own, reads.seconds[0], resident, kept, most)

    estimate = rows * steps / sum(reads.counts)
    in_epoch = _rows_in(source) if isinstance(source, IndexedSource) else estimate
    return Input(source, schema, steps, in_epoch, functools.cache(reading))


def _shard_readings(source: ShardSet) -> Callable[[int], Reading]:
    read = functools.cache(functools.partial(_read_shards, source))
    return read if source.read_by_workers else lambda n: read(1)._replace(batches=read(n).batches)


def _read_shards(source: ShardSet, replicas: int) -> Reading:
    """Decodes the first replica's part of some windows. A part may cost more than its share."""
    reader, reads = ShardReader(source.description, 0, replicas, threads=1), _Reads()
    batches, window_bytes = list[Sequence[Array]](), 0
    try:
        while (step := sum(reads.counts)) != source.steps:
            leaves = reader.read(step, source.steps_per_epoch, reads_ahead=False)
            reads.add(len(leaves[0]))
            batches = batches or [*zip(*(leaf[:_SAMPLES].copy() for leaf in leaves))]
            window_bytes = max(window_bytes, sum(leaf.nbytes for leaf in leaves))
            if reads.have_lasted(_DECODING_SECONDS):
                break
    finally:
        reader.close()
    timing, held = reads.per_step(source.steps or 1), _WINDOWS_HELD * window_bytes
    return Reading(batches, source.read_by_workers, timing, reads.seconds[0], held)
