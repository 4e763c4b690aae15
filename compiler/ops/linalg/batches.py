"""The loop over a batch of matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from compiler.hlo.instruction import Instruction
from compiler.lir.index import Point, delinearise
from compiler.lir.memory import View
from compiler.ops.linalg.signatures import batch_dims
from compiler.ops.traits import KernelBuilder


@contextmanager
def each_matrix(
    instruction: Instruction, work: KernelBuilder
) -> Iterator[tuple[Point, list[View]]]:
    """A member of the batch, and its part of each result."""
    first = instruction.operands[0].shape
    batch = batch_dims(instruction["routine"], first)
    count = math.prod(batch)
    cycles = first.size // count * (8 + first.dims[-1] // 16)
    with work.parallel(count, cycles) as number:
        parts = []
        for leaf, shape in enumerate(instruction.shape.leaves()):
            dims = shape.dims[len(batch) :]
            parts.append(View.row_major(work.result(leaf).pointer + number * math.prod(dims), dims))
        yield delinearise(number, batch), parts
