"""The compiled programs of one function, each with the conditions under which it may be reused."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from compiler.hlo.instruction import Computation
from compiler.hlo.rewrite import replace_instructions
from compiler.hlo.types import Array
from compiler.hlo.values import Literal
from compiler.ops.structure import constant, parameter
from compiler.runtime.cache import cache_key
from replica.frontend.caching.calls import calls_among
from replica.frontend.caching.dependencies import Dependencies, find_dependencies
from replica.frontend.caching.guards import Guard
from replica.frontend.caching.specializations import Specializations
from replica.frontend.tracer.host_arguments import check_writable, memory_layout, store_on_host
from replica.frontend.tracer.mutations import leaf_numbers, nodes_of
from replica.frontend.tracer.tracing import Outputs, trace_call
from replica.trees import Tree

MAX_VERSIONS = 8  # for one signature, as when a global flag goes back and forth

Compiled = TypeVar("Compiled")


@dataclass(frozen=True)
class Version(Generic[Compiled]):
    """A function, compiled for one signature and one state of all else that it reads."""

    compiled: Compiled  # takes the arguments' leaves, and then `constants`
    constants: list[Array]
    outputs: Outputs
    guard: Guard
    layout: object  # of the arguments, if the function assigns to anything; else None
    literals: Mapping[int, Literal | None]  # by place in the computation; None if in `constants`
    key: str  # of the computation, once there has been another version to compare with
    written: Sequence[int]  # the leaves that the function assigns to

    def check(self, call: Tree, leaves: Sequence[Any]) -> None:
        """Before a run with these (arguments, keywords), which have these leaves."""
        if self.written:
            check_writable(call, leaves, self.written, self.guard.arrays)

    def finish(self, results: Sequence[Any], call: Tree, leaves: Sequence[Any]) -> Any:
        """After a run: changes the caller's arguments, and gives the result."""
        structure = self.outputs.structure
        if self.outputs.mutations.edited:
            return self.outputs.delivered(results, nodes_of(call), store_on_host)
        if not self.written:
            return structure.unflatten(results)
        count = structure.num_leaves
        for place, number in enumerate(self.written, count):
            store_on_host(leaves[number], results[place])
        return structure.unflatten(results[:count])


class Programs(Generic[Compiled]):
    def __init__(self, compile: Callable[[Computation], Compiled], replicas: int = 1) -> None:
        self._compile, self._replicas = compile, replicas
        self._versions: Specializations[list[Version[Compiled]]] = Specializations()
        self._cut_short: Dependencies | None = (
            None  # a search that is not worth repeating on every call
        )

    def find(self, signature: Hashable, leaves: Sequence[Any]) -> Version[Compiled] | None:
        for version in self._versions.get(signature) or ():
            fits = version.layout is None or version.layout == memory_layout(leaves)
            if fits and version.guard.holds():
                return version
        return None

    def add(
        self,
        signature: Hashable,
        leaves: Sequence[Any],
        function: Callable[..., Tree],
        *given: Tree,
    ) -> Version[Compiled]:
        """Traces `function(*given)`, and compiles it unless only its constants are new."""
        guard = Guard(reads := self._cut_short or find_dependencies(function))
        self._cut_short = reads if reads.is_cut_short else None
        with calls_among(reads.unfollowed) as called:
            trace = trace_call(function, *given, replicas=self._replicas, reads=reads)
        if not guard.holds():  # the function changes what it reads, and only Python can do so again
            guard.is_volatile = True
        elif called:
            guard = Guard(find_dependencies(function, called))
        older = self._versions.add(signature, [])
        last = older[0] if older else None
        computation, constants, literals = _lifted(trace.computation, last.literals if last else {})
        key = cache_key(computation) if last else ""
        compiled = last.compiled if last and last.key == key else self._compile(computation)
        layout = memory_layout(leaves) if trace.assigns else None
        written = leaf_numbers(given, trace.mutations.written)
        version = Version(compiled, constants, trace.outputs, guard, layout, literals, key, written)
        kept = [each for each in older if each.guard.is_worth_keeping(guard)]
        older[:] = [version, *kept][:MAX_VERSIONS]
        return version


def _lifted(
    computation: Computation, before: Mapping[int, Literal | None]
) -> tuple[Computation, list[np.ndarray[Any, Any]], dict[int, Literal | None]]:
    """Makes parameters of the constants that differ from one trace to the next.

    So a function that closes over weights or a rate is compiled twice, and not for each new value.
    """
    constants = {n: x for n, x in enumerate(computation.instructions) if x.op is constant}
    literals: dict[int, Literal | None] = {n: x["literal"] for n, x in constants.items()}
    if before.keys() != literals.keys():
        return computation, [], literals
    changing = {n: x for n, x in constants.items() if before[n] != literals[n]}
    numbered = enumerate(changing.values(), len(computation.parameters))
    new = {x: parameter(number=number, shape=x.shape) for number, x in numbered}
    lifted = replace_instructions(computation, new, [*computation.parameters, *new.values()])
    return lifted, [x["literal"].array for x in new], literals | dict.fromkeys(changing)
