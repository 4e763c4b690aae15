"""The compiled programs of a NumPy function, each with a guard that says when it is stale."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compiler.hlo.fingerprint import fingerprint
from compiler.hlo.instruction import Computation
from compiler.hlo.rewrite import replace_instructions
from compiler.hlo.types import Array
from compiler.hlo.values import Literal
from compiler.ops.structure import constant, parameter
from compiler.spmd.sharding import Sharding
from replica.dispatch.compiled_function import CompiledFunction, Lowered, TraceCache
from replica.frontend.caching.dependencies import Dependencies, find_dependencies
from replica.frontend.caching.guards import Guard, calls_among
from replica.frontend.tracer.mutations import (
    check_writable,
    leaf_numbers,
    memory_layout,
    nodes_of,
    store_on_host,
)
from replica.frontend.tracer.tracing import Outputs, trace_call
from replica.trees import Tree

MAX_VERSIONS = 8  # for one signature, as when a global flag goes back and forth


@dataclass(frozen=True)
class GuardedVersion:
    """A function, compiled for one signature and one state of all else that it reads."""

    function: CompiledFunction[Outputs]
    guard: Guard
    layout: object  # of the arguments, if the function assigns to anything; else None
    literals: Mapping[int, Literal | None]  # by place in the computation; None if lifted out of it
    key: str  # of the computation, once there has been another version to compare with
    written: Sequence[int]  # the leaves that the function assigns to
    scalars: Sequence[int]  # the results of rank 0, which are returned as NumPy's scalars

    def run(self, call: Tree, leaves: Sequence[Any], arrays: Sequence[Array]) -> Any:
        """Runs a call, makes its changes to the caller's arguments, and gives its result.

        `call` is the pair of arguments and keywords, and `arrays` are its `leaves` as arrays.
        """
        if self.written:
            check_writable(call, leaves, self.written, self.guard.arrays)
        results, outputs = self.function.call(arrays), self.function.lowered.outputs
        for number in self.scalars:
            results[number] = results[number][()]
        if outputs.mutations.edited:
            return outputs.deliver(results, nodes_of(call), store_on_host)
        if not self.written:
            return outputs.structure.unflatten(results)
        count = outputs.structure.num_leaves
        for place, number in enumerate(self.written, count):
            store_on_host(leaves[number], results[place])
        return outputs.structure.unflatten(results[:count])


class GuardedCache:
    """The compiled versions of one function, whose arguments and results all have `sharding`."""

    def __init__(
        self, compile: Callable[[Lowered[Outputs]], CompiledFunction[Outputs]], sharding: Sharding
    ) -> None:
        self._compile, self._sharding = compile, sharding
        self._versions = TraceCache[list[GuardedVersion]]()
        self._cut_short: Dependencies | None = None  # a search too long to repeat on every call

    def find(self, signature: Hashable, leaves: Sequence[Any]) -> GuardedVersion | None:
        """A version that is still right for a call with these leaves."""
        for version in self._versions.get(signature) or ():
            fits = version.layout is None or version.layout == memory_layout(leaves)
            if fits and version.guard.holds():
                return version
        return None

    def add(
        self, signature: Hashable, leaves: Sequence[Any], function: Callable[..., Any], *given: Tree
    ) -> GuardedVersion:
        """Traces `function(*given)`, and compiles it unless only its constants are new."""
        guard = Guard(reads := self._cut_short or find_dependencies(function))
        self._cut_short = reads if reads.is_cut_short else None
        with calls_among(reads.unfollowed) as called:
            trace = trace_call(function, *given, replicas=self._sharding.replicas, reads=reads)
        if not guard.holds():  # the function changes what it reads, and only Python can do so again
            guard.is_volatile = True
        elif called:
            guard = Guard(find_dependencies(function, called))
        older = self._versions.add(signature, [])
        last = older[0] if older else None
        computation, constants, literals = _lift_changed_constants(
            trace.computation, last.literals if last else {}
        )
        key = fingerprint(computation, with_labels=True) if last else ""
        lowered = Lowered.uniform(computation, self._sharding, trace.outputs, constants)
        compiled = (last.function.reuse_for if last and last.key == key else self._compile)(lowered)
        layout = memory_layout(leaves) if trace.has_assignments else None
        written = leaf_numbers(given, trace.mutations.written)
        scalars = [number for number, shape in enumerate(lowered.result_shapes) if not shape.rank]
        version = GuardedVersion(compiled, guard, layout, literals, key, written, scalars)
        kept = [each for each in older if each.guard.is_worth_keeping(guard)]
        older[:] = [version, *kept][:MAX_VERSIONS]
        return version


def _lift_changed_constants(
    computation: Computation, before: Mapping[int, Literal | None]
) -> tuple[Computation, list[Array], dict[int, Literal | None]]:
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
