"""`plan`: checks what the user gave, chooses each count's layout, and makes the rows."""

from __future__ import annotations

import math
import numbers
import os
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from compiler.errors import InvalidArgumentError, ResourceExhaustedError
from compiler.options import CompileOptions
from compiler.validation import check_count
from placer.topology import Topology
from replica.data.dataset import Dataset, optional_count
from replica.simulator.planning.job import Job
from replica.simulator.planning.layout import Layout
from replica.simulator.planning.reading import Input, measure_input
from replica.simulator.planning.rows import DOES_NOT_FIT, Plan, PlanRow
from replica.simulator.predict.display import format_bytes
from replica.topology_files import TopologySource, load_topology
from transport.native.records import MAX_REPLICAS

_HOUR = 3600.0
_CHECKED_HOSTS = 16
_NOISE = 0.05  # threads must gain more than this to be preferred to replicas


def plan(
    step: Any,
    state: Any,
    data: Dataset | int,
    *,
    topology: TopologySource,
    hosts: int | Iterable[int] | None = None,
    price_per_host_hour: float | None = None,
    threads: int | None = None,
    failures_per_host_hour: float | None = None,
    checkpoint: str | os.PathLike[str] | bool | None = None,
    checkpoint_every: int | None = None,
    keep_outputs: bool = True,
    steps_per_epoch: int | None = None,
    options: CompileOptions | None = None,
) -> Plan:
    """Predicts a `run_steps` job's time, memory and cost on each number of hosts.

    The global batch stays as it is. One replica's compute and the reading of the data are timed on
    this machine, and the rest is modelled.

    Args:
        step: As for `Client.run_steps`, like `state`, `data`, `keep_outputs` and `options`.
        state: A part in `PerReplica` may have any number of rows; the first stands for all.
        topology: The path of a topology file, or a `Topology`.
        hosts: The counts; by default, the powers of two that the topology and the batch allow.
        price_per_host_hour: Gives each row a cost, in the same currency.
        threads: The devices, or cores, that each replica takes; by default, whatever is best.
        failures_per_host_hour: Gives expected times with recovery, and the best interval between
            checkpoints, which is used unless `checkpoint_every` is given.
        checkpoint: A folder or True, if the job saves checkpoints. Nothing is written.
        checkpoint_every: The steps between them.
        steps_per_epoch: The batches in an epoch of an iterable that has no length.
    """
    topology = load_topology(topology)
    price = _optional_rate("price_per_host_hour", price_per_host_hour)
    failures = _optional_rate("failures_per_host_hour", failures_per_host_hour)
    every = optional_count("checkpoint_every", checkpoint_every, 1)
    given = None if hosts is None else _check_hosts(topology, hosts)
    input = measure_input(data, optional_count("steps_per_epoch", steps_per_epoch, 1))
    choices = _thread_counts(topology, input, threads)
    per_host = topology.devices_per_host // choices[0]
    counts = given or _default_hosts(topology, input, per_host)
    _check_replicas(input, counts[-1], per_host)
    job = Job(step, state, input, counts[0] * per_host, options)
    saves = bool(checkpoint or every or failures)
    planner = _Planner(job, topology, price, (failures or 0) / _HOUR, saves, every, keep_outputs)
    rows = tuple(planner.best_row(count, choices) for count in counts)
    return Plan(rows, tuple(dict.fromkeys(planner.notes(rows))))


def _optional_rate(name: str, value: object) -> float | None:
    if value is None:
        return None
    rate = float(value) if isinstance(value, numbers.Real) else math.nan
    if isinstance(value, bool) or not 0 <= rate < math.inf:
        raise InvalidArgumentError(f"{name} must be a number from 0 up, got {reprlib.repr(value)}")
    return rate


def _check_hosts(topology: Topology, given: int | Iterable[int]) -> list[int]:
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not (counts := sorted({check_count("each of hosts", count) for count in listed})):
        raise InvalidArgumentError("hosts must give at least one count")
    if (most := counts[-1]) > topology.hosts:
        link = ", and under [link] their latency and bandwidth" * (topology.hosts == 1)
        raise InvalidArgumentError(
            f"a plan for {most:,} hosts needs a topology with as many, but this has "
            f"{topology.hosts:,}; give it hosts = {most}{link}"
        )
    return counts


def _thread_counts(topology: Topology, input: Input, given: int | None) -> list[int]:
    """The ways to share out a host's cores. With no batch, fewer replicas would do less work."""
    cores = topology.devices_per_host
    divisors = [count for count in range(1, cores + 1) if cores % count == 0]
    if given is None:
        return divisors if input.schema.rows else [1]
    if check_count("threads", given) not in divisors:
        raise InvalidArgumentError(f"threads must divide devices_per_host, {cores}; got {given}")
    return [int(given)]


def _default_hosts(topology: Topology, input: Input, per_host: int) -> list[int]:
    replicas = min(MAX_REPLICAS, input.schema.batch_size) if input.schema.rows else MAX_REPLICAS
    most = max(1, min(topology.hosts, replicas // per_host))
    powers = [1 << power for power in range(most.bit_length())]
    return sorted({*powers, most} if most == topology.hosts else powers)


def _check_replicas(input: Input, hosts: int, each: int) -> None:
    if hosts * each > MAX_REPLICAS:
        raise ResourceExhaustedError(
            f"{hosts:,} hosts would have {hosts * each:,} replicas, but a cluster has "
            f"{MAX_REPLICAS:,} at most; give fewer hosts, or more threads for each replica"
        )
    if input.schema.rows and (size := input.schema.batch_size) < hosts * each:
        fewer = f"hosts of {size // each:,} or fewer" if size >= each else "more threads for each"
        raise InvalidArgumentError(
            f"a batch of {size:,} rows cannot give one to each of the {hosts * each:,} replicas on "
            f"{hosts:,} host(s); give a batch_size of {hosts * each:,} or more, or {fewer}"
        )


@dataclass(frozen=True)
class _Planner:
    job: Job
    topology: Topology
    price: float | None
    failure_rate: float  # for each host, in a second
    saves: bool
    checkpoint_every: int | None
    keeps_outputs: bool

    def best_row(self, hosts: int, thread_counts: Sequence[int]) -> PlanRow:
        """Gives each replica more threads until the job fits, and while that makes it faster."""
        rows: list[PlanRow] = []
        for threads in thread_counts:
            row = self._row(Layout(self.job, self.topology, hosts, threads))
            if rows and rows[-1].fits and row.epoch_seconds >= rows[-1].epoch_seconds:
                break
            rows.append(row)
        if not rows[-1].fits:
            return min(rows, key=lambda row: row.bytes_per_host)
        enough = rows[-1].epoch_seconds * (1 + _NOISE)
        return next(row for row in rows if row.fits and row.epoch_seconds <= enough)

    def _row(self, layout: Layout) -> PlanRow:
        place = layout.hosts, layout.replicas, layout.threads
        memory = layout.bytes_per_host(self.job.steps * self.keeps_outputs, recovers=self.saves)
        if memory > (self.topology.host_memory or math.inf):
            cost = None if self.price is None else math.inf
            return PlanRow(*place, math.inf, math.inf, 0, memory, cost, DOES_NOT_FIT)
        slowdown, best, bound = self._with_recovery(layout)
        step, setup = layout.step, layout.setup_seconds()
        typical, *ends = (
            self._figures(layout, seconds * slowdown, setup)
            for seconds in (step.seconds, *step.ranges["seconds"])
        )
        ranges = {name: (min(x := [end[name] for end in ends]), max(x)) for name in typical}
        epoch, total, rate, *_ = typical.values()
        cost = typical.get("cost")
        return PlanRow(*place, epoch, total, rate, memory, cost, bound, best, step, ranges)

    def notes(self, rows: Sequence[PlanRow]) -> Iterator[str]:
        for row in (row for row in rows if row.fits):
            yield from self.job.compiled(row.replicas).measured.caveats()
        if (memory := self.topology.host_memory) is None:
            yield "the topology gives no host.memory, so nothing checks that the job fits a host"
        elif not all(row.fits for row in rows):
            yield f"a host has {format_bytes(memory)}; where that is too little, the least is shown"
        if not self.job.input.schema.rows:
            yield "the job has no batch to divide, so each replica's step counts as one row"
        padded = [str(row.hosts) for row in rows if self.job.input.is_padded(row.replicas)]
        if padded and (leak := self.job.padding_leak):
            yield (
                f"run_steps will refuse this step on {', '.join(padded)} host(s), where rows of "
                f"padding would change {leak}; leave them out with the mask"
            )
        if len(widths := self.job.input.schema.pad_to) > 1:
            used = [min(x for x in widths if x >= n) for n in self.job.input.longest_rows()]
            yield (
                f"the step is timed at the widths of the first batches, {', '.join(map(str, used))}"
                "; if later ones differ, as in data that is sorted by length, so will its time"
            )
        if self.job.input.is_remote:
            yield (
                "each reader is taken to fetch the shards as fast as this machine; the store's own "
                "limit, and their bytes on the hosts' links, are left out"
            )
        if self.job.own_bytes:
            yield "each replica has the same amount of per-replica state, so the whole varies"
        if rows[-1].hosts > _CHECKED_HOSTS:
            yield f"these are predictions; the model is checked on up to {_CHECKED_HOSTS} hosts"
        if not self.saves:
            yield "the job is taken to save no checkpoints; give checkpoint=True if it does"

    def _figures(self, layout: Layout, step_seconds: float, setup: float) -> dict[str, float]:
        input = self.job.input
        epoch = step_seconds * input.steps
        figures = {
            "epoch_seconds": epoch,
            "total_seconds": setup + step_seconds * self.job.steps,
            "rows_per_second": input.rows * (1 if input.schema.rows else layout.replicas) / epoch,
        }
        if self.price is not None:
            figures["cost"] = self.price * layout.hosts * epoch / _HOUR
        return figures

    def _with_recovery(self, layout: Layout) -> tuple[float, int | None, str]:
        """The factor by which the job grows, the best checkpoint interval, and the bound."""
        if not self.saves:
            return 1.0, None, layout.step.bound
        recovery, steps = layout.recovery(self.failure_rate), self.job.steps
        best = recovery.best_interval(steps) if self.failure_rate else None
        every = self.checkpoint_every or best or recovery.default_interval
        doubled = {
            layout.step.bound: replace(recovery, step=layout.least_step_seconds()),
            "checkpoints": replace(recovery, fetch=recovery.fetch / 2, write=recovery.write / 2),
            "failures": replace(recovery, failure_rate=recovery.failure_rate / 2),
        }
        bound = min(doubled, key=lambda x: doubled[x].step * doubled[x].slowdown(every, steps))
        slowdown = recovery.slowdown(every, steps)
        return slowdown, best, "failures" if math.isinf(slowdown) else bound
