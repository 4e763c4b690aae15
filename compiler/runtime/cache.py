"""Keeps compiled programs on disk, so that another process need not compile them again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import llvmlite
import numpy as np
import platformdirs

import compiler
from compiler.hlo.instruction import Computation
from compiler.hlo.values import Literal
from compiler.runtime.fingerprint import fingerprint
from compiler.runtime.program import Program

MAX_BYTES = 1 << 30
_SWEEPS_PER_FILLING = 64
_SUFFIX = ".program"
_DIGEST_BYTES = 32

_log = logging.getLogger("replica.compiler")


@dataclass(frozen=True)
class Cache:
    """A folder of programs, each named by its key and led by a digest of itself and that key.

    Entries hold code that will be run, so a folder that others can write is not used. No failure
    here fails a compilation: the program is just compiled again.
    """

    folder: Path
    max_bytes: int = MAX_BYTES

    @staticmethod
    def default() -> Cache:
        """The one under `REPLICA_CACHE_DIR`, or else under the user's cache folder."""
        root = os.environ.get("REPLICA_CACHE_DIR") or platformdirs.user_cache_dir("replica")
        return Cache(Path(root, "programs"))

    def get(self, key: str) -> Program | None:
        path = self.folder / (key + _SUFFIX)
        try:
            entry = path.read_bytes() if self._is_private() else b""
            os.utime(path)
        except OSError:
            return None
        digest, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return Program.from_bytes(data) if digest == _digest(key, data) else None

    def put(self, key: str, program: Program) -> None:
        if len(program.constants) > self.max_bytes // 8:
            return
        data = program.to_bytes()
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._is_private():
                raise PermissionError("others own it or can write to it")
            descriptor, unfinished = tempfile.mkstemp(dir=self.folder)
            with open(descriptor, "wb") as file:
                file.write(_digest(key, data) + data)
            os.replace(unfinished, self.folder / (key + _SUFFIX))
            # Listing the folder is slow, so keys draw lots for it, in proportion to their size.
            if int(key, 16) % self.max_bytes < len(data) * _SWEEPS_PER_FILLING:
                self._sweep()
        except OSError as error:
            _warn_once(self.folder, error.strerror or str(error))

    def _is_private(self) -> bool:
        status = self.folder.stat()
        return status.st_uid == os.geteuid() and not status.st_mode & 0o022

    def _sweep(self) -> None:
        """Deletes the least recently used entries, leaving room until the next sweep."""
        entries = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):  # another process may be sweeping too
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self.max_bytes * 3 // 4:
                Path(path).unlink(missing_ok=True)


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    advice = "REPLICA_CACHE_DIR names another place"
    _log.warning("cannot use %s as the compile cache (%s); %s", folder, reason, advice)


def cache_key(computation: Computation, *settings: object) -> str:
    """Differs whenever the computation, the `repr` of a setting, or the compiler does."""
    numbers: dict[object, int] = {}
    digest = hashlib.sha256(_compiler_version() + repr(settings).encode())
    for each in computation.walk():
        lines = [repr((each.name, dict(each.header)))]
        for x in each.instructions:
            numbers[x] = len(lines)
            attributes = [_spelled(value, numbers) for value in x.attributes.values()]
            operands = [numbers[operand] for operand in x.operands]
            lines.append(repr((x.op.name, [*x.attributes], attributes, operands, x.name, x.source)))
        numbers[each] = -len(numbers)
        digest.update(f"{lines}{numbers[each.root]}".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _spelled(attribute: object, numbers: dict[object, int]) -> object:
    """Something whose `repr` tells all of an attribute's value."""
    if isinstance(attribute, Literal):
        data = attribute.data
        return attribute.shape, data if len(data) <= 16 else hashlib.sha256(data).digest()
    if isinstance(attribute, Computation):
        return numbers[attribute]
    if isinstance(attribute, tuple) and attribute and isinstance(attribute[0], Computation):
        return [numbers[computation] for computation in attribute]
    return attribute


@functools.cache
def _compiler_version() -> bytes:
    """A process that cannot tell which compiler it runs shares no entry with another."""
    sources = fingerprint(compiler) or os.urandom(_DIGEST_BYTES)
    return f"{llvmlite.__version__} {np.__version__} ".encode() + sources


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
