"""The shardings of a module that XLA has already partitioned, whose shapes are one device's."""

from collections.abc import Iterator

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.ops.communication.collectives import all_reduce
from compiler.ops.structure import get_tuple_element, tuple_
from compiler.spmd.sharding import Sharding
from compiler.spmd.sharding_text import read_sharding
from compiler.text.scanner import inside, split_commas


def known_shardings(instruction: Instruction, replicas: int) -> list[Sharding | None]:
    """The sharding of each array of a parameter or root, or None where the text leaves it open.

    XLA states none for results, nor from JAX 0.12 for parameters. A scalar can only be replicated.
    """
    if (text := instruction.annotations.get("sharding")) is None:
        leaves = instruction.shape.leaves()
        return [None if leaf.rank else Sharding.replicated(replicas) for leaf in leaves]
    shapes = list(_sharded_members(instruction.shape))
    texts = split_commas(inside(text)) if text[:2] == "{{" else [text] * len(shapes)
    if len(texts) != len(shapes):
        raise InvalidArgumentError(
            f"{instruction.label}: {len(texts)} shardings do not fit {instruction.shape}"
        )
    return [read_sharding(each, x.rank, replicas) for each, x in zip(texts, shapes) if x.is_array]


def _sharded_members(shape: Shape) -> Iterator[Shape]:
    """The parts of a shape that have a sharding of their own: arrays, tokens and empty tuples."""
    if not shape.elements:
        yield shape
    for element in shape.elements:
        yield from _sharded_members(element)


def is_pmap(module: Computation) -> bool:
    """Whether the parameters carry the metadata that JAX gives those of every `pmap`."""
    names = [p.source.op_name if p.source else "" for p in module.parameters]
    return bool(names) and all(name.startswith("flat_args[") for name in names)


def conventional_result_shardings(module: Computation, replicas: int) -> list[Sharding | None]:
    """The sharding that each result has if JAX's defaults applied, where that can be told.

    This is an assumption, which the caller must make known. A `pmap` with `out_axes=None`, or a
    sharding constraint on a repeated total, can give the same instructions for another shape.
    """
    root = module.root
    if is_pmap(module):
        return [_pmap_result_sharding(shape, replicas) for shape in root.shape.leaves()]
    # Where the user chose a result's sharding, even a total may be a shard of something larger.
    propagates = module.header.get("allow_spmd_sharding_propagation_to_output", "false")
    return [
        Sharding.replicated(replicas)
        if "false" not in propagates and _is_total(value, replicas)
        else None
        for value in (root.operands if root.op is tuple_ else [root])
        for _ in value.shape.leaves()
    ]


def _pmap_result_sharding(shard: Shape, replicas: int) -> Sharding | None:
    """A mapped axis has extent 1 in a shard, so any such axis but the first leaves a doubt."""
    if 1 in shard.dims[1:]:
        return None
    return Sharding.along(0, replicas) if 1 in shard.dims else Sharding.replicated(replicas)


def _is_total(value: Instruction, replicas: int) -> bool:
    """Whether a value is the all-reduce with which XLA completes a reduction over all devices.

    One that the user wrote, in a `shard_map`, may be a shard of something larger.
    """
    if value.op is get_tuple_element:
        value = value.operands[0]
    if value.op is not all_reduce or not value.source:
        return False
    is_inserted = value.source.op_name and "shard_map" not in value.source.op_name
    return bool(is_inserted) and [len(group) for group in value["replica_groups"]] == [replicas]
