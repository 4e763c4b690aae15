"""A bitonic sorting network for u32, on whole vectors.

Each lane first sorts its own column of the buffer, which needs no shuffles. Columns are then
merged, so the e-th smallest of `rows` vectors ends in lane e // rows of vector e % rows.
"""

from __future__ import annotations

from collections.abc import Sequence

from compiler.hlo.types import S64, U32
from compiler.lir.function import Function, Module
from compiler.lir.index import Index
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER, Value

GROUP_BITS = 3  # a pass holds 2**3 vectors in registers, and so does three stages at once
GROUP = 1 << GROUP_BITS

Stages = Sequence[int]  # each compares the members of a group that differ in these bits

_SORT_A_GROUP = (1, 3, 1, 7, 2, 1)
_MERGE_A_GROUP = (4, 2, 1)


def sort_vectors(f: Function, buffer: Pointer, rows: Value) -> None:
    """Emits the sort of `rows` vectors. `rows` is a power of two, and at least `GROUP`."""
    lanes, merge = f.target.lanes(U32), _merge_columns(f.module)
    _pass(f, buffer, rows, rows.like(1), rows.like(GROUP), _SORT_A_GROUP)
    block = f.variable(rows.like(GROUP))
    with f.repeat() as levels:
        levels.exit_if(block.get() >= rows)
        block.set(block.get() * 2)
        f.call(merge, buffer.address, rows, block.get())
    for level in range(1, lanes.bit_length()):
        _merge_lanes(f, buffer, rows, 1 << level)
        f.call(merge, buffer.address, rows, rows)


def _merge_columns(module: Module) -> Function:
    """Defines the merge of each bitonic `block` of rows. Blocks ascend and descend in turn."""

    def define() -> Function:
        with module.function("merge", [POINTER, S64, S64]) as f:
            buffer, rows, block = f.parameters
            span = f.variable(block)
            with f.repeat() as passes:
                # The last pass may repeat a stage, which changes nothing.
                stride = (span.get() >> GROUP_BITS).max(1)
                _pass(f, Pointer(buffer, U32), rows, stride, block, _MERGE_A_GROUP)
                span.set(stride)
                passes.exit_if(stride.eq(1))
        return f

    return module.shared(_merge_columns, define)


def _compare_exchange(a: Value, b: Value) -> tuple[Value, Value]:
    return a.intrinsic("umin", b), a.intrinsic("umax", b)


def _pass(
    f: Function, buffer: Pointer, rows: Value, stride: Value, block: Value, stages: Stages
) -> None:
    """Runs stages on groups of rows `stride` apart. A falling group is stored backwards."""
    lanes = f.target.lanes(U32)
    lane, step = Index.lane(lanes), stride * lanes
    with f.loop(Index.of(rows >> GROUP_BITS, 1)) as group:
        offset = f.value(group) & stride - 1
        row = (f.value(group) - offset << GROUP_BITS) + offset
        first = buffer + row * lanes
        vectors = [(first + step * n)[lane] for n in range(GROUP)]
        for bits in stages:
            for n in range(GROUP):
                if n < n ^ bits:
                    vectors[n], vectors[n ^ bits] = _compare_exchange(vectors[n], vectors[n ^ bits])
        falls = (row & block).ne(0)
        target, onward = first + falls.select(step * (GROUP - 1), 0), falls.select(-step, step)
        for vector in vectors:
            target[lane] = vector
            target += onward


def _merge_lanes(f: Function, buffer: Pointer, rows: Value, width: int) -> None:
    """The stages across lanes that start to merge sorted runs into runs of `width` columns."""
    lanes = f.target.lanes(U32)

    def swap_lanes(x: Value, bits: int) -> Value:
        return x.shuffle([n ^ bits for n in range(lanes)])

    def by_bit(low: Value, high: Value, bit: int) -> Value:
        return low.shuffle([n + lanes if n & bit else n for n in range(lanes)], high)

    with f.loop(Index.of(rows >> 1, 1)) as row:
        places = [(r * lanes + Index.lane(lanes)) for r in (row, Index.of(rows) - 1 - row)]
        low, high = _compare_exchange(buffer[places[0]], swap_lanes(buffer[places[1]], width - 1))
        pair = by_bit(low, high, width // 2), swap_lanes(by_bit(high, low, width // 2), width - 1)
        for place, x in zip(places, pair):
            for level in reversed(range(width.bit_length() - 2)):
                x = by_bit(*_compare_exchange(x, swap_lanes(x, 1 << level)), 1 << level)
            buffer[place] = x
