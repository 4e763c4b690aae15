"""`Lowered`, which every front end makes of a function, and `CompiledFunction`, which runs one.

A front end traces a function for one signature and gives a `Lowered`. `InProcessFunction` or
`ClusterFunction` compiles that, and the front end keeps the result in a `TraceCache`.
"""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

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


class CompiledFunction(abc.ABC, Generic[OutputsT]):
    """A compiled program from global arrays to global arrays, which supplies its own constants.

    The front end has checked the arguments' shapes and types, since they are its cache key.
    """

    def __init__(self, lowered: Lowered[OutputsT]) -> None:
        self.lowered = lowered

    @abc.abstractmethod
    def call(self, arguments: Sequence[Array]) -> list[Array]:
        """Runs the program, and gives its results on the host."""

    def reuse_for(self, lowered: Lowered[OutputsT]) -> Self:
        """The same code for a lowering that differs only in its constants and `outputs`."""
        other = copy.copy(self)
        other.lowered = lowered
        return other
