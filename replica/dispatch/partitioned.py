"""From a user's global arrays to each replica's arguments, and from their results back."""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import shape_of
from compiler.ops.structure import parameter
from compiler.spmd.optimised_dumps import is_pmap
from compiler.spmd.partition import Partitioned
from compiler.spmd.sharding import Sharding


class Arguments(NamedTuple):
    blocks: list[list[Array]]  # by argument, then replica
    tilings: list[Sharding | None]  # None for one that came with a leading replica axis

    @property
    def is_per_replica(self) -> bool:
        return None in self.tilings


def split_arguments(program: Partitioned, arrays: Sequence[Array]) -> Arguments:
    """Each array has its parameter's global shape, or else a leading axis over the replicas.

    There may be fewer arrays than parameters, when a feed supplies the rest.
    """
    tilings = [_argument_tiling(program, n, shape_of(array)) for n, array in enumerate(arrays)]
    blocks = [t.split(array) if t else _unstacked(array) for t, array in zip(tilings, arrays)]
    return Arguments(blocks, tilings)


def _argument_tiling(program: Partitioned, number: int, given: Shape) -> Sharding | None:
    declared, replicas = program.computation.parameters[number], program.replicas
    block, stated = declared.shape, program.parameters[number]
    candidates = [stated or Sharding.whole(block.rank, replicas)]
    if not stated and is_pmap(program.module):
        mapped = (axis for axis, size in enumerate(block.dims) if size == 1)
        candidates += [Sharding.along(axis, block.rank, replicas) for axis in mapped]
    shapes = {block.with_dims(tiling.global_dims(block.dims)): tiling for tiling in candidates}
    if given in shapes:
        return shapes[given]
    if given == (stacked := block.with_dims((replicas, *block.dims))):
        return None
    other = f", or {stacked} for one on each replica" if replicas > 1 else ""
    advice = ". This optimised dump does not say how to split it; the unoptimised one does"
    raise InvalidArgumentError(
        f"arg{number}, for {declared.label}, must be {' or '.join(map(str, shapes))}{other}; "
        f"got {given}{'' if stated else advice}"
    )


def join_results(
    program: Partitioned, arguments: Arguments, stacks: Sequence[Array]
) -> list[Array]:
    """Joins results that have a leading replica axis, where the program says how.

    The others keep that axis, and so do those whose copies may differ between the replicas.
    """
    may_differ = arguments.is_per_replica or (program.replicas > 1 and _diverges(program))
    return [
        stack
        if tiling is None or (may_differ and (tiling.is_whole or len(tiling.groups) > 1))
        else tiling.join(_unstacked(stack))
        for tiling, stack in zip(program.results, stacks, strict=True)
    ]


def join_along(axes: Sequence[int | None], stacks: Sequence[Array]) -> list[Array]:
    """Joins each result along its axis. None takes one copy, if all are alike."""
    joined = []
    for index, (axis, stack) in enumerate(zip(axes, stacks, strict=True)):
        blocks = _unstacked(stack)
        if axis is not None:
            joined.append(Sharding.along(axis, stack.ndim - 1, len(stack)).join(blocks))
        elif len({block.tobytes() for block in blocks}) == 1:
            joined.append(blocks[0])
        else:
            raise InvalidArgumentError(
                f"--join: out{index} differs between the replicas, so one copy would lose data; "
                "give an axis in place of 'none', or leave --join out"
            )
    return joined


def _unstacked(stack: Array) -> list[Array]:
    return [stack[replica, ...] for replica in range(len(stack))]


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
