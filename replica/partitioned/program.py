"""Any module as one replica's program, with the way to split its arguments and join its results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import Form
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.text.groups import device_count
from compiler.text.numbers import inside, read_integer
from compiler.text.scanner import split_commas
from replica.partitioned.regions import localize, region_devices
from replica.partitioned.shardings import read_sharding
from replica.partitioned.signature import flattened
from replica.partitioned.tiling import Tiling
from replica.partitioned.unstated import is_pmap, likely_tiling


@dataclass(frozen=True)
class Partitioned:
    """`computation` takes one block of each argument and returns a tuple of blocks.

    `results` is None for an optimised dump that does not state them. `is_global` says that the
    module describes all devices together, rather than one replica.
    """

    module: Computation
    computation: Computation
    replicas: int
    parameters: tuple[Tiling, ...]
    results: tuple[Tiling, ...] | None
    is_global: bool

    @property
    def argument_shapes(self) -> list[Shape]:
        """The global shapes."""
        return [block.with_dims(t.global_dims(block.dims)) for block, t in self._blocks()]

    def result_tiling(self, index: int, blocks: Sequence[Array]) -> Tiling | None:
        """How to join one result's blocks; None if they make no single array."""
        if self.results is not None:
            return self.results[index]
        return likely_tiling(blocks, self._blocks(), from_pmap=is_pmap(self.module))

    def _blocks(self) -> list[tuple[Shape, Tiling]]:
        return list(zip(self.computation.program_shape.parameters, self.parameters))


def partition(module: Computation, replicas: int | None = None) -> Partitioned:
    """`replicas` defaults to the count that the module was made for, and must agree with it."""
    partitions = _header_count(module, "num_partitions")
    in_regions = region_devices(module)
    needed = in_regions or partitions * _header_count(module, "replica_count")
    if needed > 1 and replicas not in (None, needed):
        raise InvalidArgumentError(
            f"{module.name} was made for {needed} devices, so it cannot run on {replicas}"
        )
    replicas = replicas or (needed if needed > 1 else _replicas_named(module))
    if partitions > 1 and not in_regions and "is_scheduled" in module.header:
        return _already_local(module, replicas)
    local = localize(module, replicas)
    computation, is_global = flattened(local.computation), in_regions is not None
    return Partitioned(module, computation, replicas, local.parameters, local.results, is_global)


def _header_count(module: Computation, key: str) -> int:
    return device_count((read_integer(module.header.get(key, "1")),))


def _replicas_named(module: Computation) -> int:
    """The fewest replicas that hold every member of every group."""
    highest = 0
    for computation in module.walk():
        for instruction in computation.instructions:
            for key, attribute in instruction.op.attributes.items():
                if attribute.form is Form.GROUPS:
                    highest = max([highest, *(m for group in instruction[key] for m in group)])
    return device_count((highest + 1,))


def _already_local(module: Computation, replicas: int) -> Partitioned:
    parameters = tuple(t for p in module.parameters for t in _stated_tilings(p, replicas))
    is_stated = "sharding" in module.root.annotations
    results = tuple(_stated_tilings(module.root, replicas)) if is_stated else None
    return Partitioned(module, flattened(module), replicas, parameters, results, is_global=True)


def _stated_tilings(instruction: Instruction, replicas: int) -> list[Tiling]:
    leaves = list(_members(instruction.shape))
    sharding = instruction.annotations.get("sharding", "{replicated}")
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
