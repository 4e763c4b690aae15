"""Cholesky and LU of matrices so small that they stay in registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import S32
from compiler.lir.index import Index
from compiler.lir.memory import View
from compiler.lir.value import Value
from compiler.ops.linalg import scalars
from compiler.ops.linalg.panels import each_matrix
from compiler.ops.traits import KernelBuilder

Matrix = dict[tuple[int, int], Value]


def _write(a: Matrix, result: View, info: View, failures: Sequence[Value]) -> None:
    """Stores the factors, and in `info` the first step that failed, counting from 1."""
    for at, x in a.items():
        result[at] = x
    first = failures[0].f.constant(S32, 0)
    for step in reversed(range(len(failures))):
        first = failures[step].select(step + 1, first)
    info[()] = first


def potrf(instruction: Instruction, work: KernelBuilder, *, uplo: str) -> None:
    [given] = instruction.operands
    n, failures = given.shape.dims[-1], []

    def at(i: int, j: int) -> tuple[int, int]:
        return (i, j) if uplo == "L" else (j, i)

    with each_matrix(instruction, work) as (_, [result, info]):
        a = {at(i, j): result[at(i, j)] for i in range(n) for j in range(i + 1)}
        for j in range(n):
            for i, k in itertools.product(range(j, n), range(j)):
                a[at(i, j)] = scalars.minus_product(
                    a[at(i, j)], a[at(i, k)], scalars.conjugate(a[at(j, k)])
                )
            failures.append(~(scalars.real(a[j, j]) > 0))
            root = scalars.real(a[j, j]).intrinsic("sqrt")
            a[j, j] = scalars.promote(root, given.shape.type)
            for i in range(j + 1, n):
                a[at(i, j)] = scalars.divide(a[at(i, j)], root)
        _write(a, result, info, failures)


def getrf(instruction: Instruction, work: KernelBuilder) -> None:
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
        _write(a, result, info, failures)
