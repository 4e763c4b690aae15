"""QR by Householder reflections as generated loops, with LAPACK's signs and packed form."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import S32
from compiler.loops.index import Index
from compiler.loops.value import Value
from compiler.ops.linalg import field
from compiler.ops.linalg.batches import each_matrix
from compiler.ops.linalg.panels import Panels
from compiler.ops.lowering import Workspace


def geqrf(instruction: Instruction, work: Workspace) -> None:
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
                    field.conjugate(tau),
                    lambda i: qr.memory[panel, i, column],
                    changes,
                )
        for i, j, x in qr.unload():
            result[i, j] = x


def orgqr(instruction: Instruction, work: Workspace) -> None:
    """Reflects the identity, last reflector first. Reflector k leaves alone the first k columns."""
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
                _reflect(
                    q, panel, k, taus[[*matrix, k]], lambda i: packed[[*matrix, i, k]], changes
                )
        for i, j, x in q.unload():
            result[i, j] = x


def _make_reflector(qr: Panels, panel: Index, column: Index) -> Value:
    """Leaves R's diagonal element and, below it, the reflector's vector. Returns its factor."""
    f, memory, k = qr.f, qr.memory, panel * qr.width + column
    head = memory[panel, k, column]
    # The squares are summed at a scale at which they can neither overflow nor vanish.
    largest = f.variable(abs(head.imag) if head.parts else head.like(0))
    with f.loop(k + 1, qr.rows) as i:
        largest.set(field.size(memory[panel, i, column]).max(largest.get()))
    scale = field.size(head).max(largest.get()).max(float(np.finfo(head.type.dtype).tiny))
    squares = f.variable(scale.like(0))
    with f.loop(k, qr.rows) as i:
        x = field.over(memory[panel, i, column], scale)
        for part in x.parts or [x]:
            squares.set(part.mul_add(part, squares.get()))
    norm = squares.get().intrinsic("sqrt") * scale
    diagonal = -norm.intrinsic("copysign", field.real(head))
    gap = field.minus_product(head, field.promoted(diagonal, head.type), head.like(1))
    is_needed = largest.get().ne(0) | norm.ne(norm)
    with f.when(is_needed):
        memory[panel, k, column] = field.promoted(diagonal, head.type)
        with f.loop(k + 1, qr.rows) as i:
            memory[panel, i, column] = field.over(memory[panel, i, column], gap)
    return is_needed.select(field.over(gap, -diagonal), 0)


def _reflect(
    a: Panels, panel: Index, k: Index, tau: Value, vector: Callable[[Index], Value], changes: Value
) -> None:
    """Multiplies some lanes of a panel by I - tau v v*, where v has a 1 in row k and none above."""
    f, memory = a.f, a.memory
    total = f.variable(memory[panel, k, a.lanes])
    with f.loop(k + 1, a.rows) as i:
        weight = field.conjugate(vector(i).splat(a.width))
        total.set(
            field.minus_product(total.get(), field.negated(weight), memory[panel, i, a.lanes])
        )
    shift = changes.select(field.times(tau, total.get()), 0)

    def subtract(i: Index, multiple: Value) -> None:
        memory[panel, i, a.lanes] = field.minus_product(memory[panel, i, a.lanes], multiple, shift)

    subtract(k, tau.like(1))
    with f.loop(k + 1, a.rows) as i:
        subtract(i, vector(i))
