"""Predicted step times, as values, a table, JSON and a plot."""

from __future__ import annotations

import json
import os
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from compiler.errors import FailedPreconditionError, InvalidArgumentError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
        compute_seconds: One replica's compute time, measured on this machine.
        communication_seconds: The modelled time of its collectives.
        input_wait_seconds: The time that it waits for the client to stream its input or output.
        bound: What takes most of the time: "compute", "input", "latency", "bandwidth", "memory"
            (copies and sums within hosts), or "messages" (handling and encrypting them).
    """

    replicas: int
    compute_seconds: float
    communication_seconds: float
    input_wait_seconds: float
    bound: str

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

    def table(self) -> str:
        """Returns the table that `replica simulate` prints, without the notes."""
        rows = [["replicas", "step time", "efficiency", *_PARTS, "bound by"]]
        for each in self:
            parts = (_format_seconds(getattr(each, name)) for name in _PARTS.values())
            totals = str(each.replicas), _format_seconds(each.seconds), f"{each.efficiency:.1%}"
            rows.append([*totals, *parts, each.bound])
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)

    def to_json(self) -> str:
        """Returns the JSON that `replica simulate --json` prints."""
        names = "replicas", "seconds", *_PARTS.values(), "efficiency", "bound"
        rows = [{name: getattr(each, name) for name in names} for each in self]
        return json.dumps(rows, indent=2)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a plot of step times and efficiency to `path`, in the format of its suffix."""
        figure = new_figure(path)
        times, efficiencies = figure.subplots(1, 2)
        places, bottoms = range(len(self)), [0.0] * len(self)
        scale, unit = _unit(max(each.seconds for each in self))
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
        try:
            figure.savefig(path)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write a plot to {path}: {error.strerror}") from None


def new_figure(path: str | os.PathLike[str]) -> Figure:
    """An empty figure. It fails early if a plot could not be saved in that format."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise FailedPreconditionError(
            "a plot needs matplotlib: pip install 'replica-runtime[plot]'"
        ) from None
    figure = Figure(figsize=(10, 4), layout="constrained")
    if os.path.splitext(path)[1][1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InvalidArgumentError(f"a plot's name must end in .png, .svg or .pdf, got {path}")
    return figure


def _unit(seconds: float) -> tuple[float, str]:
    return (1.0, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "us")


def _format_seconds(seconds: float) -> str:
    scale, unit = _unit(seconds)
    return f"{seconds / scale:.2f} {unit}" if seconds else "0"
