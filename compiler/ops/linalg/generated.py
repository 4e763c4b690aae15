"""LAPACK routines as generated loops: triangular and tridiagonal solves, Cholesky, LU and QR."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import S32
from compiler.lir.function import Variable
from compiler.lir.index import Index, delinearise
from compiler.lir.loops import overlapping_start
from compiler.lir.memory import View
from compiler.lir.value import Value
from compiler.ops.linalg import panels, scalars
from compiler.ops.linalg.panels import TILE_ROWS, Panels, each_matrix
from compiler.ops.linalg.scalars import Rows
from compiler.ops.traits import KernelBuilder

_LONGEST_SMALL_SOLVE = 100  # rows

Matrix = dict[tuple[int, int], Value]


def trsm(
    instruction: Instruction, work: KernelBuilder, *, side: str, uplo: str, trans_x: str, diag: str
) -> None:
    """Emits a triangular solve, re-indexing every variant as forward substitution from the left."""
    f, b, type = work.f, instruction.operands[1], instruction.shape.type
    a, batch, flip = work.operand(0), b.shape.dims[:-2], 1 if side == "L" else -1
    n, columns = b.shape.dims[-2:][::flip]
    is_flipped = (trans_x != "N") != (side == "R")
    is_forward = (uplo == "L") != is_flipped
    width = min(columns, panels.panel_width(f, type))
    panel_count = -(-columns // width)
    # A taller tile reuses more of each load, but is more code than a small solve repays.
    height = TILE_ROWS if n <= _LONGEST_SMALL_SOLVE or type.is_complex else f.target.tile_rows

    def line(i: Index) -> Index:
        return i if is_forward else n - 1 - i

    with work.parallel(math.prod(batch) * panel_count, n * n) as task:
        *matrix, panel = delinearise(task, (*batch, panel_count))
        start = overlapping_start(f, panel * width, columns - width)
        solved, lanes = Rows(work, type, n, width), Index.lane(width)

        def coefficient(i: Index, k: Index) -> Value:
            x = a[[*matrix, *(line(i), line(k))[:: -1 if is_flipped else 1]]]
            return scalars.conjugate(x) if trans_x == "C" else x

        def solve(first: Index, count: int) -> None:
            places = [[*matrix, *(line(first + r), start + lanes)[::flip]] for r in range(count)]
            tile = [work.read(b, at).splat(width) for at in places]
            if first.high:
                tile = panels.eliminate(
                    f, tile, first, f.loop(first), lambda k: solved[k, lanes], coefficient
                )
            divisor = None if diag == "U" else lambda i: coefficient(i, i)
            for r, x in enumerate(panels.solve_tile(tile, first, coefficient, divisor)):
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


def _store_factors(a: Matrix, result: View, info: View, failures: Sequence[Value]) -> None:
    """Stores the factors, and in `info` the first step that failed, counting from 1."""
    for at, x in a.items():
        result[at] = x
    first = failures[0].f.constant(S32, 0)
    for step in reversed(range(len(failures))):
        first = failures[step].select(step + 1, first)
    info[()] = first


def unrolled_potrf(instruction: Instruction, work: KernelBuilder, *, uplo: str) -> None:
    """Emits Cholesky's method for a matrix so small that it stays in registers."""
    [given] = instruction.operands
    n, failures = given.shape.dims[-1], []

    def at(i: int, j: int) -> tuple[int, int]:
        return (i, j) if uplo == "L" else (j, i)

    with each_matrix(instruction, work) as (_, [result, info]):
        a = {at(i, j): result[at(i, j)] for i in range(n) for j in range(i + 1)}
        for j in range(n):
            for i, k in itertools.product(range(j, n), range(j)):
                factor = scalars.conjugate(a[at(j, k)])
                a[at(i, j)] = scalars.minus_product(a[at(i, j)], a[at(i, k)], factor)
            failures.append(~(scalars.real(a[j, j]) > 0))
            root = scalars.real(a[j, j]).intrinsic("sqrt")
            a[j, j] = scalars.promote(root, given.shape.type)
            for i in range(j + 1, n):
                a[at(i, j)] = scalars.divide(a[at(i, j)], root)
        _store_factors(a, result, info, failures)


def unrolled_getrf(instruction: Instruction, work: KernelBuilder) -> None:
    [given] = instruction.operands
    (m, n), failures = given.shape.dims[-2:], []
    with each_matrix(instruction, work) as (matrix, [result, pivots, info]):
        places = itertools.product(range(m), range(n))
        a = {(i, j): work.read(given, [*matrix, Index(i), Index(j)]) for i, j in places}
        for j in range(min(m, n)):
            best, chosen = scalars.abs1(a[j, j]), work.f.constant(S32, j)
            for i in range(j + 1, m):
                size = scalars.abs1(a[i, j])
                best, chosen = size.max(best), (size > best).select(i, chosen)
            pivots[j] = chosen + 1
            for i, k in itertools.product(range(j + 1, m), range(n)):
                upper, lower, swaps = a[j, k], a[i, k], chosen.eq(i)
                a[j, k], a[i, k] = swaps.select(lower, upper), swaps.select(upper, lower)
            failures.append(best.eq(0))
            for i in range(j + 1, m):
                a[i, j] = scalars.divide(a[i, j], failures[j].select(1, a[j, j]))
                for k in range(j + 1, n):
                    a[i, k] = scalars.minus_product(a[i, k], a[i, j], a[j, k])
        _store_factors(a, result, info, failures)


def gtsv(instruction: Instruction, work: KernelBuilder) -> None:
    """Emits a tridiagonal solve with pivoting. A swap of rows fills in a second upper diagonal."""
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


def geqrf(instruction: Instruction, work: KernelBuilder) -> None:
    """Emits QR by Householder reflections, with LAPACK's signs and packed form."""
    f, [a] = work.f, instruction.operands
    m, n = a.shape.dims[-2:]
    with each_matrix(instruction, work) as (matrix, [result, taus]):
        qr = Panels(work, a.shape.type, m, n)
        qr.load(lambda i, j: work.read(a, [*matrix, i, j]))
        with f.loop(qr.count) as panel, qr.own_columns(panel, min(m, n)) as column:
            k = panel * qr.width + column
            taus[k] = tau = _make_reflector(qr, panel, column)
            with f.loop(panel, qr.count) as later:
                changes = qr.lanes_after(k - later * qr.width) > 0
                factor = scalars.conjugate(tau)
                _reflect(qr, later, k, factor, lambda i: qr.memory[panel, i, column], changes)
        for i, j, x in qr.unload():
            result[i, j] = x


def orgqr(instruction: Instruction, work: KernelBuilder) -> None:
    """Applies the reflectors to the identity, last first. Reflector k skips the first k columns."""
    f, shape, count = work.f, instruction.shape, instruction.operands[1].shape.dims[-1]
    packed, taus = work.operand(0), work.operand(1)
    with each_matrix(instruction, work) as (matrix, [result]):
        q, one = Panels(work, shape.type, *shape.dims[-2:]), f.constant(shape.type, 1)
        q.load(lambda i, j: f.value(j).cast(S32).eq(f.value(i).cast(S32)).select(one, 0))
        with f.loop(q.count) as panel:
            limit = Index.of(f.value((panel + 1) * q.width).min(count), 1, count)
            with f.loop(limit) as step:
                k = limit - 1 - step
                changes = q.lanes_after(k - panel * q.width) >= 0

                def vector(i: Index) -> Value:  # past the end, it only meets the rows of zeros
                    return packed[[*matrix, overlapping_start(f, i, q.rows - 1), k]]

                _reflect(q, panel, k, taus[[*matrix, k]], vector, changes)
        for i, j, x in q.unload():
            result[i, j] = x


def _make_reflector(qr: Panels, panel: Index, column: Index) -> Value:
    """Stores R's diagonal element and, below it, the reflector's vector. Returns its tau."""
    f, memory, k = qr.f, qr.memory, panel * qr.width + column
    head = memory[panel, k, column]
    rest = abs(head.imag) if head.parts else head.like(0)
    sizes = qr.fold_rows(
        k + 1, rest, lambda most, i: scalars.abs1(memory[panel, i, column]).max(most)
    )
    largest = functools.reduce(Value.max, sizes)
    # The column is brought to a scale at which no square or reciprocal can overflow or vanish.
    tiny = float(np.finfo(head.type.dtype).tiny)
    scale = rest.like(1) / scalars.abs1(head).max(largest).max(tiny).min(1 / tiny)

    def plus_square(total: Value, i: Index) -> Value:
        x = scalars.scale(memory[panel, i, column], scale)
        for part in x.parts or [x]:
            total = part.mul_add(part, total)
        return total

    squares = functools.reduce(operator.add, qr.fold_rows(k, rest.like(0), plus_square))
    norm = squares.intrinsic("sqrt") / scale
    diagonal = -norm.intrinsic("copysign", scalars.real(head))
    gap = scalars.minus_product(head, scalars.promote(diagonal, head.type), head.like(1))
    is_needed = largest.ne(0) | norm.ne(norm)
    with f.when(is_needed):
        memory[panel, k, column] = scalars.promote(diagonal, head.type)
        factor = scalars.divide(head.like(1), scalars.scale(gap, scale))
        with f.loop(k + 1, qr.rows) as i:
            x = scalars.scale(memory[panel, i, column], scale)
            memory[panel, i, column] = scalars.times(x, factor)
    return is_needed.select(scalars.divide(gap, -diagonal), 0)


def _reflect(
    a: Panels, panel: Index, k: Index, tau: Value, vector: Callable[[Index], Value], changes: Value
) -> None:
    """Multiplies some lanes of a panel by I - tau v v*, where v has a 1 in row k and none above."""
    f, memory = a.f, a.memory
    head = memory[panel, k, a.lanes]

    def plus_product(total: Value, i: Index) -> Value:
        weight = scalars.conjugate(vector(i).splat(a.width))
        return scalars.minus_product(total, scalars.negate(weight), memory[panel, i, a.lanes])

    total = functools.reduce(scalars.plus, a.fold_rows(k + 1, head.like(0), plus_product), head)
    shift = changes.select(scalars.times(tau, total), 0)

    def subtract(i: Index, multiple: Value) -> None:
        row = panel, i, a.lanes
        memory[row] = scalars.minus_product(memory[row], multiple, shift)

    subtract(k, tau.like(1))
    with f.loop(k + 1, a.rows) as i:
        subtract(i, vector(i))
