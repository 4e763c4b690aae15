"""Groups steps into the slices of a timeline, each long enough that timing it costs little."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from compiler.hlo.instruction import Instruction
from compiler.memory.steps import Call, Check, Copy, Kernel, Loop, Step, Switch, every_step

MIN_SLICE_CYCLES = 4000  # an event costs about 40
_CALL_CYCLES = 20
_COPIED_BYTES_PER_CYCLE = 16


class Slices:
    """The steps before which a traced program notes the time. A slice lasts until the next."""

    def __init__(self, steps: Sequence[Step], is_inlined: Callable[[Loop], bool]) -> None:
        self._is_inlined = is_inlined
        self._members: dict[int, list[Instruction]] = {}  # by the identity of the first step
        self._cut(steps, in_a_loop=False)

    def opened_by(self, step: Step) -> list[Instruction] | None:
        """The instructions of the slice that begins with this step, if one does."""
        return self._members.get(id(step))

    def _cut(self, steps: Sequence[Step], in_a_loop: bool) -> None:
        for group in _groups(steps):
            match first := group[0]:
                case Call():
                    self._members[id(first)] = [first.instruction]
                case Loop() if _is_divided(first) and not self._is_inlined(first):
                    self._cut(first.condition, in_a_loop=True)
                    self._cut(first.body, in_a_loop=True)
                    self._join_trips(first)
                case Switch() if _is_divided(first):
                    for branch in first.branches:
                        self._cut(branch, in_a_loop)
                case _ if not (in_a_loop and _is_bookkeeping(group)):
                    kernels = (step for step in every_step(group) if isinstance(step, Kernel))
                    self._members[id(first)] = [x for k in kernels for x in k.task.members]

    def _join_trips(self, loop: Loop) -> None:
        """Short work at the end of a trip shares its slice with that which starts the next."""
        groups = list(_groups(loop.body))
        if len(groups) < 2 or not _is_bookkeeping(loop.condition):
            return
        first, last = groups[0][0], groups[-1][0]
        if all(_is_short(step) and id(step) in self._members for step in (first, last)):
            self._members[id(loop)] = opening = self._members.pop(id(first))
            self._members[id(last)] += opening


def _groups(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Runs of short steps, and every other step alone."""
    short: list[Step] = []
    total = 0
    for step in steps:
        if short and (not _is_short(step) or total >= MIN_SLICE_CYCLES):
            yield short
            short, total = [], 0
        if _is_short(step):
            short.append(step)
            total += _cycles(step)
        else:
            yield [step]
    if short:
        yield short


def _is_short(step: Step) -> bool:
    """A loop or branch never is, as its length is unknown."""
    return isinstance(step, Kernel | Check | Copy) and _cycles(step) < MIN_SLICE_CYCLES


def _is_divided(step: Loop | Switch) -> bool:
    """Whether it is worth timing from within: it reaches the outside, or one trip is long."""
    inner = list(every_step([step]))
    has_calls = any(isinstance(each, Call) for each in inner)
    return has_calls or sum(map(_cycles, inner)) >= MIN_SLICE_CYCLES


def _is_bookkeeping(steps: Sequence[Step]) -> bool:
    """Whether they only do scalar work, such as counting a loop's trips."""
    return all(_cycles(step) < 2 * _CALL_CYCLES and _is_scalar(step) for step in steps)


def _is_scalar(step: Step) -> bool:
    match step:
        case Kernel():
            return all(nest.size <= 1 for nest in step.task.nests)
        case Copy():
            return step.source.nbytes <= 8
    return isinstance(step, Check)


def _cycles(step: Step) -> int:
    match step:
        case Kernel():
            return _CALL_CYCLES + step.task.cycles
        case Copy():
            return step.source.nbytes // _COPIED_BYTES_PER_CYCLE
    return 0
