"""Groups steps into the slices of a timeline, each long enough that timing it costs little."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compiler.memory.steps import Call, Copy, Kernel, Loop, Step, Switch, every_step

MIN_SLICE_CYCLES = 4000  # an event costs about 40
_CALL_CYCLES = 20
_COPIED_BYTES_PER_CYCLE = 16


def slices(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """A long step is alone in its slice, and so is a loop or branch, whose length is unknown."""
    short: list[Step] = []
    total = 0
    for step in steps:
        is_alone = not isinstance(step, Kernel | Copy) or _cycles(step) >= MIN_SLICE_CYCLES
        if short and (is_alone or total >= MIN_SLICE_CYCLES):
            yield short
            short, total = [], 0
        if is_alone:
            yield [step]
        else:
            short.append(step)
            total += _cycles(step)
    if short:
        yield short


def is_divided(step: Step) -> bool:
    """Whether it is worth timing from within: it reaches the outside, or one trip is long."""
    inner = list(every_step([step]))
    if any(isinstance(each, Call) for each in inner):
        return True
    return isinstance(step, Loop | Switch) and sum(map(_cycles, inner)) >= MIN_SLICE_CYCLES


def is_bookkeeping(steps: Sequence[Step]) -> bool:
    """Whether they only do scalar work, such as counting a loop's trips."""
    return all(
        isinstance(step, Kernel | Copy) and _cycles(step) < 2 * _CALL_CYCLES and _is_scalar(step)
        for step in steps
    )


def _is_scalar(step: Kernel | Copy) -> bool:
    if isinstance(step, Copy):
        return step.source.nbytes <= 8
    return all(nest.size <= 1 for nest in step.task.nests)


def _cycles(step: Step) -> int:
    match step:
        case Kernel():
            return _CALL_CYCLES + step.task.cycles
        case Copy():
            return step.source.nbytes // _COPIED_BYTES_PER_CYCLE
    return 0
