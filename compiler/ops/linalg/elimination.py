"""Triangular solves, Cholesky and LU as generated loops, one panel of columns at a time."""

from __future__ import annotations

import math

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import S32
from compiler.lir.function import Variable
from compiler.lir.index import Index, delinearise
from compiler.lir.loops import overlapping_start
from compiler.lir.memory import View
from compiler.lir.value import Value
from compiler.ops.linalg import scalars
from compiler.ops.linalg.panels import (
    TILE_ROWS,
    Panels,
    each_matrix,
    eliminate,
    panel_width,
    solve_tile,
)
from compiler.ops.linalg.scalars import Rows
from compiler.ops.traits import KernelBuilder

_LONGEST_SMALL_SOLVE = 100  # rows


def trsm(
    instruction: Instruction, work: KernelBuilder, *, side: str, uplo: str, trans_x: str, diag: str
) -> None:
    """Emits a triangular solve, re-indexing every variant as forward substitution from the left."""
    f, b, type = work.f, instruction.operands[1], instruction.shape.type
    a, batch, flip = work.operand(0), b.shape.dims[:-2], 1 if side == "L" else -1
    n, columns = b.shape.dims[-2:][::flip]
    is_flipped = (trans_x != "N") != (side == "R")
    is_forward = (uplo == "L") != is_flipped
    width = min(columns, panel_width(f, type))
    panels = -(-columns // width)
    # A taller tile reuses more of each load, but is more code than a small solve repays.
    height = TILE_ROWS if n <= _LONGEST_SMALL_SOLVE or type.is_complex else f.target.tile_rows

    def line(i: Index) -> Index:
        return i if is_forward else n - 1 - i

    with work.parallel(math.prod(batch) * panels, n * n) as task:
        *matrix, panel = delinearise(task, (*batch, panels))
        start = overlapping_start(f, panel * width, columns - width)
        solved, lanes = Rows(work, type, n, width), Index.lane(width)

        def coefficient(i: Index, k: Index) -> Value:
            x = a[[*matrix, *(line(i), line(k))[:: -1 if is_flipped else 1]]]
            return scalars.conjugate(x) if trans_x == "C" else x

        def solve(first: Index, count: int) -> None:
            places = [[*matrix, *(line(first + r), start + lanes)[::flip]] for r in range(count)]
            tile = [work.read(b, at).splat(width) for at in places]
            if first.high:
                tile = eliminate(
                    f, tile, first, f.loop(first), lambda k: solved[k, lanes], coefficient
                )
            divisor = None if diag == "U" else lambda i: coefficient(i, i)
            for r, x in enumerate(solve_tile(tile, first, coefficient, divisor)):
                work.result()[places[r]] = x
                if n > height:
                    solved[first + r, lanes] = x

        if n % height:
            solve(Index(), n % height)
        if n >= height:
            with f.loop(n % height, n, height) as first:
                solve(first, height)


def potrf(instruction: Instruction, work: KernelBuilder, *, uplo: str) -> None:
    """Emits Cholesky's method for the upper factor. For the lower, it works on the transpose."""
    f, [a], flip = work.f, instruction.operands, 1 if uplo == "U" else -1
    n = a.shape.dims[-1]
    with each_matrix(instruction, work) as (_, [result, info]):
        u = Panels(work, a.shape.type, n, n)
        u.load(lambda i, j: result[(i, j)[::flip]], is_upper=True)
        failure = f.variable(f.constant(S32, 0))
        with f.loop(u.count) as panel:
            if u.count > 1:
                u.update(
                    panel,
                    (panel + 1) * u.width,
                    lambda i, k: scalars.conjugate(u[k, i].splat(u.width)),
                    lambda i: scalars.real(u[i, i]),
                )
            with u.own_columns(panel, n) as column:
                _cholesky_step(u, panel, column, failure)
        for i, j, x in u.unload(is_upper=True):
            at = (i, j)[::flip]
            is_factor = f.value(j).cast(S32) >= f.value(i).cast(S32)
            result[at] = is_factor.select(x, result[at])
        info[()] = failure.get()


def _cholesky_step(u: Panels, panel: Index, column: Index, failure: Variable) -> None:
    """Emits one step within a panel. `failure` keeps the number of the first that fails."""
    f, memory, start = u.f, u.memory, panel * u.width
    j = start + column
    square = scalars.real(memory[panel, j, column])
    fails = failure.get().eq(0) & ~(square > 0)
    failure.set(fails.select(f.value(j + 1).cast(S32), failure.get()))
    root = square.intrinsic("sqrt")
    row = scalars.divide(memory[panel, j, u.lanes], root)
    is_diagonal = u.lanes_after(column).eq(0)
    memory[panel, j, u.lanes] = is_diagonal.select(scalars.promote(root, memory.type), row)
    with f.loop(column + 1, u.width) as below:
        factor = scalars.conjugate(memory[panel, j, below])
        lower = panel, start + below, u.lanes
        memory[lower] = scalars.minus_product(memory[lower], factor, row)


def getrf(instruction: Instruction, work: KernelBuilder) -> None:
    f, [a] = work.f, instruction.operands
    m, n = a.shape.dims[-2:]
    with each_matrix(instruction, work) as (matrix, [result, pivots, info]):
        lu = Panels(work, a.shape.type, m, n)
        lu.load(lambda i, j: work.read(a, [*matrix, i, j]))
        info[()] = 0
        with f.loop(lu.count) as panel:
            if lu.count > 1:
                lu.update(panel, Index(m + -m % TILE_ROWS), lambda i, k: lu[i, k], None)
            with lu.own_columns(panel, min(m, n)) as column:
                _lu_step(lu, panel, column, pivots, info)
        for i, j, x in lu.unload():
            result[i, j] = x


def _lu_step(lu: Panels, panel: Index, column: Index, pivots: View, info: View) -> None:
    """One step of Gaussian elimination, within a panel."""
    f, memory, j = lu.f, lu.memory, panel * lu.width + column
    best, chosen = f.variable(scalars.abs1(memory[panel, j, column])), f.variable(f.value(j))
    with f.loop(j + 1, lu.rows) as i:
        size = scalars.abs1(memory[panel, i, column])
        with f.when(size > best.get(), rarely=True):
            best.set(size)
            chosen.set(f.value(i))
    other = chosen.get()
    pivots[j] = other.cast(S32) + 1
    with f.loop(lu.count) as each:
        here, there = (each, j, lu.lanes), (each, other, lu.lanes)
        memory[here], memory[there] = memory[there], memory[here]
    is_zero = best.get().eq(0)
    info[()] = (is_zero & info[()].eq(0)).select(f.value(j + 1).cast(S32), info[()])
    pivot, beyond = is_zero.select(1, memory[panel, j, column]), lu.lanes_after(column)
    # With these, one product both eliminates to the right and leaves the factor in the column.
    row = beyond.eq(0).select(-1, (beyond > 0).select(memory[panel, j, lu.lanes], 0))
    kept = beyond.eq(0).select(0, best.get().like(1))
    with f.loop(j + 1, lu.rows) as i:
        old, factor = memory[panel, i, lu.lanes], scalars.divide(memory[panel, i, column], pivot)
        memory[panel, i, lu.lanes] = scalars.minus_product(scalars.scale(old, kept), factor, row)
