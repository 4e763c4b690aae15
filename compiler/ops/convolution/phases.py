"""The polyphase decomposition of a convolution over a dilated input, which skips the holes.

Along an axis dilated by d, every d-th output sees every d-th tap of the kernel: these outputs are
a *phase*. Neighbouring phases that see the same inputs are one convolution with more features.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from compiler.hlo.attributes import WindowDimension
from compiler.hlo.instruction import Instruction
from compiler.ops.convolution.labels import orders
from compiler.ops.movement import concatenated, padded, reversed_along, sliced
from compiler.ops.pooling.expansions import windows_over
from compiler.ops.structure import full, move_axis, replace_dim, reshaped, scalar

_MAX_GROUPED_PHASES = 4  # with groups, each phase is a convolution of its own


class _PhaseRun(NamedTuple):
    """Neighbouring phases that share a window. Each starts one tap before the previous one."""

    lowest_tap: int
    length: int
    window: WindowDimension  # over the input as it is, without holes


def split_phases(instruction: Instruction) -> Instruction | None:
    """Decomposes the first spatial dimension that has phases. Returns None if none has."""
    for number, w in enumerate(instruction["window"]):
        if _has_phases(instruction, w):
            return _pad_once(instruction) or _interleave_phases(instruction, number)
    return None


def _is_grouped(instruction: Instruction) -> bool:
    return bool(instruction["feature_group_count"] * instruction["batch_group_count"] > 1)


def _has_phases(instruction: Instruction, w: WindowDimension) -> bool:
    if _is_grouped(instruction) and w.base_dilation > _MAX_GROUPED_PHASES:
        return False
    return w.base_dilation > 1 and w.stride == w.window_dilation == 1


def _phase_runs(instruction: Instruction, number: int) -> Iterator[_PhaseRun]:
    """The phases along one spatial dimension: in at most three runs, unless there are groups."""
    input, _, output = (order[2 + number] for order in orders(instruction["dim_labels"]))
    w, inputs = instruction["window"][number], instruction.operands[0].shape.dims[input]
    period, outputs, phase = w.base_dilation, instruction.shape.dims[output], 0
    while phase < min(period, outputs):
        low, first = divmod(w.low - phase, period)
        size = len(range(first, w.size, period))
        # A run ends where the first tap wraps round, or leaves room for one tap more.
        lowest = w.size % period if first >= w.size % period else 0
        length = 1 if _is_grouped(instruction) else min(first - lowest + 1, period - phase)
        high = -(-outputs // period) + size - 1 - inputs - low
        yield _PhaseRun(first - length + 1, length, WindowDimension(size, 1, low, high))
        phase += length


def _pad_once(instruction: Instruction) -> Instruction | None:
    """Pads the input enough for all phases, so that each need only slice it."""
    (lhs, rhs), window = instruction.operands, list(instruction["window"])
    amounts = [(0, 0)] * lhs.shape.rank
    for number, (axis, w) in enumerate(zip(orders(instruction["dim_labels"])[0][2:], window)):
        if _has_phases(instruction, w):
            parts = [run.window for run in _phase_runs(instruction, number) if run.window.size]
        else:
            parts = [w] if w.base_dilation == 1 else []
        low, high = max([0, *(p.low for p in parts)]), max([0, *(p.high for p in parts)])
        amounts[axis], period = (low, high), w.base_dilation
        window[number] = w._replace(low=w.low - low * period, high=w.high - high * period)
    if not any(map(any, amounts)):
        return None
    return instruction.clone([padded(lhs, 0, amounts), rhs], window=tuple(window))


def _interleave_phases(instruction: Instruction, number: int) -> Instruction:
    axis, dims = orders(instruction["dim_labels"])[2][2 + number], instruction.shape.dims
    parts = [_convolve_run(instruction, number, run) for run in _phase_runs(instruction, number)]
    phases = concatenated(parts, axis + 1)
    count, period = phases.shape.dims[axis : axis + 2]
    return sliced(reshaped(phases, replace_dim(dims, axis, count * period)), axis, 0, dims[axis])


def _convolve_run(instruction: Instruction, number: int, run: _PhaseRun) -> Instruction:
    """Computes a run's outputs, with a new dimension for its phases after the dilated one."""
    output, window = orders(instruction["dim_labels"])[2], instruction["window"]
    feature, axis, dims = output[1], output[2 + number], instruction.shape.dims
    dims = replace_dim(dims, axis, -(-dims[axis] // window[number].base_dilation))
    if not run.window.size:
        return full(instruction.shape.with_dims(replace_dim(dims, axis, dims[axis], run.length)), 0)
    operands = instruction.operands[0], _kernel_of_run(instruction, number, run)
    wide = instruction.clone(operands, window=(*window[:number], run.window, *window[number + 1 :]))
    return move_axis(
        reshaped(wide, replace_dim(dims, feature, run.length, dims[feature])), feature, axis + 1
    )


def _kernel_of_run(instruction: Instruction, number: int, run: _PhaseRun) -> Instruction:
    """The taps that a run sees, with one set of output features for each of its phases."""
    rhs, w = instruction.operands[1], instruction["window"][number]
    order = orders(instruction["dim_labels"])[1]
    feature, axis, dims = order[1], order[2 + number], rhs.shape.dims
    tap_windows = [WindowDimension(1)] * len(dims)
    tap_windows[axis] = WindowDimension(run.length, w.base_dilation, low=-run.lowest_tap)
    rhs = reversed_along(rhs, [axis] if w.reversed else [])
    seen = windows_over(rhs, scalar(rhs.shape.type, 0), tap_windows)
    seen = reshaped(seen, replace_dim(dims, axis, run.window.size, run.length))
    by_phase = move_axis(reversed_along(seen, [axis + 1]), axis + 1, feature)
    dims = replace_dim(dims, axis, run.window.size)
    return reshaped(by_phase, replace_dim(dims, feature, run.length * dims[feature]))
