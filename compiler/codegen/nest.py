"""The generator for elementwise results and reductions that share one set of loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from compiler.codegen.axes import Axis
from compiler.codegen.elements import Memory, Place, Reader
from compiler.codegen.pieces import Share, walk
from compiler.hlo.instruction import Instruction
from compiler.loops.function import Function
from compiler.loops.index import Index, delinearise
from compiler.loops.value import Value
from compiler.ops.lowered import accumulate
from compiler.ops.reduction import combining_op, reduce
from compiler.passes.tasks import Nest, domain, result_offset

Results = Callable[[Instruction], Sequence[Place | None]]  # None for a leaf that nobody reads


def emit_nest(
    f: Function,
    memory: Memory,
    results: Results,
    nest: Nest,
    axes: Sequence[Axis],
    start: Index,
    share: Share | None = None,
) -> None:
    """Computes the elements from `start` on. `share` limits the outermost loop."""
    kept, reduced = ([axis for axis in axes if axis.is_reduced == flag] for flag in (False, True))
    across = max(
        (piece.width for axis in reduced if axis.lanes > 1 for piece in axis.pieces), default=0
    )
    for row in _offsets(f, kept, [start], share):
        reader = Reader(f, memory)
        totals = [_Totals(reader, m, row.lanes, across) for m in nest.members if m.op is reduce]
        for offset in _offsets(f, reduced, [row]):
            _body(Reader(f, memory), results, nest, totals, offset)
        for each in totals:
            for place, value in zip(results(each.reduction), each.finish()):
                if place is not None:
                    place[result_offset(each.reduction, row)] = value


def _offsets(
    f: Function, axes: Sequence[Axis], starts: Sequence[Index], share: Share | None = None
) -> Iterator[Index]:
    """Opens the loops, and gives each offset for which the body must be written."""
    if not axes:
        yield from starts
        return
    axis = axes[0]
    for first, width in walk(f, axis.pieces, share):
        if axis.copies > 1:
            steps = [first + (Index.copy(n, width) if width > 1 else 0) for n in range(width)]
        else:
            steps = [first + Index.lane(width)]
        yield from _offsets(f, axes[1:], [s + step * axis.stride for s in starts for step in steps])


def _body(
    reader: Reader, results: Results, nest: Nest, totals: Sequence[_Totals], offset: Index
) -> None:
    """Every load comes before any store, because a result may take an input's memory."""
    for member in nest.members:
        if member.op is not reduce:
            reader.fixed[member] = reader.compute(member, delinearise(offset, member.shape.dims))
    for each in totals:
        each.add(reader, offset)
    for member, value in reader.fixed.items():
        if (place := results(member)[0]) is not None:
            place[offset] = value


class _Totals:
    """The running results of one reduction.

    Either each lane is a result of its own, or `across` lanes are partial totals of one.
    """

    def __init__(self, reader: Reader, reduction: Instruction, lanes: int, across: int) -> None:
        self.reduction = reduction
        self._reader, self._across = reader, across
        f, starts = reader.f, reduction.operands[len(reduction.operands) // 2 :]
        self._initial = [reader.read(x, ()) for x in starts]
        if across:
            op, type = combining_op(reduction["to_apply"]), reduction.shape.type
            assert op is not None
            self._variables = [f.variable(f.constant(type, op.identity(type), across))]
        else:
            self._variables = [f.variable(value.splat(lanes)) for value in self._initial]

    def add(self, reader: Reader, offset: Index) -> None:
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

    def finish(self) -> list[Value]:
        totals = [variable.get() for variable in self._variables]
        if not self._across:
            return totals
        [vector], [result] = totals, self._initial
        while vector.lanes > 1:
            half = vector.lanes // 2
            if vector.lanes % 2:
                result = self._combine(result, vector.lane(2 * half))
            vector = self._combine(
                vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half))
            )
        return [self._combine(result, vector)]

    def _combine(self, left: Value, right: Value) -> Value:
        return self._reader.apply(self.reduction["to_apply"], left, right)[0]
