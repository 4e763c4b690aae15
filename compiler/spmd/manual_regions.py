"""Lowers manual regions, which `shard_map` and `pmap` leave in a module, to one replica's code.

Outside the regions every replica computes the whole arrays. Entering a region slices out a shard,
and leaving it gathers the shards. Parameters and results that only pass into or out of a region
stay sharded, so a plain pmap or shard_map dump moves no extra data.
"""

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, Instruction, all_instructions
from compiler.hlo.rewrite import with_callees
from compiler.hlo.shape import Shape
from compiler.ops import structure
from compiler.ops.communication.collectives import all_gather
from compiler.ops.communication.replica_ids import partition_id
from compiler.ops.custom_calls.record import IDENTITIES, SHARD_BOUNDARIES, TO_SHARDS, custom_call
from compiler.ops.dynamic_slice import dynamic_slice
from compiler.spmd import sharding_text
from compiler.spmd.sharding import Sharding
from compiler.text.groups import Mesh

Shardings = tuple[Sharding, ...]


def manual_region_devices(module: Computation) -> int | None:
    """How many devices the module's manual regions are for, if it has any."""
    meshes = sharding_text.read_meshes(module.header)
    for boundary in (x for x in all_instructions(module) if _target(x) in SHARD_BOUNDARIES):
        if _target(boundary).startswith("xla.sdy"):
            counts = [s.replicas for s in _shardy_shardings(boundary, meshes)]
        else:
            counts = [sharding_text.sharding_devices(_gspmd_sharding(boundary))]
        if max(counts, default=1) > 1:
            return max(counts)
    return None


def _target(instruction: Instruction) -> str:
    return instruction["custom_call_target"] if instruction.op is custom_call else ""


def _shardy_shardings(boundary: Instruction, meshes: dict[str, Mesh]) -> list[Sharding]:
    attributes = sharding_text.read_frontend_attributes(boundary.annotations)
    return list(sharding_text.read_manual_shardings(attributes, meshes))


def _gspmd_sharding(boundary: Instruction) -> str:
    """The sharding of a boundary in GSPMD's form, where the side with the global shape has it."""
    entering = _target(boundary) in TO_SHARDS and boundary.operands
    holder = boundary.operands[0] if entering else boundary
    return holder.annotations.get("sharding", "{replicated}")


class RegionLowering:
    """Rewrites one module, callees first."""

    def __init__(self, module: Computation, replicas: int) -> None:
        self._module, self._replicas = module, replicas
        self._meshes = sharding_text.read_meshes(module.header)
        self._rewritten: dict[Computation, Computation] = {}
        # The shard behind each gather, which stays in the program only if the whole is needed.
        self._shard_of: dict[Instruction, tuple[Instruction, Sharding]] = {}

    def run(self) -> tuple[Computation, Shardings, Shardings]:
        """One replica's computation, and the shardings of the arrays that it takes and returns."""
        module, split = self._module, self._split_parameters()
        for callee in module.walk()[:-1]:
            self._rewritten[callee] = self._lower_callee(callee)
        new, parameters, shardings = {p: p for p in module.parameters}, [], []
        for old in module.parameters:
            if old in split:
                shape, sharding = split[old]
                parameters.append(old.clone([], shape=shape))
                new[old] = self._gather(parameters[-1], sharding)
                shardings.append(sharding)
            else:
                parameters.append(old)
                shardings += self._replicated(old.shape)
        effects = self._rewrite(module, new)
        root, results = self._strip_gathers(new[module.root])
        local = Computation(module.name, parameters, root, effects)
        return local, tuple(shardings), tuple(results)

    def _lower_callee(self, callee: Computation) -> Computation:
        has_markers = any(_target(x) in SHARD_BOUNDARIES | IDENTITIES for x in callee.instructions)
        called = (each for x in callee.instructions for each in x.called)
        if not has_markers and all(self._rewritten[each] is each for each in called):
            return callee
        new = {p: p for p in callee.parameters}
        effects = self._rewrite(callee, new)
        return Computation(callee.name, callee.parameters, new[callee.root], effects)

    def _split_parameters(self) -> dict[Instruction, tuple[Shape, Sharding]]:
        """The parameters that enter a region sharded, with the shape and sharding of a shard."""
        split = {}
        for instruction in self._module.instructions:
            if _target(instruction) in TO_SHARDS:
                for operand, shape, sharding in self._crossings(instruction):
                    while _target(operand) in IDENTITIES and len(operand.operands) == 1:
                        operand = operand.operands[0]
                    if operand.op is structure.parameter and not sharding.is_replicated:
                        split[operand] = shape, sharding
        return split

    def _rewrite(
        self, computation: Computation, new: dict[Instruction, Instruction]
    ) -> list[Instruction]:
        """Maps each instruction to its replacement in `new`, and returns the effects in order."""
        effects = []
        for old in computation.instructions:
            if old in new:
                continue
            operands, target = [new[operand] for operand in old.operands], _target(old)
            if target in SHARD_BOUNDARIES:
                move = self._slice_shard if target in TO_SHARDS else self._gather
                moved = [move(new[x], sharding) for x, _, sharding in self._crossings(old)]
                new[old] = structure.tuple_(*moved) if old.shape.is_tuple else moved[0]
            elif target in IDENTITIES and [x.shape for x in operands] == [old.shape]:
                new[old] = operands[0]
            elif old.op is structure.get_tuple_element and operands[0].op is structure.tuple_:
                new[old] = structure.member(operands[0], old["index"])
            else:
                attributes = with_callees(old, self._rewritten.__getitem__)
                same = attributes is old.attributes and tuple(operands) == old.operands
                new[old] = old if same else old.clone(operands, **attributes)
                if new[old].has_effect:
                    effects.append(new[old])
        return effects

    def _crossings(self, boundary: Instruction) -> list[tuple[Instruction, Shape, Sharding]]:
        """Each operand of a boundary, with its shape on the other side and its sharding."""
        shapes = boundary.shape.elements if boundary.shape.is_tuple else (boundary.shape,)
        if _target(boundary).startswith("xla.sdy"):
            shardings = _shardy_shardings(boundary, self._meshes)
        else:
            text = _gspmd_sharding(boundary)
            shardings = [sharding_text.read_sharding(text, x.rank, self._replicas) for x in shapes]
        before = [x.shape for x in boundary.operands]
        pairs = zip(shapes, before) if _target(boundary) in TO_SHARDS else zip(before, shapes)
        if not len(before) == len(shapes) == len(shardings) or not all(
            self._is_shard_of(sharding, *pair) for sharding, pair in zip(shardings, pairs)
        ):
            raise InvalidArgumentError(
                f"{boundary.label}: its shardings do not turn ({', '.join(map(str, before))}) "
                f"into {boundary.shape} on {self._replicas} devices"
            )
        return list(zip(boundary.operands, shapes, shardings))

    def _is_shard_of(self, sharding: Sharding, shard: Shape, whole: Shape) -> bool:
        if sharding.is_replicated or not shard.is_array:
            return sharding.is_replicated and shard == whole
        fits = len(sharding.tiles) <= shard.rank and sharding.replicas == self._replicas
        return fits and sharding.global_shape(shard) == whole

    def _slice_shard(self, whole: Instruction, sharding: Sharding) -> Instruction:
        if sharding.is_replicated:
            return whole
        shard, known = self._shard_of.get(whole, (whole, None))
        if known == sharding:
            return shard
        dims, rank = whole.shape.dims, whole.shape.rank
        sizes = tuple(size // count for size, count in zip(dims, sharding.tiles_for(rank)))
        positions = np.pad(sharding.positions, [(0, 0), (0, rank - len(sharding.tiles))])
        tables = (structure.literal(column) for column in (positions * np.array(sizes)).T)
        here = partition_id()
        own = (dynamic_slice(table, here, dynamic_slice_sizes=(1,)) for table in tables)
        starts = [structure.reshaped(start, ()) for start in own]
        return dynamic_slice(whole, *starts, dynamic_slice_sizes=sizes)

    def _gather(self, shard: Instruction, sharding: Sharding) -> Instruction:
        if sharding.is_replicated:
            return shard
        dims, rank = shard.shape.dims, shard.shape.rank
        stacked = all_gather(
            structure.reshaped(shard, (1, *dims)),
            dimensions=(0,),
            replica_groups=sharding.groups,
            shape=shard.shape.with_dims((len(sharding.groups[0]), *dims)),
        )
        interleaved = [axis for d in range(rank) for axis in (d, rank + d)]
        grid = structure.reshaped(stacked, (*sharding.tiles_for(rank), *dims))
        tiles = structure.transposed(grid, interleaved)
        whole = structure.reshaped(tiles, sharding.global_dims(dims))
        self._shard_of[whole] = shard, sharding
        return whole

    def _strip_gathers(self, value: Instruction) -> tuple[Instruction, list[Sharding]]:
        """A result without its final gathers, and the sharding of each of its arrays."""
        if value in self._shard_of:
            shard, sharding = self._shard_of[value]
            return shard, [sharding]
        if value.op is not structure.tuple_:
            return value, self._replicated(value.shape)
        parts = [self._strip_gathers(part) for part in structure.members(value)]
        root = structure.tuple_(*(part for part, _ in parts))
        return root, [sharding for _, each in parts for sharding in each]

    def _replicated(self, shape: Shape) -> list[Sharding]:
        return [Sharding.replicated(self._replicas) for _ in shape.leaves()]
