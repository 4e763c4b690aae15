"""The compiler's pipeline: a computation in, a `Program` out. `lower` lists the stages."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import llvmlite
import numpy as np

import compiler
from compiler.codegen.control import ControlFunction
from compiler.collector import collector_paused
from compiler.dumps import Dumps, Stage
from compiler.errors import InvalidArgumentError
from compiler.fusion.aliasing import alias, donated_leaves
from compiler.fusion.fuse import fuse
from compiler.fusion.schedule import schedule
from compiler.hlo.fingerprint import fingerprint
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite
from compiler.hlo.shape import ProgramShape, Shape
from compiler.lir.llvm import ObjectWriter
from compiler.lir.target import Target, host_target
from compiler.memory.buckets import plan_with_buckets
from compiler.memory.plan import MemoryPlan
from compiler.options import CompileOptions
from compiler.passes.barriers import split_barriers
from compiler.passes.collectives import bind_replicas, combine_collectives
from compiler.passes.dots.convolutions import align_convolutions
from compiler.passes.dots.lowering import lower_dots
from compiler.passes.lapack import bind_lapack, eliminate_dead_vectors
from compiler.passes.layouts import normalize_layouts
from compiler.passes.loops.distribution import distribute_loop
from compiler.passes.loops.induction import simplify_indices
from compiler.passes.loops.scalarization import scalarize_loop
from compiler.passes.loops.slp import pack_functions
from compiler.passes.networks.attention import fuse_attention
from compiler.passes.networks.channels_last import (
    is_channels_first,
    put_channels_last,
    sink_transpose,
)
from compiler.passes.networks.erfc import recognise_erfc
from compiler.passes.networks.winograd import use_winograd
from compiler.passes.reductions import split_reduction
from compiler.passes.simplify import simplify
from compiler.passes.sparsity.branches import forward_unchanged, return_updates
from compiler.passes.sparsity.masked_dots import skip_masked_rows
from compiler.passes.sparsity.partial_sorts import sort_partially
from compiler.passes.sparsity.sliced_dots import slice_dot_operands
from compiler.passes.sparsity.updates import add_in_place, all_reduce_sparsely, select_in_place
from compiler.passes.sparsity.views import read_through_view, update_through_view
from compiler.passes.sparsity.zero_sums import drop_zero_sum, guard_zero_sums
from compiler.passes.tables import tabulate
from compiler.passes.verifier import verify
from compiler.passes.while_loops import (
    eliminate_dead_fills,
    hoist_invariants,
    simplify_loop,
)
from compiler.runtime.cache import Cache, source_digest
from compiler.runtime.program import Program

_StageT = TypeVar("_StageT", bound=Stage)
# A process that cannot tell which sources it runs shares no cache entry with another.
_THIS_PROCESS = os.urandom(32)
_SPARSE_RULES = (
    forward_unchanged,
    return_updates,
    select_in_place,
    read_through_view,
    update_through_view,
    add_in_place,
    drop_zero_sum,
    guard_zero_sums,
)


def lower(
    hlo: Computation,
    shape: ProgramShape,
    replicas: int,
    target: Target,
    observe: Callable[[str, Stage], None],
    donate: Collection[int] = (),
) -> MemoryPlan:
    """Runs the stages before code generation, and shows `observe` the result of each."""

    def stage(name: str, result: _StageT) -> _StageT:
        observe(name, result)
        return result

    tuning, donated = target.tuning, donated_leaves(shape, donate)
    hlo = stage("bind-replicas", bind_replicas(hlo, replicas))
    hlo = stage("split-barriers", split_barriers(hlo))
    hlo = stage("normalize-layouts", normalize_layouts(hlo, shape.parameters, shape.result))
    if sinks_transposes := is_channels_first(hlo, tuning):
        hlo = stage("channels-last", put_channels_last(hlo))
    hlo = stage("winograd", use_winograd(hlo, target))
    hlo = stage("align-convolutions", align_convolutions(hlo, target))
    first_rules = (
        simplify_loop,
        recognise_erfc,
        all_reduce_sparsely,
        skip_masked_rows,
        sort_partially,
    )
    hlo = stage("simplify", simplify(hlo, tuning, first_rules))
    simplified = hlo.walk()
    hlo = stage("dead-vector-elimination", eliminate_dead_vectors(hlo))
    hlo = stage("bind-lapack", bind_lapack(hlo, target))
    hlo = stage("combine-collectives", combine_collectives(hlo, tuning))
    hlo = stage("slice-dot-operands", slice_dot_operands(hlo))
    hlo = stage("fuse-attention", fuse_attention(hlo, target))
    hlo = stage("tables", tabulate(hlo))
    if sinks_transposes:
        hlo = stage("sink-transposes", simplify(hlo, tuning, [sink_transpose], simplified))
    hlo = stage("lower-dots", lower_dots(hlo, target))
    # These rules share one run of the simplifier, since each run rebuilds every instruction.
    rules = split_reduction, simplify_loop, simplify_indices, *_SPARSE_RULES, hoist_invariants
    hlo = stage("split-reductions-licm", simplify(hlo, tuning, rules, simplified))
    hlo = stage("dead-fill-elimination", eliminate_dead_fills(hlo, tuning))
    hlo = stage("scalarization", _restructure(hlo, scalarize_loop, target))
    hlo = stage("loop-distribution", _restructure(hlo, distribute_loop, target))
    hlo = stage("slp", _restructure(hlo, pack_functions, target))
    fused = stage("fusion", fuse(hlo, tuning, donated))
    fused = stage("schedule", schedule(alias(fused, shape, donated)))
    return stage("memory-plan", plan_with_buckets(fused, tuning))


def _restructure(
    hlo: Computation, rule: Callable[[Instruction, Target], Instruction | None], target: Target
) -> Computation:
    """Applies a rule to the loops of a simplified computation, and simplifies what it makes."""
    changed = rewrite(hlo, lambda x: rule(x, target))
    rules = split_reduction, simplify_loop
    return hlo if changed is hlo else simplify(changed, target.tuning, rules, hlo.walk())


class Draft(NamedTuple):
    """A program whose object code LLVM may still be writing. Nothing in that can fail.

    Attributes:
        outline: The program without its object code.
    """

    outline: Program
    await_code: Callable[[], bytes]

    def finish(self) -> Program:
        return replace(self.outline, object_code=self.await_code())


@collector_paused()
def compile_program(
    computation: Computation,
    *,
    replicas: int = 1,
    options: CompileOptions | None = None,
    argument_shapes: Sequence[Shape] | None = None,
    target: Target | None = None,
    cache: Cache | None = None,
    verifies: bool = False,
) -> Program:
    """Compiles a computation for a number of replicas, or finds it in the cache.

    `argument_shapes` give the arguments' layouts, and are checked. The verifier runs after each
    pass with `verifies`, and whenever the passes are dumped.
    """
    options, target = options or CompileOptions(), target or host_target()
    shape = program_shape(computation, options, argument_shapes)
    is_dumped = options.dump_graph_to or options.dump_optimized_to or options.dump_passes_to
    cache = cache or Cache.default()
    key = not is_dumped and _cache_key(computation, shape, replicas, options, target)
    if key and (stored := cache.get(key)) is not None:
        return Program.from_bytes(stored)
    program = draft_program(computation, shape, replicas, options, target, verifies).finish()
    if key and len(program.constants) <= cache.max_entry_bytes:
        cache.put(key, program.to_bytes())
    return program


def draft_program(
    computation: Computation,
    shape: ProgramShape,
    replicas: int,
    options: CompileOptions,
    target: Target,
    verifies: bool = False,
) -> Draft:
    """Runs every stage but LLVM's back end, which it starts. It does not use the cache."""

    def observe(name: str, stage: Stage) -> None:
        dumps.after_stage(name, stage)
        if (verifies or options.dump_passes_to) and isinstance(stage, Computation):
            verify(stage, computation, name)

    dumps, writer = Dumps(computation, options), ObjectWriter(target)
    plan = lower(computation, shape, replicas, target, observe, options.donate)
    control = ControlFunction(writer.module, plan, options)
    dumps.finish(plan.computation, writer.module)
    outline = Program(
        name=plan.computation.name,
        object_code=b"",
        constants=bytes(control.frame.constants),
        target=target.name,
        replicas=replicas,
        parameters=shape.parameters,
        result=shape.result,
        sites=tuple(control.sites),
        steps=tuple(control.profiled),
        temporary_bytes=control.frame.temporary_bytes,
        scratch_bytes=control.frame.scratch_bytes,
        aliases=tuple(plan.aliases),
    )
    return Draft(outline, writer.finish())


def program_shape(
    computation: Computation, options: CompileOptions, argument_shapes: Sequence[Shape] | None
) -> ProgramShape:
    """The computation's signature with the layouts that are asked for, which it checks."""
    shape = ProgramShape(
        _parameter_shapes(computation, argument_shapes),
        _result_shape(computation, options.result_layout),
    )
    if options.donate and options.donate[-1] >= len(shape.parameters):
        raise InvalidArgumentError(
            f"donate names parameter {options.donate[-1]}, "
            f"but {computation.name} takes {len(shape.parameters)} argument(s)"
        )
    return shape


def _cache_key(computation: Computation, *settings: object) -> str:
    """A digest that differs whenever the computation, a setting's `repr` or the compiler does."""
    versions = source_digest(compiler) or _THIS_PROCESS, llvmlite.__version__, np.__version__
    program = fingerprint(computation, with_labels=True)
    return hashlib.sha256(repr((versions, settings, program)).encode()).hexdigest()


def _parameter_shapes(computation: Computation, given: Sequence[Shape] | None) -> tuple[Shape, ...]:
    if given is None:
        return computation.program_shape.parameters
    if len(given) != len(computation.parameters):
        raise InvalidArgumentError(
            f"{computation.name} takes {len(computation.parameters)} argument(s), "
            f"got {len(given)} argument shape(s)"
        )
    for number, (declared, shape) in enumerate(zip(computation.parameters, given)):
        if not isinstance(shape, Shape) or shape.without_layout() != declared.shape:
            where = f" ({declared.source})" if str(declared.source or "") else ""
            raise InvalidArgumentError(
                f"Invalid argument shape for argument {number}{where}, "
                f"expected {declared.shape}, got {shape}"
            )
    return tuple(given)


def _result_shape(computation: Computation, given: Shape | None) -> Shape:
    shape = computation.root.shape
    if given is not None and (not isinstance(given, Shape) or given.without_layout() != shape):
        raise InvalidArgumentError(
            f"the result layout must be the shape {shape} with layouts, got {given}"
        )
    return given or shape
