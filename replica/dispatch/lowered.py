"""`Lowered`: what a front end makes of a function, for one signature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.spmd.sharding import Sharding

OutputsT = TypeVar("OutputsT")


@dataclass(frozen=True)
class Lowered(Generic[OutputsT]):
    """One replica's program, with all else that is needed to compile and call it.

    Attributes:
        computation: Takes a shard of each argument and then of each constant, and returns a flat
            tuple of shards.
        parameter_shardings: One for each argument, and then one for each constant.
        outputs: The front end's own description of the results, from which it rebuilds their tree.
        constants: The global arrays that the function closes over, unless they are in its code.
        callbacks: The Python functions that the computation calls, by index.
    """

    computation: Computation
    replicas: int
    parameter_shardings: Sequence[Sharding]
    result_shardings: Sequence[Sharding]
    outputs: OutputsT
    constants: Sequence[Array] = ()
    callbacks: Sequence[Callable[..., object]] = ()

    @staticmethod
    def uniform(
        computation: Computation,
        sharding: Sharding,
        outputs: OutputsT,
        constants: Sequence[Array] = (),
        callbacks: Sequence[Callable[..., object]] = (),
    ) -> Lowered[OutputsT]:
        """A program whose arguments and results share a sharding. Its constants are replicated."""
        parameters = [sharding] * (len(computation.parameters) - len(constants))
        parameters += [Sharding.replicated(sharding.replicas)] * len(constants)
        results = [sharding] * len(computation.root.shape.elements)
        return Lowered(
            computation, sharding.replicas, parameters, results, outputs, constants, callbacks
        )

    @property
    def result_shapes(self) -> list[Shape]:
        """The global shape of each result."""
        pairs = zip(self.result_shardings, self.computation.root.shape.elements, strict=True)
        return [sharding.global_shape(shard) for sharding, shard in pairs]
