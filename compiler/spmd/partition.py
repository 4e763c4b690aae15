"""Turns any HLO module into one replica's program, with the shardings of its arrays."""

from dataclasses import dataclass

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import AttrType
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.ops.control import call
from compiler.ops.custom_calls.record import PYTHON_CALLBACKS, custom_call
from compiler.ops.structure import flatten_tuple, members, tuple_, unflatten_tuple
from compiler.spmd.manual_regions import lower_manual_regions, manual_region_devices
from compiler.spmd.optimised_dumps import known_shardings
from compiler.spmd.sharding import Sharding
from compiler.text.groups import device_count
from compiler.text.scanner import read_integer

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
    def argument_shapes(self) -> list[Shape]:
        """The global shapes where they are known, and else those of a shard."""
        pairs = zip(self.computation.program_shape.parameters, self.argument_shardings)
        return [sharding.global_shape(shard) if sharding else shard for shard, sharding in pairs]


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
        arguments = [each for p in module.parameters for each in known_shardings(p, replicas)]
        results = known_shardings(module.root, replicas)
        computation = flatten_signature(module)
        return Partitioned(module, computation, replicas, (*arguments,), (*results,), True)
    local, takes, gives = lower_manual_regions(module, replicas)
    return Partitioned(module, flatten_signature(local), replicas, takes, gives, bool(in_regions))


def _header_count(module: Computation, key: str) -> int:
    return device_count((read_integer(module.header.get(key, "1")),))


def _replicas_in_groups(module: Computation) -> int:
    """The fewest replicas that hold every member of every replica group."""
    highest = 0
    for computation in module.walk():
        for instruction in computation.instructions:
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
    arguments = members(unflatten_tuple(Shape.tuple_of(*given), parameters))
    called = call(*arguments, to_apply=computation)
    return Computation(computation.name, parameters, tuple_(*flatten_tuple(called)), [called])


def python_calls(module: Computation) -> dict[int, Instruction]:
    """A module's calls to Python, by the index of the callback that each calls."""
    calls = {}
    for computation in module.walk():
        for x in computation.instructions:
            if x.op is custom_call and x["custom_call_target"] in PYTHON_CALLBACKS:
                index = custom_call.expand(x)["index"]
                if not 0 <= index < _MAX_CALLBACKS:
                    raise InvalidArgumentError(
                        f"{x.label}: expected an index below {_MAX_CALLBACKS}, got {index}"
                    )
                calls[index] = x
    return calls
