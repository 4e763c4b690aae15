"""Sources that give one sample at a time, by `__len__` and `__getitem__`, read by a pool."""

from __future__ import annotations

import numbers
import reprlib
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from replica.data.columns import PADDING, Columns, Schema, exact_array
from replica.data.indexed import IndexedReader, IndexedSource, Settings
from replica.data.ragged import Ragged
from replica.data.selection import select
from replica.data.sources import BatchChunk, BatchReader
from replica.trees import format_structure, leaf_name, tree_flatten, tree_structure

_PROBES = 64  # the samples that show which columns are ragged
_GATHER_SECONDS = 0.02  # a slow source's batches are sent on after this long
_LEAST_TASK_ROWS = 8


def has_samples(source: Any, is_shuffled: bool) -> bool:
    """Whether `source[i]` is a sample. Of an iterable it may be a batch, as in a list."""
    kind = type(source)
    if isinstance(source, list | deque | bytes) or not hasattr(kind, "__getitem__"):
        return False
    if not hasattr(kind, "__len__") or not issubclass(kind, Iterable):
        return hasattr(kind, "__len__")
    if is_shuffled or hasattr(kind, "__getitems__") or hasattr(kind, "batch"):
        return True
    try:
        if len(source):
            Columns.of(source[0], "batch")
    except InvalidArgumentError:  # it has a label that is a single number, say
        return True
    return False


def _is_array(node: Any) -> bool:
    """Whether it is a list that stands for an array, as `[[1, 2], [3, 4]]` does."""
    return isinstance(node, list) and (
        not node or isinstance(node[0], numbers.Number | np.bool_) or _is_array(node[0])
    )


class SampleSet(IndexedSource):
    """The user's object, such as a dataset of PyTorch, Hugging Face or Grain."""

    def __init__(self, samples: Any, settings: Settings, threads: int) -> None:
        self._samples, self._names, self.threads = samples, settings.columns, threads
        if not (rows := len(samples)):
            raise InvalidArgumentError("the source has no samples, so their shape is unknown")
        chosen = np.linspace(0, rows - 1, min(rows, _PROBES) if settings.pad_to else 1, dtype=int)
        found = list(self._fetch(chosen.tolist()))
        self._structure = tree_flatten(found[0], is_leaf=_is_array)[1]
        columns = list(zip(*map(self._arrays, chosen, found)))
        if not columns:
            raise InvalidArgumentError(f"data[0] holds no arrays: got {reprlib.repr(found[0])}")
        lists = [column[0].ndim > 0 and bool(settings.pad_to) for column in columns]
        uneven = [x and len({row.shape[:1] for row in c}) > 1 for x, c in zip(lists, columns)]
        self._is_ragged = uneven if any(uneven) else lists
        if settings.pad_to and not any(lists):
            raise InvalidArgumentError("pad_to needs a column of lists, but the samples have none")
        shapes = []
        for column, is_ragged in zip(columns, self._is_ragged):
            first = next((row for row in column if row.size), column[0])
            dims = (settings.pad_to[-1], *first.shape[1:]) if is_ragged else first.shape
            shapes += [Shape(first.dtype, dims), *([Shape(np.int32, ())] if is_ragged else [])]
        batch = self._structure.unflatten(Ragged(0, 0) if x else 0 for x in self._is_ragged)
        schema = Schema(tree_structure(batch), tuple(shapes), settings.batch_size, settings.pad_to)
        super().__init__(schema, rows, settings)

    @property
    def user_code(self) -> object:
        return self._samples

    def reader(self) -> BatchReader:
        return _SampleReader(self)

    def identity(self) -> dict[str, Any]:
        """Samples may be augmented at random, so their contents say nothing."""
        return {"row count": self.rows, "shuffle": self.seed}

    def read_rows(self, rows: Array, targets: Sequence[Array]) -> None:
        """Puts samples in the first rows of zeroed arrays, one for each leaf of a batch."""
        numbers = rows.tolist()
        for place, (row, sample) in enumerate(zip(numbers, self._fetch(numbers), strict=True)):
            leaves = iter(targets)
            for leaf, array in enumerate(self._arrays(row, sample)):
                target = next(leaves)[place, ...]
                if self._is_ragged[leaf] and array.ndim:
                    if len(array) > len(target):
                        problem = f"has {len(array):,} values, but pad_to ends at {len(target):,}"
                        raise self._error(row, leaf, f"{problem}; add a wider width")
                    next(leaves)[place], target = len(array), target[: len(array)]
                    if not len(array):
                        continue
                if problem := _mismatch(array, target):
                    raise self._error(row, leaf, problem)
                target[...] = array

    def _fetch(self, rows: list[int]) -> Iterator[Any]:
        """One at a time, since a source may fill the same buffer for each sample."""
        if hasattr(type(self._samples), "__getitems__"):
            found = self._samples.__getitems__(rows)
        else:
            found = (self._fetch_one(row) for row in rows)  # `map` would end at a StopIteration
        for row, x in zip(rows, found, strict=True):
            yield select(dict(x) if isinstance(x, Mapping) else x, self._names, f"data[{row}]")

    def _fetch_one(self, row: int) -> Any:
        try:
            return self._samples[row]
        except Exception as error:
            error.add_note(f"while reading data[{row}]")
            raise

    def _arrays(self, row: int, sample: Any) -> list[Array]:
        leaves, structure = tree_flatten(sample, is_leaf=_is_array)
        if structure != self._structure:
            now, then = format_structure(structure), format_structure(self._structure)
            raise InvalidArgumentError(f"data[{row}] is {now}, but data[0] is {then}")
        arrays = []
        for number, leaf in enumerate(leaves):
            try:
                arrays.append(as_host_value(exact_array(leaf)))
            except (InvalidArgumentError, ValueError, TypeError) as error:
                cause = "" if isinstance(error, InvalidArgumentError) else f": {error}"
                problem = f"must be a number or an array of them, got {reprlib.repr(leaf)}{cause}"
                raise self._error(row, number, problem) from None
        return arrays

    def _error(self, row: int, leaf: int, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{leaf_name(f'data[{row}]', self._structure, leaf)} {problem}")


def _mismatch(array: Array, target: Array) -> str:
    """Python's 1 may stand among floats, but no value may change."""
    if array.shape == target.shape and array.dtype == target.dtype:
        return ""
    found, wanted = Shape(array.dtype, array.shape), Shape(target.dtype, target.shape)
    if array.shape != target.shape:
        return f"is {found}, where {wanted} is needed; for rows of differing length, pass pad_to"
    is_exact = target.dtype.kind == "f" and array.dtype.kind in "iu"
    if is_exact and array.astype(target.dtype).tolist() == array.tolist():
        return ""
    return f"is {found}, but the first sample's is {wanted}; give them one type"


class _Batch:
    """A batch that the pool is reading."""

    def __init__(self, source: SampleSet, step: int, pool: ThreadPoolExecutor) -> None:
        size, [rows] = source.schema.batch_size, source.input_rows(step, 1)
        self.step, self.count = step, int(np.sum(rows != PADDING))
        self.leaves = [np.zeros((size, *row.dims), row.dtype) for row in source.schema.rows]
        part, self.tasks = max(_LEAST_TASK_ROWS, -(-size // source.threads)), list[Future[None]]()
        for start in range(0, self.count, part):
            own, targets = rows[start : min(start + part, self.count)], self.leaves
            self.tasks.append(pool.submit(source.read_rows, own, [x[start:] for x in targets]))


class _SampleReader(IndexedReader):
    source: SampleSet

    def __init__(self, source: SampleSet) -> None:
        super().__init__(source)
        self._pool = ThreadPoolExecutor(source.threads, "replica-samples")
        self._ahead = deque[_Batch]()

    def chunk(self, step: int, count: int) -> BatchChunk:
        """It reads ahead only as far as `count`, which is 1 if the source waits for a callback."""
        done, deadline = list[_Batch](), time.monotonic() + _GATHER_SECONDS
        while not done or (len(done) < count and time.monotonic() < deadline):
            self._start(step + len(done), count)
            if done and any(task.exception() for task in self._ahead[0].tasks):
                break
            for task in self._ahead[0].tasks:
                task.result()
            done.append(self._ahead.popleft())
        columns = [np.concatenate(leaves) for leaves in zip(*(batch.leaves for batch in done))]
        return BatchChunk.of_batches(columns, [x.count for x in done], self.schema.batch_size)

    def _start(self, step: int, count: int) -> None:
        stop = step + min(count, 2 * self.source.threads)
        stop = stop if self.source.steps is None else min(stop, self.source.steps)
        for later in range(step + len(self._ahead), stop):
            self._ahead.append(_Batch(self.source, later, self._pool))

    def sample(self, step: int) -> BatchChunk:
        batch = _Batch(self.source, step, self._pool)
        for task in batch.tasks:
            task.result()
        return BatchChunk.of_batches(batch.leaves, [batch.count], self.schema.batch_size)

    def close(self, unused: Sequence[BatchChunk]) -> None:
        self._pool.shutdown(cancel_futures=True)
