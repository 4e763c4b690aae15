"""`StepProgram`: turns any kind of step into one compiled loop, and its results into trees."""

from __future__ import annotations

import abc
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from compiler.options import CompileOptions
from compiler.spmd.sharding import Sharding
from replica.client.core import ClientCore
from replica.client.devices.cluster import DeviceHandle
from replica.client.running.executable import Executable, HostFunction, loaded_executable
from replica.client.running.preparation import expect
from replica.data.columns import Schema
from replica.data.sources import BatchSource
from replica.dispatch.compiled_function import Lowered
from replica.dispatch.on_cluster import ClusterFunction
from replica.frontend.tracer.scope import carrying_narrow_types
from replica.training.outputs import OutputLog
from replica.training.state import TrainingState, strip_marks
from replica.training.step_loop import StepFunction, StepLoop, hlo_step
from replica.training.widths import join_widths
from replica.trees import Tree, flatten_up_to, format_structure


@dataclass
class BoundStep:
    """A step and its state, as plain containers of arrays. Subclasses adapt other trees to that."""

    step: StepFunction
    state: Any
    callbacks: Sequence[HostFunction] = ()
    is_numpy: bool = True  # False if the step only calls a computation
    tracer = f"NumPy {np.__version__}"  # its version decides how the step is traced, as ours does

    def user_names(self, names: Sequence[str]) -> Sequence[str]:
        """The user's names for the leaves of the state and the outputs, given the plain ones."""
        return names

    def restore_state(self, state: Any) -> Any:
        return state

    def plain_state(self, state: Any) -> Any:
        """The inverse of `restore_state`, with no marks. A misfit may raise ValueError."""
        return strip_marks(state)

    def restore_outputs(self, outputs: Any) -> Any:
        return outputs

    def user_containers(self, outputs: Any) -> Any:
        """As `restore_outputs`, for leaves of any kind, which are left as they are."""
        return outputs


class ExternalStep(abc.ABC):
    """A step that another library traces, such as `replica.jax.step`."""

    @abc.abstractmethod
    def bind(self, state: Any) -> BoundStep:
        """Adapts the step and its state to plain containers of arrays."""

    @abc.abstractmethod
    def flatten(self, tree: Any) -> list[Array]:
        """The leaves of one of that library's trees, as compiled code takes them."""

    @abc.abstractmethod
    def lower(self, arguments: Sequence[Any], replicas: int) -> Lowered[Any]:
        """Lowers one call, given one replica's arguments."""


class StepProgram:
    """The step of a `run_steps` call, traced for its state and batches.

    Attributes:
        loop: The traced step, in its loop.
        state: The state that was passed, in the types that the step gives it.
        tracer: The library and version that traced the step.
    """

    def __init__(
        self,
        step: Any,
        state: Tree,
        source: BatchSource,
        schema: Schema,
        replicas: int,
        options: CompileOptions | None,
    ) -> None:
        self._given, self._source, self._schema = (step, state), source, schema
        self.options = _check_options(step, options)
        self._bound = self._bind(replicas)
        initial = TrainingState.of(self._bound.state, replicas)
        self.loop = _trace(self._bound, initial, schema, replicas)
        self.state = initial.with_types(self.loop.types)
        self.tracer = self._bound.tracer
        self._unflatten = self.loop.step.structure.child(1).unflatten

    def compile(self, client: ClientCore, device: DeviceHandle | None) -> ClusterFunction[None]:
        """The loop as a function of the state, in which every leaf has a row for each replica."""
        rows, callbacks = Sharding.stacked(0, self.loop.replicas), self._bound.callbacks
        lowered = Lowered.uniform(self.loop.computation(), rows, None, callbacks=callbacks)
        return ClusterFunction(lowered, client, self.options, device)

    def retrace(self, replicas: int, schema: Schema | None = None) -> StepLoop:
        """Traces the step anew, with whatever it now closes over."""
        bound = self._bind(replicas)
        state = TrainingState.of(bound.state, self.loop.replicas)
        return _trace(bound, state, schema or self._schema, replicas)

    def trace_doubled(self, branch: StepLoop) -> Computation:
        """Traces one of the loop's branches for batches of twice as many rows."""
        schema = replace(branch.schema, batch_size=2 * branch.width * branch.replicas)
        return self.retrace(branch.replicas, schema).step.computation

    def _bind(self, replicas: int) -> BoundStep:
        step: Any
        step, state = self._given
        callbacks: Sequence[HostFunction] = ()
        if isinstance(step, Executable):
            callbacks, step = loaded_executable(step).callbacks, step.computation
        if isinstance(step, Computation):
            is_even = self._source.is_always_full and self._schema.batch_size % replicas == 0
            may_pad = bool(self._schema.rows) and not is_even
            return BoundStep(hlo_step(step, may_pad=may_pad), state, callbacks, is_numpy=False)
        if isinstance(step, ExternalStep):
            return step.bind(state)
        if not callable(step):
            raise InvalidArgumentError(
                "the step must be a function of (state, batch, mask) or a Computation, "
                f"got {reprlib.repr(step)}"
            )
        return BoundStep(step, state)

    def user_state(self, state: TrainingState) -> Any:
        """The state as the user passed it. Its arrays are copies only if they are borrowed."""
        return self._bound.restore_state(state.as_tree(self.loop.replicas))

    def replacement(self, tree: Any) -> TrainingState:
        """A copy of a state that `on_epoch` returned, if the step can go on from it."""
        state, loop = self.state, self.loop
        try:
            leaves = flatten_up_to(state.structure, self._bound.plain_state(tree))
        except ValueError as error:
            raise InvalidArgumentError(
                f"on_epoch must return None, replica.Stop(state) or a state like its own, "
                f"{format_structure(state.structure)}, got {reprlib.repr(tree)}: {error}"
            ) from None
        stacks = []
        for leaf, name, type, is_own in zip(leaves, loop.names, loop.types, state.is_per_replica):
            wanted = type.shape.with_dims((loop.replicas,) * is_own + type.shape.dims)
            array = _checked_leaf(leaf, wanted, name)
            stacks.append(array if is_own else array[np.newaxis])
        return replace(state, stacks=stacks, is_borrowed=True).with_types(loop.types).owned()

    def outputs(self, leaves: list[Array]) -> Any:
        return self._bound.restore_outputs(self._unflatten(leaves))

    def numbered_outputs(self) -> Any:
        """The outputs' containers, with the number of each leaf in its place."""
        return self._bound.user_containers(self._unflatten(range(len(self.loop.recorded) - 1)))

    def stacked_outputs(self, log: OutputLog) -> Any:
        """The outputs of all steps, or a list of stretches if the replica count changed."""
        stretches = [s._replace(outputs=self.outputs(s.outputs)) for s in log.stretches()]
        return stretches[0].outputs if len(stretches) == 1 else stretches


def _trace(bound: BoundStep, state: TrainingState, schema: Schema, replicas: int) -> StepLoop:
    if len(schema.pad_to) < 2:
        return _trace_width(bound, state, schema, replicas)
    loops, starts, callbacks = [], [], list[HostFunction]()
    for width in schema.pad_to:  # the widest last, as `bound` keeps the types of its outputs
        loops.append(_trace_width(bound, state, schema.at_width(width), replicas))
        starts.append(len(callbacks))
        callbacks += bound.callbacks
    bound.callbacks = callbacks
    return join_widths(loops, schema, starts)


def _trace_width(bound: BoundStep, state: TrainingState, schema: Schema, replicas: int) -> StepLoop:
    with carrying_narrow_types(not bound.is_numpy):
        loop = StepLoop.of(bound.step, state, schema, replicas)
    return replace(loop, names=bound.user_names(loop.names))


def _checked_leaf(leaf: Any, wanted: Shape, name: str) -> Array:
    """A lone number, as a schedule gives, may have any type that loses only precision."""
    try:
        array: Array = as_host_value(np.asarray(leaf))
        found: object = Shape(array.dtype, array.shape)
    except (InvalidArgumentError, ValueError):
        found = reprlib.repr(leaf)
    if isinstance(found, Shape):
        kinds = "iuf" if wanted.type.is_float else "iu" if wanted.type.is_integer else ""
        if found == wanted or (not found.dims and not wanted.dims and array.dtype.kind in kinds):
            return array
    raise InvalidArgumentError(f"on_epoch returned {found} for {name}, which must stay {wanted}")


def _check_options(step: Any, options: CompileOptions | None) -> CompileOptions:
    """The options given, or else an executable's own. Any that a run cannot honour is refused."""
    if options is None:
        options = step.options if isinstance(step, Executable) else CompileOptions()
    expect(CompileOptions, "options", options)
    if options.profile and not options.trace:
        raise InvalidArgumentError(
            "run_steps returns no profile; add trace=True, and call client.write_timeline"
        )
    for name in "snapshot", "result_layout":
        if getattr(options, name):
            raise InvalidArgumentError(
                f"the option {name} applies to the result of client.execute, and not to run_steps"
            )
    return options
