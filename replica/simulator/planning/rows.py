"""A plan's rows and its recommendation, as values, a table and a plot."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from replica.simulator.predict import display
from replica.simulator.predict.forecast import Prediction

MIN_EFFICIENCY = 0.7
DOES_NOT_FIT = "does not fit"


@dataclass(frozen=True)
class PlanRow:
    """A job's predicted time, memory and cost on one number of hosts.

    If the job does not fit, its times and cost are infinite.

    Attributes:
        hosts: The number of hosts.
        replicas: The replicas on all of them.
        threads: The threads of each replica.
        epoch_seconds: The expected time of one epoch, with any checkpoints and recovery.
        total_seconds: That of the whole `run_steps` call: compiling, moving the state, all epochs.
        rows_per_second: The rows of an epoch over its time.
        bytes_per_host: The memory of the fullest host, which is the client's.
        cost: The price of the hosts for one epoch, or None if no price was given.
        bound: As for `Prediction`; or "checkpoints", "failures", or "does not fit".
        best_checkpoint_every: The steps between checkpoints that make the job shortest, if a
            failure rate was given.
        step: The prediction for one step, or None if the job does not fit.
        ranges: The least and the most that each time, the rate and the cost may be, by its name.
    """

    hosts: int
    replicas: int
    threads: int
    epoch_seconds: float
    total_seconds: float
    rows_per_second: float
    bytes_per_host: int
    cost: float | None
    bound: str
    best_checkpoint_every: int | None = None
    step: Prediction | None = None
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict, hash=False)

    @property
    def fits(self) -> bool:
        """Whether the hosts have the memory for it."""
        return self.bound != DOES_NOT_FIT


@dataclass(frozen=True)
class Plan:
    """The result of `plan`. It prints as a table, and shows as one in a notebook.

    Attributes:
        rows: One for each number of hosts, from the fewest.
        notes: What the predictions assume or leave out.
    """

    rows: tuple[PlanRow, ...]
    notes: tuple[str, ...] = ()

    @property
    def recommended(self) -> PlanRow | None:
        """The row with the most hosts that keeps 70% of the first's rows per second for each host.

        Rows that do not fit are passed over. If none fits, it is None.
        """
        efficient = (row for row in self.rows if self._efficiency(row) >= MIN_EFFICIENCY)
        return max(efficient, key=lambda row: row.hosts, default=None)

    def __str__(self) -> str:
        return "\n".join([self.table(), *self._remarks()])

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return display.html_table(self._cells(), self._remarks())

    def table(self) -> str:
        """Returns the table, without the recommendation and the notes."""
        return display.text_table(self._cells())

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a plot of epoch time, and of cost or else efficiency, in the format of its name."""
        figure, rows = display.new_figure(path), [row for row in self.rows if row.step]
        times, costs = figure.subplots(1, 2)
        hosts = [row.hosts for row in rows]
        scale, unit = display.time_unit(min((row.epoch_seconds for row in rows), default=1))
        times.plot(hosts, [row.epoch_seconds / scale for row in rows], marker="o")
        low, high = ([row.ranges["epoch_seconds"][end] / scale for row in rows] for end in (0, 1))
        times.fill_between(hosts, low, high, alpha=0.2)
        times.set(ylabel=f"predicted epoch time ({unit})", yscale="log" if rows else "linear")
        if self.rows[0].cost is None:
            costs.plot(hosts, [100 * self._efficiency(row) for row in rows], marker="o")
            costs.set(ylabel="predicted efficiency (%)", ylim=(0, None))
        else:
            costs.plot(hosts, [row.cost or 0 for row in rows], marker="o")
            costs.set(ylabel="predicted cost of an epoch", ylim=(0, None))
        for axes in times, costs:
            axes.set(xlabel="hosts", xscale="log")
            axes.set_xticks([row.hosts for row in self.rows], [str(r.hosts) for r in self.rows])
            axes.set_xticks([], minor=True)
            if best := self.recommended:
                axes.axvline(best.hosts, color="grey", linestyle="--", label="recommended")
                axes.legend()
        display.save_figure(figure, path)

    def _efficiency(self, row: PlanRow) -> float:
        first = next((each for each in self.rows if each.rows_per_second), None)
        return row.rows_per_second / row.hosts / first.rows_per_second * first.hosts if first else 0

    def _cells(self) -> display.Cells:
        rows = [self._cells_of(row) for row in self.rows]
        headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        return [headings, *([row[heading] or "-" for heading in headings] for row in rows)]

    def _cells_of(self, row: PlanRow) -> dict[str, str]:
        """A cell is empty if it has no value, and a column of those is left out."""
        return {
            "hosts": f"{'* ' * (row is self.recommended)}{row.hosts:,}",
            "replicas": f"{row.replicas:,}",
            "threads": str(row.threads),
            "epoch (range)": display.format_seconds(
                row.epoch_seconds, row.ranges.get("epoch_seconds")
            ),
            "whole job": display.format_seconds(row.total_seconds),
            "rows/s": f"{row.rows_per_second:,.{2 * (row.rows_per_second < 100)}f}" * row.fits,
            "efficiency": f"{self._efficiency(row):.0%}" * row.fits,
            "memory/host": display.format_bytes(row.bytes_per_host),
            "cost/epoch": "" if row.cost is None or math.isinf(row.cost) else _money(row.cost),
            "checkpoint every": f"{row.best_checkpoint_every:,}"
            if row.best_checkpoint_every
            else "",
            "bound by": row.bound,
        }

    def _remarks(self) -> list[str]:
        notes = [f"note: {note}" for note in self.notes]
        if not (row := self.recommended):
            return ["recommended: none, as the job could not finish on any of these", *notes]
        each = f"{row.replicas // row.hosts} replica(s) of {row.threads} thread(s)"
        return [f"recommended: {row.hosts:,} host(s), each with {each}", *notes]


def _money(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:#.3g}"
