"""Finds the shards that a user's paths stand for, and checks that their columns agree."""

from __future__ import annotations

import contextlib
import math
import re
import urllib.parse
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import TypeVar

import numpy as np

from compiler.errors import InvalidArgumentError, NotFoundError
from compiler.hlo.shape import Shape
from replica import machine
from replica.data.shards.conversion import ColumnType, list_lengths
from replica.data.shards.description import Field, File, Shard
from replica.data.shards.formats import DECODERS, format_by_content, format_by_name
from replica.data.shards.formats.csv_files import WIDENING, CsvContents
from replica.data.shards.formats.decoder import UNNAMED, Contents
from replica.data.shards.storage import Listed, Storage, is_local, public_name

_T = TypeVar("_T")
_U = TypeVar("_U")

_REQUESTS = 16  # under way at once, to a remote store
_SAMPLE_ROWS = 256
_NOTES = re.compile(
    r"(?i).*\.(md|rst|txt|json|ya?ml|toml|crc|log|py)|readme|licen[cs]e|.*\$folder\$"
)
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def map_files(function: Callable[[_T], _U], items: Sequence[_T], url: str) -> list[_U]:
    """Maps on as many threads as suit files like the one at `url`. The first error ends it."""
    pool = ThreadPoolExecutor(machine.usable_cores() if is_local(url) else _REQUESTS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class _Surveyed:
    file: File
    format: str
    contents: Contents

    @property
    def name(self) -> str:
        return public_name(self.file.url)

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.contents.blocks)

    @property
    def partition(self) -> dict[str, str]:
        return _partition(PurePosixPath(self.name))


class Survey:
    """The shards at some paths. It can be run again, and then opens only files that are new."""

    def __init__(
        self,
        paths: Sequence[str],
        storage: Storage,
        columns: Sequence[str] | None,
        pad_to: Sequence[int],
        decimal: str | None,
    ) -> None:
        self._paths, self._storage, self._columns = paths, storage, columns
        self._pad_to, self._decimal = pad_to, decimal
        self._known: dict[File, _Surveyed] = {}
        self._last: tuple[list[Listed], tuple[tuple[Shard, ...], tuple[Field, ...]]] | None = None

    def run(self) -> tuple[tuple[Shard, ...], tuple[Field, ...]]:
        """Returns the shards that have rows, and the fields to read, sorted by name."""
        lists = map_files(self._list, self._paths, self._paths[0])
        listed = [each for found in lists for each in found]
        if self._last is None or self._last[0] != listed:
            files = map_files(self._survey, listed, self._paths[0])
            self._known = {each.file: each for each in files}
            self._last = listed, self._combine(listed, files)
        return self._last[1]

    def _list(self, path: str) -> list[Listed]:
        """Those of a folder's files that are notes, such as a README, are left out."""
        found = self._storage.list(path)
        found = [x for x in found if not (x.is_in_folder and _NOTES.fullmatch(x.relative.name))]
        if not found:
            raise NotFoundError(f"{public_name(path)} holds no {_formats()} files")
        kinds = {
            format_by_name(x.relative): x for x in found if x.is_in_folder and x.relative.suffix
        }
        if len(kinds) > 1:
            first, second, *_ = (public_name(x.file.url) for x in kinds.values())
            raise InvalidArgumentError(
                f"{first} and {second} are different kinds of file; choose the shards with a "
                "pattern, such as '*.parquet'"
            )
        return found

    def _survey(self, listed: Listed) -> _Surveyed:
        file = listed.file
        if file in self._known:
            return self._known[file]
        if not file.size:
            return _Surveyed(file, "", Contents([], []))
        with self._storage.reading(file):
            format = format_by_name(listed.relative) or self._format_by_content(listed)
            contents = DECODERS[format](self._storage, file).survey(self._columns, self._decimal)
        return _Surveyed(file, format, contents)

    def _format_by_content(self, listed: Listed) -> str:
        with self._storage.open(listed.file) as stream:
            format = format_by_content(stream.read(8))
        if format is None and listed.relative.suffix.lower() != ".txt":
            raise ValueError(
                f"it is not a {_formats()} file; load it yourself and pass the arrays, or open it "
                "with h5py or zarr and pass those"
            )
        return format or "CSV"

    def _combine(
        self, listed: Sequence[Listed], files: Sequence[_Surveyed]
    ) -> tuple[tuple[Shard, ...], tuple[Field, ...]]:
        filled = [each for each in files if each.rows]
        examples = filled or [each for each in files if each.contents.types][:1]
        if not examples:
            raise InvalidArgumentError(f"{files[0].name} is empty, so its columns are unknown")
        names = self._columns or _all_columns(examples, listed)
        types = _agreed_types(sorted(names, key=str), examples)
        fields = self._shape_fields(types, filled)
        shards = []
        for each in filled:
            own, partition = dict(each.contents.types), each.partition
            values = tuple(None if x.name in own else partition[x.name] for x in fields)
            blocks = tuple(block for block in each.contents.blocks if block.rows)
            shards.append(Shard(each.file, each.format, blocks, each.contents.dialect, values))
        if all(value is not None for shard in shards[:1] for value in shard.partition) and shards:
            raise InvalidArgumentError(
                f"columns must name at least one that {filled[0].name} holds"
            )
        return tuple(shards), fields

    def _shape_fields(
        self, types: dict[str, ColumnType], files: Sequence[_Surveyed]
    ) -> tuple[Field, ...]:
        """Takes the lengths that the schemas leave open from the first rows."""
        dims, ragged = {name: type.dims for name, type in types.items()}, set()
        lists = [name for name, type in types.items() if None in type.dims]
        for name, lengths in self._sample(lists, files).items():
            pairs = zip(dims[name], lengths)
            dims[name] = tuple(int(x[0]) if n is None and len(x) else n for n, x in pairs)
            each_row = math.prod(n or 0 for n in dims[name])
            counts = ((x.contents.values.get(name), x.rows * each_row) for x in files)
            is_uneven = any(n not in (None, even) for n, even in counts)
            # Parquet counts an empty list as one value, so its counts cannot tell those two apart.
            if len(set(lengths[0])) > 1 or is_uneven or each_row <= 1:
                ragged.add(name)
        outer = {name for name in lists if types[name].dims[0] is None}
        ragged = (ragged & outer or outer) if self._pad_to else set()
        if self._pad_to and not ragged:
            raise InvalidArgumentError("pad_to needs a column of lists, but the shards have none")
        fields = []
        for name, type in types.items():
            row = [n or 0 for n in dims[name]]
            row = [self._pad_to[-1], *row[1:]] if name in ragged else row
            fields.append(Field(name, Shape(np.dtype(type.element), row), name in ragged))
        return tuple(fields)

    def _sample(
        self, names: Sequence[str], files: Sequence[_Surveyed]
    ) -> dict[str, list[np.ndarray]]:
        if not names or not files:
            return {}
        first = files[0]
        block = next(block for block in first.contents.blocks if block.rows)
        fields = [Field(name, Shape(bool, ())) for name in names]
        pieces = DECODERS[first.format](self._storage, first.file).read(block, fields, _SAMPLE_ROWS)
        with self._storage.reading(first.file), contextlib.closing(pieces):
            piece = next(piece for piece in pieces if len(piece[0]))
            return dict(zip(names, map(list_lengths, piece)))


def _formats() -> str:
    *others, last = DECODERS
    return f"{', '.join(others)} or {last}"


def _partition(path: PurePosixPath) -> dict[str, str]:
    pairs = (part.split("=", 1) for part in path.parent.parts if "=" in part)
    return {urllib.parse.unquote(key): urllib.parse.unquote(value) for key, value in pairs}


def _all_columns(files: Sequence[_Surveyed], listed: Sequence[Listed]) -> list[str]:
    """Every column of any file, and the partitions that are numbers, but no index of pandas."""
    names = {name: None for each in files for name, _ in each.contents.types}
    below = {key for each in listed for key in _partition(each.relative)}
    partitions = [each.partition for each in files]
    for key in {key: None for partition in partitions for key in partition}:
        values = {partition[key] for partition in partitions if key in partition}
        is_column = key in below or len(values) > 1  # and not a folder above all the data
        if is_column and _partition_type(values - {_NULL_PARTITION}).is_numeric:
            names[key] = None
    return [name for name in names if not _PANDAS_INDEX.fullmatch(name)]


def _partition_type(values: Iterable[str]) -> ColumnType:
    values = list(values)
    if all(re.fullmatch(r"-?\d+", value) for value in values):
        if all(-(2**63) <= int(value) < 2**63 for value in values):
            return ColumnType("int64")
    elif all(re.fullmatch(r"-?\d{1,15}(\.\d+)?([eE][-+]?\d+)?", value) for value in values):
        return ColumnType("float64")
    elif all(value.lower() in ("true", "false") for value in values):
        return ColumnType("bool")
    return ColumnType("text", is_numeric=False)


def _agreed_types(names: Sequence[str], files: Sequence[_Surveyed]) -> dict[str, ColumnType]:
    stored = [dict(each.contents.types) for each in files]
    for each, types in zip(files, stored):
        counts = Counter(name for name, _ in each.contents.types)
        if len(types) < counts.total() and (twice := [x for x in names if counts[x] > 1]):
            raise InvalidArgumentError(f"{each.name} has more than one column named {twice[0]!r}")
    return {name: _agreed_type(name, files, [x.get(name) for x in stored]) for name in names}


def _agreed_type(
    name: str, files: Sequence[_Surveyed], stored: Sequence[ColumnType | None]
) -> ColumnType:
    column = "its array" if name == UNNAMED else f"column {name!r}"
    lacking = [each for each, type in zip(files, stored) if type is None]
    for each in lacking:
        if (value := each.partition.get(name)) is None:
            others = (x.name for x, type in zip(files, stored) if type is not None)
            other = f", which {x} has" if (x := next(others, None)) else ""
            found = ", ".join(repr(key) for key, _ in each.contents.types if key)
            raise InvalidArgumentError(
                f"{each.name} has no column {name!r}{other}; its columns are {found:.400}"
            )
        if value == _NULL_PARTITION:
            raise InvalidArgumentError(f"{each.name}, {column}, row 0 is null, as its folder says")
    by_folder = _partition_type({each.partition[name] for each in lacking})
    pairs = [(each, type or by_folder) for each, type in zip(files, stored)]
    # pandas gives no type to lists that are all empty. Any null in them is found as it is read.
    depths = {len(type.dims) for _, type in pairs if type.is_numeric and type.dims}
    pairs = [x for x in pairs if x[1].element != "null" or len(x[1].dims) not in depths]
    for each, type in pairs:
        if not type.is_numeric:
            raise InvalidArgumentError(
                f"{each.name}, {column} holds {type} from row 0 on, where numbers are needed; "
                "convert it, or name the others in columns="
            )
    # CSV has no types, so 1 in one file and 1.5 in another are both floats.
    typed = [pair for pair in pairs if pair[0].format != "CSV" or pair[1].element not in WIDENING]
    first, agreed = typed[0] if typed else max(pairs, key=lambda x: WIDENING.index(x[1].element))
    for each, type in pairs:
        if isinstance(each.contents, CsvContents) and {type.element, agreed.element} <= {*WIDENING}:
            if limit := each.contents.limits.get((name, agreed.element)):
                raise InvalidArgumentError(limit)
            type = replace(type, element=max(type.element, agreed.element, key=WIDENING.index))
        if not type.agrees_with(agreed):
            raise InvalidArgumentError(
                f"{each.name}, {column} holds {type} from row 0 on, but in {first.name} it holds "
                f"{agreed}; write them with one type"
            )
        dims = tuple(a if a is not None else b for a, b in zip(agreed.dims, type.dims))
        first, agreed = first if dims == agreed.dims else each, replace(agreed, dims=dims)
    return agreed
