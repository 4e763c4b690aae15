"""The generated solver of tridiagonal systems."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import S32
from compiler.lir.index import Index
from compiler.lir.memory import View
from compiler.lir.value import Value
from compiler.ops.linalg import scalars
from compiler.ops.linalg.panels import each_matrix
from compiler.ops.traits import KernelBuilder


def gtsv(instruction: Instruction, work: KernelBuilder) -> None:
    """Elimination with pivoting. A swap of rows fills in a second diagonal above the first."""
    f, (n, columns) = work.f, instruction.operands[3].shape.dims[-2:]
    with each_matrix(instruction, work) as (matrix, [fill, middle, upper, x, info]):
        zero = f.constant(x.pointer.type, 0)

        def given(i: Index) -> list[Value]:
            return [work.operand(number)[[*matrix, i]] for number in range(3)]

        def finish(i: Index, row: Sequence[Value]) -> None:
            middle[i], upper[i] = row[:2]
            fails = scalars.abs1(row[0]).eq(0) & info[()].eq(0)
            info[()] = fails.select(f.value(i + 1).cast(S32), info[()])

        info[()], fill[0] = 0, zero
        held = [f.variable(entry) for entry in given(Index())[1:]]
        for [j] in work.sweep(columns):
            x[0, j] = work.operand(3)[[*matrix, 0, j]]
        with f.loop(n - 1) as i:
            rows = [held[0].get(), held[1].get(), zero], given(i + 1)
            swaps = scalars.abs1(rows[0][0]) < scalars.abs1(rows[1][0])
            top, bottom = (
                [swaps.select(b, a) for a, b in zip(*pair)] for pair in (rows, rows[::-1])
            )
            finish(i, top)
            fill[i + 1], factor = top[2], scalars.divide(bottom[0], top[0])
            for entry, above, below in zip(held, top[1:], bottom[1:]):
                entry.set(scalars.minus_product(below, factor, above))
            for [j] in work.sweep(columns):
                a, b = x[i, j], work.operand(3)[[*matrix, i + 1, j]]
                x[i, j] = first = swaps.select(b, a)
                x[i + 1, j] = scalars.minus_product(swaps.select(a, b), factor, first)
        finish(Index(n - 1), [entry.get() for entry in held])
        _substitute_back(work, middle, upper, fill, x)


def _substitute_back(work: KernelBuilder, middle: View, upper: View, fill: View, x: View) -> None:
    f, (n, columns) = work.f, x.dims
    for [j] in work.sweep(columns):
        x[n - 1, j] = last = scalars.divide(x[n - 1, j], middle[n - 1])
        near, far = f.variable(last), f.variable(last.like(0))
        with f.loop(n - 1) as step:
            i = n - 2 - step
            second = f.value(step).eq(0).select(0, fill[i + 1])  # the last lies outside the matrix
            rest = scalars.minus_product(x[i, j], second, far.get())
            far.set(near.get())
            near.set(scalars.divide(scalars.minus_product(rest, upper[i], near.get()), middle[i]))
            x[i, j] = near.get()
