"""Groups thunks into the spans of a timeline, each long enough that timing it costs little."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from compiler.hlo.instruction import Instruction
from compiler.lir.tuning import Tuning
from compiler.memory.thunks import (
    AssertThunk,
    CallThunk,
    ConditionalThunk,
    CopyThunk,
    KernelThunk,
    Thunk,
    WhileThunk,
    walk_thunks,
)


class TraceSpans:
    """The thunks before which a traced program records the time. A span lasts until the next."""

    def __init__(
        self, thunks: Sequence[Thunk], is_inlined: Callable[[WhileThunk], bool], tuning: Tuning
    ) -> None:
        self._is_inlined, self._tuning = is_inlined, tuning
        self._members: dict[int, list[Instruction]] = {}  # by the identity of the first thunk
        self._divide(thunks, in_a_loop=False)

    def opened_by(self, thunk: Thunk) -> list[Instruction] | None:
        """The instructions of the span that begins with this thunk, if one does."""
        return self._members.get(id(thunk))

    def _divide(self, thunks: Sequence[Thunk], in_a_loop: bool) -> None:
        for run in self._runs(thunks):
            match first := run[0]:
                case CallThunk():
                    self._members[id(first)] = [first.instruction]
                case WhileThunk() if self._is_divided(first) and not self._is_inlined(first):
                    self._divide(first.condition, in_a_loop=True)
                    self._divide(first.body, in_a_loop=True)
                    self._join_trips(first)
                case ConditionalThunk() if self._is_divided(first):
                    for branch in first.branches:
                        self._divide(branch, in_a_loop)
                case _ if not (in_a_loop and self._is_bookkeeping(run)):
                    kernels = (k for k in walk_thunks(run) if isinstance(k, KernelThunk))
                    self._members[id(first)] = [x for k in kernels for x in k.group.members]

    def _join_trips(self, loop: WhileThunk) -> None:
        """Lets short work at the end of a trip share a span with that at the start of the next."""
        runs = list(self._runs(loop.body))
        if len(runs) < 2 or not self._is_bookkeeping(loop.condition):
            return
        first, last = runs[0][0], runs[-1][0]
        if all(self._is_short(thunk) and id(thunk) in self._members for thunk in (first, last)):
            self._members[id(loop)] = opening = self._members.pop(id(first))
            self._members[id(last)] += opening

    def _runs(self, thunks: Sequence[Thunk]) -> Iterator[list[Thunk]]:
        """Runs of short thunks, and every other thunk alone."""
        short: list[Thunk] = []
        total = 0
        for thunk in thunks:
            if short and (not self._is_short(thunk) or total >= self._tuning.min_span_cycles):
                yield short
                short, total = [], 0
            if self._is_short(thunk):
                short.append(thunk)
                total += self._cycles(thunk)
            else:
                yield [thunk]
        if short:
            yield short

    def _is_short(self, thunk: Thunk) -> bool:
        """Whether it is too short for a span. A loop or branch, of unknown length, never is."""
        is_straight = isinstance(thunk, KernelThunk | AssertThunk | CopyThunk)
        return is_straight and self._cycles(thunk) < self._tuning.min_span_cycles

    def _is_divided(self, thunk: WhileThunk | ConditionalThunk) -> bool:
        """Whether it has spans inside: it calls the runtime, or one trip is long."""
        inner = list(walk_thunks([thunk]))
        has_calls = any(isinstance(each, CallThunk) for each in inner)
        return has_calls or sum(map(self._cycles, inner)) >= self._tuning.min_span_cycles

    def _is_bookkeeping(self, thunks: Sequence[Thunk]) -> bool:
        """Whether they only do scalar work, such as counting a loop's trips."""
        limit = 2 * self._tuning.kernel_call_cycles
        return all(self._cycles(thunk) < limit and self._is_scalar(thunk) for thunk in thunks)

    def _is_scalar(self, thunk: Thunk) -> bool:
        match thunk:
            case KernelThunk():
                return all(nest.size <= 1 for nest in thunk.group.nests)
            case CopyThunk():
                return thunk.source.nbytes <= 8
        return isinstance(thunk, AssertThunk)

    def _cycles(self, thunk: Thunk) -> int:
        match thunk:
            case KernelThunk():
                return self._tuning.kernel_call_cycles + thunk.group.cycles
            case CopyThunk():
                return thunk.source.nbytes // self._tuning.copied_bytes_per_cycle
        return 0
