"""Shows predictions: as text, in a notebook, and as plots."""

from __future__ import annotations

import html
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from compiler.errors import FailedPreconditionError, InvalidArgumentError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Cells: TypeAlias = Sequence[Sequence[str]]  # a table's rows, of which the first has the headings

_TIME_UNITS = (86400.0, "d"), (3600.0, "h"), (60.0, "min"), (1.0, "s"), (1e-3, "ms"), (1e-6, "us")
_SIZE_UNITS = (2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")


def text_table(cells: Cells) -> str:
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in cells)


def html_table(cells: Cells, lines: Sequence[str]) -> str:
    """A table, and a paragraph for each of some lines."""

    def row(tag: str, texts: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in texts)}</tr>"

    head, body = row("th", cells[0]), "".join(row("td", texts) for texts in cells[1:])
    paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{paragraphs}"


def time_unit(seconds: float) -> tuple[float, str]:
    """The largest unit of which there are two, or one if it is a second or less."""
    fitting = (unit for unit in _TIME_UNITS if seconds >= unit[0] * (1 + (unit[0] > 1)))
    return next(fitting, _TIME_UNITS[-1])


def format_seconds(seconds: float, extent: tuple[float, float] | None = None) -> str:
    """A time, and any range in brackets, in the same unit."""
    if not seconds or math.isinf(seconds):
        return "-" if seconds else "0"
    scale, unit = time_unit(seconds)
    ends = " ({:.2f}-{:.2f})".format(*(end / scale for end in extent)) if extent else ""
    return f"{seconds / scale:.2f} {unit}{ends}"


def format_bytes(nbytes: float) -> str:
    scale, unit = next((unit for unit in _SIZE_UNITS if nbytes >= unit[0]), _SIZE_UNITS[-1])
    return f"{nbytes / scale:.{int(scale > 1)}f} {unit}"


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


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    try:
        figure.savefig(path)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write a plot to {path}: {error.strerror}") from None
