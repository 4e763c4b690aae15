"""Compiles functions of instructions, and looks at what the compiler made of them."""

import ctypes

import numpy as np

from compiler import abi
from compiler.evaluator import evaluate
from compiler.hlo.values import flatten, shape_of
from compiler.loops.target import host_target
from compiler.memory.plan import plan_memory
from compiler.memory.steps import every_step
from compiler.ops.control import while_
from compiler.ops.dot import dot
from compiler.ops.elementwise import compared
from compiler.ops.structure import computation_of, literal, member, members, tuple_
from compiler.pipeline import compile_program, passes
from compiler.runner import LoadedProgram, aligned_bytes


def whole_numbers(*dims, dtype=np.float32, seed=0):
    """Small enough that sums of products are exact in any order."""
    return np.random.default_rng([seed, *dims]).integers(-3, 4, dims).astype(dtype)


def traced(body, *arguments):
    return computation_of("test", body, *map(shape_of, arguments))


def matrix_product(a, b):
    return dot(a, b, lhs_contracting_dims=(1,), rhs_contracting_dims=(0,))


def repeated(trips, step, *state):
    """The final state of `state = step(trip, *state)`."""
    start = tuple_(literal(np.int32(0)), *state)
    test = computation_of("test", lambda s: compared(member(s, 0), trips, "LT"), start.shape)
    body = computation_of(
        "body", lambda s: tuple_(member(s, 0) + 1, *step(*members(s))), start.shape
    )
    return members(while_(start, condition=test, body=body))[1:]


def assert_exact(body, *arguments, target=None):
    computation = traced(body, *arguments)
    got = LoadedProgram(compile_program(computation, target=target)).call(*arguments)
    for actual, expected in zip(got, flatten(evaluate(computation, arguments)), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def optimised(computation, replicas=1):
    shape = computation.program_shape
    for run in passes(shape.parameters, shape.result, replicas, host_target()).values():
        computation = run(computation)
    return computation


def opcodes(computation):
    return [x.op.name for x in computation.instructions]


def planned(body, *arguments):
    return plan_memory(optimised(traced(body, *arguments)))


def steps_of(kind, steps):
    return [step for step in every_step(steps) if isinstance(step, kind)]


def run_in_pieces(computation, arguments, threads):
    """Runs each parallel loop one trip at a time, backwards, over dirty memory.

    Returns the results and the number of trips.
    """
    program, trips = compile_program(computation), []
    loaded = LoadedProgram(program)

    @abi.ParallelFor
    def parallel_for(pool, task, closure, count):
        for trip in reversed(range(count)):
            abi.Task(task)(closure, trip, trip + 1, trip % threads)
        trips.append(count)
        return abi.OK

    abort, arena = ctypes.c_int32(), aligned_bytes(program.arena_bytes(threads))
    pointer = ctypes.cast(parallel_for, ctypes.c_void_p)
    runtime = abi.Runtime(parallel_for=pointer, threads=threads, abort=ctypes.addressof(abort))
    leaves = list(program.result.leaves())
    results = [aligned_bytes(leaf.nbytes) for leaf in leaves]
    for memory in arena, *results:
        memory[:] = 0xFF
    tables = [np.array([x.ctypes.data for x in xs], np.uintp) for xs in (arguments, results)]
    addresses = (array.ctypes.data for array in (*tables, arena))
    run = abi.RunFunction(loaded.address)
    assert run(ctypes.addressof(runtime), *addresses, loaded.constants_address) == abi.OK
    return [x.view(s.dtype).reshape(s.dims) for x, s in zip(results, leaves)], sum(trips)
