"""A loop's traced step, and what its writes leave in the arrays that the loop started from."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from compiler.hlo.instruction import Instruction, post_order
from compiler.transforms.subgraphs import inline_function
from replica.call_site import user_source
from replica.frontend.caching.dependencies import find_dependencies
from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.mutations import (
    MutationRecorder,
    copy_edits,
    is_array,
    nodes_of,
    store_traced,
)
from replica.frontend.tracer.operands import asarray
from replica.frontend.tracer.repeatability import traced_for_every_trip
from replica.frontend.tracer.scope import trace_error
from replica.frontend.tracer.tracing import ArrayType, Trace, trace_inner, types_of
from replica.frontend.tracer.variables import is_local, make_undefined, owner_of
from replica.frontend.transforms.carries import split_step_result, trace_to_fixed_point
from replica.trees import Tree, tree_leaves


@dataclass(frozen=True)
class LoopStep:
    """A function from (state, row) to (state, output). Nodes are numbered in its arguments."""

    loop: str
    trace: Trace
    types: list[ArrayType]  # of the state
    nodes: list[Any]  # the starting state's, after one for the tuple of arguments
    moves: Mapping[int, int]  # where each node of the state is returned, if it is returned itself

    @staticmethod
    def of(loop: str, name: str, step: Callable[..., Any], state: Tree, row: Tree) -> LoopStep:
        """Traces it within the running function. `row` is an example of one."""
        moves: dict[int, int] = {}
        shared: set[int] = set()

        def paired(carry: Tree, row: Tree) -> tuple[Tree, Tree]:
            before, given = list(enumerate(nodes_of(carry), 1)), tree_leaves((carry, row))
            carry, output = split_step_result(loop, "carry, output", step(carry, row))
            places = {id(node): n for n, node in reversed(list(enumerate(nodes_of(carry), 1)))}
            moves.clear()
            moves.update((n, places[id(node)]) for n, node in before if id(node) in places)
            shared.clear()
            shared.update(_shared_nodes(nodes_of(carry), given, set(moves.values())))
            return carry, output

        def trace_step(carry: Tree) -> Trace:
            once = functools.partial(trace_inner, paired, carry, row, record=record)
            return traced_for_every_trip(find_dependencies(step), once)

        def record(_: Tree, own: Tree) -> MutationRecorder:
            return MutationRecorder((state, row), own)

        paired.__name__ = getattr(step, "__name__", "step")
        types, structure = types_of(state, name)
        traced, types = trace_to_fixed_point(loop, name, structure, types, trace_step)
        if any(set(_orbit(number, moves)) & set(traced.mutations.written) for number in shared):
            raise trace_error(
                f"{loop}: the step assigns into its {name}, and returns as the next {name} an "
                "array that shares memory with another; return a .copy() of that"
            )
        return LoopStep(loop, traced, types, nodes_of((state,)), moves)

    @property
    def result_count(self) -> int:
        return self.trace.structure.num_leaves

    @property
    def written_rows(self) -> dict[int, int]:
        """For each written node of the row, its number there and its place among the results."""
        written = enumerate(self.trace.mutations.written, self.result_count)
        return {n - len(self.nodes): place for place, n in written if n >= len(self.nodes)}

    @property
    def needs_trips(self) -> bool:
        """Whether what the starting arrays end up holding depends on the number of trips."""
        return any(self.moves.get(n) != n for n in self._written_orbits())

    def finish(self, final: Any, trips: Tensor, operands: Sequence[Instruction]) -> Any:
        """Changes the starting state as a Python loop would have, and gives the final state.

        `operands` are those of the step on the first trip.
        """
        nodes, shared = nodes_of((final,)), []
        for number, orbit in self._written_orbits().items():
            start, returns = self.nodes[number], self.moves.get(orbit[-1]) == number
            if returns and len(orbit) == 1:
                store_traced(start, nodes[number])
                shared += [number] if isinstance(start, Traced) else []
            elif returns:  # as when two buffers change places
                turns = [trips % len(orbit) == turn for turn in range(len(orbit))]
                store_traced(start, np.select(turns, [nodes[n] for n in orbit], False))
            elif len(orbit) == 1 and (first := self._after_first_trip(number, operands)):
                store_traced(start, np.where(trips > 0, Traced(first), start))
            else:
                make_undefined(asarray(start), self._untracked("an array", ".copy()"))
        for number in (n for n in self.trace.mutations.edited if n < len(self.nodes)):
            if self.moves.get(number) != number:
                raise trace_error(self._untracked("a list or dict", "copy"))
            shared.append(number)
        copy_edits([(self.nodes[n], nodes[n]) for n in shared])
        originals = {id(nodes[n]): self.nodes[n] for n in shared}
        return optree.tree_map(
            lambda x: originals.get(id(x), x), final, is_leaf=lambda x: id(x) in originals
        )

    def _written_orbits(self) -> dict[int, list[int]]:
        """For each starting array that some trip writes, the places that it is in, trip by trip."""
        written, orbits = set(self.trace.mutations.written), {}
        for number in (n for n, node in enumerate(self.nodes) if written and is_array(node)):
            if not written.isdisjoint(orbit := _orbit(number, self.moves)):
                orbits[number] = orbit
        return orbits

    def _after_first_trip(self, number: int, operands: Sequence[Instruction]) -> Instruction | None:
        """An array that the step drops, computed anew unless that would repeat an effect."""
        place = self.result_count + self.trace.mutations.written.index(number)
        value = inline_function(self.trace.computation, operands).results[place]
        return None if any(x.has_effect for x in post_order([value], set(operands))) else value

    def _untracked(self, what: str, copy: str) -> str:
        return (
            f"the {self.loop} at {user_source()} changes {what} of its starting state in place "
            f"and does not hand it on, so its contents are unknown; start the loop from a {copy}"
        )


def _orbit(number: int, moves: Mapping[int, int]) -> list[int]:
    """The places in the state that an array is in, trip by trip, until it repeats or is dropped."""
    orbit = [number]
    while moves.get(orbit[-1], number) not in orbit:
        orbit.append(moves[orbit[-1]])
    return orbit


def _shared_nodes(returned: list[Any], given: list[Any], moved: Collection[int]) -> Iterator[int]:
    """The arrays of a new state whose memory the next trip could also reach by another name."""
    counts, inputs = Counter(map(id, returned)), set(map(id, given))
    for number, x in enumerate(returned, 1):
        if isinstance(x, Traced) and is_array(x):
            owner = owner_of(x)
            is_old = not is_local(owner) or (id(owner) in inputs and number not in moved)
            if is_old or counts[id(x)] > 1 or (owner is not x and counts[id(owner)]):
                yield number
