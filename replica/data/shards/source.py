"""`ShardSet`: a sharded dataset as the client sees it."""

from __future__ import annotations

import functools
import json
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array
from replica import machine
from replica.data.columns import PADDING, Schema
from replica.data.indexed import IndexedReader, IndexedSource, Settings
from replica.data.ragged import Ragged
from replica.data.shards.description import Description
from replica.data.shards.formats.decoder import UNNAMED
from replica.data.shards.reader import ShardReader
from replica.data.shards.storage import Storage, absolute_name, public_name
from replica.data.shards.survey import Survey, map_files
from replica.data.sources import BatchChunk, BatchReader
from replica.trees import tree_structure

# Checkpoints hold checksums that were made with these two.
_SAMPLED_BYTES = 64 << 20  # of all files together
_LEAST_SAMPLED_BYTES = 32 << 10  # of each


class ShardPaths:
    """Paths, folders, patterns or URLs, and how to read the shards that they stand for."""

    def __init__(
        self,
        paths: Sequence[str],
        settings: Settings,
        *,
        read_by_workers: bool | None,
        decimal: str | None,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        if read_by_workers is None:  # fsspec's files in memory are this process's own
            read_by_workers = not any(path.startswith("memory://") for path in paths)
        self._settings, self._read_by_workers = settings, bool(read_by_workers)
        try:
            self._options = json.dumps(dict(storage_options or {}))
        except (TypeError, ValueError):
            raise InvalidArgumentError(
                "storage_options must be a dict of strings, numbers, lists and dicts, as it is "
                "sent to the workers"
            ) from None
        storage, paths = Storage(self._options), [absolute_name(path) for path in paths]
        self._survey = Survey(paths, storage, settings.columns, settings.pad_to, decimal)

    def open(self) -> ShardSet:
        """The shards as they are now."""
        settings, now = self._settings, time.time()
        description = Description(
            *self._survey.run(),
            batch_size=settings.batch_size,
            seed=settings.seed,
            window_bytes=settings.window_bytes,
            drop_remainder=settings.drop_remainder,
            epochs=settings.epochs,
            storage_options=self._options,
            host=machine.host_name(),
            listed_at=now,
        )
        return ShardSet(description, settings, self._read_by_workers)


class ShardSet(IndexedSource):
    """The shards that one run reads."""

    def __init__(self, description: Description, settings: Settings, read_by_workers: bool) -> None:
        self.description, self.read_by_workers = description, read_by_workers
        self._order = description.order()
        tree = {x.name: Ragged(0, 0) if x.is_ragged else 0 for x in description.fields}
        structure = tree_structure(tree[UNNAMED] if list(tree) == [UNNAMED] else tree)
        schema = Schema(structure, tuple(description.leaves), settings.batch_size, settings.pad_to)
        super().__init__(schema, self._order.rows, settings)

    @property
    def names(self) -> list[str]:
        return [public_name(shard.file.url) for shard in self.description.shards]

    def epoch_rows(self, epoch: int, start: int, stop: int) -> Array:
        return self._order.input_rows(epoch, start, stop)

    def reader(self) -> BatchReader:
        return _ShardSetReader(self)

    def identity(self) -> dict[str, Any]:
        """It has no paths, so that the files may move, and so that no credentials are stored."""
        data = self.description
        files = [shard.file for shard in data.shards]
        nbytes = max(_SAMPLED_BYTES // max(1, len(files)), _LEAST_SAMPLED_BYTES)
        checksum = functools.partial(Storage(data.storage_options).checksum, nbytes=nbytes)
        checksums = map_files(checksum, files, files[0].url) if files else []
        layout = [
            (shard.file.size, shard.partition, shard.dialect and shard.dialect.decimal)
            for shard in data.shards
        ]
        return {
            "row count": self.rows,
            "shuffle": self.seed,
            "columns": [field.name for field in data.fields],
            "shuffle_window": None if self.seed is None else self._order.window_bytes,
            "contents": zlib.crc32(json.dumps([checksums, layout]).encode()),
        }


class _ShardSetReader(IndexedReader):
    source: ShardSet

    def __init__(self, source: ShardSet) -> None:
        super().__init__(source)
        self._reader: ShardReader | None = None
        self._is_left_to_workers = False

    def leave_to_workers(self) -> bytes | None:
        self._is_left_to_workers = self.source.read_by_workers
        return self.source.description.encode() if self._is_left_to_workers else None

    def chunk(self, step: int, count: int) -> BatchChunk:
        if self._is_left_to_workers:
            return BatchChunk((), np.broadcast_to(PADDING, (count, self.schema.batch_size)), 0)
        self._reader = self._reader or ShardReader(self.source.description, 0, 1)
        return _as_chunk(*self._reader.read(step, count))

    def sample(self, step: int) -> BatchChunk:
        reader = ShardReader(self.source.description, 0, 1)
        try:
            return _as_chunk(*(x.copy() for x in reader.read(step, 1, reads_ahead=False)))
        finally:
            reader.close()

    def close(self, unused: Sequence[BatchChunk]) -> None:
        if reader := self._reader:
            self._reader = None
            reader.close()


def _as_chunk(counts: Array, *leaves: Array) -> BatchChunk:
    steps, size = leaves[0].shape[:2]
    columns = [leaf.reshape(steps * size, *leaf.shape[2:]) for leaf in leaves]
    return BatchChunk.of_batches(columns, counts, size)
