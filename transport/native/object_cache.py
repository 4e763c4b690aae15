"""Keeps the native library's object code on disk, so that a process starts without compiling it.

Like bytecode it lies in `__pycache__`, where only those who could change the source can change it.
If that cannot be written, it lies in the user's own cache directory.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def stashed(name: str, key: bytes, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from a file if one was made under this key and is undamaged."""
    for directory in _directories():
        with contextlib.suppress(OSError):
            return _read(directory / name, key) or _build_into(directory / name, key, build)
    return build()


def _directories() -> Iterator[Path]:
    yield Path(__file__).with_name("__pycache__")
    import platformdirs

    directory = Path(os.environ.get("REPLICA_CACHE_DIR") or platformdirs.user_cache_dir("replica"))
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            yield directory


def _read(path: Path, key: bytes) -> bytes | None:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    digest, code = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return code if digest == hashlib.sha256(key + code).digest() else None


def _build_into(path: Path, key: bytes, build: Callable[[], bytes]) -> bytes:
    """Of the processes that start together, one builds. The digest exposes a half-written file."""
    path.parent.mkdir(exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if (code := _read(path, key)) is None:
            code = build()
            file.write(hashlib.sha256(key + code).digest() + code)
            file.truncate()
        return code
