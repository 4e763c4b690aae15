"""Traces a step, and puts it between an infeed and an outfeed in one loop."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, Instruction, all_instructions
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED, S32, S64, U64
from compiler.ops.communication import transfers
from compiler.ops.communication.transfers import ChannelOp
from compiler.ops.control import call
from compiler.ops.random import rng, rng_get_and_update_state, rng_next_seed
from compiler.ops.scan import lower_scans
from compiler.ops.structure import members
from replica.data.columns import Schema
from replica.frontend.communication import infeed, outfeed
from replica.frontend.tracer import tracing
from replica.frontend.tracer.scope import carrying_narrow_types, current_scope
from replica.frontend.tracer.storage import Tensor, is_weak
from replica.frontend.tracer.tracing import ArrayType, Trace, instructions_of, unpack_arrays
from replica.frontend.transforms.control import while_loop
from replica.frontend.transforms.loop_steps import split_step_result, trace_to_fixed_point
from replica.training.analysis import divergence
from replica.training.analysis.dataflow import is_callback
from replica.training.analysis.divergence import Spread
from replica.training.state import TrainingState, strip_marks
from replica.trees import Tree, TreeDef, tree_flatten

StepFunction: TypeAlias = Callable[[Any, Any, Any], tuple[Tree, Tree]]

# The infeed carries a header with a number of steps, then a value for each of them, and so on until
# a header of 0. So the host needs to know neither how long a stream is nor what comes next in it.
HEADER = Shape.tuple_of(Shape(S64))
_COUNT = Shape(S32)  # of the real rows in a shard
_NUMBERED = re.compile(r"(arg|arr_)\d+")  # as np.savez and `replica run` name arrays


@dataclass(frozen=True)
class StepLoop:
    """A step traced for one number of replicas, and the loop that repeats it.

    Each trip takes the count of real rows and the batch's leaves from the infeed. It gives the
    outfeed that count, the outputs' leaves and the hashes of any unproven state.
    """

    step: Trace  # of (state, batch, mask) to (state, outputs)
    types: Sequence[ArrayType]  # of the state
    schema: Schema
    replicas: int
    names: Sequence[str]  # what errors call the leaves of the state, and then those of the outputs
    unproven: Mapping[int, Spread]  # the shared leaves of the state that might come to differ
    by_width: Sequence[StepLoop] = ()  # those that it chooses among, if `pad_to` has several widths

    @staticmethod
    def of(step: StepFunction, state: TrainingState, schema: Schema, replicas: int) -> StepLoop:
        """Traces the step. Python numbers in the state take the type that it makes of them."""
        batch = schema.structure.unflatten(schema.shard_shapes(replicas))
        mask = Shape(PRED, (schema.width(replicas),)) if schema.rows else None
        name = getattr(step, "__name__", "step")

        def paired(*arguments: Tree) -> tuple[Tree, Tree]:
            carry, outputs = split_step_result("run_steps", "state, outputs", step(*arguments))
            return strip_marks(carry), outputs

        def trace_step(carry: Tree) -> Trace:
            return tracing.trace(paired, carry, batch, mask, replicas=replicas, name=name)

        traced, types = trace_to_fixed_point(
            "run_steps", "state", state.structure, state.types, trace_step
        )
        traced = replace(traced, computation=lower_scans(traced.computation))
        _refuse_feeds(traced.computation)
        outputs = [leaf.codify("outputs") for leaf in traced.structure.child(1).accessors()]
        unproven = divergence.unproven_state(traced.computation, state.is_per_replica, replicas)
        return StepLoop(traced, types, schema, replicas, state.names() + outputs, unproven)

    @property
    def width(self) -> int:
        return self.schema.width(self.replicas)

    @property
    def branches(self) -> Sequence[StepLoop]:
        """The loops whose steps are as the user wrote them, and can be analysed."""
        return self.by_width or [self]

    @cached_property
    def infeed(self) -> Shape:
        return Shape.tuple_of(_COUNT, *self.schema.shard_shapes(self.replicas))

    @cached_property
    def recorded(self) -> tuple[Shape, ...]:
        """The shapes that the output log keeps of a step: the count, and the outputs' leaves."""
        return _COUNT, *(type.shape for type in self.step.types[len(self.types) :])

    @cached_property
    def outfeed(self) -> Shape:
        hashes = [Shape(U64, [len(self.unproven)])] if self.unproven else []
        return Shape.tuple_of(*self.recorded, *hashes)

    def label(self, result: int, cause: Instruction | None = None) -> str:
        """The name of a leaf of the step's results, with the line of `cause` or else its own."""
        source = (cause or members(self.branches[-1].step.computation.root)[result]).source
        return self.names[result] + (f" ({source})" if source and source.file else "")

    def refuse_local_state(self) -> None:
        for number, spread in (item for x in self.branches for item in x.unproven.items()):
            if spread is Spread.LOCAL:
                raise InvalidArgumentError(
                    f"{self.label(number)} is shared, but each replica computes it from its own "
                    f"data, so it would differ between replicas; {divergence.ADVICE}"
                )

    @cached_property
    def has_outside_effects(self) -> bool:
        """Whether running a step again, or one too many, would show outside the run."""
        return any(
            isinstance(x.op, ChannelOp) or (is_callback(x) and x["custom_call_has_side_effect"])
            for x in all_instructions(self.step.computation)
        )

    def computation(self) -> Computation:
        """Builds the loop, which takes the state's leaves and returns them as a tuple."""
        ops = {x.op for x in all_instructions(self.step.computation)}
        draws = rng in ops or rng_get_and_update_state in ops

        def trip(carry: Any) -> Any:
            left, state = carry
            count, *batch = infeed(self.infeed.elements)
            mask = [np.arange(self.width, dtype=np.int32) < count] if batch else []
            step = call(*instructions_of([*state, *batch, *mask]), to_apply=self.step.computation)
            current_scope().record([step])
            results = unpack_arrays(step)
            if draws:
                current_scope().record([rng_next_seed()])
            state = [new.astype(old.dtype) for new, old in zip(results, state)]
            outputs = results[len(state) :]
            if self.unproven:
                hashes = divergence.hash_arrays(instructions_of([state[n] for n in self.unproven]))
                current_scope().record([hashes])
                outputs += unpack_arrays(hashes)
            outfeed((count, *outputs))
            return left - 1, state

        def chunk(carry: Any) -> Any:
            _, state = while_loop(_has_steps, trip, carry)
            return infeed(HEADER.elements)[0], state

        def steps(*state: Tensor) -> Any:
            return while_loop(_has_steps, chunk, (infeed(HEADER.elements)[0], list(state)))[1]

        shapes = (type.shape for type in self.types)
        name = self.step.computation.name
        with carrying_narrow_types():
            return tracing.trace(steps, *shapes, replicas=self.replicas, name=name).computation


def _has_steps(carry: tuple[Tensor, Tree]) -> Tensor:
    return carry[0] > 0


def _refuse_feeds(step: Computation) -> None:
    for instruction in all_instructions(step):
        if instruction.op in (transfers.infeed, transfers.outfeed):
            raise InvalidArgumentError(
                f"the step has its own {instruction.label}, but run_steps uses those queues; "
                "take the batch as an argument, and return the outputs"
            )


def hlo_step(computation: Computation, *, may_pad: bool) -> StepFunction:
    """Wraps a computation of the state's leaves, the batch's and perhaps the mask as a step."""
    parameters = list(Shape.tuple_of(*computation.program_shape.parameters).leaves())

    def step(state: Tree, batch: Tree, mask: Any) -> tuple[Tree, Tree]:
        arguments, structure = tree_flatten(state)
        columns, container = tree_flatten(batch)
        arguments += [columns[number] for number in parameter_order(container)]
        has_mask = mask is not None and len(parameters) > len(arguments)
        arguments += [mask] * has_mask
        for number, (x, shape) in enumerate(zip(arguments, parameters)):
            arguments[number] = x.astype(shape.dtype) if is_weak(x) else x
        if (shapes := [Shape(x.dtype, x.shape) for x in arguments]) != parameters:
            raise InvalidArgumentError(
                f"{computation.name} takes {Shape.tuple_of(*parameters)}, but the state, one "
                f"replica's rows and any mask are {Shape.tuple_of(*shapes)}"
            )
        results = tracing.call_computation(computation, *arguments)
        if may_pad and not has_mask:
            raise InvalidArgumentError(
                f"some batches may need padding, but {computation.name} takes no mask; add a last "
                f"parameter pred[{len(mask)}], or use drop_remainder=True and a batch size that "
                "the replica count divides"
            )
        kept, outputs = results[: structure.num_leaves], results[structure.num_leaves :]
        if len(kept) < structure.num_leaves:
            raise InvalidArgumentError(
                f"{computation.name} must return the {structure.num_leaves} arrays of the state "
                f"and then any outputs, but returns {computation.root.shape}"
            )
        return structure.unflatten(kept), outputs[0] if len(outputs) == 1 else tuple(outputs)

    step.__name__ = computation.name
    return step


def parameter_order(batch: TreeDef) -> list[int]:
    """The order in which a computation takes a batch's leaves: theirs, but arr_2 before arr_10."""
    paths = batch.paths()
    places = [n for n, path in enumerate(paths) if path and _NUMBERED.fullmatch(str(path[0]))]
    by_number = sorted(places, key=lambda n: (paths[n][0][:3], len(paths[n][0]), paths[n][0]))
    moved = dict(zip(places, by_number))
    return [moved.get(number, number) for number in range(len(paths))]
