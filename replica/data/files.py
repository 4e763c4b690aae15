"""Opens `.npy` and `.npz` files as arrays, without reading them where the format allows."""

from __future__ import annotations

import contextlib
import fcntl
import io
import math
import os
import signal
import struct
import time
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Self

import numpy as np
from numpy.lib import format as npy

from compiler.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from compiler.hlo.types import Array
from replica.data.columns import split_fields
from replica.trees import Tree

_ZIP_MAGIC = b"PK"
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_HEADER_LENGTH = struct.Struct("<I")  # from version 2.0 on
_MAX_HEADER_BYTES = 1 << 20
_MAX_VERIFIED_BYTES = 256 << 20
_WRITER_SECONDS = 1.0
_TIMESTAMP_SECONDS = 2  # the coarsest that file systems keep


class MappedFile:
    """A file that is mapped into memory, and so must not change while its arrays are read."""

    def __init__(self, path: Path, *, is_writable: bool = False) -> None:
        self.path, self._is_writable = path, is_writable
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self._was_leased = False  # at the last read

    def __reduce__(self) -> tuple[type[Self], tuple[Path]]:
        return type(self), (self.path,)

    def has_changed(self) -> bool:
        """Whether it was written to. Replacing or removing its name leaves the mapping whole."""
        then, now = self._status, os.fstat(self._descriptor)
        is_touched = now.st_mtime_ns != then.st_mtime_ns and not self._is_writable
        return is_touched or now.st_size != then.st_size

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        with self._leased():
            self._check()
            yield
            self._check()

    @contextlib.contextmanager
    def _leased(self) -> Iterator[None]:
        """Has the kernel hold up any writer, since reading a truncated mapping raises SIGBUS.

        It grants that only to the file's owner, on most but not all file systems, and while nobody
        has the file open for writing.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                own = stack.enter_context(open(f"/proc/self/fd/{self._descriptor}", "rb", 0))
                self._take_lease(own)
                stack.callback(_end_lease, own)
            yield

    def _take_lease(self, file: IO[bytes]) -> None:
        """Waits for a new writer: the last lease may have held it up just as it would truncate."""
        deadline = time.monotonic() + _WRITER_SECONDS * self._was_leased
        self._was_leased = False
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end the process
        while True:
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                self._was_leased = True
                return
            except BlockingIOError:
                if self.has_changed() or time.monotonic() >= deadline:
                    raise
                time.sleep(0.001)

    def _check(self) -> None:
        if self.has_changed():
            raise FailedPreconditionError(
                f"{self.path} was written to while a Dataset was using it; save new data under "
                "another name, or open it again afterwards"
            )


def _end_lease(file: IO[bytes]) -> None:
    """Closing would leave it to a forked child. The kernel ends one that keeps a writer waiting."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)


@contextlib.contextmanager
def unchanged(files: Iterable[MappedFile]) -> Iterator[None]:
    """Surrounds each read of the files' arrays, and raises an error if one has changed."""
    with contextlib.ExitStack() as stack:
        for file in files:
            stack.enter_context(file.unchanged())
        yield


def memmap_behind(array: Any) -> np.memmap[Any, Any] | None:
    """The mapping of a file that an array is a view of."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.mode:
            return array
        array = array.base
    return None


def file_behind(array: Any) -> MappedFile | None:
    """The file of an array that the user has mapped, as with `np.load(mmap_mode="r")`."""
    if (mapping := memmap_behind(array)) is not None and mapping.filename:
        with contextlib.suppress(OSError):  # no name leads to it any more
            return MappedFile(Path(mapping.filename), is_writable=mapping.mode in ("r+", "w+"))
    return None


class ArrayFile(MappedFile):
    """The array of a `.npy` file, or those of a `.npz` file by name. The content says which."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        path, now = Path(name).expanduser().absolute(), time.time()
        try:
            super().__init__(path)
            with self.unchanged(), open(self._descriptor, "rb", closefd=False) as file:
                self.arrays = _arrays(file, self._status.st_size)
        except FileNotFoundError:
            raise NotFoundError(f"there is no file {path}") from None
        except (OSError, ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
            raise InvalidArgumentError(f"{path} cannot be read: {error}") from None
        # Another write so soon after the last could leave the timestamp as it is.
        self._was_fresh = abs(now - self._status.st_mtime) < _TIMESTAMP_SECONDS

    def current(self) -> ArrayFile:
        """This, or the file opened again if it may have been saved again."""
        try:
            is_replaced = not os.path.samestat(self._status, self.path.stat())
        except OSError:
            return self
        return (
            ArrayFile(self.path) if is_replaced or self._was_fresh or self.has_changed() else self
        )


def _arrays(file: IO[bytes], nbytes: int) -> Tree:
    magic = file.read(len(npy.MAGIC_PREFIX))
    if magic == npy.MAGIC_PREFIX:
        return split_fields(_mapped(file, 0, nbytes))
    if magic.startswith(_ZIP_MAGIC):
        return {key: split_fields(x) for key, x in _members(file).items()}
    raise ValueError(
        "it is not a file from np.save or np.savez; load it yourself, and pass the arrays"
    )


def _members(file: IO[bytes]) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename or name.startswith("__MACOSX/"):
                continue
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset)
                start = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + file.tell()
                arrays[name] = _mapped(file, start, member.file_size)
                _verify(archive, member)
            else:
                with archive.open(member) as compressed:
                    arrays[name] = npy.read_array(compressed, max_header_size=_MAX_HEADER_BYTES)
    return arrays


def _verify(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Reading to its end checks its CRC, as `np.load` does. A large one is not read whole."""
    if member.file_size <= _MAX_VERIFIED_BYTES:
        with archive.open(member) as stored:
            while stored.read(1 << 20):
                pass


def _mapped(file: IO[bytes], start: int, nbytes: int) -> Array:
    file.seek(start)
    dims, is_column_major, dtype = _header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects; save arrays of numbers")
    offset = file.tell()
    needed, present = dtype.itemsize * math.prod(dims), start + nbytes - offset
    if present < needed:
        raise ValueError(f"it is cut short, with {present:,} of its {needed:,} bytes of data")
    file.seek(offset + needed)
    if present > needed and file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
        raise ValueError("it holds one array after another; join them, and save that")
    if not needed:
        return np.empty(dims, dtype)
    return np.asarray(np.memmap(file, dtype, "r", offset, dims, "F" if is_column_major else "C"))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = npy.read_magic(file)
    if version == (1, 0):
        return npy.read_array_header_1_0(file, _MAX_HEADER_BYTES)
    if version == (3, 0):  # 2.0 in UTF-8, for which NumPy offers no reader; escapes mean the same
        length = int.from_bytes(file.read(_HEADER_LENGTH.size), "little")
        text = file.read(min(length, _MAX_HEADER_BYTES + 1)).decode()
        escaped = text.encode("ascii", "backslashreplace")
        file = io.BytesIO(_HEADER_LENGTH.pack(len(escaped)) + escaped)
    elif version != (2, 0):
        raise ValueError(f"its format version {version[0]}.{version[1]} is unknown")
    return npy.read_array_header_2_0(file, _MAX_HEADER_BYTES)
