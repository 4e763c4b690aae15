"""Keeps the last two checkpoints of a run, each whole in a folder of its own.

Saves take turns between the two slots, and touch nothing in the other one. So no crash, full disk
or single damaged file costs both. A slot counts once its manifest has been renamed into place.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from compiler.errors import FailedPreconditionError, ResourceExhaustedError
from compiler.hlo.shape import Shape
from compiler.hlo.types import TYPES_BY_NAME, Array
from replica.data.sources import Position
from replica.training.checkpoints import tensor_files
from replica.training.checkpoints.stored_step import StoredStep
from replica.training.files import checksum_of, locked, sync_folder
from replica.training.outputs import OutputLog, OutputSpan

_log = logging.getLogger("replica.checkpoints")

FORMAT_VERSION = 2
_MANIFEST, _STATE, _OUTPUTS = "manifest.json", "state.safetensors", "outputs.bin"
_STEP, _CONSTANTS = "traced_step.hlo", "traced_constants.safetensors"
_DRAFT = f"{_MANIFEST}.new"
_MARKER = "replica-checkpoint"  # made first, to say that files of the names above are ours


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on.

    Attributes:
        run: Plain values that say which run this is; see `replica.training.checkpoints.resuming`.
        state: Each leaf by name. Those named in `stacked` have a leading replica axis.
        step: None in format version 1.
    """

    position: Position
    run: Mapping[str, Any]
    state: Mapping[str, Array]
    stacked: list[str]
    outputs: OutputLog
    step: StoredStep | None


class _DamagedError(Exception):
    """A slot's file is unreadable, or does not match its checksum."""


class _CheckpointSlot:
    """One of the two subfolders, which holds at most one checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._output_bytes = self._output_checksum = 0  # of what is known to be on disk
        self._step_files: dict[str, list[int]] = {}  # likewise; a run writes them once

    def version(self) -> int | None:
        try:
            return (self.manifest() or {}).get("version")
        except _DamagedError:
            return None

    def foreign_file(self, *, was_unmarked: bool) -> Path | None:
        """A file that saving would overwrite, and that is not known to be a checkpoint's.

        `was_unmarked` is whether the folder was used in format version 1, which left no marker.
        """
        if os.path.lexists(self.path) and not self.path.is_dir():
            return self.path
        if self.is_claimed:
            return None
        names = [_MANIFEST, _DRAFT, _STATE, _OUTPUTS, _STEP, _CONSTANTS]
        if was_unmarked or self.version():
            names = [] if self.version() == FORMAT_VERSION else [_STEP, _CONSTANTS]
        return next((self.path / n for n in names if os.path.lexists(self.path / n)), None)

    def manifest(self) -> dict[str, Any] | None:
        try:
            document = json.loads((self.path / _MANIFEST).read_bytes())
            version, checksum = document["version"], document.pop("checksum")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise _DamagedError(f"{_MANIFEST} cannot be read ({error!r})") from None
        if checksum != _manifest_checksum(document):
            raise _DamagedError(f"{_MANIFEST} does not match its checksum")
        if version not in range(1, FORMAT_VERSION + 1):
            raise FailedPreconditionError(
                f"{self.path} has format version {version}, but this release reads up to "
                f"version {FORMAT_VERSION}; upgrade replica-runtime"
            )
        return dict(document)

    def load(self, manifest: dict[str, Any]) -> Checkpoint:
        state = self._arrays(_STATE, manifest, "state")
        step = None
        if manifest["version"] > 1:
            constants = self._arrays(_CONSTANTS, manifest, "constants")
            with self._reading(_STEP, manifest) as file:
                step = StoredStep(file.read(manifest["files"][_STEP][0]).decode(), constants)
        spans = [
            OutputSpan(span["replicas"], tuple(map(_shape, span["shapes"])), span["steps"])
            for span in manifest["outputs"]
        ]
        with self._reading(_OUTPUTS, manifest) as file:
            outputs = OutputLog.read(file, spans)
        self._output_bytes, self._output_checksum = manifest["files"][_OUTPUTS]
        position = Position(**manifest["position"])
        return Checkpoint(position, manifest["run"], state, manifest["stacked"], outputs, step)

    def _arrays(self, name: str, manifest: dict[str, Any], section: str) -> dict[str, Array]:
        shapes = {key: _shape(entry) for key, entry in manifest[section].items()}
        with self._reading(name, manifest) as file:
            return tensor_files.read(file, shapes)

    @contextlib.contextmanager
    def _reading(self, name: str, manifest: dict[str, Any]) -> Iterator[BinaryIO]:
        """Opens a file, once a first pass has shown that it matches its checksum."""
        nbytes, checksum = manifest["files"][name]
        try:
            with (self.path / name).open("rb") as file:
                if checksum_of(file, nbytes) != checksum:
                    raise _DamagedError(f"{name} does not match its checksum")
                file.seek(0)
                yield file
        except OSError as error:
            raise _DamagedError(f"{name} cannot be read ({error.strerror})") from None

    @property
    def is_claimed(self) -> bool:
        return (self.path / _MARKER).exists()

    def claim(self) -> None:
        if not self.path.exists():
            self.path.mkdir()
            sync_folder(self.path.parent)
        (self.path / _MARKER).touch()

    def save(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.step
        (self.path / _MANIFEST).unlink(missing_ok=True)
        if not self._step_files or not all((self.path / n).exists() for n in self._step_files):
            self._step_files = {
                **self._replace(_STEP, [checkpoint.step.text.encode()]),
                **self._replace(_CONSTANTS, tensor_files.encode(checkpoint.step.constants)),
            }
        files = {**self._step_files, **self._replace(_STATE, tensor_files.encode(checkpoint.state))}
        self._extend_outputs(checkpoint.outputs)
        files[_OUTPUTS] = [self._output_bytes, self._output_checksum]
        document = {
            "version": FORMAT_VERSION,
            "position": checkpoint.position._asdict(),
            "run": checkpoint.run,
            "state": _entries(checkpoint.state),
            "constants": _entries(checkpoint.step.constants),
            "stacked": checkpoint.stacked,
            "outputs": [
                {"replicas": s.replicas, "steps": s.steps, "shapes": list(map(_entry, s.shapes))}
                for s in checkpoint.outputs.spans
            ],
            "files": files,
        }
        text = json.dumps({**document, "checksum": _manifest_checksum(document)}, indent=1) + "\n"
        self._replace(_DRAFT, [text.encode()])
        (self.path / _DRAFT).replace(self.path / _MANIFEST)
        sync_folder(self.path)

    def _replace(self, name: str, parts: Iterable[bytes | memoryview]) -> dict[str, list[int]]:
        """Writes a new file, since the user may have linked or mapped the old one."""
        (self.path / name).unlink(missing_ok=True)
        return {name: list(_write(self.path / name, parts))}

    def _extend_outputs(self, outputs: OutputLog) -> None:
        path = self.path / _OUTPUTS
        is_intact = path.exists() and path.stat().st_size >= self._output_bytes
        if not is_intact or path.stat().st_nlink > 1:
            path.unlink(missing_ok=True)
            self._output_bytes = self._output_checksum = 0
        new = outputs.records(self._output_bytes)
        written = _write(path, new, self._output_bytes, self._output_checksum)
        self._output_bytes, self._output_checksum = written


class CheckpointFolder:
    """A run's checkpoints. `open_folder` makes one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._slots = [_CheckpointSlot(path / name) for name in "ab"]  # the first is written next
        self._refuse_foreign_files()

    def _refuse_foreign_files(self) -> None:
        was_unmarked = any(slot.version() == 1 for slot in self._slots)
        for slot in self._slots:
            if path := slot.foreign_file(was_unmarked=was_unmarked):
                raise FailedPreconditionError(
                    f"{path} is not part of a whole checkpoint, and saving would overwrite it; "
                    "move it, or name another folder"
                )

    def latest(self) -> Checkpoint | None:
        """Loads the newest whole checkpoint, or returns None if none was ever completed."""
        manifests, damage = {}, list[str]()
        for slot in self._slots:
            with _record_damage(slot, damage):
                if manifest := slot.manifest():
                    manifests[slot] = manifest
        for slot in sorted(manifests, key=lambda s: _age(manifests[s]), reverse=True):
            with _record_damage(slot, damage):
                checkpoint = slot.load(manifests[slot])
                self._slots.sort(key=lambda other: other is slot)
                for problem in damage:
                    _log.warning("%s; going on from step %d", problem, checkpoint.position.step)
                return checkpoint
        if damage:
            raise FailedPreconditionError(
                f"no checkpoint is whole: {'; '.join(damage)}; to start again, name another folder"
            )
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        try:
            if not all(slot.is_claimed for slot in self._slots):
                self._refuse_foreign_files()
                for slot in self._slots:
                    slot.claim()
            self._slots[0].save(checkpoint)
        except OSError as error:
            raise ResourceExhaustedError(
                f"the checkpoint of step {checkpoint.position.step:,} could not be written to "
                f"{self.path}: {error.strerror}. The one before is whole; mend this and run again"
            ) from None
        self._slots.reverse()


@contextlib.contextmanager
def _record_damage(slot: _CheckpointSlot, damage: list[str]) -> Iterator[None]:
    try:
        yield
    except _DamagedError as error:
        damage.append(f"in {slot.path}, {error}")


def _age(manifest: dict[str, Any]) -> tuple[int, int]:
    """One step may be saved twice, as before and after `on_epoch`."""
    return manifest["position"]["step"], manifest["run"].get("saves", 0)


def _entries(arrays: Mapping[str, Array]) -> dict[str, list[Any]]:
    return {name: _entry(Shape(x.dtype, x.shape)) for name, x in arrays.items()}


def _entry(shape: Shape) -> list[Any]:
    return [shape.type.name, *shape.dims]


def _shape(entry: list[Any]) -> Shape:
    return Shape(TYPES_BY_NAME[entry[0]], entry[1:])


def _manifest_checksum(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def _write(
    path: Path, parts: Iterable[bytes | memoryview], size: int = 0, checksum: int = 0
) -> tuple[int, int]:
    """Replaces all after the first `size` bytes. Gives the size and checksum, once on disk."""
    with path.open("ab") as file:
        file.truncate(size)
        for part in parts:
            size, checksum = size + file.write(part), zlib.crc32(part, checksum)
        file.flush()
        os.fsync(file.fileno())
    return size, checksum


@contextlib.contextmanager
def open_folder(name: str | os.PathLike[str]) -> Iterator[CheckpointFolder]:
    """Makes the folder if need be, and locks it. It is refused if another run has it."""
    folder = Path(name).expanduser().absolute()
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            refusal = f"another run is using the checkpoints in {folder}"
            stack.enter_context(locked(folder / "lock", refusal))
        except OSError as error:
            raise FailedPreconditionError(
                f"checkpoint must be a folder that can be written, got {folder}: {error.strerror}"
            ) from None
        yield CheckpointFolder(folder)
