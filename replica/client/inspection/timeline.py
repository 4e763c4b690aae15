"""Timelines: reads the events that traced programs record, and writes them as a Chrome trace.

Each replica records its steps in a ring buffer on its heap. Nothing is done per run, so a run that
failed, or is still going, appears like any other.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ReplicaError
from compiler.hlo.types import Array
from compiler.runtime.abi import BUCKET_BEGAN, RUN_STOPPED, Entry, EventRing
from compiler.runtime.program import ProfiledStep, Program
from replica.client.devices.logical_device import DeviceEpoch
from replica.device_access import DeviceAccess, SharedAccess
from replica.protocol.link import Link

_log = logging.getLogger("replica.client")

MAX_EVENTS = 1 << 20  # in one timeline, which is then some 200 MB of text
HEAD_BYTES, _EVENT_BYTES = ctypes.sizeof(EventRing), 16
# Perfetto prints these after the names, where small ones would pass for replica numbers.
_FIRST_TID, _FIRST_PID = 10_000, 20_000
_BUCKET_TIDS = 1_000_000  # from a replica's thread to that of its buckets
_CATEGORIES = {
    Entry.INFEED: "feed",
    Entry.OUTFEED: "feed",
    Entry.SEND: "channel",
    Entry.RECEIVE: "channel",
    Entry.COLLECTIVE: "collective",
    Entry.START: "collective",
    Entry.WAIT: "collective",
    Entry.HOST_CALL: "host call",
}


class EventBatch(NamedTuple):
    """The events read from a ring at once. Times are nanoseconds, on the clock of its host."""

    steps: Array
    starts: Array
    buckets: Array  # a row for each: its start's site, and when its reduction began and ended
    opened: int  # when its first run began
    overwritten: int  # events that came before these, and were never read


def ring_bytes(capacity: int) -> int:
    return HEAD_BYTES + _EVENT_BYTES * capacity


def parts_of(ring: Array) -> tuple[EventRing, Array]:
    """Views of the header and the events of the ring at the start of these bytes."""
    head = EventRing.from_buffer(ring.data)
    return head, ring[HEAD_BYTES : ring_bytes(head.mask + 1)].view(np.int64).reshape(-1, 2)


class EventReader:
    """Sets up one replica's ring, and reads it. `capacity`, in events, is a power of two."""

    def __init__(self, heap: DeviceAccess, offset: int, capacity: int) -> None:
        self._heap, self._offset, self._capacity = heap, offset, capacity
        self._taken = 0
        with heap.writing(offset, HEAD_BYTES) as head:
            head[:] = np.frombuffer(bytes(EventRing(mask=capacity - 1)), np.uint8)

    def read(self) -> EventBatch | None:
        """The new events. If a run is under way, its current step is given again next time."""
        count = self._head().count
        first = max(self._taken, count - self._capacity)
        if count <= first:
            return None
        rows, head = self._rows(first, count), self._head()
        if head.count > count:  # the run has gone on, perhaps over the oldest of these rows
            rows = rows[max(0, head.count + 1 - self._capacity - first) :]
        if not len(rows):
            return None
        tick = (head.last_ns - head.first_ns) / (head.last_cycle - head.first_cycle)
        starts = head.first_ns + np.rint((rows[:, 1] - head.first_cycle) * tick).astype(np.int64)
        overwritten, self._taken = count - len(rows) - self._taken, count - int(rows[-1, 0] >= 0)
        steps = rows[:, 0].astype(np.int32)
        if not (is_step := steps > BUCKET_BEGAN).any():
            return None
        buckets = _bucket_spans(steps, starts)
        return EventBatch(steps[is_step], starts[is_step], buckets, head.first_ns, overwritten)

    def _head(self) -> EventRing:
        return EventRing.from_buffer_copy(self._heap.read(self._offset, HEAD_BYTES).data)

    def _rows(self, first: int, end: int) -> Array:
        start = first % self._capacity
        before_wrap = min(end - first, self._capacity - start)
        spans = (start, before_wrap), (0, end - first - before_wrap)
        read = [self._heap.read(self._offset + ring_bytes(at), _EVENT_BYTES * n) for at, n in spans]
        return np.concatenate(read).view(np.int64).reshape(-1, 2)


def _bucket_spans(steps: Array, times: Array) -> Array:
    sites, is_end = np.divmod(BUCKET_BEGAN - steps[:-1], 2)
    at = np.flatnonzero((sites >= 0) & (is_end == 0))
    return np.stack([sites[at], times[at], times[at + 1]], 1)


@dataclass(frozen=True)
class Track:
    """The steps of one program that one device ran, in order.

    Attributes:
        steps: Indices into the program's steps. A negative one marks the end of a run.
        edges: Nanoseconds at which each step began, and one more at which the last one ended.
        buckets: As in `EventBatch`.
    """

    program: Program
    ordinal: int
    host: str
    name: str
    steps: Array
    edges: Array
    buckets: Array


def write_trace(file: TextIO, tracks: Sequence[Track], dropped: int) -> None:
    file.write(f'{{"displayTimeUnit":"ns","droppedEvents":{dropped},"traceEvents":[\n')
    file.writelines(",\n" * bool(n) + line for n, line in enumerate(_lines(tracks)))
    file.write("\n]}\n")


def _lines(tracks: Sequence[Track]) -> Iterator[str]:
    """The trace's events as JSON. A host appears as a process, and a replica as a thread."""
    threads = sorted({thread for track in tracks for thread in _threads(track)})
    hosts = dict.fromkeys(host for _, host, _ in threads)
    pids = {host: pid for pid, host in enumerate(hosts, _FIRST_PID)}
    for host, pid in pids.items():
        yield _metadata("process_name", pid, pid, name=host)
        yield _metadata("process_sort_index", pid, pid, sort_index=pid)
    for tid, host, name in threads:
        yield _metadata("thread_name", pids[host], tid, name=name)
        yield _metadata("thread_sort_index", pids[host], tid, sort_index=tid % _BUCKET_TIDS)
    programs = {id(track.program): track.program for track in tracks}
    fields = {key: [_step_fields(p, step) for step in p.steps] for key, p in programs.items()}
    for track in tracks:
        places = [f'"pid":{pids[host]},"tid":{tid}' for tid, host, _ in _threads(track)]
        yield from _events(track, places[0], fields[id(track.program)])
        yield from _bucket_events(track, places[-1])


def _threads(track: Track) -> Iterator[tuple[int, str, str]]:
    yield _FIRST_TID + track.ordinal, track.host, track.name
    if len(track.buckets):
        yield _FIRST_TID + track.ordinal + _BUCKET_TIDS, track.host, f"{track.name}, buckets"


def _span(place: str, start: int, end: int, fields: str) -> str:
    return f'{{"ph":"X",{place},"ts":{start / 1e3:.3f},"dur":{(end - start) / 1e3:.3f},{fields}}}'


def _bucket_events(track: Track, place: str) -> Iterator[str]:
    program, sites = track.program, set(track.buckets[:, 0].tolist())
    steps = (replace(step, name="all-reduce") for step in program.steps if step.site in sites)
    fields = {step.site: _step_fields(program, step) for step in steps}
    return (_span(place, start, end, fields[site]) for site, start, end in track.buckets.tolist())


def _events(track: Track, place: str, fields: Sequence[str]) -> Iterator[str]:
    def instant(name: str, time: int) -> str:
        return f'{{"ph":"i",{place},"ts":{time / 1e3:.3f},"name":"{name}","cat":"run"}}'

    edges = track.edges.tolist()
    for step, start, end in zip(track.steps.tolist(), edges, edges[1:]):
        if step >= 0:
            yield _span(place, start, end, fields[step])
        elif step == RUN_STOPPED:
            yield instant("stopped", start)
    if track.steps[-1] >= 0:
        yield instant("unfinished", edges[-1])


def _metadata(kind: str, pid: int, tid: int, **arguments: object) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": arguments})


def _step_fields(program: Program, step: ProfiledStep) -> str:
    """The JSON fields that all of a step's events share."""
    category = "kernel" if step.site < 0 else _CATEGORIES[program.sites[step.site].entry]
    arguments = {"instructions": ", ".join(step.instructions), "source": ", ".join(step.sources)}
    fields = {"name": step.name, "cat": category, "args": arguments}
    return json.dumps(fields, separators=(",", ":"))[1:-1]


class _Recorder:
    """The event rings of one program on the workers of one epoch."""

    def __init__(self, owner: object, program: Program, epoch: DeviceEpoch, link: Link) -> None:
        self.program, self.epoch, self.opened = program, epoch, link.now()
        self._owner, ordinals = weakref.ref(owner), epoch.device.ordinals
        capacity = 1 << (MAX_EVENTS // len(ordinals)).bit_length() - 1
        self.block = epoch.device.allocator.allocate(ring_bytes(capacity))
        simulated = enumerate(map(link.memory_of, ordinals))
        heaps = (SharedAccess(memory) if memory else epoch.access(r) for r, memory in simulated)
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
        tracks = []
        for replica, batch in batches.items():
            thread = device.ordinals[replica], hosts[replica], f"replica {replica}{handle}"
            edges = np.append(starts[replica], end)
            shift = self._offsets[hosts[replica]] - self._origin
            buckets = batch.buckets + np.array([0, shift, shift])
            tracks.append(Track(recorder.program, *thread, batch.steps, edges, buckets))
        return tracks

    def _align(self, opened: dict[str, int], asked: int) -> None:
        """Sets new hosts' clock offsets, assuming that all began their first traced run at once."""
        is_shared = self._link.shares_memory or self._link.is_simulated
        known = (time + self._offsets[h] for h, time in opened.items() if h in self._offsets)
        began = next(known, asked)
        for host, time in opened.items():
            self._offsets.setdefault(host, 0 if is_shared else began - time)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
