"""The product of a sparse matrix and a dense one, as a gather and a scatter."""

from __future__ import annotations

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Instruction
from compiler.ops.checks import listed
from compiler.ops.elementwise import add
from compiler.ops.indexing import gather, scatter
from compiler.ops.movement import sliced
from compiler.ops.pooling.expansions import cumulative
from compiler.ops.structure import broadcast_to, full, full_like, reducer, scalar


def csr_product(*operands: Instruction) -> Instruction:
    """Multiplies a CSR matrix, given as entries, row starts and columns, by a dense array.

    Entries past the end of the last row are padding.
    """
    _check_operands(operands)
    entries, starts, columns, dense = operands
    row_count, rest = starts.shape.size - 1, dense.shape.dims[1:]
    zeros = full(dense.shape.with_dims((row_count, *rest)), 0)
    if not entries.shape.size or not dense.shape.size:
        return zeros
    picked = gather(
        dense,
        columns,
        offset_dims=tuple(range(1, dense.shape.rank)),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
        index_vector_dim=1,
        slice_sizes=(1, *rest),
    )
    terms = picked * broadcast_to(entries, picked.shape.dims, [0])
    return _scatter_add(zeros, _row_numbers(starts, columns), terms)


def _row_numbers(starts: Instruction, columns: Instruction) -> Instruction:
    """An entry's row is the number of rows that end at or before it."""
    ends, type = sliced(starts, 0, 1, starts.shape.size), columns.shape.type
    ending = _scatter_add(full_like(columns, 0), ends, full_like(ends, 1))
    return cumulative(ending, scalar(type, 0), axis=0, backwards=False, to_apply=reducer(add, type))


def _scatter_add(x: Instruction, rows: Instruction, updates: Instruction) -> Instruction:
    """`x.at[rows].add(updates)`, which skips rows that `x` does not have."""
    return scatter(
        x,
        rows,
        updates,
        update_window_dims=tuple(range(1, x.shape.rank)),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        index_vector_dim=1,
        to_apply=reducer(add, x.shape.type),
    )


def _check_operands(operands: tuple[Instruction, ...]) -> None:
    match shapes := [x.shape for x in operands]:
        case [entries, starts, columns, dense] if (
            all(shape.is_array for shape in shapes)
            and entries.rank == starts.rank == 1 <= dense.rank
            and entries.type is dense.type
            and columns == entries.with_type(starts.type)
            and starts.type.is_integer
            and starts.size
        ):
            return
    raise InvalidArgumentError(
        "a CSR product takes vectors of entries, row starts and columns, the last two of one "
        f"integer type, and an array of the entries' type, got {listed(shapes)}"
    )
