"""When each kernel, collective and feed of traced runs took place, as a Chrome trace."""

from __future__ import annotations

import json
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from compiler.abi import Entry
from compiler.errors import FailedPreconditionError
from compiler.hlo.types import Array
from compiler.program import Program, Step

if TYPE_CHECKING:
    from replica.client.logical_device import Residence
    from replica.protocol import Timed
    from replica.protocol.access import DeviceAccess

_log = logging.getLogger("replica.client")

MAX_EVENTS = 1 << 21  # in one timeline; Perfetto labours over more

# A device's record, as in `abi.Runtime.events`.
_HEADER_WORDS, _EVENT_WORDS = 2, 3
HEADER_BYTES = 8 * _HEADER_WORDS

_CATEGORIES = {
    Entry.INFEED: "feed",
    Entry.OUTFEED: "feed",
    Entry.SEND: "channel",
    Entry.RECEIVE: "channel",
    Entry.COLLECTIVE: "collective",
    Entry.HOST_CALL: "host call",
}


def record_bytes(capacity: int) -> int:
    return HEADER_BYTES + 8 * _EVENT_WORDS * capacity


def events_in(words: Array) -> Array:
    """A view of a record's rows: a step's number, its start and its end."""
    count = int(min(words[:_HEADER_WORDS]))
    return words[_HEADER_WORDS:][: _EVENT_WORDS * count].reshape(count, _EVENT_WORDS)


@dataclass(frozen=True)
class _Track:
    """One device's part in one run."""

    program: Program
    ordinal: int
    steps: Array
    nanoseconds: Array  # a start and an end for each


class Timeline:
    """Gathers a client's traced runs until they are written."""

    def __init__(self, origin: float, is_virtual: bool) -> None:
        self._origin, self._is_virtual = origin, is_virtual
        self._lock = threading.Lock()
        self._tracks: list[_Track] = []
        self._places: dict[int, tuple[str, str]] = {}  # by device: its host and its name
        self._ends: dict[int, int] = {}  # by device handle, of its last run
        self._kept = self._dropped = 0

    def capacity(self, replicas: int) -> int:
        """The events that each replica of the next run may record."""
        return max(0, MAX_EVENTS - self._kept) // replicas

    def add(
        self, program: Program, residence: Residence, offset: int, timings: Sequence[Timed]
    ) -> None:
        """Takes in a run that has just ended, whose records lie at a heap offset."""
        device = residence.device
        records, lost = zip(*(_read(residence.access(r), offset) for r in range(len(timings))))
        times = [record[:, 1:] for record in records]
        with self._lock:
            if not self._is_virtual:
                times = self._on_one_clock(times, residence, timings)
            for replica, ordinal in enumerate(device.ordinals):
                name = f"replica {replica}" + f" of handle {device.handle}" * bool(device.handle)
                self._places[ordinal] = residence.workers[replica].host, name
                self._tracks.append(
                    _Track(program, ordinal, records[replica][:, 0], times[replica])
                )
            self._kept += sum(map(len, records))
            self._dropped += sum(lost)

    def _on_one_clock(
        self, cycles: Sequence[Array], residence: Residence, timings: Sequence[Timed]
    ) -> list[Array]:
        """Each host has its own cycle counter, so hosts are taken to have finished together."""
        device, hosts = residence.device, [worker.host for worker in residence.workers]
        firsts: dict[str, int] = {}
        lasts: dict[str, int] = {}
        ticks: dict[str, float] = {}
        for host, own, timed in zip(hosts, cycles, timings):
            if len(own):
                firsts[host] = min(firsts.get(host, own[0, 0]), own[0, 0])
                lasts[host] = max(lasts.get(host, 0), own[0, 0] + timed.cycles)
                ticks[host] = timed.nanoseconds / max(timed.cycles, 1)
        length = max((round((lasts[h] - firsts[h]) * ticks[h]) for h in ticks), default=0)
        now = round((device.session.link.now() - self._origin) * 1e9)
        end = self._ends[device.handle] = max(now, self._ends.get(device.handle, 0) + length)
        return [
            end + np.rint((own - lasts[host]) * ticks[host]).astype(np.int64) if len(own) else own
            for host, own in zip(hosts, cycles)
        ]

    def write(self, path: str | os.PathLike[str]) -> None:
        with self._lock:
            if not self._tracks:
                raise FailedPreconditionError(
                    "no traced run has ended since the last timeline was written; compile with "
                    "CompileOptions(trace=True), or give run_steps those options"
                )
            with Path(path).open("w", encoding="utf-8") as file:
                file.write(f'{{"displayTimeUnit":"ns","droppedEvents":{self._dropped},')
                file.write('"traceEvents":[\n')
                file.writelines(",\n" * bool(n) + line for n, line in enumerate(self._lines()))
                file.write("\n]}\n")
            if self._dropped:
                _log.warning("%s lacks the last %d events, past its limit", path, self._dropped)
            self._tracks, self._kept, self._dropped = [], 0, 0

    def _lines(self) -> Iterator[str]:
        """A host is a process, and a replica a thread. Perfetto keeps the number 0 for itself."""
        pids: dict[str, int] = {}
        for ordinal, (host, name) in sorted(self._places.items()):
            if host not in pids:
                pids[host] = len(pids) + 1
                yield _metadata("process_name", pids[host], 0, name=host)
            yield _metadata("thread_name", pids[host], ordinal + 1, name=name)
            yield _metadata("thread_sort_index", pids[host], ordinal + 1, sort_index=ordinal)
        described: dict[int, list[str]] = {}
        for track in self._tracks:
            program, pid = track.program, pids[self._places[track.ordinal][0]]
            if id(program) not in described:
                described[id(program)] = [_described(program, step) for step in program.steps]
            steps, place = described[id(program)], f'"pid":{pid},"tid":{track.ordinal + 1}'
            for step, (start, end) in zip(track.steps.tolist(), track.nanoseconds.tolist()):
                times = f'"ts":{start / 1e3:.3f},"dur":{(end - start) / 1e3:.3f}'
                yield f'{{"ph":"X",{place},{times},{steps[step]}}}'


def _read(access: DeviceAccess, offset: int) -> tuple[Array, int]:
    """A device's events, and how many more did not fit."""
    capacity, count = access.read(offset, HEADER_BYTES).view(np.int64).tolist()
    words = access.read(offset, record_bytes(min(capacity, count))).view(np.int64)
    return events_in(words).copy(), max(0, count - capacity)


def _metadata(kind: str, pid: int, tid: int, **arguments: object) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": arguments})


def _described(program: Program, step: Step) -> str:
    """The fields that all of a step's events share."""
    category = "kernel" if step.site < 0 else _CATEGORIES[program.sites[step.site].entry]
    arguments = {"instructions": ", ".join(step.instructions), "source": ", ".join(step.sources)}
    fields = {"name": step.name, "cat": category, "args": arguments}
    return json.dumps(fields, separators=(",", ":"))[1:-1]
