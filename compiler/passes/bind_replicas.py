"""Binds the replica count: every collective gets explicit groups of replica numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from compiler.errors import InvalidArgumentError
from compiler.hlo.groups import Grid, GroupMode, Groups, format_groups
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite
from compiler.ops.communication.asynchronous import CollectiveStart
from compiler.ops.communication.collectives import CollectiveOp, collective_permute
from compiler.ops.communication.replica_ids import ReplicaId, partition_id, replica_id
from compiler.ops.elementwise import remainder
from compiler.ops.structure import full_like

_COUNTS = ("replica_count", "num_partitions")
_REPLICA_DEPENDENT = (CollectiveOp, CollectiveStart, ReplicaId)


def bind_replicas(computation: Computation, replicas: int) -> Computation:
    """The computation for this many replicas, with no partitions left in it.

    Each pair of an XLA replica and partition runs as replica `replica * partitions + partition`.
    The header says how many there are of each. JAX leaves that out before optimisation; then
    replica ids and partition ids alike name our replicas. Binding twice changes nothing.
    """
    instructions = (x for each in computation.walk() for x in each.instructions)
    found = [x for x in instructions if isinstance(x.op, _REPLICA_DEPENDENT)]
    if not found:
        return computation
    if any(isinstance(i.op, CollectiveStart) for i in found):
        return bind_replicas(rewrite(computation, _make_synchronous), replicas)
    grid = _declared_grid(computation.header, replicas)
    id_grid = grid or _grid_for_partition_id(found, replicas)

    def bind(instruction: Instruction) -> Instruction | None:
        if isinstance(op := instruction.op, CollectiveOp):
            bound = _bind_groups(op, instruction, grid or _implied_grid(op, instruction, replicas))
            return op.alone(bound) if replicas == 1 else bound
        if op is partition_id:
            return _partition_of(replica_id(), id_grid)
        if op is replica_id and grid and grid.partitions > 1:
            return instruction / grid.partitions
        return None

    bound = rewrite(computation, bind)
    header = {key: text for key, text in bound.header.items() if key not in _COUNTS}
    return Computation(bound.name, bound.parameters, bound.root, bound.instructions, header)


def _make_synchronous(instruction: Instruction) -> Instruction | None:
    op = instruction.op
    return op.expand(instruction) if isinstance(op, CollectiveStart) else None


def _declared_grid(header: Mapping[str, str], replicas: int) -> Grid | None:
    declared = {key: header[key] for key in _COUNTS if key in header}
    if not declared:
        return None
    counts = {k: int(t) if t.isdecimal() and len(t) < 10 else 0 for k, t in declared.items()}
    partitions = counts.get("num_partitions", 1)
    grid = Grid(counts.get("replica_count", replicas // max(partitions, 1)), partitions)
    if grid.replicas * grid.partitions != replicas:
        spelled = ", ".join(f"{key}={text}" for key, text in declared.items())
        raise InvalidArgumentError(
            f"the program was made for {spelled}, which does not fit {replicas} replica(s): "
            "each partition of each of its replicas needs one of ours"
        )
    return grid


def _implied_grid(op: CollectiveOp, instruction: Instruction, replicas: int) -> Grid:
    mode = op.mode(instruction.attributes)
    # In a partitioned program, {{0}} is the only replica with all its partitions.
    is_everybody = mode is GroupMode.REPLICAS_WITH_PARTITIONS and (
        instruction["replica_groups"] == ((0,),)
    )
    return Grid(1, replicas) if mode is GroupMode.PARTITIONS or is_everybody else Grid(replicas, 1)


def _grid_for_partition_id(found: Sequence[Instruction], replicas: int) -> Grid:
    """The grid if no header gives it: partitions, unless it has replica ids and no channels."""
    has_channels = any(i.attributes.get("channel_id") is not None for i in found)
    is_replicated = not has_channels and any(i.op is replica_id for i in found)
    return Grid(replicas, 1) if is_replicated else Grid(1, replicas)


def _partition_of(device: Instruction, grid: Grid) -> Instruction:
    return device if grid.replicas == 1 else remainder(device, full_like(device, grid.partitions))


def _bind_groups(op: CollectiveOp, instruction: Instruction, grid: Grid) -> Instruction:
    mode, groups = op.mode(instruction.attributes), instruction[op.groups_attribute]
    if not any(groups) and op is not collective_permute:
        groups = (tuple(range(grid.id_count(mode))),)
    changes = {"channel_id": None, "use_global_device_ids": False}
    try:
        _check_members(op, groups, mode, grid.id_count(mode))
        return instruction.clone(
            instruction.operands,
            **{op.groups_attribute: grid.resolve(groups, mode)},
            **{key: value for key, value in changes.items() if key in op.attributes},
        )
    except InvalidArgumentError as error:
        count = grid.replicas * grid.partitions
        raise InvalidArgumentError(f"{instruction.label}, on {count} replica(s): {error}") from None


def _check_members(op: CollectiveOp, groups: Groups, mode: GroupMode, count: int) -> None:
    named = {member for group in groups for member in group}
    if (last := max(named, default=0)) >= count:
        raise op.error(f"{mode.value} {last} in {format_groups(groups)} is outside [0, {count})")
    if op.covers_everybody and len(named) < count:
        missing = min(set(range(count)) - named)
        raise op.error(
            f"the groups {format_groups(groups)} leave out {mode.value} {missing}; "
            f"they must cover [0, {count})"
        )
