"""What `numpy.linalg` offers, built from LAPACK's custom calls, with gradients.

All take batches of matrices. Where NumPy raises an error, the result holds NaN or infinities.
The pullbacks are the textbook ones, written for the conjugates of the cotangents.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from compiler.errors import UnimplementedError
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import S32
from compiler.ops.boxes import dynamic_slice
from compiler.ops.control import Call, while_
from compiler.ops.custom_call import lapack_custom_call
from compiler.ops.elementwise import (
    abs_,
    chosen,
    compared,
    complex_,
    conjugated,
    converted,
    log,
    multiply,
    real,
    select,
    sign,
)
from compiler.ops.indexing import gather
from compiler.ops.linalg.matrices import (
    adjoint,
    as_columns,
    as_rows,
    columns,
    diagonal,
    folded,
    identity,
    per_matrix,
    product,
    real_part,
    rows,
    swapped,
    triangle,
)
from compiler.ops.linalg.triangular import triangular_solve
from compiler.ops.movement import iota_along, padded, reshaped
from compiler.ops.reduction import reduced, summed
from compiler.ops.structure import computation_of, member, members, scalar, tuple_

Arrays = Sequence[Instruction]
Pullback = Callable[[Arrays, Arrays, Arrays], Arrays]  # of the operands, results and seeds


class _DifferentiableCall(Call):
    """An ordinary call, whose gradient is known as a whole."""

    def __init__(self, pullback: Pullback) -> None:
        self._pullback = pullback

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        seeds = [conjugated(x) for x in members(cotangent)]
        shares = self._pullback(instruction.operands, members(instruction), seeds)
        return [conjugated(share) for share in shares]


def _called(
    name: str, body: Callable[..., Arrays], pullback: Pullback, *operands: Instruction
) -> list[Instruction]:
    function = computation_of(name, lambda *xs: tuple_(*body(*xs)), *(x.shape for x in operands))
    return members(_DifferentiableCall(pullback)(*operands, to_apply=function))


def _decomposed(routine: str, a: Instruction, **options: str) -> list[Instruction]:
    """An iterative routine's results, as NaN for each matrix on which it failed."""
    *results, info = members(lapack_custom_call(routine, a, **options))
    return [chosen(per_matrix(compared(info, 0, "EQ"), x), x, math.nan) for x in results]


def _over(x: Instruction, divisor: Instruction) -> Instruction:
    """Zero where the divisor is, so that an unused result cannot spoil a gradient."""
    is_zero = compared(divisor, 0, "EQ")
    return chosen(is_zero, 0, x / converted(chosen(is_zero, 1, divisor), x.shape.type))


def _gaps(values: Instruction) -> Instruction:
    count = values.shape.dims[-1]
    return as_rows(values, count) - as_columns(values, count)


def _diagonal_matrix(values: Instruction, like: Instruction) -> Instruction:
    return converted(triangle(as_rows(values, values.shape.dims[-1]), "EQ"), like.shape.type)


def _skew(x: Instruction) -> Instruction:
    return x - adjoint(x)


# LU.


def _row_order(pivots: Instruction) -> Instruction:
    """Which row ends in each place, found by undoing the swaps from last to first."""
    *batch, count = pivots.shape.dims

    def undo(state: Instruction) -> Instruction:
        remaining, order, swaps = members(state)
        row, zero = remaining - 1, scalar(S32, 0)
        other = dynamic_slice(swaps, *[zero] * len(batch), row, dynamic_slice_sizes=(*batch, 1))
        a, b = per_matrix(row, order), per_matrix(reshaped(other, batch) - 1, order)
        order = select(compared(order, a, "EQ"), b, select(compared(order, b, "EQ"), a, order))
        return tuple_(row, order, swaps)

    state = tuple_(scalar(S32, count), iota_along(pivots.shape, len(batch)), pivots)
    more = computation_of("more", lambda s: compared(member(s, 0), 0, "GT"), state.shape)
    return member(while_(state, condition=more, body=computation_of("undo", undo, state.shape)), 1)


def solve(a: Instruction, b: Instruction) -> Instruction:
    """The matrix x with a x = b."""

    def body(a: Instruction, b: Instruction) -> Arrays:
        lu, pivots, _ = members(lapack_custom_call("getrf", a))
        if not b.shape.size:
            return [b]
        axis = b.shape.rank - 2
        b = gather(
            b,
            _row_order(pivots),
            offset_dims=(axis + 1,),
            collapsed_slice_dims=(axis,),
            start_index_map=(axis,),
            operand_batching_dims=tuple(range(axis)),
            start_indices_batching_dims=tuple(range(axis)),
            index_vector_dim=axis + 1,
            slice_sizes=(*[1] * (axis + 1), b.shape.dims[-1]),
        )
        b = triangular_solve(lu, b, left_side=True, lower=True, unit_diagonal=True)
        return [triangular_solve(lu, b, left_side=True)]

    def pullback(operands: Arrays, results: Arrays, seeds: Arrays) -> Arrays:
        of_b = solve(adjoint(operands[0]), seeds[0])
        return -product(of_b, adjoint(results[0])), of_b

    triangular_solve(a, b, left_side=True)  # for its check of the shapes
    return _called("solve", body, pullback, a, b)[0]


def inverse(a: Instruction) -> Instruction:
    return solve(a, identity(a.shape))


def _signed_pivots(a: Instruction) -> Instruction:
    """The diagonal of U, negated wherever rows were swapped. Its product is the determinant."""
    lu, pivots, _ = members(lapack_custom_call("getrf", a))
    stayed = compared(pivots, iota_along(pivots.shape, pivots.shape.rank - 1) + 1, "EQ")
    return select(stayed, diagonal(lu), -diagonal(lu))


def _scaled_inverse(a: Instruction, factor: Instruction) -> Arrays:
    return [per_matrix(factor, a) * adjoint(inverse(a))]


def determinant(a: Instruction) -> Instruction:
    """Its gradient needs `a` to be invertible."""

    def body(a: Instruction) -> Arrays:
        return [reduced(_signed_pivots(a), multiply, [a.shape.rank - 2])]

    def pullback(operands: Arrays, results: Arrays, seeds: Arrays) -> Arrays:
        return _scaled_inverse(operands[0], seeds[0] * conjugated(results[0]))

    return _called("determinant", body, pullback, a)[0]


def slogdet(a: Instruction) -> Arrays:
    """The determinant's sign, and the logarithm of its magnitude."""

    def body(a: Instruction) -> Arrays:
        factors, axes = _signed_pivots(a), [a.shape.rank - 2]
        return reduced(sign(factors), multiply, axes), summed(log(abs_(factors)), axes)

    def pullback(operands: Arrays, results: Arrays, seeds: Arrays) -> Arrays:
        turn = seeds[0] * conjugated(results[0])
        factor = converted(seeds[1], turn.shape.type) + (turn - real_part(turn))
        return _scaled_inverse(operands[0], factor)

    return _called("slogdet", body, pullback, a)


# Eigenvalues and singular values.


def eigh(a: Instruction, lower: bool = True) -> Arrays:
    """The rising eigenvalues and the eigenvectors of the Hermitian matrix with this triangle."""

    def body(a: Instruction) -> Arrays:
        return _decomposed("syevd", a, mode="V", uplo="L" if lower else "U")[::-1]

    def pullback(operands: Arrays, results: Arrays, seeds: Arrays) -> Arrays:
        values, vectors = results
        inner = _over(_skew(product(adjoint(vectors), seeds[1])) * 0.5, _gaps(values))
        inner += _diagonal_matrix(seeds[0], inner)
        return [folded(product(vectors, inner, adjoint(vectors)), lower=lower)]

    return _called("eigh", body, pullback, a)


def eig(a: Instruction) -> Arrays:
    """The complex eigenvalues and right eigenvectors."""

    def body(a: Instruction) -> Arrays:
        *values, _, vectors = _decomposed("geev", a, compute_left="N", compute_right="V")
        return values[0] if a.shape.type.is_complex else complex_(*values), vectors

    def pullback(operands: Arrays, results: Arrays, seeds: Arrays) -> Arrays:
        values, dual = results[0], adjoint(results[1])
        inner = product(dual, seeds[1])
        inner -= product(dual, results[1], triangle(real_part(inner), "EQ"))  # lengths stay 1
        inner = _over(inner, conjugated(_gaps(values))) + _diagonal_matrix(seeds[0], inner)
        total = solve(dual, product(inner, dual))
        return [total if a.shape.type.is_complex else real(total)]

    return _called("eig", body, pullback, a)


def svd(a: Instruction, full_matrices: bool = False) -> Arrays:
    """u, s and the adjoint of v."""

    def body(a: Instruction) -> Arrays:
        _, s, u, vh = _decomposed("gesdd", a, mode="A" if full_matrices else "S")
        return u, s, vh

    return _called("svd", body, _svd_pullback, a)


def _svd_pullback(operands: Arrays, results: Arrays, seeds: Arrays) -> Arrays:
    (u, s, vh), (of_u, of_s, of_vh) = results, seeds
    (m, n), k = operands[0].shape.dims[-2:], s.shape.dims[-1]
    if u.shape.dims[-1] != vh.shape.dims[-2]:
        raise UnimplementedError(
            "svd of a matrix that is not square has a gradient only with full_matrices=False"
        )
    left, right = _skew(product(adjoint(u), of_u)), _skew(product(vh, adjoint(of_vh)))
    by_column = converted(as_rows(s, k), u.shape.type)
    inner = _over(left * by_column + swapped(by_column) * right, _gaps(s * s))
    inner += _diagonal_matrix(of_s, inner) + triangle(_over(left, as_rows(s * 2, k)), "EQ")
    total = product(u, inner, vh)
    if m > n:
        total += product(_over(of_u - product(u, product(adjoint(u), of_u)), as_rows(s, m)), vh)
    if m < n:
        total += product(u, _over(of_vh - product(of_vh, adjoint(vh), vh), as_columns(s, n)))
    return [total]


def singular_values(a: Instruction) -> Instruction:
    def pullback(operands: Arrays, results: Arrays, seeds: Arrays) -> Arrays:
        u, _, vh = svd(operands[0])
        return [product(u * converted(as_rows(seeds[0], u.shape.dims[-2]), u.shape.type), vh)]

    return _called(
        "singular_values", lambda a: _decomposed("gesdd", a, mode="N")[1:2], pullback, a
    )[0]


# QR.


def qr(a: Instruction, complete: bool = False) -> Arrays:
    def body(a: Instruction) -> Arrays:
        packed, tau = members(lapack_custom_call("geqrf", a))
        m, n = a.shape.dims[-2:]
        k = m if complete else min(m, n)
        reflectors = padded(packed, 0, [(0, 0)] * (a.shape.rank - 1) + [(0, k - n)])
        return lapack_custom_call("orgqr", reflectors, tau), triangle(rows(packed, 0, k), "LE")

    return _called("qr", body, _qr_pullback, a)


def _qr_pullback(operands: Arrays, results: Arrays, seeds: Arrays) -> Arrays:
    (q, r), of_q, of_r = results, seeds[0], triangle(seeds[1], "LE")
    k, n = r.shape.dims[-2:]
    if k > n:
        raise UnimplementedError("qr of a tall matrix has a gradient only in the reduced mode")
    inner = product(of_r, adjoint(r)) - product(adjoint(q), of_q)
    total = of_q + product(q, _hermitian_from_upper(inner))
    total -= product(q, of_r, adjoint(r))
    square = triangular_solve(columns(r, 0, k), total, transpose_a="ADJOINT")
    return [padded(square, 0, [(0, 0)] * (r.shape.rank - 1) + [(0, n - k)]) + product(q, of_r)]


def _hermitian_from_upper(x: Instruction) -> Instruction:
    above = triangle(x, "LT")
    return above + adjoint(above) + triangle(real_part(x), "EQ")
