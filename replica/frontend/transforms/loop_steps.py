"""A loop's traced step: the types of its state, and what its writes do to the starting state."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from compiler.hlo.instruction import Instruction, post_order
from compiler.transforms.subgraphs import inline_function
from replica.call_site import user_source
from replica.frontend.tracer import storage, tracing
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.mutations import MutationRecorder, copy_edits, nodes_of, store_traced
from replica.frontend.tracer.operands import asarray
from replica.frontend.tracer.scope import current_scope, trace_error
from replica.frontend.tracer.storage import Conditions, Tensor
from replica.frontend.tracer.tracing import ArrayType, Trace, types_of
from replica.frontend.tracer.views import assign_unknown, mark_alias
from replica.trees import Tree, TreeDef, format_structure, leaf_name, tree_leaves, tree_unflatten

NEVER: Conditions = (lambda: False,)


def split_step_result(loop: str, names: str, result: object) -> tuple[Any, Any]:
    """Checks that a step returned a pair, and gives it. `names` is what errors call the two."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise trace_error(
            f"{loop}: the step must return ({names}), got {reprlib.repr(result)}; "
            "either may be None"
        )
    return result[0], result[1]


def trace_to_fixed_point(
    loop: str,
    name: str,
    structure: TreeDef,
    types: Sequence[ArrayType],
    trace_step: Callable[[Tree], Trace],
) -> tuple[Trace, list[ArrayType]]:
    """Traces a step to (carry, output) until the carry's types are stable, and returns both."""
    while True:
        step = trace_step(tree_unflatten(structure, types))
        if (returned := step.structure.child(0)) != structure:
            raise trace_error(
                f"{loop}: the {name} must keep its structure, "
                f"but {format_structure(structure)} became {format_structure(returned)}"
            )
        joined = []
        for number, (before, after) in enumerate(zip(types, step.types)):
            if (both := join_types(before, after)) is None:
                raise trace_error(
                    f"{loop}: {leaf_name(name, structure, number)} must keep its type, but "
                    f"{before.shape} became {after.shape}; start it so, or convert it with astype"
                )
            joined.append(both)
        if joined == list(types):
            return step, joined
        types = joined


def join_types(a: ArrayType, b: ArrayType) -> ArrayType | None:
    """The type that can hold both without changing a dtype that the user chose, if there is one."""
    if a.shape.dims != b.shape.dims:
        return None
    operands = (x.shape.dtype.type().item() if x.is_weak else x.shape.dtype for x in (a, b))
    dtype = np.result_type(*operands)
    if any(not x.is_weak and x.shape.dtype != dtype for x in (a, b)):
        return None
    return ArrayType(a.shape.with_type(dtype), a.is_weak and b.is_weak)


@dataclass(frozen=True)
class LoopStep:
    """A traced function from (state, row) to (state, output).

    Containers and arrays go by their node numbers in its arguments. An array's *orbit* is the
    places in the state that it is in, trip by trip, for as long as the step returns it.
    """

    loop: str
    trace: Trace
    types: list[ArrayType]  # of the state
    nodes: list[Any]  # the starting state's, after one for the tuple of arguments
    moves: Mapping[int, int]  # where each node of the state is returned, if it is returned itself
    untracked: Collection[int]  # the starting arrays that a later trip may write, through an alias
    keeps_layout: bool  # whether every trip gets its arrays with the strides that the first does

    @staticmethod
    def of(loop: str, name: str, step: Callable[..., Any], state: Tree, row: Tree) -> LoopStep:
        """Traces the step within the running function. `row` is an example of one."""
        given: list[Any] = []  # the nodes that the latest trace started with, and ended with
        returned: list[Any] = []
        keeps_layout = True

        def checked_step(carry: Tree, row: Tree) -> tuple[Tree, Tree]:
            given[:] = nodes_of((carry, row))
            for x in () if keeps_layout else tree_leaves(carry):
                storage.forget_layout(x)
            carry, output = split_step_result(loop, "carry, output", step(carry, row))
            returned[:] = nodes_of((carry,))
            return carry, output

        def trace_step(carry: Tree) -> Trace:
            record = functools.partial(MutationRecorder, (state, row))
            once = functools.partial(tracing.trace_inner, checked_step, carry, row, record=record)
            return tracing.trace_for_every_trip(step, once, loop)

        checked_step.__name__ = getattr(step, "__name__", "step")
        types, structure = types_of(state, name)
        trace, types = trace_to_fixed_point(loop, name, structure, types, trace_step)
        keeps_layout = all(map(_has_layout_of, returned, given))
        if not keeps_layout and current_scope().outermost.has_assignments:
            trace = trace_step(tree_unflatten(structure, types))
        nodes, written = nodes_of((state,)), set(trace.mutations.written)
        places = {id(node): n for n, node in reversed(list(enumerate(returned)))}
        moves = {n: places[id(x)] for n, x in enumerate(given[: len(nodes)]) if id(x) in places}
        untracked = set()
        for number, x in enumerate(returned if written else ()):
            is_array = isinstance(x, Traced) and storage.is_mutable_array(x)
            if is_array and not written.isdisjoint(_orbit(number, moves)):
                if _is_shared(x, returned, given, len(nodes), number in moves.values()):
                    raise trace_error(
                        f"{loop}: the step assigns into its {name}, and returns as the next {name} "
                        "an array that shares memory with another; return a .copy() of that"
                    )
                aliases = set(map(id, storage.possible_owners(x)[1:]))
                untracked |= {n for n in range(len(nodes)) if id(given[n]) in aliases}
        return LoopStep(loop, trace, types, nodes, moves, untracked, keeps_layout)

    @property
    def written_rows(self) -> dict[int, int]:
        """For each written node of the row, its number there and its place among the results."""
        written = enumerate(self.trace.mutations.written, self.trace.structure.num_leaves)
        return {n - len(self.nodes): place for place, n in written if n >= len(self.nodes)}

    @property
    def needs_trips(self) -> bool:
        """Whether what the starting arrays end up holding depends on the number of trips."""
        return any(self.moves.get(n) != n for n in self._written_orbits())

    def finish(self, final: Any, trips: Tensor | int, operands: Sequence[Instruction]) -> Any:
        """Changes the starting state as a Python loop would have, and returns the final state.

        `operands` are those of the step on the first trip.
        """
        nodes, shared = nodes_of((final,)), []
        unknown = self._untracked_message("an array", ".copy()")
        for number in self.untracked:
            assign_unknown(asarray(self.nodes[number]), unknown)
        for number, orbit in self._written_orbits().items():
            if number in self.untracked:
                continue
            start, returns = self.nodes[number], self.moves.get(orbit[-1]) == number
            if returns and len(orbit) == 1:
                store_traced(start, nodes[number])
                shared += [number] if isinstance(start, Traced) else []
            elif returns:  # as when two buffers change places
                turns = [trips % len(orbit) == turn for turn in range(len(orbit))]
                store_traced(start, np.select(turns, [nodes[n] for n in orbit], False))
            elif len(orbit) == 1 and (first := self._redo_first_trip(number, operands)):
                store_traced(start, np.where(trips > 0, Traced(first), start))
            else:
                assign_unknown(asarray(start), unknown)
        for number in (n for n in self.trace.mutations.edited if n < len(self.nodes)):
            if self.moves.get(number) != number:
                raise trace_error(self._untracked_message("a list or dict", "copy"))
            shared.append(number)
        copy_edits([(self.nodes[n], nodes[n]) for n in shared])
        originals = {id(nodes[n]): self.nodes[n] for n in shared}
        return optree.tree_map(
            lambda x: originals.get(id(x), x), final, is_leaf=lambda x: id(x) in originals
        )

    def alias(self, starts: list[Any], final: Tree, never_ran: Conditions | None) -> None:
        """Marks what the final state may share. `starts` are the leaves of the state and rows.

        `never_ran` says when the loop made no trip. It is None if that cannot be traced again.
        """
        # A NumPy array that the loop wrote may not be used again, so it needs no alias.
        spent = {id(self.nodes[number]) for number in self._written_orbits()}
        starts = [x if isinstance(x, Traced) or id(x) not in spent else None for x in starts]
        results, origin = tree_leaves(final), tracing.alias_origin(self.loop)
        for x in () if self.keeps_layout else results:
            if all(x is not start for start in starts):
                storage.forget_layout(x)
        direct = [*self.trace.find_shared(starts, results)]
        for place, (result, start) in enumerate(zip(results, starts)):
            if result is start:
                continue
            if [(x.is_same, x.argument) for x in direct[place]] == [(True, place)]:
                mark_alias(result, start, origin, ())
                continue
            if storage.is_mutable_array(start) and never_ran != NEVER:
                mark_alias(result, start, origin, never_ran)
            reached = [place]  # what one trip is given, the trip before it returned
            for earlier in reached:
                for array, _, argument in direct[earlier]:
                    mark_alias(result, array, origin)
                    if argument is not None and argument < len(results) and argument not in reached:
                        reached.append(argument)

    def _written_orbits(self) -> dict[int, list[int]]:
        """The orbit of each starting array that some trip writes."""
        written = set(self.trace.mutations.written)
        arrays = (n for n, x in enumerate(self.nodes) if written and storage.is_mutable_array(x))
        return {n: orbit for n in arrays if written & set(orbit := _orbit(n, self.moves))}

    def _redo_first_trip(self, number: int, operands: Sequence[Instruction]) -> Instruction | None:
        """Recomputes an array that the step writes and drops, unless that repeats an effect."""
        place = self.trace.structure.num_leaves + self.trace.mutations.written.index(number)
        value = inline_function(self.trace.computation, operands).results[place]
        return None if any(x.has_effect for x in post_order([value], set(operands))) else value

    def _untracked_message(self, what: str, copy: str) -> str:
        return (
            f"the {self.loop} at {user_source()} changes {what} of its starting state in place "
            f"and does not hand it on, so its contents are unknown; start the loop from a {copy}"
        )


def _has_layout_of(new: object, old: object) -> bool:
    if not isinstance(new, np.ndarray | Traced) or not isinstance(old, Traced) or not new.ndim:
        return True
    is_same = storage.is_layout_known(new) and storage.strides_of(new) == storage.strides_of(old)
    return is_same or not storage.is_layout_known(old)


def _orbit(number: int, moves: Mapping[int, int]) -> list[int]:
    orbit = [number]
    while moves.get(orbit[-1], number) not in orbit:
        orbit.append(moves[orbit[-1]])
    return orbit


def _is_shared(
    x: Tensor, returned: list[Any], given: list[Any], count: int, is_moved: bool
) -> bool:
    """Whether the next trip could reach an array of the new state by another name too.

    The first `count` of the `given` nodes are the old state's, and the rest are the row's.
    """
    owner, *aliases = owners = storage.possible_owners(x)
    if not is_moved and id(owner) in map(id, given):  # a row, or a view of the old state
        return True
    if any(map(storage.is_defined, owners)) or not set(map(id, aliases)).isdisjoint(
        map(id, given[count:])
    ):
        return True  # an outer array, whose function is still being traced, or perhaps a row
    names = {id(x), *map(id, owners)}
    return sum(id(y) in names for y in returned) > 1
