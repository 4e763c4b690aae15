"""`step`: a JAX function as the body of `Client.run_steps`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.types import Array
from compiler.numpy_errors import IntegerOverflowError
from compiler.ops.control import call
from replica.dispatch.compiled_function import Lowered, TraceCache
from replica.frontend.communication import replica_count
from replica.frontend.tracer.checks import require_within
from replica.frontend.tracer.tracing import call_computation
from replica.jax import lowering
from replica.jax.internals import Aval, stored_type, to_host, trace_context
from replica.jax.lowering import ResultTypes, name_of, plain_aval
from replica.training.program import BoundStep, ExternalStep
from replica.training.state import PerReplica, is_marked

# The per-replica state that runs have returned, by id. A jax.Array can carry no mark of its own.
_returned = weakref.WeakValueDictionary[int, Any]()


@dataclass(frozen=True)
class JaxStep(ExternalStep):
    """A JAX function as `run_steps` and `simulate` take it. It is traced once for each type."""

    function: Callable[..., Any]
    axis_name: Hashable
    cache: TraceCache[Lowered[ResultTypes]] = field(repr=False, compare=False)
    # The names and shapes of the per-replica state that it has been given.
    per_replica: set[tuple[str, tuple[int, ...]]] = field(repr=False, compare=False)

    def bind(self, state: Any) -> BoundJaxStep:
        return BoundJaxStep(self, state)

    def flatten(self, tree: Any) -> list[Array]:
        return [to_host(leaf, plain_aval(jax.typeof(leaf))) for leaf in jax.tree.leaves(tree)]

    def lower(self, arguments: Sequence[Any], replicas: int) -> Lowered[ResultTypes]:
        tree: Any
        leaves, tree = jax.tree.flatten(tuple(arguments))
        avals, name = [plain_aval(jax.typeof(leaf)) for leaf in leaves], name_of(self.function)
        return lowering.lower_per_replica(
            lambda *xs: self.function(*tree.unflatten(xs)), avals, name, self.axis_name, replicas
        )


def step(fun: Callable[..., Any], axis_name: Hashable = "replica") -> JaxStep:
    """Lets `client.run_steps` run `fun(state, batch, mask) -> (state, outputs)`, written in JAX.

    Args:
        fun: It sees one replica's rows, and `mask` is false on those that pad a short batch.
        axis_name: The name by which its collectives refer to the replicas.
    """
    return JaxStep(fun, axis_name, TraceCache(), set())


class BoundJaxStep(BoundStep):
    """A step with its state: a JAX pytree as named arrays, and the function as a step of those."""

    tracer = f"JAX {jax.__version__}"

    def __init__(self, step: JaxStep, state: Any) -> None:
        super().__init__(self._trace, {}, is_numpy=False)
        self._step = step
        whole, marks = _strip_marks(state)
        lowering.refuse_non_arrays([("state", whole)])
        self._tree: Any
        named, self._tree = jax.tree.flatten_with_path(whole)
        self._avals: dict[str, Aval] = {}  # of one replica's part
        for (path, leaf), is_per_replica in zip(named, marks, strict=True):
            name, aval = keystr(path), plain_aval(jax.typeof(leaf))
            self._check_mark(name, aval, is_per_replica)
            array = to_host(leaf, aval)
            self.state[name] = PerReplica(array) if is_per_replica else array
            self._avals[name] = plain_aval(aval, aval.shape[is_per_replica:])

    def _check_mark(self, name: str, aval: Aval, is_per_replica: bool) -> None:
        """Refuses an array that seems to have lost its `PerReplica` mark since an earlier run."""
        if is_per_replica:
            self._step.per_replica.add((name, aval.shape))
        elif (name, aval.shape) in self._step.per_replica:
            raise InvalidArgumentError(
                f"state{name} was per replica when this step last had it as {aval}, and an array "
                "computed from that is not marked; wrap it in replica.PerReplica, or to give every "
                "replica all of it, make another replica.jax.step"
            )

    def user_names(self, names: Sequence[str]) -> Sequence[str]:
        outputs = self.user_containers(range(self._output_tree.num_leaves))
        paths = [keystr(path) for path, _ in jax.tree.leaves_with_path(outputs)]
        return [*(f"state{name}" for name in sorted(self.state)), *(f"outputs{p}" for p in paths)]

    def _trace(self, state: Mapping[str, Any], batch: Any, mask: Any) -> tuple[Any, list[Any]]:
        """Lowers the JAX function for these traced arrays, and adds it to the current trace."""
        fed_tree: Any
        given, fed_tree = jax.tree.flatten((batch, mask))
        fed = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in given]
        count, function = len(self._avals), self._step.function

        def of_leaves(*leaves: Any) -> Any:
            old = self._tree.unflatten(leaves[:count])
            return self._check_result(function(old, *fed_tree.unflatten(leaves[count:])))

        avals = [*self._avals.values(), *(Aval(x.shape, x.dtype) for x in fed)]
        name, axis_name = name_of(function), self._step.axis_name
        key = self._tree, fed_tree, *avals, replica_count(), trace_context()
        if (lowered := self._step.cache.get(key)) is None:
            lowered = lowering.lower_per_replica(of_leaves, avals, name, axis_name, replica_count())
            self._step.cache.add(key, lowered)
        for number, (path, column) in enumerate(jax.tree.leaves_with_path(batch), count):
            if _reads_parameter(lowered.computation, number):
                _require_narrowing_fits(column, f"batch{keystr(path)}")
        self.callbacks = lowered.callbacks
        self._output_tree = lowered.outputs.tree.children()[1]
        self._output_avals = lowered.outputs.avals[count:]
        arguments = *(state[name] for name in self._avals), *fed, *lowered.constants
        results = call_computation(lowered.computation, *arguments)
        return dict(zip(self._avals, results)), results[count:]

    def _check_result(self, result: Any) -> tuple[Any, Any]:
        """The new state's leaves and the outputs, if the state has kept its structure and types."""
        if not isinstance(result, tuple | list) or len(result) != 2:
            got = jax.tree.structure(result)
            raise InvalidArgumentError(f"a step must return (state, outputs), got {got}")
        tree: Any
        leaves, tree = jax.tree.flatten(result[0])
        if tree != self._tree:
            raise InvalidArgumentError(f"the state came in as {self._tree}, but leaves as {tree}")
        for (name, before), after in zip(self._avals.items(), map(jax.typeof, leaves)):
            if (after.shape, after.dtype) != (before.shape, before.dtype):
                raise InvalidArgumentError(
                    f"state{name} came in as {before}, but leaves as {after}"
                )
        return leaves, result[1]

    def restore_state(self, state: Mapping[str, Array]) -> Any:
        leaves = {name: _to_jax(state[name], aval) for name, aval in self._avals.items()}
        _returned.update({id(x): x for name, x in leaves.items() if is_marked(state[name])})
        return self._checked("state", self._tree.unflatten(leaves.values()))

    def plain_state(self, state: Any) -> dict[str, Array]:
        whole, _ = _strip_marks(state)
        leaves, tree = jax.tree.flatten(whole)
        if tree != self._tree:
            raise ValueError(f"it was {self._tree}, and is now {tree}")
        lowering.refuse_non_arrays([("state", whole)])
        return {name: to_host(x, plain_aval(jax.typeof(x))) for name, x in zip(self._avals, leaves)}

    def restore_outputs(self, outputs: Sequence[Array]) -> Any:
        pairs = zip(outputs, self._output_avals, strict=True)
        leaves = (_to_jax(array, aval) for array, aval in pairs)
        return self._checked("outputs", self._output_tree.unflatten(leaves))

    def user_containers(self, outputs: Sequence[Any]) -> Any:
        return self._output_tree.unflatten(outputs)

    def _checked(self, part: str, tree: Any) -> Any:
        lowering.check_values(f"the step {name_of(self._step.function)}", tree, part)
        return tree


def _reads_parameter(computation: Computation, number: int) -> bool:
    """Whether anything is done with a parameter, besides passing it to calls that ignore it."""
    x = computation.parameters[number]
    return x is computation.root or any(
        user.op is not call or _reads_parameter(user["to_apply"], place)
        for user in computation.users[x]
        for place, operand in enumerate(user.operands)
        if operand is x
    )


def _require_narrowing_fits(column: Array, name: str) -> None:
    """Ends the run at an integer that JAX would wrap to 32 bits."""
    if column.dtype.kind in "iu":
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(column.dtype))
        problem = f"{{}} in {name} does not fit JAX's {limits.dtype}; turn on jax_enable_x64"
        require_within(column, limits.min, limits.max + 1, problem, IntegerOverflowError)


def _strip_marks(state: Any) -> tuple[Any, list[bool]]:
    """The state with no `PerReplica` in it, and for each leaf whether it is per replica."""
    tree: Any
    parts, tree = jax.tree.flatten(state, is_leaf=lambda part: isinstance(part, PerReplica))
    values = [part.value if isinstance(part, PerReplica) else part for part in parts]
    marks = [
        is_marked(part) or id(part) in _returned
        for part, value in zip(parts, values)
        for _ in jax.tree.leaves(value)
    ]
    return tree.unflatten(values), marks


def _to_jax(array: Array, aval: Aval) -> Any:
    """A JAX array of `aval`'s element type, which takes over an array of any shape."""
    array = np.asarray(array)
    key_axes = stored_type(aval).ndim - aval.ndim
    return lowering.from_host(array, plain_aval(aval, array.shape[: array.ndim - key_axes]))
