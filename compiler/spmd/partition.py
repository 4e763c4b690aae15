"""Any module as one replica's program, with the way to split its arguments and join its results."""

from dataclasses import dataclass

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import AttrType
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.spmd.manual_regions import localize, region_devices
from compiler.spmd.optimised_dumps import parameter_tilings, result_tilings
from compiler.spmd.sharding import Sharding
from compiler.spmd.signature import flattened
from compiler.text.groups import device_count
from compiler.text.scanner import read_integer


@dataclass(frozen=True)
class Partitioned:
    """`computation` takes one block of each argument and returns a tuple of blocks.

    A tiling is None where an optimised dump does not give it. `is_global` says that the module
    describes all devices together, rather than one replica.
    """

    module: Computation
    computation: Computation
    replicas: int
    parameters: tuple[Sharding | None, ...]
    results: tuple[Sharding | None, ...]
    is_global: bool

    @property
    def argument_shapes(self) -> list[Shape]:
        """The global shapes where they are known, and else those of a block."""
        blocks = zip(self.computation.program_shape.parameters, self.parameters)
        return [block.with_dims(t.global_dims(block.dims)) if t else block for block, t in blocks]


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
                if attribute.form is AttrType.GROUPS:
                    highest = max([highest, *(m for group in instruction[key] for m in group)])
    return device_count((highest + 1,))


def _already_local(module: Computation, replicas: int) -> Partitioned:
    parameters, results = parameter_tilings(module, replicas), result_tilings(module, replicas)
    return Partitioned(module, flattened(module), replicas, (*parameters,), (*results,), True)
