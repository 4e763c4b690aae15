"""`OutputFile`: gathers a run's rows in a hidden file, and gives them their name once all are in.

Rows are appended in the order in which they were fed, so a checkpoint needs only their count and
their checksum. The hidden file is laid out as a `.npy` file, which is often all that is wanted.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import reprlib
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from compiler.hlo.types import Array
from replica.data.columns import PADDING
from replica.data.sources import BatchSource
from replica.training.files import checksum_of, locked, sync_folder
from replica.training.writing.formats import RecordLayout

_BLOCK_BYTES = 16 << 20  # read back at a time, and so the size of a row group
_PLACED_ROWS = 1 << 16  # put in input order at a time


def checked_path(name: object) -> Path:
    """The file that `write_to` names."""
    if not isinstance(name, str | os.PathLike) or "://" in str(name):
        raise InvalidArgumentError(f"write_to must be a local path, got {reprlib.repr(name)}")
    path = Path(name).expanduser().absolute()
    if path.suffix.lower() not in (".npy", ".parquet", ".pq") or path.is_dir():
        raise InvalidArgumentError(f"write_to must name a .npy or .parquet file, got {path}")
    if path.suffix.lower() != ".npy" and not importlib.util.find_spec("pyarrow"):
        raise FailedPreconditionError("writing Parquet needs replica's extra `data`")
    return path


class OutputFile(contextlib.ExitStack):
    """The file of `write_to`, from `begin` through `append` and `seal` to `publish`.

    Args:
        is_resumable: Whether a checkpoint may refer to the rows, so that they outlive a failure.
    """

    def __init__(self, path: Path, layout: RecordLayout, *, is_resumable: bool) -> None:
        super().__init__()
        self._is_npy, self._layout = path.suffix.lower() == ".npy", layout
        if not self._is_npy:
            layout.arrow_schema()
        self._path = path = path.resolve()
        self._partial, self._draft = (path.with_name(f".{path.name}.{x}") for x in ("rows", "new"))
        self._start = len(layout.npy_header(0))
        self._steps = self._rows = self._checksum = 0
        self._whole: Path | None = None  # once it is sealed
        self._sealed: list[int | None] | None = None  # the size and checksum of that
        self._is_resumable = self._keeps_rows = is_resumable
        with self._writing(), contextlib.ExitStack() as stack:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(self._partial, f"another run is writing {path}"))
            self._file = self._partial.open("r+b")
            stack.callback(self._clean_up)
            self.push(stack.pop_all())

    def begin(self) -> None:
        """Drops whatever follows the rows that are known."""
        rows = 0 if self.is_sealed else self._rows
        with self._writing():
            self._file.truncate(end := self._start + rows * self._layout.dtype.itemsize)
            self._file.seek(end)

    def append(self, leaves: Sequence[Array]) -> None:
        """Takes the counts of real rows and then the outputs, each by step and replica."""
        records = self._layout.pack(leaves[0], leaves[1:])
        data = records.view(np.uint8).data if records.nbytes else b""
        with self._writing():
            self._file.write(data)
        self._steps, self._rows = self._steps + len(leaves[0]), self._rows + len(records)
        self._checksum = zlib.crc32(data, self._checksum)

    def sync(self) -> dict[str, Any]:
        """Puts the rows on the disk, and returns what a checkpoint keeps about them."""
        with self._writing():
            _sync(self._file)
            sync_folder(self._path.parent)
        known = {"rows": self._rows, "checksum": self._checksum, "sealed": self._sealed}
        return {"path": str(self._path), "type": str(self._layout.dtype), **known}

    def restore(self, saved: dict[str, Any], steps: int, has_more: Callable[[], bool]) -> str:
        """Takes up the rows that `sync` described. Returns why it cannot, or else ""."""
        if saved["type"] != str(self._layout.dtype):
            return f"wrote rows of {saved['type']}, and they are now {self._layout.dtype}"
        self._steps, self._rows, self._checksum = steps, saved["rows"], saved["checksum"]
        with self._writing():
            self._file.seek(self._start)
            if checksum_of(self._file, self._rows * self._layout.dtype.itemsize) == self._checksum:
                return ""
        if (sealed := saved["sealed"]) and has_more():
            return f"has finished {saved['path']}, to which no rows can be added"
        with self._writing():
            if sealed and self._path.exists() and _fingerprint(self._path) == sealed:
                self._whole, self._sealed = self._path, sealed
                return ""
        holder = self._path if sealed else self._partial
        return f"wrote {self._rows:,} rows for {saved['path']}, which {holder} does not hold"

    @property
    def is_sealed(self) -> bool:
        return self._whole is not None

    def seal(self, shuffled: BatchSource | None, *, may_go_on: bool) -> None:
        """Makes the whole file, under another name.

        Args:
            shuffled: The source, if it gave the rows in another order than its own.
            may_go_on: Whether a checkpoint would have steps left.
        """
        file: IO[bytes]
        rows: IO[bytes]
        with self._writing(), contextlib.ExitStack() as stack:
            header, rows = self._layout.npy_header(self._rows), self._file
            if self._is_npy and not shuffled and not (may_go_on and self._is_resumable):
                self._whole, file = self._partial, rows
                file.seek(0)
                file.write(header)
            else:
                self._whole, file = self._draft, stack.enter_context(self._draft.open("wb"))
                if shuffled:
                    rows = stack.enter_context(tempfile.TemporaryFile(dir=self._path.parent))
                    self._unshuffle(shuffled, rows)
                if self._is_npy:
                    file.write(header)
                    file.writelines(self._blocks(rows))
                else:
                    dtype = self._layout.dtype
                    row_groups = (np.frombuffer(block, dtype) for block in self._blocks(rows))
                    self._layout.write_parquet(file, row_groups)
            _sync(file)
            self._sealed = _fingerprint(self._whole) if self._is_resumable else None

    def publish(self, *, may_go_on: bool) -> None:
        assert self._whole
        with self._writing():
            self._whole.replace(self._path)
            sync_folder(self._path.parent)
        self._keeps_rows &= may_go_on

    def _blocks(self, file: IO[bytes]) -> Iterator[bytes]:
        size = self._layout.dtype.itemsize
        file.seek(self._start)
        while block := file.read(max(size, _BLOCK_BYTES - _BLOCK_BYTES % max(1, size))):
            yield block

    def _unshuffle(self, source: BatchSource, target: IO[bytes]) -> None:
        steps, size = source.steps_per_epoch or 1, self._layout.dtype.itemsize
        epochs, rest = divmod(self._steps, steps)
        if rest:
            raise FailedPreconditionError(
                f"write_to needs every row, but the callback stopped the run {rest:,} step(s) "
                f"into shuffled epoch {epochs}; stop at the end of an epoch, or do not shuffle"
            )
        self._file.seek(self._start)
        count, descriptor = (
            max(1, _PLACED_ROWS * steps * epochs // max(1, self._rows)),
            target.fileno(),
        )
        for epoch in range(epochs):
            start = self._start + epoch * (self._rows // epochs) * size
            for step in range(0, steps, count):
                rows = source.input_rows(epoch * steps + step, min(count, steps - step))
                for offset in (start + rows[rows != PADDING] * size).tolist():
                    _write_at(descriptor, self._file.read(size), offset)

    def _clean_up(self) -> None:
        with contextlib.suppress(OSError), self._file:  # an earlier error says more
            status = os.fstat(self._file.fileno())
            if os.path.samestat(status, self._partial.stat()):  # or another run may have the name
                self._draft.unlink(missing_ok=True)
                if not self._keeps_rows or max(status.st_size, self._file.tell()) <= self._start:
                    self._partial.unlink()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ResourceExhaustedError(
                f"{self._path} could not be written: {error.strerror or error}. Any earlier file "
                "of that name is as it was"
            ) from None


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    while (written := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = data[written:], offset + written


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _fingerprint(path: Path) -> list[int | None]:
    with path.open("rb") as file:
        return [size := path.stat().st_size, checksum_of(file, size)]
