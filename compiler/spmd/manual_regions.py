"""Turns a program over global arrays, with manual regions in it, into one replica's program.

Outside the regions every replica computes the whole arrays. Entering a region takes a block, and
leaving it gathers the blocks. Parameters and results that only pass into or out of a region stay
in blocks, which the host splits and joins, so a plain pmap or shard_map dump moves no extra data.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.ops.communication.collectives import all_gather
from compiler.ops.communication.replica_ids import partition_id
from compiler.ops.custom_calls.record import IDENTITIES, SHARD_BOUNDARIES, TO_SHARDS, custom_call
from compiler.ops.dynamic_slice import dynamic_slice
from compiler.ops.structure import (
    get_tuple_element,
    literal,
    member,
    members,
    parameter,
    reshaped,
    transposed,
    tuple_,
)
from compiler.spmd.sharding import Sharding
from compiler.spmd.sharding_text import (
    Mesh,
    read_dictionary,
    read_meshes,
    read_sharding,
    read_shardy_tilings,
    sharded_devices,
)


class LocalProgram(NamedTuple):
    """A computation over blocks, with a tiling for each array that it takes and returns."""

    computation: Computation
    parameters: tuple[Sharding, ...]
    results: tuple[Sharding, ...]


def region_devices(module: Computation) -> int | None:
    """How many devices the module's manual regions are for, if it has any."""
    meshes = read_meshes(module.header)
    for computation in module.walk():
        for instruction in computation.instructions:
            if _target(instruction) in SHARD_BOUNDARIES:
                if _target(instruction).startswith("xla.sdy"):
                    counts = [t.replicas for t in _shardy_tilings(instruction, meshes)]
                else:
                    counts = [sharded_devices(_global_sharding(instruction)) or 1]
                if max(counts, default=1) > 1:
                    return max(counts)
    return None


def localize(module: Computation, replicas: int) -> LocalProgram:
    return _Localizer(module, replicas).entry(module)


def _target(instruction: Instruction) -> str:
    return instruction["custom_call_target"] if instruction.op is custom_call else ""


def _shardy_tilings(boundary: Instruction, meshes: dict[str, Mesh]) -> list[Sharding]:
    given = read_dictionary(boundary.annotations.get("frontend_attributes", ""))
    shardings = given.get("xla.sdy.in_shardings") or given.get("xla.sdy.out_shardings", "")
    return read_shardy_tilings(shardings, given.get("xla.sdy.manual_axes", ""), meshes)


def _global_sharding(boundary: Instruction) -> str:
    """In the older form, the instruction that has the global shape carries the sharding."""
    entering = _target(boundary) in TO_SHARDS and boundary.operands
    holder = boundary.operands[0] if entering else boundary
    return holder.annotations.get("sharding", "{replicated}")


class _Localizer:
    def __init__(self, module: Computation, replicas: int) -> None:
        self._replicas = replicas
        self._meshes = read_meshes(module.header)
        self._rewritten: dict[Computation, Computation] = {}
        # A gather is part of the program only if something needs the whole array.
        self._blocks_of: dict[Instruction, tuple[Instruction, Sharding]] = {}

    def entry(self, module: Computation) -> LocalProgram:
        for callee in module.walk()[:-1]:
            self._rewritten[callee] = self._callee(callee)
        split = dict(self._split_parameters(module))
        new, parameters, tilings = {p: p for p in module.parameters}, [], []
        for old in module.parameters:
            if old in split:
                shape, tiling = split[old]
                parameters.append(old.clone([], shape=shape))
                new[old] = self._gathered(parameters[-1], tiling)
                tilings.append(tiling)
            else:
                parameters.append(old)
                tilings += self._whole(old.shape)
        effects = self._rewrite(module, new)
        root, results = self._left_in_blocks(new[module.root])
        local = Computation(module.name, parameters, root, effects)
        return LocalProgram(local, tuple(tilings), tuple(results))

    def _callee(self, callee: Computation) -> Computation:
        if not any(
            _target(i) in SHARD_BOUNDARIES | IDENTITIES or self._changed_callees(i)
            for i in callee.instructions
        ):
            return callee
        new = {p: p for p in callee.parameters}
        effects = self._rewrite(callee, new)
        return Computation(callee.name, callee.parameters, new[callee.root], effects)

    def _split_parameters(
        self, module: Computation
    ) -> Iterator[tuple[Instruction, tuple[Shape, Sharding]]]:
        for instruction in module.instructions:
            if _target(instruction) in TO_SHARDS:
                for operand, shape, tiling in self._crossings(instruction):
                    while _target(operand) in IDENTITIES and len(operand.operands) == 1:
                        operand = operand.operands[0]
                    if operand.op is parameter and not tiling.is_whole:
                        yield operand, (shape, tiling)

    def _rewrite(
        self, computation: Computation, new: dict[Instruction, Instruction]
    ) -> list[Instruction]:
        """Fills `new`, and returns the effects in their order."""
        effects = []
        for old in computation.instructions:
            if old in new:
                continue
            operands, target = [new[operand] for operand in old.operands], _target(old)
            if target in SHARD_BOUNDARIES:
                move = self._block if target in TO_SHARDS else self._gathered
                moved = [move(new[x], tiling) for x, _, tiling in self._crossings(old)]
                new[old] = tuple_(*moved) if old.shape.is_tuple else moved[0]
            elif target in IDENTITIES and [x.shape for x in operands] == [old.shape]:
                new[old] = operands[0]
            elif old.op is get_tuple_element and operands[0].op is tuple_:
                new[old] = member(operands[0], old["index"])
            else:
                changes = self._changed_callees(old)
                same = not changes and tuple(operands) == old.operands
                new[old] = old if same else old.clone(operands, **changes)
                if new[old].has_effect:
                    effects.append(new[old])
        return effects

    def _changed_callees(self, instruction: Instruction) -> dict[str, Any]:
        changes = {}
        for key in instruction.op.computation_attributes:
            old = instruction[key]
            renew = self._rewritten.get
            new = tuple(map(renew, old)) if isinstance(old, tuple) else renew(old)
            if new != old:
                changes[key] = new
        return changes

    def _crossings(self, boundary: Instruction) -> list[tuple[Instruction, Shape, Sharding]]:
        """Each operand, with its shape on the other side and the tiling that relates the two."""
        shapes = boundary.shape.elements if boundary.shape.is_tuple else (boundary.shape,)
        if _target(boundary).startswith("xla.sdy"):
            tilings = _shardy_tilings(boundary, self._meshes)
        else:
            sharding = _global_sharding(boundary)
            tilings = [read_sharding(sharding, shape.rank, self._replicas) for shape in shapes]
        before = [x.shape for x in boundary.operands]
        pairs = zip(shapes, before) if _target(boundary) in TO_SHARDS else zip(before, shapes)
        if not len(before) == len(shapes) == len(tilings) or not all(
            self._relates(tiling, *pair) for tiling, pair in zip(tilings, pairs)
        ):
            raise InvalidArgumentError(
                f"{boundary.label}: its shardings do not turn ({', '.join(map(str, before))}) "
                f"into {boundary.shape} on {self._replicas} devices"
            )
        return list(zip(boundary.operands, shapes, tilings))

    def _relates(self, tiling: Sharding, block: Shape, whole: Shape) -> bool:
        if tiling.is_whole or not block.is_array:
            return tiling.is_whole and block == whole
        fits = len(tiling.counts) == block.rank and tiling.replicas == self._replicas
        return fits and block.with_dims(tiling.global_dims(block.dims)) == whole

    def _block(self, whole: Instruction, tiling: Sharding) -> Instruction:
        if tiling.is_whole:
            return whole
        block, known = self._blocks_of.get(whole, (whole, None))
        if known == tiling:
            return block
        sizes = tuple(size // count for size, count in zip(whole.shape.dims, tiling.counts))
        tables = (literal(column) for column in (tiling.blocks * np.array(sizes)).T)
        here = partition_id()
        starts = [reshaped(dynamic_slice(t, here, dynamic_slice_sizes=(1,)), ()) for t in tables]
        return dynamic_slice(whole, *starts, dynamic_slice_sizes=sizes)

    def _gathered(self, block: Instruction, tiling: Sharding) -> Instruction:
        if tiling.is_whole:
            return block
        dims, rank = block.shape.dims, block.shape.rank
        stacked = all_gather(
            reshaped(block, (1, *dims)),
            dimensions=(0,),
            replica_groups=tiling.groups,
            shape=block.shape.with_dims((len(tiling.groups[0]), *dims)),
        )
        interleaved = [axis for d in range(rank) for axis in (d, rank + d)]
        tiles = transposed(reshaped(stacked, (*tiling.counts, *dims)), interleaved)
        whole = reshaped(tiles, tiling.global_dims(dims))
        self._blocks_of[whole] = block, tiling
        return whole

    def _left_in_blocks(self, value: Instruction) -> tuple[Instruction, list[Sharding]]:
        if value in self._blocks_of:
            block, tiling = self._blocks_of[value]
            return block, [tiling]
        if value.op is not tuple_:
            return value, self._whole(value.shape)
        parts = [self._left_in_blocks(part) for part in members(value)]
        return tuple_(*(part for part, _ in parts)), [t for _, tilings in parts for t in tilings]

    def _whole(self, shape: Shape) -> list[Sharding]:
        return [Sharding.whole(leaf.rank, self._replicas) for leaf in shape.leaves()]
