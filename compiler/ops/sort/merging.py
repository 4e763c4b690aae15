"""A stable merge sort, for comparators that do more than compare keys."""

from __future__ import annotations

from collections.abc import Callable

from compiler.hlo.types import S32, S64
from compiler.lir.memory import Pointer
from compiler.lir.value import Value
from compiler.ops.traits import KernelBuilder


def merged_order(
    work: KernelBuilder, count: int, precedes: Callable[[Value, Value], Value]
) -> Pointer:
    """The order under any comparator. Each merge moves every element once, whatever it answers."""
    f, levels = work.f, (count - 1).bit_length()
    buffers = work.scratch(S32, 2, count).pointer
    with f.loop(count) as i:
        buffers[i] = f.value(i).cast(S32)
    with f.loop(levels) as level:
        source, target = (buffers + (level + n) % 2 * count for n in range(2))
        width = f.constant(S64, 1) << f.value(level)
        with f.loop((width * 2 + (count - 1)) / (width * 2)) as pair:
            begin = f.value(pair) * width * 2
            middle, end = (begin + width).min(count), (begin + width * 2).min(count)
            left, right = f.variable(begin), f.variable(middle)
            with f.loop(begin, end) as i:
                a, b = left.get(), right.get()
                first, second = source[a], source[b.min(end - 1)]
                takes_right = (b < end) & ((a >= middle) | precedes(second, first))
                target[i] = takes_right.select(second, first)
                left.set(a + (~takes_right).cast(S64))
                right.set(b + takes_right.cast(S64))
    return buffers + levels % 2 * count
