"""Emits a generic loop nest: elementwise results and reductions that share their loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from compiler.codegen.elements import ElementEmitter, Scratch, Storage, StorageOf, TransposedStorage
from compiler.codegen.vectorizer import Axis
from compiler.fusion.kernels import LoopNest, domain, result_offset
from compiler.hlo.instruction import Instruction
from compiler.lir.function import Function
from compiler.lir.index import Index, delinearise
from compiler.lir.loops import TripRange, count_trips, loop_over, strip_mine
from compiler.lir.maths.floats import MAX_PLAIN_TERMS, RUN_TERMS, carry
from compiler.lir.memory import Pointer
from compiler.lir.value import Value
from compiler.ops.internal import accumulate
from compiler.ops.reduction import combining_op, is_float_sum, reduce

Results = Callable[[Instruction], Sequence[Storage | None]]  # None for a leaf that nobody reads


class NestEmitter:
    """Emits one nest, in the loops that `plan_loops` has chosen."""

    def __init__(
        self, f: Function, storage_of: StorageOf, results: Results, scratch: Scratch, nest: LoopNest
    ) -> None:
        self._f, self._storage_of, self._results, self._scratch = f, storage_of, results, scratch
        self._reductions = [member for member in nest.members if member.op is reduce]
        self._elementwise = [member for member in nest.members if member.op is not reduce]
        self._storages = {m: storage for m in self._elementwise if (storage := results(m)[0])}

    def emit(self, axes: Sequence[Axis], start: Index, share: TripRange | None = None) -> None:
        """Computes the elements from `start` on. `share` limits the outermost loop."""
        vectors = (p for axis in axes if axis.is_reduced and axis.lanes > 1 for p in axis.strips)
        across = max((strip.width for strip in vectors), default=0)
        is_long = _count_terms([axis for axis in axes if axis.is_reduced]) > MAX_PLAIN_TERMS
        long_sums = [m for m in self._reductions if is_long and is_float_sum(m["to_apply"])]
        is_banded = any(axis.band for axis in axes)
        errors = {m: self._scratch(m.shape.type, m.shape.size) for m in long_sums if is_banded}

        def start_totals(reader: ElementEmitter, member: Instruction, row: Index) -> _Totals:
            if member in long_sums:
                return _CompensatedTotals(reader, member, row, across, errors.get(member))
            return _Totals(reader, member, row, across)

        for rows, reduced, resumes in self._rows(axes, start, share):
            reader = ElementEmitter(self._f, self._storage_of)
            totals = [[start_totals(reader, m, row) for m in self._reductions] for row in rows]
            if resumes is not None:
                for each in itertools.chain(*totals):
                    each.resume(self._results(each.reduction), resumes)
            for run in self._runs(reduced, rows) if long_sums else [self._offsets(reduced, rows)]:
                for offsets in run:
                    for offset, running in zip(offsets, itertools.cycle(totals)):
                        self._emit_body(offset, running)
                for each in itertools.chain(*totals):
                    each.end_run()
            for each in itertools.chain(*totals):
                each.store(self._results(each.reduction))

    def _runs(
        self, axes: Sequence[Axis], starts: Sequence[Index]
    ) -> Iterator[Iterator[Sequence[Index]]]:
        """`_offsets`, with one axis strip-mined so that a run adds at most `RUN_TERMS` terms."""
        cut = max((n for n in range(len(axes)) if _count_terms(axes[n:]) > RUN_TERMS), default=None)
        if cut is None:
            yield self._offsets(axes, starts)
            return
        trips = count_trips(axes[cut].strips)
        step = max(1, trips * RUN_TERMS // _count_terms(axes[cut:]))
        for corners in self._offsets(axes[:cut], starts):
            with self._f.loop(0, trips, step) as first:
                yield self._offsets(axes[cut:], corners, TripRange(first, first + step))

    def _rows(
        self, axes: Sequence[Axis], start: Index, share: TripRange | None
    ) -> Iterator[tuple[Sequence[Index], Sequence[Axis], Value | None]]:
        """Opens the loops over results, and gives the offsets of those that are computed together.

        With them come the axes to reduce and, for a band, whether an earlier one has left totals.
        """
        kept, reduced = ([a for a in axes if a.is_reduced == flag] for flag in (False, True))
        if not reduced or not reduced[0].band:
            yield from ((rows, reduced, None) for rows in self._offsets(kept, [start], share))
            return
        [tall] = reduced
        for [corner] in self._offsets(kept[:-1], [start], share):
            for top, height in loop_over(self._f, strip_mine(0, tall.extent, tall.band)):
                for rows in self._offsets(kept[-1:], [corner + top * tall.stride]):
                    yield rows, [replace(tall, extent=height)], self._f.value(top) > 0

    def _offsets(
        self, axes: Sequence[Axis], starts: Sequence[Index], share: TripRange | None = None
    ) -> Iterator[Sequence[Index]]:
        """Opens the loops, and gives in each the offsets for which the body must be emitted."""
        if not axes:
            yield starts
            return
        axis = axes[0]
        for first, width in loop_over(self._f, axis.strips, share):
            if axis.copies > 1:
                steps = [first + (Index.copy(n, width) if width > 1 else 0) for n in range(width)]
            else:
                steps = [first + Index.lane(width)]
            corners = [start + step * axis.stride for step in steps for start in starts]
            with self._interleave(corners[0], axis.stride) if axis.interleaves else nullcontext():
                yield from self._offsets(axes[1:], corners)

    @contextmanager
    def _interleave(self, corner: Index, length: int) -> Iterator[None]:
        """Collects the strided stores of short rows, and shuffles them into contiguous ones."""
        f, storages, rows, first = self._f, self._storages, corner.lanes, corner.in_lane(0)
        columns = {m: Pointer.on_stack(f, m.shape.type, rows * length) for m in storages}
        self._storages = {m: TransposedStorage(columns[m], first, rows, length) for m in storages}
        yield
        self._storages, everything = storages, Index.lane(rows * length)
        picks = [column * rows + row for row in range(rows) for column in range(length)]
        for member, storage in storages.items():
            storage[first + everything] = columns[member][everything].shuffle(picks)

    def _emit_body(self, offset: Index, totals: Sequence[_Totals]) -> None:
        """Emits the members at one offset: all loads first, as a result may overwrite an input."""
        reader = ElementEmitter(self._f, self._storage_of)
        for member in self._elementwise:
            reader.fixed[member] = reader.compute(member, delinearise(offset, member.shape.dims))
        for each in totals:
            each.add(reader, offset)
        for member, storage in self._storages.items():
            storage[offset] = reader.fixed[member]


def _count_terms(reduced: Sequence[Axis]) -> int:
    """How many terms the loops over these axes add to one lane of a total."""
    return math.prod(count_trips(axis.strips) * axis.copies for axis in reduced)


class _Totals:
    """The accumulators of one reduction.

    Either each lane is a result of its own, or `across` lanes are partial totals of one.
    """

    def __init__(
        self, reader: ElementEmitter, reduction: Instruction, row: Index, across: int
    ) -> None:
        self.reduction, self._at = reduction, result_offset(reduction, row)
        self._reader, self._across = reader, across
        f, starts = reader.f, reduction.operands[len(reduction.operands) // 2 :]
        self._initial = [reader.read(x, ()) for x in starts]
        if across:
            op, type = combining_op(reduction["to_apply"]), reduction.shape.type
            assert op is not None
            self._variables = [f.variable(f.constant(type, op.identity(type), across))]
        else:
            self._variables = [f.variable(value.splat(row.lanes)) for value in self._initial]

    def resume(self, storages: Sequence[Storage | None], condition: Value) -> None:
        """Starts from the totals that an earlier band has stored, if `condition` holds."""
        for variable, storage in zip(self._variables, storages):
            assert storage is not None
            variable.set(condition.select(storage[self._at], variable.get()))

    def add(self, reader: ElementEmitter, offset: Index) -> None:
        at, lanes = delinearise(offset, domain(self.reduction).dims), offset.lanes
        totals = [variable.get() for variable in self._variables]
        if lanes < self._across:
            [wide], picks = totals, range(self._across)
            [narrow] = accumulate(reader, self.reduction, [wide.shuffle(range(lanes))], at)
            spread = narrow.shuffle([n % lanes for n in picks])
            totals = [wide.shuffle([n + self._across * (n < lanes) for n in picks], spread)]
        else:
            totals = accumulate(reader, self.reduction, totals, at)
        for variable, total in zip(self._variables, totals):
            variable.set(total)

    def end_run(self) -> None:
        """Called after each run of terms."""

    def store(self, storages: Sequence[Storage | None]) -> None:
        for storage, value in zip(storages, self._finish(self._totals())):
            if storage is not None:
                storage[self._at] = value

    def _totals(self) -> list[Value]:
        return [variable.get() for variable in self._variables]

    def _finish(self, totals: list[Value]) -> list[Value]:
        """Combines the lanes of partial totals, if there are any, as a tree."""
        if not self._across:
            return totals
        [vector], [result] = totals, self._initial
        while vector.lanes > 1:
            half = vector.lanes // 2
            if vector.lanes % 2:
                result = self._combine(result, vector.lane(2 * half))
            low, high = vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half))
            vector = self._combine(low, high)
        return [self._combine(result, vector)]

    def _combine(self, left: Value, right: Value) -> Value:
        return self._reader.apply(self.reduction["to_apply"], left, right)[0]


class _CompensatedTotals(_Totals):
    """The running totals of a long sum of floats; see `lir.maths.floats.carry`.

    Between bands, `errors` holds the rounding error of each stored total.
    """

    def __init__(
        self,
        reader: ElementEmitter,
        reduction: Instruction,
        row: Index,
        across: int,
        errors: Pointer | None,
    ) -> None:
        super().__init__(reader, reduction, row, across)
        [self._run], self._errors, f = self._variables, errors, reader.f
        self._total = f.variable(self._run.get())
        self._run.set(f.constant(reduction.shape.type, 0))

    def resume(self, storages: Sequence[Storage | None], condition: Value) -> None:
        assert storages[0] is not None and self._errors is not None
        for variable, stored in (self._total, storages[0]), (self._run, self._errors):
            variable.set(condition.select(stored[self._at], variable.get()))

    def end_run(self) -> None:
        total, error = carry(self._total.get(), self._run.get())
        self._total.set(total)
        self._run.set(error)
        if self._errors is not None:
            self._errors[self._at] = error

    def _totals(self) -> list[Value]:
        return [self._total.get()]
