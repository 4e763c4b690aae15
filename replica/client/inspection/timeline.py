"""`Timeline`: gathers the events of a client's traced programs, and puts them on one clock.

Nothing is done per run, so a run that failed, or is still going, appears like any other.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections import deque
from pathlib import Path

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ReplicaError
from compiler.runtime.program import Program
from replica.client.devices.logical_device import DeviceEpoch
from replica.client.inspection.chrome_trace import Track, write_trace
from replica.client.inspection.event_rings import EventBatch, EventReader, ring_bytes
from replica.protocol.link import Link

_log = logging.getLogger("replica.client")

MAX_EVENTS = 1 << 20  # in one timeline, which is then some 200 MB of text


class _Recorder:
    """The event rings of one program on the workers of one epoch."""

    def __init__(self, owner: object, program: Program, epoch: DeviceEpoch, link: Link) -> None:
        self.program, self.epoch, self.opened = program, epoch, link.now()
        self._owner, ordinals = weakref.ref(owner), epoch.device.ordinals
        capacity = 1 << (MAX_EVENTS // len(ordinals)).bit_length() - 1
        self.block = epoch.device.allocator.allocate(ring_bytes(capacity))
        heaps = (link.heap_of(d) or epoch.access(r) for r, d in enumerate(ordinals))
        self._rings = [EventReader(heap, self.block.offset, capacity) for heap in heaps]

    @property
    def is_over(self) -> bool:
        return self._owner() is None or self.epoch.failure is not None

    def read(self) -> dict[int, EventBatch]:
        """The new events, by replica. A remote worker that is lost takes its events with it."""
        batches = {}
        for replica, ring in enumerate(self._rings):
            with contextlib.suppress(ReplicaError):
                if batch := ring.read():
                    batches[replica] = batch
        return batches


class Timeline:
    """Holds the latest events until they are written."""

    def __init__(self, link: Link) -> None:
        self._link, self._origin = link, _nanoseconds(link.now())
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._recorders: list[_Recorder] = []
        self._offsets: dict[str, int] = {}  # by host, from its clock to the client's
        self._tracks = deque[list[Track]]()  # by recorder, oldest first
        self._kept = self._dropped = 0

    def add_rings(self, owner: object, program: Program, epoch: DeviceEpoch) -> int:
        """Gives each worker a ring for as long as `owner` lives, and returns its heap offset."""
        with self._lock:
            self._gather([recorder for recorder in self._recorders if recorder.is_over])
            self._recorders.append(recorder := _Recorder(owner, program, epoch, self._link))
            return recorder.block.offset

    def write(self, path: str | os.PathLike[str]) -> None:
        if self._pid != os.getpid():
            raise FailedPreconditionError("a forked child has no timeline; write it in the parent")
        with self._lock:
            self._gather(list(self._recorders))
            if not self._tracks:
                raise FailedPreconditionError(
                    "no traced program has run since the last timeline was written; compile with "
                    "CompileOptions(trace=True), or give run_steps those options. A remote "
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
            if batches := recorder.read():
                self._tracks.append(tracks := self._as_tracks(recorder, batches))
                self._kept += sum(len(track.steps) for track in tracks)
                self._dropped += sum(batch.overwritten for batch in batches.values())
        while self._kept > MAX_EVENTS:
            oldest = sum(len(track.steps) for track in self._tracks.popleft())
            self._kept, self._dropped = self._kept - oldest, self._dropped + oldest

    def _as_tracks(self, recorder: _Recorder, batches: dict[int, EventBatch]) -> list[Track]:
        """One track per replica. An unfinished step lasts until now, or until the last event."""
        device = recorder.epoch.device
        hosts = {replica: recorder.epoch.workers[replica].host for replica in batches}
        self._align({hosts[r]: batches[r].opened for r in batches}, _nanoseconds(recorder.opened))
        starts = {r: batches[r].starts + self._offsets[hosts[r]] - self._origin for r in batches}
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
                batch.steps,
                np.append(starts[replica], end),
            )
            for replica, batch in batches.items()
        ]

    def _align(self, opened: dict[str, int], asked: int) -> None:
        """Sets new hosts' clock offsets, assuming that all began their first traced run at once."""
        is_shared = self._link.shares_memory or self._link.is_simulated
        known = (time + self._offsets[h] for h, time in opened.items() if h in self._offsets)
        began = next(known, asked)
        for host, time in opened.items():
            self._offsets.setdefault(host, 0 if is_shared else began - time)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
