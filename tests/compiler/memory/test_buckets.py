"""A program leaves a bucket's buffers alone from its start to its wait, and pays nothing for it."""

import ctypes
import itertools
import random
from dataclasses import replace

import layered
import numpy as np
import pytest

import replica
from compiler.lir.target import host_target
from compiler.lir.tuning import Tuning
from compiler.memory.buffers import Buffer, BufferKind, assign_offsets, repack
from compiler.pipeline import compile_program
from compiler.runtime import abi
from compiler.runtime.abi import Entry
from compiler.runtime.loader import LoadedProgram, aligned_array, aligned_bytes
from replica.frontend.tracer.tracing import trace
from replica.trees import tree_leaves

LETTERS = {Entry.START: "s", Entry.WAIT: "w", Entry.COLLECTIVE: "C", Entry.OUTFEED: "O"}
EAGER = {"min_bucket_bytes": 8, "min_bucket_bytes_per_member": 1, "min_overlapped_cycles": 0}
NEVER = {"min_bucket_bytes": 1 << 60}


def compiled(function, *arguments, donate=(), **tuning):
    target = replace(host_target(), tuning=Tuning(**tuning))
    computation = trace(function, *arguments, replicas=2).computation
    options = replica.CompileOptions(donate=donate)
    return compile_program(computation, replicas=2, target=target, options=options)


def calls(program):
    return "".join(LETTERS[site.entry] for site in program.sites)


def run(program, arguments, *, in_buckets):
    """Runs it beside an identical replica. A bucket's results hold rubbish until it is reduced."""
    started, faults = {}, []

    def reduce_started(last):
        while started and (first := next(iter(started))) <= last:
            operands, results, seen, sums = started.pop(first)
            faults.extend(x for x, y in zip(operands + results, seen) if x.tobytes() != y)
            for result, total in zip(results, sums):
                result[...] = total

    def start(number, operands, results):
        sums = [x + x for x in operands]
        for result in results:
            result[...] = np.nan
        started[number] = operands, results, [x.tobytes() for x in operands + results], sums

    @abi.EntryPoint
    def entry(_, number, buffers):
        site = program.sites[number]
        operands, results = site.arrays(buffers)
        if site.entry is Entry.START and in_buckets:
            start(number, operands, results)
        elif site.entry is Entry.WAIT:
            reduce_started(site.start)
        elif site.entry is Entry.COLLECTIVE and not (site.is_bucketed and in_buckets):
            reduce_started(len(program.sites))
            for result, x in zip(results, operands):
                result[...] = x + x
        return abi.OK

    leaves = [aligned_array(x.dims, x.dtype) for s in program.parameters for x in s.leaves()]
    for leaf, argument in zip(leaves, tree_leaves(arguments), strict=True):
        leaf[...] = argument
    results = [aligned_array(x.dims, x.dtype) for x in program.result.leaves()]
    for result, argument in program.aliases:
        results[result] = leaves[argument]
    abort, loaded = ctypes.c_int32(), LoadedProgram(program)
    entries = {each.value: ctypes.cast(entry, ctypes.c_void_p) for each in Entry}
    runtime = abi.Runtime(threads=1, abort=ctypes.addressof(abort), **entries)
    tables = [np.array([x.ctypes.data for x in xs], np.uintp) for xs in (leaves, results)]
    (arena := aligned_bytes(program.arena_bytes()))[:] = 0xFF
    memory = [x.ctypes.data for x in (*tables, arena)]
    status = abi.RunFunction(loaded.address)(
        ctypes.addressof(runtime), *memory, loaded.constants_address
    )
    assert (status, started, faults) == (abi.OK, {}, [])
    return [x.tobytes() for x in results]


def test_each_layers_gradient_starts_before_the_next_is_computed_at_no_cost_in_memory():
    arguments = layered.weights(), layered.rows(layered.ROWS), True
    program, whole = compiled(layered.step, *arguments), compiled(layered.step, *arguments, **NEVER)
    assert (calls(program), calls(whole)) == ("ssssCwwww", "C")
    assert program.temporary_bytes < whole.temporary_bytes + 4096
    expected = run(whole, arguments, in_buckets=False)
    assert run(program, arguments, in_buckets=True) == expected
    assert run(program, arguments, in_buckets=False) == expected


def test_an_all_reduce_with_no_work_beside_it_or_few_bytes_has_no_buckets():
    large, small = np.ones((600, 600), np.float32), np.ones((600, 8), np.float32)
    assert calls(compiled(lambda x: replica.psum(x @ x) * 2, large)) == "C"
    assert calls(compiled(lambda x, y: replica.psum((x @ y, x @ (x @ y))), large, small)) == "C"


def test_no_bucket_is_in_flight_across_a_feed():
    def fed(x):
        first = x @ x
        replica.outfeed(first[0, 0])
        second = first.T @ x
        return replica.psum((first + 1, second, np.tanh(second) @ x))

    assert calls(compiled(fed, np.ones((300, 300), np.float32))) == "OssCww"


def test_a_sum_of_a_sum_starts_only_once_the_first_has_been_waited_for():
    def twice(x):
        first = replica.psum((x @ x, x.T @ x))
        return replica.psum((first[0], np.tanh(np.tanh(x @ x.T) @ x) @ x)), first[1] + 1

    arguments = (np.random.default_rng(0).normal(0, 0.2, (33, 33)).astype(np.float32),)
    program = compiled(twice, *arguments, **EAGER)
    assert run(program, arguments, in_buckets=True) == run(program, arguments, in_buckets=False)


def test_repacking_closes_a_gap_that_placing_the_largest_first_leaves():
    def plain(seed):
        chance = random.Random(seed)
        spans = [sorted(chance.choices(range(30), k=2)) for _ in range(30)]
        return [Buffer(BufferKind.TEMPORARY, 64 * chance.randint(1, 9), 0, *x) for x in spans]

    sizes = []
    for buffers in map(plain, range(10)):
        before = assign_offsets(buffers, [], Tuning())
        sizes.append((before, after := repack(buffers, before - 1)))
        for x, y in itertools.combinations(buffers, 2):
            if x.first <= y.last and y.first <= x.last:
                assert x.offset + x.nbytes <= y.offset or y.offset + y.nbytes <= x.offset
        assert after == max(x.offset + x.nbytes for x in buffers)
    assert any(after < before for before, after in sizes)


def random_function(seed):
    draws = np.random.default_rng(seed).integers(600, size=(10, 8)).tolist()

    def mix(values):
        for kind, count, kept, *picks in draws:
            x, y, *_ = terms = [values[pick % len(values)] for pick in picks]
            match kind % 6:
                case 0 | 1:
                    values = (*values, np.tanh(x @ y))
                case 2:
                    values = (*values, x.T - y * 0.5)
                case 3:
                    values = (
                        *values,
                        replica.fori_loop(0, 17, lambda i, z, y=y: np.tanh(z @ y), x),
                    )
                case 4:
                    values = (*values, replica.cond(x[0, 0] > 0, np.sin, np.transpose, y))
                case 5:
                    total, *sums = replica.psum([x.sum(), *terms[: 1 + count % 5]])
                    values = (*values[: kept % 3], *sums[: 1 + kept % 5], y * np.tanh(total))
        return (values * 2)[-3:]

    if seed % 2:
        return lambda *values: mix(values)
    return lambda *values: replica.fori_loop(0, 19, lambda i, state: mix(state), values)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_give_the_same_bits_in_buckets(seed):
    arguments = tuple(np.random.default_rng(seed).normal(0, 0.2, (3, 33, 33)).astype(np.float32))
    donate = (0, 1, 2) if seed % 3 else ()
    program = compiled(random_function(seed), *arguments, donate=donate, **EAGER)
    assert run(program, arguments, in_buckets=True) == run(program, arguments, in_buckets=False)
