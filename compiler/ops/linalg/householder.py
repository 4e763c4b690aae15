"""QR by Householder reflections as generated loops, with LAPACK's signs and packed form."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import S32
from compiler.lir.index import Index
from compiler.lir.loops import overlapping_start
from compiler.lir.value import Value
from compiler.ops.linalg import scalars
from compiler.ops.linalg.panels import Panels, each_matrix
from compiler.ops.traits import KernelBuilder


def geqrf(instruction: Instruction, work: KernelBuilder) -> None:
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
                _reflect(
                    qr,
                    later,
                    k,
                    scalars.conjugate(tau),
                    lambda i: qr.memory[panel, i, column],
                    changes,
                )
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
        memory[panel, i, a.lanes] = scalars.minus_product(
            memory[panel, i, a.lanes], multiple, shift
        )

    subtract(k, tau.like(1))
    with f.loop(k + 1, a.rows) as i:
        subtract(i, vector(i))
