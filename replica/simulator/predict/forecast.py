"""Predicted step times, as values, a table, JSON and a plot."""

from __future__ import annotations

import json
import os
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from replica.simulator.predict import display

_PARTS = {
    "compute": "compute_seconds",
    "communication": "communication_seconds",
    "input wait": "input_wait_seconds",
}


@dataclass(frozen=True)
class Prediction:
    """The predicted time of one call of a program, on one number of replicas.

    Attributes:
        replicas: The number of replicas.
        compute_seconds: The slowest replica's compute time, from measurements on this machine.
        communication_seconds: The time that it waits for its collectives.
        input_wait_seconds: The time that reading and moving its input and output add.
        bound: The resource whose doubled speed would save the most: "compute", "input" (reading
            and moving it), or the collectives' "latency", "bandwidth", "messages" (handling and
            encrypting them) or "memory", which kernels use too.
        ranges: The least and the most that each time, and the efficiency, may be, by its name.
    """

    replicas: int
    compute_seconds: float
    communication_seconds: float
    input_wait_seconds: float
    bound: str
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict, hash=False)

    @property
    def seconds(self) -> float:
        """The time of the whole call: compute, communication and input wait."""
        return self.compute_seconds + self.communication_seconds + self.input_wait_seconds

    @property
    def efficiency(self) -> float:
        """The fraction of the whole time that is spent computing."""
        return self.compute_seconds / self.seconds if self.seconds else 1.0


@dataclass(frozen=True)
class Forecast:
    """The result of `simulate`: a sequence of `Prediction`s, which prints as a table.

    Attributes:
        predictions: One for each replica count.
        notes: What the predictions assume or leave out.
    """

    predictions: tuple[Prediction, ...]
    notes: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Prediction]:
        return iter(self.predictions)

    def __len__(self) -> int:
        return len(self.predictions)

    def __getitem__(self, index: int) -> Prediction:
        return self.predictions[index]

    def __str__(self) -> str:
        return "\n".join([self.table(), *(f"note: {note}" for note in self.notes)])

    def __repr__(self) -> str:
        return f"<Forecast\n{textwrap.indent(str(self), '  ')}>"

    def _repr_html_(self) -> str:
        return display.html_table(self._cells(), [f"note: {note}" for note in self.notes])

    def table(self) -> str:
        """Returns the table that `replica simulate` prints, without the notes."""
        return display.text_table(self._cells())

    def _cells(self) -> display.Cells:
        rows = [["replicas", "step time (range)", "efficiency", *_PARTS, "bound by"]]
        for each in self:
            step = display.format_seconds(each.seconds, each.ranges.get("seconds"))
            parts = (display.format_seconds(getattr(each, name)) for name in _PARTS.values())
            rows.append([str(each.replicas), step, f"{each.efficiency:.1%}", *parts, each.bound])
        return rows

    def to_json(self) -> str:
        """Returns the JSON that `replica simulate --json` prints."""
        names = "replicas", "seconds", *_PARTS.values(), "efficiency", "bound", "ranges"
        rows = [{name: getattr(each, name) for name in names} for each in self]
        return json.dumps(rows, indent=2)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a plot of step times and efficiency to `path`, in the format of its suffix."""
        figure = display.new_figure(path)
        times, efficiencies = figure.subplots(1, 2)
        places, bottoms = range(len(self)), [0.0] * len(self)
        scale, unit = display.time_unit(max(each.seconds for each in self))
        for label, name in _PARTS.items():
            heights = [getattr(each, name) / scale for each in self]
            times.bar(places, heights, bottom=bottoms, label=label)
            bottoms = [sum(pair) for pair in zip(bottoms, heights)]
        times.legend()
        times.set_ylabel(f"predicted step time ({unit})")
        efficiencies.plot(places, [100 * each.efficiency for each in self], marker="o")
        efficiencies.set(ylabel="predicted efficiency (%)", ylim=(0, 105))
        for axes in times, efficiencies:
            axes.set_xticks(places, [str(each.replicas) for each in self])
            axes.set_xlabel("replicas")
        display.save_figure(figure, path)
