"""Keeps the last two checkpoints of a run, each whole in a folder of its own.

Saves take turns between the two slots, and touch nothing in the other one. So no crash, full disk
or single damaged file costs both. A slot counts once its manifest has been renamed into place.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from compiler.errors import FailedPreconditionError, ResourceExhaustedError
from compiler.hlo.shape import Shape
from compiler.hlo.types import TYPES_BY_NAME, Array, element_type
from replica.training.outputs import OutputLog, Span
from replica.training.sources import Position

_log = logging.getLogger("replica.checkpoints")

FORMAT_VERSION = 1
_MANIFEST, _STATE, _OUTPUTS = "manifest.json", "state.safetensors", "outputs.bin"


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on.

    Attributes:
        run: Plain values that say which run this is; see `replica.training.resuming`.
        state: Each leaf by name. Those named in `stacked` have a leading replica axis.
    """

    position: Position
    run: Mapping[str, Any]
    state: Mapping[str, Array]
    stacked: list[str]
    outputs: OutputLog


class _DamagedError(Exception):
    pass


class _Slot:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._output_bytes = self._output_checksum = 0  # of what is known to be on disk

    def manifest(self) -> dict[str, Any] | None:
        try:
            document = json.loads((self.path / _MANIFEST).read_bytes())
            version, checksum = document["version"], document.pop("checksum")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise _DamagedError(f"{_MANIFEST} cannot be read ({error!r})") from None
        if checksum != _checksum_of(document):
            raise _DamagedError(f"{_MANIFEST} does not match its checksum")
        if version != FORMAT_VERSION:
            raise FailedPreconditionError(
                f"{self.path} has format version {version}, but this release reads version "
                f"{FORMAT_VERSION}; upgrade replica-runtime"
            )
        return dict(document)

    def load(self, manifest: dict[str, Any]) -> Checkpoint:
        data = self._read(_STATE, manifest)
        tensors = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
        state = {}
        for name, entry in manifest["state"].items():
            shape = _shape(entry)
            state[name] = np.frombuffer(tensors[name]["data"], shape.dtype).reshape(shape.dims)
        spans = [
            Span(span["replicas"], tuple(map(_shape, span["shapes"])), span["steps"])
            for span in manifest["outputs"]
        ]
        outputs = OutputLog(spans, bytearray(self._read(_OUTPUTS, manifest)))
        self._output_bytes, self._output_checksum = manifest["files"][_OUTPUTS]
        position = Position(**manifest["position"])
        return Checkpoint(position, manifest["run"], state, manifest["stacked"], outputs)

    def _read(self, name: str, manifest: dict[str, Any]) -> bytes:
        nbytes, checksum = manifest["files"][name]
        try:
            with (self.path / name).open("rb") as file:
                data = file.read(nbytes)
        except OSError as error:
            raise _DamagedError(f"{name} cannot be read ({error.strerror})") from None
        if (len(data), zlib.crc32(data)) != (nbytes, checksum):
            raise _DamagedError(f"{name} does not match its checksum")
        return data

    def save(self, checkpoint: Checkpoint) -> None:
        if not self.path.exists():
            self.path.mkdir()
            _sync(self.path.parent)
        (self.path / _MANIFEST).unlink(missing_ok=True)
        state = safetensors.numpy.save({k: _storable(x) for k, x in checkpoint.state.items()})
        _write(self.path / _STATE, state)
        self._extend_outputs(checkpoint.outputs.records)
        files = {
            _STATE: [len(state), zlib.crc32(state)],
            _OUTPUTS: [self._output_bytes, self._output_checksum],
        }
        document = {**_manifest(checkpoint), "files": files}
        text = json.dumps({**document, "checksum": _checksum_of(document)}, indent=1) + "\n"
        _write(draft := self.path / f"{_MANIFEST}.new", text.encode())
        draft.replace(self.path / _MANIFEST)
        _sync(self.path)

    def _extend_outputs(self, records: bytearray) -> None:
        path = self.path / _OUTPUTS
        if not path.exists() or path.stat().st_size < self._output_bytes:
            self._output_bytes = self._output_checksum = 0
        new = bytes(records[self._output_bytes :])
        _write(path, new, self._output_bytes)
        self._output_bytes = len(records)
        self._output_checksum = zlib.crc32(new, self._output_checksum)


class CheckpointFolder:
    """A run's checkpoints. `opened` makes one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._slots = [_Slot(path / "a"), _Slot(path / "b")]  # the next to be written is first

    def latest(self) -> Checkpoint | None:
        """The newest that is whole, or None if none was ever completed."""
        manifests, damage = {}, list[str]()
        for slot in self._slots:
            with _noting_damage(slot, damage):
                if manifest := slot.manifest():
                    manifests[slot] = manifest
        for slot in sorted(manifests, key=lambda s: manifests[s]["position"]["step"], reverse=True):
            with _noting_damage(slot, damage):
                checkpoint = slot.load(manifests[slot])
                self._slots.sort(key=lambda other: other is slot)
                for problem in damage:
                    _log.warning("%s; going on from step %d", problem, checkpoint.position.step)
                return checkpoint
        if damage:
            raise FailedPreconditionError(
                f"no checkpoint is whole: {'; '.join(damage)}; remove {self.path} to start again"
            )
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        try:
            self._slots[0].save(checkpoint)
        except OSError as error:
            raise ResourceExhaustedError(
                f"the checkpoint of step {checkpoint.position.step:,} could not be written to "
                f"{self.path}: {error.strerror}. The one before is whole; mend this and run again"
            ) from None
        self._slots.reverse()


@contextlib.contextmanager
def opened(name: str | os.PathLike[str]) -> Iterator[CheckpointFolder]:
    """Makes the folder if need be, and keeps other runs out of it."""
    path = Path(name).expanduser().absolute()
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((path / "lock").open("ab"))
        except OSError as error:
            raise FailedPreconditionError(
                f"checkpoint must be a folder that can be written, got {path}: {error.strerror}"
            ) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a forked loader may have it open
        except BlockingIOError:
            raise FailedPreconditionError(
                f"another run is using the checkpoints in {path}"
            ) from None
        except OSError as error:  # as on some cluster file systems
            _log.info("%s cannot be locked: %s", path, error.strerror)
        yield CheckpointFolder(path)


@contextlib.contextmanager
def _noting_damage(slot: _Slot, damage: list[str]) -> Iterator[None]:
    try:
        yield
    except _DamagedError as error:
        damage.append(f"in {slot.path}, {error}")


def _manifest(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "position": checkpoint.position._asdict(),
        "run": checkpoint.run,
        "state": {k: _entry(Shape(x.dtype, x.shape)) for k, x in checkpoint.state.items()},
        "stacked": checkpoint.stacked,
        "outputs": [
            {"replicas": s.replicas, "steps": s.steps, "shapes": list(map(_entry, s.shapes))}
            for s in checkpoint.outputs.spans
        ],
    }


def _entry(shape: Shape) -> list[Any]:
    return [shape.type.name, *shape.dims]


def _shape(entry: list[Any]) -> Shape:
    return Shape(TYPES_BY_NAME[entry[0]], entry[1:])


def _storable(array: Array) -> Array:
    """Dense, and with complex numbers as pairs, since safetensors lacks the wider type."""
    dense, type = np.asarray(array, order="C"), element_type(array.dtype)
    return dense[..., np.newaxis].view(type.real.dtype) if type.is_complex else dense


def _checksum_of(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def _write(path: Path, data: bytes, offset: int = 0) -> None:
    """Replaces all from `offset` on, and returns once it is on the disk."""
    with path.open("ab") as file:
        file.truncate(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
