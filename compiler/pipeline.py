"""The whole compiler as one list: a computation in, a `Program` out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from compiler.codegen.control import Control
from compiler.dumps import Dumps
from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.lir.function import Module
from compiler.lir.llvm import emit_object
from compiler.lir.target import Target, host_target
from compiler.memory.plan import plan_memory
from compiler.options import CompileOptions
from compiler.passes.bind_lapack import bind_lapack
from compiler.passes.bind_replicas import bind_replicas
from compiler.passes.combine_collectives import combine_collectives
from compiler.passes.contractions import lower_dots
from compiler.passes.dead_fills import skip_unread_fills
from compiler.passes.dead_vectors import skip_unread_vectors
from compiler.passes.layouts import apply_layouts
from compiler.passes.reductions import fit_reduce
from compiler.passes.simplify import simplify
from compiler.passes.while_loops import hoist_invariants, simplify_loop
from compiler.runtime.cache import Cache, cache_key
from compiler.runtime.program import Program

Pass = Callable[[Computation], Computation]


def compile_program(
    computation: Computation,
    *,
    replicas: int = 1,
    options: CompileOptions | None = None,
    argument_shapes: Sequence[Shape] | None = None,
    target: Target | None = None,
    cache: Cache | None = None,
) -> Program:
    """Compiles for a number of replicas. Argument shapes, if given, are checked and laid out."""
    options, target = options or CompileOptions(), target or host_target()
    parameters = _laid_out_parameters(computation, argument_shapes)
    result = _laid_out_result(computation, options.result_layout)
    settings = parameters, result, replicas, options, target
    if options.dump_graph_to or options.dump_optimized_to or options.dump_passes_to:
        return _compile(computation, *settings)
    cache, key = cache or Cache.default(), cache_key(computation, *settings[:-1], target.name)
    if (stored := cache.get(key)) is not None:
        return Program.from_bytes(stored)
    program = _compile(computation, *settings)
    if len(program.constants) <= cache.max_entry_bytes:
        cache.put(key, program.to_bytes())
    return program


def passes(
    parameters: Sequence[Shape], result: Shape, replicas: int, target: Target
) -> dict[str, Pass]:
    """The rewrites, in order. Fusion and scheduling follow, as part of the memory plan."""
    return {
        "bind-replicas": functools.partial(bind_replicas, replicas=replicas),
        "apply-layouts": functools.partial(apply_layouts, parameters=parameters, result=result),
        "simplify": lambda c: simplify(c, simplify_loop),
        "skip-unread-vectors": skip_unread_vectors,
        "bind-lapack": functools.partial(bind_lapack, target=target),
        "combine-collectives": combine_collectives,
        "lower-dots": functools.partial(lower_dots, target=target),
        "fit-and-hoist": lambda c: simplify(c, fit_reduce, simplify_loop, hoist_invariants),
        "skip-unread-fills": skip_unread_fills,
    }


def _compile(
    computation: Computation,
    parameters: tuple[Shape, ...],
    result: Shape,
    replicas: int,
    options: CompileOptions,
    target: Target,
) -> Program:
    dumps = Dumps(computation, options)
    for name, run in passes(parameters, result, replicas, target).items():
        computation = run(computation)
        dumps.after_pass(name, computation)
    plan, module = plan_memory(computation), Module(target)
    control = Control(module, plan, options)
    dumps.finished(computation, module)
    return Program(
        name=computation.name,
        object_code=emit_object(module),
        constants=bytes(control.frame.constants),
        target=target.name,
        replicas=replicas,
        parameters=parameters,
        result=result,
        sites=tuple(control.sites),
        steps=tuple(control.profiled),
        temporary_bytes=control.frame.temporary_bytes,
        scratch_bytes=control.frame.scratch_bytes,
    )


def _laid_out_parameters(
    computation: Computation, given: Sequence[Shape] | None
) -> tuple[Shape, ...]:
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


def _laid_out_result(computation: Computation, given: Shape | None) -> Shape:
    shape = computation.root.shape
    if given is not None and (not isinstance(given, Shape) or given.without_layout() != shape):
        raise InvalidArgumentError(
            f"the result layout must be the shape {shape} with layouts, got {given}"
        )
    return given or shape
