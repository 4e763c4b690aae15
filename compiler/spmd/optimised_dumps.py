"""What an optimised dump still says about its global arrays. Its shapes are those of one device."""

from collections.abc import Iterator

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.ops.communication.collectives import all_reduce
from compiler.ops.structure import get_tuple_element, tuple_
from compiler.spmd.sharding import Sharding
from compiler.spmd.sharding_text import read_sharding
from compiler.text.scanner import inside, split_commas


def is_pmap(module: Computation) -> bool:
    """JAX names the module and the arguments of every pmap alike."""
    names = (p.source.op_name if p.source else "" for p in module.parameters)
    return module.name == "jit__fun" and all(name.startswith("flat_args[") for name in names)


def parameter_tilings(module: Computation, replicas: int) -> Iterator[Sharding | None]:
    """One for each array; None where the text does not state it, as from JAX 0.12."""
    for parameter in module.parameters:
        if "sharding" in parameter.annotations:
            yield from _stated_tilings(parameter, replicas)
        else:
            yield from (None for _ in parameter.shape.leaves())


def result_tilings(module: Computation, replicas: int) -> list[Sharding | None]:
    """One for each array; None where the text leaves it open, which is the usual case."""
    root = module.root
    if "sharding" in root.annotations:
        return [*_stated_tilings(root, replicas)]
    if is_pmap(module):
        return [_pmap_tiling(shape, replicas) for shape in root.shape.leaves()]
    values = root.operands if root.op is tuple_ else [root]
    # Where the user chose a result's sharding, even a total may be a block of something larger.
    chosen_by_xla = module.header.get("allow_spmd_sharding_propagation_to_output", "false")
    return [
        Sharding.whole(shape.rank, replicas)
        if not shape.rank or ("false" not in chosen_by_xla and _is_total(value, replicas))
        else None
        for value in values
        for shape in value.shape.leaves()
    ]


def _pmap_tiling(block: Shape, replicas: int) -> Sharding | None:
    """A mapped axis has extent 1. If that can only be the first, each replica's block is a row."""
    if 1 in block.dims[1:]:
        return None
    if block.dims[:1] == (1,):
        return Sharding.along(0, block.rank, replicas)
    return Sharding.whole(block.rank, replicas)


def _is_total(value: Instruction, replicas: int) -> bool:
    """Whether it is the all-reduce with which XLA completes a reduction over all the devices.

    One that the user wrote, in a `shard_map`, may be a block of something larger.
    """
    if value.op is get_tuple_element:
        value = value.operands[0]
    if value.op is not all_reduce or not value.source:
        return False
    is_inserted = value.source.op_name and "shard_map" not in value.source.op_name
    return bool(is_inserted) and [len(group) for group in value["replica_groups"]] == [replicas]


def _stated_tilings(instruction: Instruction, replicas: int) -> list[Sharding]:
    leaves, sharding = list(_members(instruction.shape)), instruction.annotations["sharding"]
    shardings = split_commas(inside(sharding)) if sharding[:2] == "{{" else [sharding] * len(leaves)
    if len(shardings) != len(leaves):
        raise InvalidArgumentError(
            f"{instruction.label}: {len(shardings)} shardings do not fit {instruction.shape}"
        )
    return [read_sharding(s, x.rank, replicas) for s, x in zip(shardings, leaves) if x.is_array]


def _members(shape: Shape) -> Iterator[Shape]:
    """What has a sharding of its own: arrays, tokens and empty tuples."""
    if not shape.elements:
        yield shape
    for element in shape.elements:
        yield from _members(element)
