"""Writes replicas' steps in Chrome's trace event format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from compiler.hlo.types import Array
from compiler.runtime.abi import RUN_STOPPED, Entry
from compiler.runtime.program import ProfiledStep, Program

# Perfetto prints these after the names, where small ones would pass for replica numbers.
_FIRST_TID, _FIRST_PID = 10_000, 20_000

_CATEGORIES = {
    Entry.INFEED: "feed",
    Entry.OUTFEED: "feed",
    Entry.SEND: "channel",
    Entry.RECEIVE: "channel",
    Entry.COLLECTIVE: "collective",
    Entry.HOST_CALL: "host call",
}


@dataclass(frozen=True)
class Track:
    """The steps of one program that one device ran, in order.

    Attributes:
        steps: Indices into the program's steps. A negative one marks the end of a run.
        edges: Nanoseconds at which each step began, and one more at which the last one ended.
    """

    program: Program
    ordinal: int
    host: str
    name: str
    steps: Array
    edges: Array


def write_trace(file: TextIO, tracks: Sequence[Track], dropped: int) -> None:
    file.write(f'{{"displayTimeUnit":"ns","droppedEvents":{dropped},"traceEvents":[\n')
    file.writelines(",\n" * bool(n) + line for n, line in enumerate(_lines(tracks)))
    file.write("\n]}\n")


def _lines(tracks: Sequence[Track]) -> Iterator[str]:
    """The trace's events as JSON. A host appears as a process, and a replica as a thread."""
    threads = sorted({(_FIRST_TID + track.ordinal, track.host, track.name) for track in tracks})
    hosts = dict.fromkeys(host for _, host, _ in threads)
    pids = {host: pid for pid, host in enumerate(hosts, _FIRST_PID)}
    for host, pid in pids.items():
        yield _metadata("process_name", pid, pid, name=host)
        yield _metadata("process_sort_index", pid, pid, sort_index=pid)
    for tid, host, name in threads:
        yield _metadata("thread_name", pids[host], tid, name=name)
        yield _metadata("thread_sort_index", pids[host], tid, sort_index=tid)
    programs = {id(track.program): track.program for track in tracks}
    fields = {key: [_step_fields(p, step) for step in p.steps] for key, p in programs.items()}
    for track in tracks:
        place = f'"pid":{pids[track.host]},"tid":{_FIRST_TID + track.ordinal}'
        yield from _events(track, place, fields[id(track.program)])


def _events(track: Track, place: str, fields: Sequence[str]) -> Iterator[str]:
    def instant(name: str, time: int) -> str:
        return f'{{"ph":"i",{place},"ts":{time / 1e3:.3f},"name":"{name}","cat":"run"}}'

    edges = track.edges.tolist()
    for step, start, end in zip(track.steps.tolist(), edges, edges[1:]):
        if step >= 0:
            times = f'"ts":{start / 1e3:.3f},"dur":{(end - start) / 1e3:.3f}'
            yield f'{{"ph":"X",{place},{times},{fields[step]}}}'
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
