"""Turns any HLO module into one replica's program, with the shardings of its arrays."""

from collections.abc import Iterator
from dataclasses import dataclass

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import AttrType
from compiler.hlo.instruction import Computation, Instruction, all_instructions
from compiler.hlo.shape import Shape
from compiler.ops import structure
from compiler.ops.communication.collectives import all_reduce
from compiler.ops.control import call
from compiler.ops.custom_calls.record import PYTHON_CALLBACKS, custom_call
from compiler.spmd.manual_regions import RegionLowering, manual_region_devices
from compiler.spmd.sharding import Sharding
from compiler.spmd.sharding_text import read_sharding
from compiler.text.groups import device_count
from compiler.text.scanner import inside, read_integer, split_commas

_MAX_CALLBACKS = 1 << 16


@dataclass(frozen=True)
class Partitioned:
    """One replica's part of a module.

    Attributes:
        module: The module as it was given.
        computation: Takes a shard of each argument, and returns a flat tuple of shards.
        argument_shardings: None stands for one that an optimised dump does not state.
        result_shardings: Likewise.
        is_global: Whether the module describes all devices together, rather than one replica.
    """

    module: Computation
    computation: Computation
    replicas: int
    argument_shardings: tuple[Sharding | None, ...]
    result_shardings: tuple[Sharding | None, ...]
    is_global: bool

    @property
    def is_optimised(self) -> bool:
        return "is_scheduled" in self.module.header

    @property
    def is_pmap(self) -> bool:
        """Whether the parameters carry the metadata that JAX gives those of every `pmap`."""
        names = [p.source.op_name if p.source else "" for p in self.module.parameters]
        return bool(names) and all(name.startswith("flat_args[") for name in names)

    @property
    def argument_shapes(self) -> list[Shape]:
        """The global shapes where they are known, and else those of a shard."""
        pairs = zip(self.computation.program_shape.parameters, self.argument_shardings)
        return [sharding.global_shape(shard) if sharding else shard for shard, sharding in pairs]

    def conventional_result_shardings(self) -> list[Sharding | None]:
        """The sharding that each result has if JAX's defaults applied, where that can be told.

        A `pmap` with `out_axes=None`, or a sharding constraint, can give the same instructions for
        another shape. So the caller must make the assumption known, and compare the copies.
        """
        root, replicas = self.module.root, self.replicas
        if self.is_pmap:
            return [_pmap_result_sharding(shape, replicas) for shape in root.shape.leaves()]
        # Where the user chose a result's sharding, even a total may be a shard of something larger.
        propagates = self.module.header.get("allow_spmd_sharding_propagation_to_output", "false")
        return [
            Sharding.replicated(replicas)
            if "false" not in propagates and _is_total(value, replicas)
            else None
            for value in (root.operands if root.op is structure.tuple_ else [root])
            for _ in value.shape.leaves()
        ]


def partition(module: Computation, replicas: int | None = None) -> Partitioned:
    """One replica's part of a module that is replicated, has manual regions, or is partitioned.

    `replicas` defaults to the count that the module was made for, and must agree with it.
    """
    partitions = _header_count(module, "num_partitions")
    in_regions = manual_region_devices(module)
    needed = in_regions or partitions * _header_count(module, "replica_count")
    if needed > 1 and replicas not in (None, needed):
        raise InvalidArgumentError(
            f"{module.name} was made for {needed} devices, so it cannot run on {replicas}"
        )
    replicas = replicas or (needed if needed > 1 else _replicas_in_groups(module))
    if partitions > 1 and not in_regions and "is_scheduled" in module.header:
        arguments = [each for p in module.parameters for each in _known_shardings(p, replicas)]
        results = _known_shardings(module.root, replicas)
        computation = flatten_signature(module)
        return Partitioned(module, computation, replicas, (*arguments,), (*results,), True)
    local, takes, gives = RegionLowering(module, replicas).run()
    return Partitioned(module, flatten_signature(local), replicas, takes, gives, bool(in_regions))


def _header_count(module: Computation, key: str) -> int:
    return device_count((read_integer(module.header.get(key, "1")),))


def _replicas_in_groups(module: Computation) -> int:
    """The fewest replicas that hold every member of every replica group."""
    highest = 0
    for instruction in all_instructions(module):
        for key, attribute in instruction.op.attributes.items():
            if attribute.type is AttrType.GROUPS:
                highest = max([highest, *(m for group in instruction[key] for m in group)])
    return device_count((highest + 1,))


def flatten_signature(computation: Computation) -> Computation:
    """The same function, with arrays as parameters and a flat tuple of arrays as its result.

    Tokens stay inside.
    """
    result = computation.root.shape
    given = [p.shape for p in computation.parameters]
    if result.is_tuple and all(shape.is_array for shape in (*given, *result.elements)):
        return computation
    leaves = [(p, leaf) for p in computation.parameters for leaf in p.shape.leaves()]
    parameters = [p.clone([], number=n, shape=leaf) for n, (p, leaf) in enumerate(leaves)]
    arguments = structure.members(structure.unflatten_tuple(Shape.tuple_of(*given), parameters))
    called = call(*arguments, to_apply=computation)
    root = structure.tuple_(*structure.flatten_tuple(called))
    return Computation(computation.name, parameters, root, [called])


def python_calls(module: Computation) -> dict[int, Instruction]:
    """A module's calls to Python, by the index of the callback that each calls."""
    calls = {}
    for x in all_instructions(module):
        if x.op is custom_call and x["custom_call_target"] in PYTHON_CALLBACKS:
            index = custom_call.expand(x)["index"]
            if not 0 <= index < _MAX_CALLBACKS:
                raise InvalidArgumentError(
                    f"{x.label}: expected an index below {_MAX_CALLBACKS}, got {index}"
                )
            calls[index] = x
    return calls


# Optimised dumps, which XLA has already partitioned, so that their shapes are one device's.


def _known_shardings(instruction: Instruction, replicas: int) -> list[Sharding | None]:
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


def _pmap_result_sharding(shard: Shape, replicas: int) -> Sharding | None:
    """A mapped axis has extent 1 in a shard, so any such axis but the first leaves a doubt."""
    if 1 in shard.dims[1:]:
        return None
    return Sharding.along(0, replicas) if 1 in shard.dims else Sharding.replicated(replicas)


def _is_total(value: Instruction, replicas: int) -> bool:
    """Whether a value is the all-reduce with which XLA completes a reduction over all devices.

    One that the user wrote, in a `shard_map`, may be a shard of something larger.
    """
    if value.op is structure.get_tuple_element:
        value = value.operands[0]
    if value.op is not all_reduce or not value.source:
        return False
    is_inserted = value.source.op_name and "shard_map" not in value.source.op_name
    return bool(is_inserted) and [len(group) for group in value["replica_groups"]] == [replicas]
