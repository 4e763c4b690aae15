"""The record of one execution: all that is needed to run it again, and what it gave.

The file is a ZIP archive of `manifest.json`, `computation.hlo` and one member of raw, row-major,
little-endian bytes per array. The archive's checksums catch damage.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import reprlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError, NotFoundError, ReplicaError, UnimplementedError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.values import HostValue, flatten, shape_of, unflatten
from compiler.runtime.abi import Entry
from compiler.runtime.program import Program
from replica.client.running.executable import Executable
from replica.protocol.messages import RunTiming
from replica.protocol.packing import arrays_of

FORMAT = "replica snapshot"
VERSION = 1


@dataclass(frozen=True, eq=False)
class ReplicaRecord:
    """What went into one replica, and what came out.

    Attributes:
        infeed: The values that the run consumed, in order.
        received: Likewise, each with the number of its channel.
        returned: The arrays that each call back into Python gave, with the callback's index.
    """

    arguments: tuple[HostValue, ...]
    infeed: tuple[HostValue, ...]
    received: tuple[tuple[int, HostValue], ...]
    returned: tuple[tuple[int, HostValue], ...]
    result: HostValue

    def __repr__(self) -> str:
        taken = len(self.infeed) + len(self.received) + len(self.returned)
        return (
            f"<ReplicaRecord: {len(self.arguments)} argument(s) and {taken} other value(s) in, "
            f"{shape_of(self.result)} out>"
        )


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One execution. `Client.replay` runs it again, as does `replica replay` once it is saved.

    Attributes:
        computation: As it was given.
        records: By replica.
        target: The CPU level that it ran on.
    """

    computation: Computation
    records: tuple[ReplicaRecord, ...]
    seed: int
    target: str
    flush_subnormals: bool = False

    def __repr__(self) -> str:
        return f"<Snapshot of {self.computation.name} on {self.replicas} replica(s)>"

    @property
    def replicas(self) -> int:
        """How many ran."""
        return len(self.records)

    @property
    def arguments(self) -> tuple[HostValue, ...]:
        """Those of replica 0."""
        return self.records[0].arguments

    @property
    def result(self) -> HostValue:
        """That of the first replica that kept one."""
        results = (record.result for record in self.records)
        return next((r for r in results if not (isinstance(r, tuple) and not r)), ())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces the file only once the new one is whole."""
        partial = Path(f"{os.fspath(path)}.{os.getpid()}.partial")
        try:
            with zipfile.ZipFile(partial, "w") as archive:
                self._write(archive)
            partial.replace(path)
        except OSError as error:  # it would name the partial file
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def _write(self, archive: zipfile.ZipFile) -> None:
        numbers = itertools.count()

        def stored(value: HostValue) -> list[Any]:
            for leaf in flatten(value):
                archive.writestr(f"arrays/{next(numbers)}", leaf.tobytes())
            return shape_of(value).to_plain()

        replicas = [
            {
                "arguments": [stored(value) for value in record.arguments],
                "infeed": [stored(value) for value in record.infeed],
                "received": [[channel, stored(value)] for channel, value in record.received],
                "returned": [[index, stored(arrays)] for index, arrays in record.returned],
                "result": stored(record.result),
            }
            for record in self.records
        ]
        settings = {key: getattr(self, key) for key in ("seed", "target", "flush_subnormals")}
        manifest = {"format": FORMAT, "version": VERSION, **settings, "replicas": replicas}
        archive.writestr("manifest.json", json.dumps(manifest))
        archive.writestr("computation.hlo", self.computation.as_hlo_text())


def difference(replayed: HostValue, recorded: HostValue) -> str | None:
    """The first element whose bits differ, if any."""
    for number, (got, want) in enumerate(zip(flatten(replayed), flatten(recorded))):
        if got.tobytes() != want.tobytes():
            pairs = enumerate(zip(got.flat, want.flat))
            index = next((i for i, (a, b) in pairs if a.tobytes() != b.tobytes()), None)
            if index is None:
                return f"result array {number} differs in shape from the recording"
            return (
                f"result array {number} differs: element {index} is {got.flat[index]}, "
                f"but {want.flat[index]} was recorded"
            )
    return None


def record(
    executable: Executable,
    seed: int,
    arguments: Sequence[Sequence[HostValue]],
    results: Sequence[HostValue],
    timings: Sequence[RunTiming],
) -> Snapshot:
    program, flush = executable._program, executable.options.flush_subnormals
    records = tuple(
        _replica_record(program, *own) for own in zip(arguments, timings, results, strict=True)
    )
    return Snapshot(executable.computation, records, seed, program.target, flush)


def _replica_record(
    program: Program, arguments: Sequence[HostValue], timed: RunTiming, result: HostValue
) -> ReplicaRecord:
    infeed, received, returned = [], [], []
    for consumed in timed.consumed:
        site = program.sites[consumed.site]
        leaves = tuple(leaf.copy() for leaf in arrays_of(consumed.leaves, site.results))
        if site.shape is None:
            assert site.callback is not None
            returned.append((site.callback, leaves))
        elif site.entry is Entry.INFEED:
            infeed.append(unflatten(site.shape, leaves))
        else:
            received.append((site.channel, unflatten(site.shape, leaves)))
    return ReplicaRecord(tuple(arguments), tuple(infeed), tuple(received), tuple(returned), result)


def load_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    """Reads what `Snapshot.save` wrote. It needs no cluster."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"expected the path of a snapshot, got {reprlib.repr(path)}")
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive)
    except FileNotFoundError:
        raise NotFoundError(f"there is no snapshot at {os.fspath(path)}") from None
    except UnimplementedError as error:
        raise UnimplementedError(f"{os.fspath(path)}: {error}") from None
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, OSError),
        *(ValueError, TypeError, LookupError, AttributeError, RuntimeError, ReplicaError),
    ) as error:
        raise InvalidArgumentError(
            f"{os.fspath(path)} is not a snapshot, or is truncated or damaged: {error}"
        ) from None


def _read(archive: zipfile.ZipFile) -> Snapshot:
    from compiler.text.parser import parse_printed  # not paid for by a client's start

    manifest = json.loads(archive.read("manifest.json"))
    if manifest["format"] != FORMAT or not manifest["replicas"]:
        raise ValueError("its manifest describes no execution")
    if manifest["version"] != VERSION:
        raise UnimplementedError(
            f"this snapshot has format version {manifest['version']}, but this release of replica "
            f"reads version {VERSION}"
        )
    members: Iterator[bytes] = (archive.read(f"arrays/{number}") for number in itertools.count())

    def loaded(plain: list[Any]) -> HostValue:
        shape = Shape.from_plain(plain)
        leaves = (np.frombuffer(next(members), s.dtype).reshape(s.dims) for s in shape.leaves())
        return unflatten(shape, [leaf.copy() for leaf in leaves])

    records = tuple(
        ReplicaRecord(
            tuple(map(loaded, replica["arguments"])),
            tuple(map(loaded, replica["infeed"])),
            tuple((int(channel), loaded(value)) for channel, value in replica["received"]),
            tuple((int(index), loaded(arrays)) for index, arrays in replica["returned"]),
            loaded(replica["result"]),
        )
        for replica in manifest["replicas"]
    )
    settings = int(manifest["seed"]), str(manifest["target"]), bool(manifest["flush_subnormals"])
    return Snapshot(parse_printed(archive.read("computation.hlo").decode()), records, *settings)
