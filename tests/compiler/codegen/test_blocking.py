"""With tiny caches and eager threads, small random programs take the paths of large ones."""

import random
from dataclasses import replace

import pytest
from compiled import run_in_pieces
from evaluation import evaluate
from opcode_rows import assert_close
from random_programs import random_program

from compiler.hlo.values import flatten
from compiler.lir.target import TARGETS, native_target, target_named
from compiler.lir.tuning import Tuning
from compiler.pipeline import compile_program
from compiler.runtime import abi

TINY_MACHINE = Tuning(
    l1_bytes=256,
    l2_bytes=8192,
    max_cached_bytes=4096,
    min_parallel_cycles=8,
    reduce_part_elements=16,
    min_reduce_part_rows=2,
    min_matmul_products=16,
    min_split_k_elements=16,
    min_split_k_part_elements=4,
    min_matmul_block_rows=2,
    min_packing_rows=6,
    max_block_depth_bytes=32,
    max_prefetched_rows=3,
    min_block_panels=1,
    packed_strip_tiles=2,
    max_nest_streams=3,
    block_bytes=256,
    max_copied_state_bytes=64,
    min_bytes_in_result=1,
    min_transposed_copy_reads=2,
    min_streamed_cycles=1,
    jammed_rows=2,
    band_rows=3,
    min_banded_stride_bytes=8,
)


def check(seed, target):
    computation, arguments = random_program(random.Random(seed), 3 + seed % 12)
    program = compile_program(computation, target=target, verifies=True)
    results, trips = run_in_pieces(program, arguments, threads=3, at_end=seed % 2)
    assert_close(tuple(results), tuple(flatten(evaluate(computation, arguments))))
    return trips


@pytest.mark.parametrize("first", [0, 20])
def test_random_programs_in_many_blocks_stay_right_and_in_bounds(first):
    target = replace(native_target(), tuning=TINY_MACHINE)
    assert sum(check(seed, target) for seed in range(first, first + 20)) > 100


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4", "aarch64"])
def test_the_vectors_and_tiles_of_other_targets_work_on_this_one(name):
    other, sizes = target_named(name), ("vector_bytes", "tile_rows", "tile_vectors")
    target = replace(native_target(), **{size: getattr(other, size) for size in sizes})
    target = replace(target, tuning=TINY_MACHINE)
    assert sum(check(seed, target) for seed in range(100, 112)) > 50


def test_no_target_puts_a_temporary_in_a_result_that_may_be_misaligned():
    assert all(target.tuning.min_bytes_in_result >= abi.MIN_ALIGNED_BYTES for target in TARGETS)
