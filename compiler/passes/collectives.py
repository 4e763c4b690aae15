"""The two passes over collectives: binding their groups to replicas, and combining them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from compiler.errors import InvalidArgumentError
from compiler.hlo.groups import Grid, GroupMode, Groups, format_groups
from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.hlo.rewrite import bottom_up, rebuild, rewrite
from compiler.hlo.shape import Shape
from compiler.lir.tuning import Tuning
from compiler.ops.communication.asynchronous import CollectiveStart
from compiler.ops.communication.collectives import CollectiveOp, collective_permute
from compiler.ops.communication.replica_ids import ReplicaId, partition_id, replica_id
from compiler.ops.elementwise import remainder
from compiler.ops.host_call import assertion
from compiler.ops.structure import full_like, members, pack_results
from compiler.ops.traits import RuntimeOp

_COUNTS = ("replica_count", "num_partitions")
_REPLICA_DEPENDENT = (CollectiveOp, CollectiveStart, ReplicaId)


def bind_replicas(computation: Computation, replicas: int) -> Computation:
    """Gives every collective explicit groups of replica numbers, and removes partitions.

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


def combine_collectives(computation: Computation, tuning: Tuning) -> Computation:
    """Makes one call of independent collectives of one kind, so that replicas synchronize once."""
    return bottom_up(computation, lambda each: _combine(each, tuning.max_combined_collectives))


def _batches(computation: Computation, max_size: int) -> list[list[Instruction]]:
    """The instructions with effects, in order, in batches that can each be one call.

    None is reordered, except that an assertion moves before a batch that it does not depend on.
    """
    batches: list[list[Instruction]] = []
    waiting: set[Instruction] = set()  # what depends on the last batch
    for x in computation.instructions:
        depends = not waiting.isdisjoint(x.operands)
        last = batches[-1] if batches else []
        if x.op is assertion and not depends and last and _can_combine(last[0], last[0]):
            batches.insert(-1, [x])
            continue
        if x.has_effect:
            if depends or not last or len(last) == max_size or not _can_combine(x, last[0]):
                batches.append([])
                waiting.clear()
            batches[-1].append(x)
        if depends or x.has_effect:
            waiting.add(x)
    return batches


def _can_combine(x: Instruction, first: Instruction) -> bool:
    return x.op is first.op and isinstance(x.op, RuntimeOp) and x.op.can_combine(x, first)


def _combine(computation: Computation, max_size: int) -> Computation:
    batches = _batches(computation, max_size)
    if all(len(batch) == 1 for batch in batches):
        return computation
    new: dict[Instruction, Instruction] = {}

    def copy_over(roots: Iterable[Instruction]) -> None:
        for old in post_order(roots, new):
            new[old] = rebuild(old, [new[x] for x in old.operands])

    for batch in batches:
        operands = [x for each in batch for x in each.operands]
        copy_over(operands if len(batch) > 1 else batch)
        if len(batch) > 1:
            shape = Shape.tuple_of(*(leaf for each in batch for leaf in each.shape.leaves()))
            declared = {"shape": shape} if "shape" in batch[0].attributes else {}
            results = iter(members(batch[0].clone([new[x] for x in operands], **declared)))
            for each in batch:
                mine = [next(results) for _ in each.operands]
                new[each] = pack_results(each.shape, mine)
    copy_over(computation.instructions)
    root, body = new[computation.root], list(new.values())
    return Computation(computation.name, computation.parameters, root, body, computation.header)
