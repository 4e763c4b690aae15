"""Measures one replica's compute until it is steady, and scales it to threads and busy hosts."""

from __future__ import annotations

import statistics
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import NamedTuple

import numpy as np

from compiler.errors import DeadlineExceededError
from compiler.hlo.types import Array
from compiler.runtime.abi import Entry
from compiler.runtime.program import Program
from replica.simulator.fibers import cycle_seconds
from replica.simulator.predict.single_replica import MAX_INFEEDS, Run, SingleReplica

MAX_SECONDS = 60.0  # for one run

_MIN_SECONDS, _PATIENCE_SECONDS = 0.1, 1.0  # of measuring, unless the runs are too few by then
_MIN_RUNS, _LONG_SECONDS = 6, 4.0  # after which it stops with any number
_STEADY = 0.03  # by which the medians of the last two thirds may differ
_BLOCKS = 8  # of consecutive runs, whose means give the range
_DISPATCH_SECONDS, _DISPATCH_SECONDS_PER_THREAD = 1e-6, 0.2e-6  # of one parallel loop
_MEDIAN_STEP = 0.954  # of the distance between two normal draws, in standard deviations


class Timing(NamedTuple):
    """The seconds of something that was repeated.

    Attributes:
        low: With `high`, the range over stretches of consecutive runs.
        deviation: The standard deviation between one run and the next, without drift or outliers.
    """

    seconds: float
    low: float
    high: float
    deviation: float = 0.0
    is_steady: bool = True

    @staticmethod
    def of(samples: Sequence[float], is_steady: bool = True) -> Timing:
        blocks = [float(x.mean()) for x in np.array_split(samples, min(_BLOCKS, len(samples)))]
        deviation = np.median(np.abs(np.diff(samples))) / _MEDIAN_STEP if len(samples) > 1 else 0
        middle = statistics.median(blocks)
        return Timing(middle, min(blocks), max(blocks), float(deviation), is_steady)

    def times(self, factor: float) -> Timing:
        low, high, deviation = self.low * factor, self.high * factor, self.deviation * factor
        return Timing(self.seconds * factor, low, high, deviation, self.is_steady)


NO_TIME = Timing(0.0, 0.0, 0.0)


def time_until_steady(run: Callable[[], float]) -> Timing:
    """Repeats a run, which returns its seconds. The first third only warms the machine up."""
    samples: list[float] = []
    start, next_look = monotonic(), _MIN_SECONDS
    while True:
        samples.append(run())
        elapsed, third = monotonic() - start, (len(samples) + 1) // 3
        if elapsed > _LONG_SECONDS and len(samples) < _MIN_RUNS:  # caches hardly matter
            return Timing.of(samples[third:])
        if elapsed > next_look and len(samples) >= _MIN_RUNS:
            earlier, later = map(np.median, np.array_split(samples[third:], 2))
            is_steady = bool(abs(earlier - later) <= _STEADY * later)
            if is_steady or elapsed > _PATIENCE_SECONDS:
                return Timing.of(samples[third:], is_steady)
            next_look = 1.25 * elapsed


@dataclass(frozen=True)
class Measurement:
    """A program's compute on one thread, and how that divides. Shares are of the whole time.

    Attributes:
        sites: Those that a run reaches, in order.
        bursts: The share before each of those, and after the last.
        loops: For the loops that threads would share, rows of their trips, share and calls.
        kernels: The share of each kernel.
        kernel_bytes: The size of each kernel's buffers, times its calls.
    """

    program: Program
    timing: Timing
    sites: Sequence[int]
    bursts: Array
    loops: Array
    kernels: Array
    kernel_bytes: Array
    is_cut_short: bool

    @cached_property
    def visits(self) -> Counter[int]:
        """How often a run reaches each site."""
        return Counter(self.sites)

    def caveats(self) -> Iterator[str]:
        """What predictions from it leave out, or cannot vouch for."""
        name = self.program.name
        if self.is_cut_short:
            yield f"{name} keeps reading its infeed; the times are for {MAX_INFEEDS:,} values"
        if not self.timing.is_steady:
            yield "the compute time did not settle; trust the ranges, or use an idle machine"
        for site in (self.program.sites[number] for number in self.visits):
            if site.entry in (Entry.SEND, Entry.RECEIVE) or site.callback is not None:
                yield f"the time of {site.label} depends on another program, and is left out"

    def on_threads(self, threads: int) -> Timing:
        """The time with several threads. A loop lasts as long as the thread with the most trips."""
        if threads == 1 or not self.timing.seconds:
            return self.timing
        trips, shares, calls = self.loops
        saved = shares @ (1 - np.ceil(trips / threads) / trips)
        dispatch = calls.sum() * (_DISPATCH_SECONDS + threads * _DISPATCH_SECONDS_PER_THREAD)
        return self.timing.times(float(1 - saved + dispatch / self.timing.seconds))


def measure(replica: SingleReplica) -> Measurement:
    """Times the runs of a replica. How the time divides is taken from the least disturbed."""
    fastest: list[tuple[Run, Array, tuple[Array, Array]]] = []

    def run() -> float:
        if (made := replica.run()) is None:
            raise DeadlineExceededError(
                f"one replica of {replica.program.name} did not finish in {MAX_SECONDS:g} s; give "
                "it arguments on which its loops end, or simulate fewer trips"
            )
        if not fastest or sum(made.bursts) < (1 - _STEADY) * sum(fastest[0][0].bursts):
            fastest[:] = [(made, replica.loops.copy(), replica.kernel_totals())]
        return made.seconds

    limit = threading.Timer(MAX_SECONDS + _LONG_SECONDS, replica.fiber.abort)
    limit.start()
    try:
        timing = time_until_steady(run)
    finally:
        limit.cancel()
    [(best, table, (seconds, nbytes))] = fastest
    whole, trips = sum(best.bursts) or 1, np.flatnonzero(table[1:, 1]) + 1
    loops = np.array([trips, table[trips, 0] * cycle_seconds() / whole, table[trips, 1]])
    shares = np.array(best.bursts) / whole, loops, seconds / max(whole, seconds.sum())
    return Measurement(replica.program, timing, best.sites, *shares, nbytes, best.is_cut_short)
