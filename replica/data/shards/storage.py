"""Lists, opens and watches files, local or by URL, through fsspec."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import fsspec
import pyarrow as pa

from compiler.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ReplicaError,
)
from replica.data.shards.description import File

_READ_AHEAD_BYTES = 256 << 10
_END_BYTES = 4 << 10
_SAMPLE_BYTES = 1 << 20
_VERSION_KEYS = "ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "created"
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?[^\s'\"]*")
_SECRET_OPTION = re.compile("key|secret|token|password|auth|credential|connection_string", re.I)


def public_name(text: str) -> str:
    """A URL, or a text with URLs in it, without passwords or the query that signs a link."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def is_local(url: str) -> bool:
    return "://" not in url


def absolute_name(name: str) -> str:
    """A URL, or a path that means the same in any working directory."""
    if not (name := name.removeprefix("file://")):
        raise InvalidArgumentError("the path is empty; for the working directory, give '.'")
    return os.path.abspath(os.path.expanduser(name)) if is_local(name) else name


class Listed(NamedTuple):
    """A file, and its path below the folder or the fixed part of the pattern that led to it."""

    file: File
    relative: PurePosixPath
    is_in_folder: bool


class Storage:
    """The file systems of one dataset.

    Args:
        options: For fsspec, as JSON.
        copies_before: On a host other than the client's, the time before which a copy of a local
            file must have been written to stand for it.
    """

    def __init__(self, options: str, copies_before: float | None = None) -> None:
        self._options, self._copies_before = json.loads(options), copies_before

    def _locate(self, url: str) -> tuple[Any, str]:
        options = {} if is_local(url) else {"use_listings_cache": False, **self._options}
        system, path = fsspec.core.url_to_fs(url, **options)
        return system, path

    def list(self, name: str) -> list[Listed]:
        """The files that an `absolute_name` of a file, folder or pattern stands for, sorted."""
        with self.reading(name):
            found = self._list_local(name) if is_local(name) else self._list_remote(name)
        if not found:
            problem = "no file matches" if _is_pattern(name) else "there are no files in"
            raise NotFoundError(f"{problem} {public_name(name)}")
        return sorted(found, key=lambda listed: listed.file.url)

    def _list_local(self, name: str) -> Sequence[Listed]:
        """fsspec's own listing leaves out linked folders, and those that it cannot read."""
        is_pattern = _is_pattern(name) and not os.path.exists(name)
        root = _fixed_part(name) if is_pattern else name if os.path.isdir(name) else None
        found = []
        for match in set(glob.glob(name, recursive=True)) if is_pattern else [name]:
            is_folder = os.path.isdir(match)
            if is_folder and is_pattern and "**" in name:
                continue
            for path in _walk(match) if is_folder else [match]:
                relative = PurePosixPath(os.path.relpath(path, root or os.path.dirname(path)))
                if root is None or not _is_hidden(relative, name):
                    status = os.stat(path)
                    file = File(path, status.st_size, _local_version(status), _end_checksum(path))
                    found.append(Listed(file, relative, is_folder))
        return found

    def _list_remote(self, url: str) -> Sequence[Listed]:
        system, path = self._locate(url)
        is_pattern = _is_pattern(url)
        matches = system.glob(path, detail=True) if is_pattern else {path: system.info(path)}
        if not is_pattern and matches[path]["type"] != "directory":
            name = PurePosixPath(PurePosixPath(public_name(url)).name)
            return [Listed(_remote_file(url, matches[path]), name, False)]
        root, found = _fixed_part(path) if is_pattern else path.rstrip("/"), []
        outer = url[: url.rindex(root)] if root and root in url else None  # it may name a host
        for match, about in matches.items():
            is_folder = about["type"] == "directory"
            if is_folder and "**" in path:
                continue
            for key, info in (
                system.find(match, detail=True) if is_folder else {match: about}
            ).items():
                relative = PurePosixPath(key.removeprefix(root).lstrip("/"))
                if not key.endswith("/") and not _is_hidden(relative, path):
                    full = system.unstrip_protocol(key) if outer is None else outer + key
                    info = system.info(key) if info.get("size") is None else info
                    found.append(Listed(_remote_file(full, info), relative, is_folder))
        return found

    def open(self, file: File) -> Any:
        """Opens a file for reading, in a form that both pyarrow and Python take."""
        if is_local(file.url):
            if self._copies_before is not None and _end_checksum(file.url) != file.checksum:
                raise self._change_error(file)
            return pa.OSFile(file.url)
        system, path = self._locate(file.url)
        return system.open(path, "rb", block_size=_READ_AHEAD_BYTES, cache_type="readahead")

    def check_unchanged(self, file: File) -> None:
        """What was read before this returns is of the file that was listed."""
        if is_local(file.url):
            status = os.stat(file.url)
            is_copy = self._copies_before is not None and status.st_ctime < self._copies_before
            is_same = is_copy or _is_unwritten(file.version, _local_version(status))
            if not is_same or status.st_size != file.size:
                raise self._change_error(file)
        else:
            system, path = self._locate(file.url)
            if _remote_file(file.url, system.info(path)) != file:
                raise self._change_error(file)

    def _change_error(self, file: File) -> FailedPreconditionError:
        is_copy = self._copies_before is not None and is_local(file.url)
        other = ", or is not the file that the client has" if is_copy else ""
        return FailedPreconditionError(
            f"{public_name(file.url)} has changed during the run{other}; write new data under "
            "another name, or between runs"
        )

    def checksum(self, file: File, nbytes: int) -> int:
        """The CRC of a file, or if it is larger than `nbytes`, of evenly spaced parts of it."""
        part = min(nbytes // 2, _SAMPLE_BYTES)
        starts: Sequence[int] = range(0, file.size, part)
        if file.size > nbytes:
            count = nbytes // part
            starts = [(file.size - part) * n // (count - 1) for n in range(count)]
        checksum = 0
        with self.reading(file), self.open(file) as stream:
            for start in starts:
                stream.seek(start)
                checksum = zlib.crc32(stream.read(part), checksum)
            self.check_unchanged(file)
        return checksum

    @contextlib.contextmanager
    def reading(self, what: File | str, place: str = "") -> Iterator[None]:
        """Turns any library's error into one that names the file, and holds no credentials."""
        name = public_name(what if isinstance(what, str) else what.url)
        try:
            try:
                yield
            except Exception:
                if isinstance(what, File):  # if it has changed, that is the cause
                    self.check_unchanged(what)
                raise
        except (ReplicaError, MemoryError):
            raise
        except FileNotFoundError as error:
            if isinstance(what, File):
                raise FailedPreconditionError(self._missing(what)) from None
            cause = f" ({self._public(error.__cause__)})" if error.__cause__ else ""
            missing = error.filename if error.filename and is_local(what) else name
            raise NotFoundError(f"there is no file or folder {missing}{cause}") from None
        except Exception as error:
            problem = self._public(error)
            raise InvalidArgumentError(f"{name}{place} cannot be read: {problem}") from None

    def _missing(self, file: File) -> str:
        if self._copies_before is None or not is_local(file.url):
            return f"{public_name(file.url)} was removed during the run"
        return (
            f"there is no file {file.url}; put the files at the same paths on every host, or pass "
            "read_by_workers=False to have the client read them"
        )

    def _public(self, error: BaseException) -> str:
        text = public_name(str(error).strip() or type(error).__name__)
        for secret in _secrets(self._options):
            text = text.replace(secret, "***")
        return text


def _secrets(options: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(options, dict):
        for key, value in options.items():
            yield from _secrets(value, is_secret or bool(_SECRET_OPTION.search(key)))
    elif is_secret and isinstance(options, str) and options:
        yield options


def _is_pattern(name: str) -> bool:
    return glob.has_magic(public_name(name).split("://", 1)[-1])


def _fixed_part(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0] or "/"


def _is_hidden(relative: PurePosixPath, pattern: str) -> bool:
    """Whether writers mean it to be passed over, as `_SUCCESS`, and the pattern does not ask."""
    marks = tuple(mark for mark in "._" if not _is_pattern(pattern) or not _asks(pattern, mark))
    return any(part.startswith(marks) and not _is_partition(part) for part in relative.parts)


def _asks(pattern: str, mark: str) -> bool:
    return f"/{mark}" in pattern.removeprefix(_fixed_part(pattern))


def _is_partition(part: str) -> bool:
    return "=" in part and not part.startswith(".")


def _walk(folder: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if not _is_hidden(PurePosixPath(entry.name), ""):
                yield from _walk(entry.path) if entry.is_dir() else [entry.path]


def _local_version(status: os.stat_result) -> str:
    attributes = status.st_nlink, status.st_mode, status.st_uid, status.st_gid
    return f"{status.st_ino}:{status.st_mtime_ns}/{attributes}/{status.st_ctime_ns}"


def _is_unwritten(then: str, now: str) -> bool:
    """Only the change time shows a write that is backdated, but links and chmod move it too."""
    (identity, attributes, _), (new_identity, new_attributes, _) = then.split("/"), now.split("/")
    return then == now or (identity == new_identity and attributes != new_attributes)


def _end_checksum(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        head = file.read(_END_BYTES)
        file.seek(max(0, file.seek(0, os.SEEK_END) - _END_BYTES))
        return zlib.crc32(head + file.read(_END_BYTES))


def _remote_file(url: str, info: dict[str, Any]) -> File:
    if info.get("size") is None:
        raise ValueError("the server does not give its size, so it cannot be read in parts")
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    if isinstance(version, datetime):  # a listing may give as a number what `info` gives so
        version = version.timestamp()
    return File(url, int(info["size"]), str(version).strip('"'))
