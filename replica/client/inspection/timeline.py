"""Gathers the events of a client's traced programs, and puts all hosts' on one clock.

Nothing is done for each run, so one that fails, or is still going, is there like any other.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ReplicaError
from replica.client.inspection.chrome_trace import Track, write_trace
from replica.client.inspection.event_rings import EventBatch, EventReader, ring_bytes

if TYPE_CHECKING:
    from replica.client.devices.logical_device import DeviceEpoch
    from replica.client.running.executable import Executable
    from replica.protocol.link import Link

_log = logging.getLogger("replica.client")

MAX_EVENTS = 1 << 20  # in one timeline, which is then some 200 MB of text


class _Recorder:
    """The rings of one executable on one set of workers."""

    def __init__(self, executable: Executable, residence: DeviceEpoch, link: Link) -> None:
        self.program, self.residence, self.opened = executable._program, residence, link.now()
        self._executable, ordinals = weakref.ref(executable), residence.device.ordinals
        capacity = 1 << (MAX_EVENTS // len(ordinals)).bit_length() - 1
        self.block = residence.device.allocate(ring_bytes(capacity))
        heaps = (link.heap_of(d) or residence.access(r) for r, d in enumerate(ordinals))
        self._rings = [EventReader(heap, self.block.offset, capacity) for heap in heaps]

    @property
    def is_over(self) -> bool:
        return self._executable() is None or self.residence.failure is not None

    def read(self) -> dict[int, EventBatch]:
        """By replica. A distant worker that is lost takes its events with it."""
        readings = {}
        for replica, ring in enumerate(self._rings):
            with contextlib.suppress(ReplicaError):
                if reading := ring.read():
                    readings[replica] = reading
        return readings


class Timeline:
    """Holds the latest events until they are written."""

    def __init__(self, link: Link) -> None:
        self._link, self._origin = link, _nanoseconds(link.now())
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._recorders: list[_Recorder] = []
        self._offsets: dict[str, int] = {}  # by host, from its clock to the client's
        self._tracks = deque[list[Track]]()  # by recorder, oldest first
        self._kept = self._dropped = 0

    def follow(self, executable: Executable, residence: DeviceEpoch) -> int:
        """Gives each of these workers a ring for the executable's runs, at this heap offset."""
        with self._lock:
            self._gather([recorder for recorder in self._recorders if recorder.is_over])
            self._recorders.append(recorder := _Recorder(executable, residence, self._link))
            return recorder.block.offset

    def write(self, path: str | os.PathLike[str]) -> None:
        if self._pid != os.getpid():
            raise FailedPreconditionError("a forked child has no timeline; write it in the parent")
        with self._lock:
            self._gather(list(self._recorders))
            if not self._tracks:
                raise FailedPreconditionError(
                    "no traced program has run since the last timeline was written; compile with "
                    "CompileOptions(trace=True), or give run_steps those options. A distant "
                    "cluster's timeline must be written before it is closed"
                )
            try:
                with Path(path).open("w", encoding="utf-8") as file:
                    write_trace(file, [t for tracks in self._tracks for t in tracks], self._dropped)
            except (OSError, TypeError) as error:
                raise InvalidArgumentError(f"cannot write a timeline to {path}: {error}") from None
            if self._dropped:
                _log.warning("%s lacks %d earlier events, past its limit", path, self._dropped)
            self._tracks.clear()
            self._kept = self._dropped = 0

    def _gather(self, recorders: list[_Recorder]) -> None:
        for recorder in recorders:
            if recorder.is_over:
                self._recorders.remove(recorder)
            if readings := recorder.read():
                self._tracks.append(tracks := self._as_tracks(recorder, readings))
                self._kept += sum(len(track.steps) for track in tracks)
                self._dropped += sum(reading.overwritten for reading in readings.values())
        while self._kept > MAX_EVENTS:
            oldest = sum(len(track.steps) for track in self._tracks.popleft())
            self._kept, self._dropped = self._kept - oldest, self._dropped + oldest

    def _as_tracks(self, recorder: _Recorder, readings: dict[int, EventBatch]) -> list[Track]:
        """A step that never ended lasts until now, or until a lost worker's peers stopped."""
        device = recorder.residence.device
        hosts = {replica: recorder.residence.workers[replica].host for replica in readings}
        self._align({hosts[r]: readings[r].opened for r in readings}, _nanoseconds(recorder.opened))
        starts = {r: readings[r].starts + self._offsets[hosts[r]] - self._origin for r in readings}
        end = max(int(own[-1]) for own in starts.values())
        if not recorder.is_over:
            end = max(end, _nanoseconds(self._link.now()) - self._origin)
        handle = f" of handle {device.handle}" * bool(device.handle)
        return [
            Track(
                recorder.program,
                device.ordinals[replica],
                hosts[replica],
                f"replica {replica}{handle}",
                reading.steps,
                np.append(starts[replica], end),
            )
            for replica, reading in readings.items()
        ]

    def _align(self, opened: dict[str, int], asked: int) -> None:
        """A distant host is taken to have begun its first traced run when its peers did."""
        is_shared = self._link.shares_memory or self._link.is_simulated
        known = (time + self._offsets[h] for h, time in opened.items() if h in self._offsets)
        began = next(known, asked)
        for host, time in opened.items():
            self._offsets.setdefault(host, 0 if is_shared else began - time)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
