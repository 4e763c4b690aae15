"""From a user's global arrays to each replica's arguments, and from their results back."""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import Array
from compiler.hlo.values import shape_of
from compiler.ops.structure import parameter
from replica.partitioned.program import Partitioned
from replica.partitioned.tiling import Tiling


class Arguments(NamedTuple):
    blocks: list[list[Array]]  # by argument, then replica
    is_per_replica: bool  # whether any came with a leading replica axis


def split_arguments(program: Partitioned, arrays: Sequence[Array]) -> Arguments:
    """Each array has its parameter's global shape, or else a leading axis over the replicas.

    There may be fewer arrays than parameters, when a feed supplies the rest.
    """
    blocks, is_per_replica = [], False
    described = zip(program.computation.parameters, program.parameters, program.argument_shapes)
    for number, (array, (declared, tiling, whole)) in enumerate(zip(arrays, described)):
        stacked = declared.shape.with_dims((program.replicas, *declared.shape.dims))
        if shape_of(array) == whole:
            blocks.append(tiling.split(array))
        elif shape_of(array) == stacked:
            blocks.append([array[replica, ...] for replica in range(program.replicas)])
            is_per_replica = True
        else:
            other = f", or {stacked} for one on each replica" if program.replicas > 1 else ""
            raise InvalidArgumentError(
                f"arg{number}, for {declared.label}, must be {whole}{other}; got {shape_of(array)}"
            )
    return Arguments(blocks, is_per_replica)


def join_results(
    program: Partitioned,
    arguments: Arguments,
    stacks: Sequence[Array],
    axes: Sequence[int | None] | None = None,
) -> list[Array]:
    """Joins results that have a leading replica axis, along `axes` if given; None takes one copy.

    A result keeps that axis if it is not cut into blocks, yet may differ between the replicas.
    """
    may_differ = arguments.is_per_replica or (program.replicas > 1 and _diverges(program))
    joined = []
    for index, stack in enumerate(stacks):
        blocks = [stack[replica, ...] for replica in range(program.replicas)]
        if axes is not None:
            joined.append(_chosen_tiling(axes[index], stack.ndim - 1, len(stack)).join(blocks))
        elif tiling := program.result_tiling(index, blocks):
            joined.append(stack if tiling.is_whole and may_differ else tiling.join(blocks))
        else:
            joined.append(stack)
    return joined


def _chosen_tiling(axis: int | None, rank: int, replicas: int) -> Tiling:
    return Tiling.whole(rank, replicas) if axis is None else Tiling.along(axis, rank, replicas)


def _diverges(program: Partitioned) -> bool:
    """Whether equal arguments may give unequal results. A global program says that they don't."""
    return not program.is_global and any(
        _depends_on_replica(instruction)
        for computation in program.computation.walk()
        for instruction in computation.instructions
    )


def _depends_on_replica(instruction: Instruction) -> bool:
    op = instruction.op
    return op is not parameter and not op.constant_foldable
