"""The op that completes a symmetric product, of which a matmul computes only one triangle."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from compiler.hlo.instruction import Evaluation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue
from compiler.lir.function import Function
from compiler.lir.index import Index
from compiler.lir.memory import View
from compiler.lir.value import transpose
from compiler.ops.traits import CustomKernel, KernelBuilder

_TILE_BYTES = 32  # of a row of the squares that are transposed in registers


class Mirror(CustomKernel):
    """Matrices of [batch, n, n], with each lower triangle copied to the upper one in place."""

    name = "mirror"
    internal = True

    def infer(self, operand: Shape) -> Shape:
        return operand

    def evaluate(self, run: Evaluation, instruction: Instruction, x: Array) -> HostValue:
        return np.where(np.tri(x.shape[1], dtype=bool), x, x.swapaxes(1, 2))

    def updated_operands(self, instruction: Instruction) -> Mapping[int, int]:
        return {0: 0}

    def emit(self, instruction: Instruction, work: KernelBuilder) -> None:
        """A trip reads a band of rows as far as the diagonal, and writes them as columns."""
        f, (batch, n, _) = work.f, instruction.shape.dims
        side = max(2, min(_TILE_BYTES, f.target.vector_bytes) // instruction.shape.type.bytes)
        bands = -(-n // side)
        with work.parallel(batch * bands, n * side // 2) as trip:
            number, band = divmod(trip, bands)
            matrix, top = work.result().part(number), band * side
            is_whole = f.value(band) < n // side
            with f.when(is_whole), f.loop(band) as tile:
                _copy_square(matrix, top, tile * side, side)
            first = Index.of(is_whole.select(f.value(top), 0), 0, n)
            end = Index.of(f.value(top + side).min(n), 1, n)
            _copy_elements(f, matrix, top, end, first)


def _copy_square(matrix: View, top: Index, left: Index, side: int) -> None:
    lane = Index.lane(side)
    for n, column in enumerate(transpose([matrix[top + n, left + lane] for n in range(side)])):
        matrix[left + n, top + lane] = column


def _copy_elements(f: Function, matrix: View, top: Index, end: Index, left: Index) -> None:
    with f.loop(top, end) as row, f.loop(left, row) as column:
        matrix[column, row] = matrix[row, column]


mirror = Mirror()
