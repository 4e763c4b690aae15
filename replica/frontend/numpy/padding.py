"""`np.pad`, in all its modes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.hlo.attributes import Padding
from compiler.ops.movement import pad
from compiler.ops.structure import replace_dim
from replica.frontend.numpy.joining import require_constant
from replica.frontend.tracer.operands import apply, as_traced, axes_of, axis_index, expand
from replica.frontend.tracer.registry import implements
from replica.frontend.tracer.variables import Tensor

# borders(x, axis, widths, setting) gives what goes before and after `x`, or what broadcasts to it.
Borders = Callable[[Tensor, int, Sequence[int], Any], Sequence[Tensor]]


@implements("np.pad")
def pad_(array: Tensor, pad_width: Any, mode: str = "constant", **options: Any) -> Tensor:
    widths = _widths(array, pad_width)
    if mode not in _MODES:
        raise UnimplementedError(f"the mode must be one of {', '.join(_MODES)}, got {mode!r}")
    borders, option, default = _MODES[mode]
    setting = options.pop(option, default)
    if options:
        raise InvalidArgumentError(f"the mode {mode!r} does not take {min(options)}=")
    if mode in ("constant", "empty") and not as_traced(setting).ndim:
        value = as_traced(setting, array.dtype)
        return apply(pad, array, value, padding=tuple(Padding(*pair) for pair in widths))
    for axis, pair in enumerate(widths):
        parts = zip(borders(array, axis, pair, setting), pair)
        before, after = (expand(x, replace_dim(array.shape, axis, n)) for x, n in parts)
        array = np.concatenate([before, array, after], axis)
    return array


def _widths(array: Tensor, given: Any) -> list[list[int]]:
    if isinstance(given, dict):
        by_axis = {axes_of(array, axis)[0]: pair for axis, pair in given.items()}
        given = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.broadcast_to(require_constant(given, "the widths"), (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise InvalidArgumentError(f"the widths must be integers from 0 up, got {given}")
    return list(widths.tolist())


def _constant_borders(x: Tensor, axis: int, widths: Sequence[int], values: Any) -> list[Tensor]:
    return list(expand(as_traced(values, x.dtype), (x.ndim, 2))[axis])


def _ramp_borders(x: Tensor, axis: int, widths: Sequence[int], ends: Any) -> list[Tensor]:
    ramps = []
    for end, width, edge in zip(expand(ends, (x.ndim, 2))[axis], widths, (0, -1)):
        ramp = np.linspace(end, np.take(x, edge, axis), width, endpoint=False, axis=axis)
        ramps.append((np.floor(ramp) if x.dtype.kind in "iu" else ramp).astype(x.dtype))
    return [ramps[0], np.flip(ramps[1], axis)]


def _statistic_borders(
    statistic: Callable[..., Tensor], x: Tensor, axis: int, widths: Sequence[int], lengths: Any
) -> list[Tensor]:
    length = x.shape[axis]
    first, last = np.broadcast_to(length if lengths is None else lengths, (x.ndim, 2))[axis]
    ends = (
        x[axis_index(axis, slice(first))],
        x[axis_index(axis, slice(max(length - last, 0), None))],
    )
    values = [statistic(end, axis, keepdims=True) for end in ends]
    return [(np.rint(v) if x.dtype.kind in "iu" else v).astype(x.dtype) for v in values]


def _copied_borders(
    mode: Any, x: Tensor, axis: int, widths: Sequence[int], parity: str
) -> list[Tensor]:
    length = x.shape[axis]
    sources = np.pad(np.arange(length), widths, mode)
    sides = sources[: widths[0]], sources[widths[0] + length :]
    copies = [x[axis_index(axis, _as_slice(side))] for side in sides]
    if parity != "odd":
        return copies
    if max(widths) > length - (mode == "reflect"):
        raise UnimplementedError(
            f"an odd reflection cannot be wider than axis {axis} of {x.shape}; pad in several steps"
        )
    edges = x[axis_index(axis, slice(1))], x[axis_index(axis, slice(-1, None))]
    return [(2 * edge - copy).astype(x.dtype) for edge, copy in zip(edges, copies)]


def _as_slice(places: Any) -> Any:
    """Converts indices to a slice, which needs no gather, if they are evenly spaced or equal."""
    steps = set(np.diff(places).tolist())
    if not places.size or steps <= {0}:
        return slice(places[0], places[0] + 1) if places.size else slice(0)
    if steps == {1}:
        return slice(places[0], places[-1] + 1)
    return slice(places[0], places[-1] - 1 if places[-1] else None, -1) if steps == {-1} else places


# For each mode, its borders, and the name and default of the option that they take.
_MODES: dict[str, tuple[Borders, str, Any]] = {
    "constant": (_constant_borders, "constant_values", 0),
    "empty": (_constant_borders, "", 0),
    "linear_ramp": (_ramp_borders, "end_values", 0),
    "edge": (functools.partial(_copied_borders, "edge"), "", "even"),
    "wrap": (functools.partial(_copied_borders, "wrap"), "", "even"),
    "reflect": (functools.partial(_copied_borders, "reflect"), "reflect_type", "even"),
    "symmetric": (functools.partial(_copied_borders, "symmetric"), "reflect_type", "even"),
    "maximum": (functools.partial(_statistic_borders, np.max), "stat_length", None),
    "minimum": (functools.partial(_statistic_borders, np.min), "stat_length", None),
    "mean": (functools.partial(_statistic_borders, np.mean), "stat_length", None),
    "median": (functools.partial(_statistic_borders, np.median), "stat_length", None),
}
