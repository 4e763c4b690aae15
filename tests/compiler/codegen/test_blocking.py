"""With tiny caches and eager threads, small random programs take the paths of large ones."""

import random
import sys
from dataclasses import replace

import pytest
from compiled import run_in_pieces
from evaluation import evaluate
from opcode_rows import assert_close
from random_programs import random_program

from compiler.hlo.values import flatten
from compiler.lir.target import native_target, target_named
from compiler.pipeline import compile_program
from compiler.runtime.cache import Cache

TINY_MACHINE = {
    "L1_BYTES": 256,
    "L2_BYTES": 8192,
    "FAR_BYTES": 4096,
    "BLOCK_BYTES": 256,
    "PARALLEL_CYCLES": 8,
    "MIN_MATMUL_ROWS": 2,
    "MIN_SPLIT_ROWS": 6,
    "MIN_TILE_PRODUCTS": 16,
    "MAX_DEPTH_BYTES": 32,
    "MIN_PANELS": 1,
    "STRIP_TILES": 2,
    "MAX_STREAMS": 3,
    "LONG_DEPTH": 16,
    "MIN_PART_DEPTH": 4,
    "PART_ELEMENTS": 16,
    "MIN_PART_ROWS": 2,
    "MIN_TURNED_REUSE": 2,
    "MIN_STREAMED_CYCLES": 1,
    "MIN_BANDED_STRIDE_BYTES": 8,
    "BAND_ROWS": 3,
    "ROWS_TOGETHER": 2,
    "MIN_ALIGNED_BYTES": 1,
    "MAX_COPIED_STATE_BYTES": 64,
}


def shrink_the_machine(patch):
    modules = [module for name, module in sys.modules.items() if name.startswith("compiler.")]
    for name, value in TINY_MACHINE.items():
        users = [module for module in modules if hasattr(module, name)]
        assert users, name
        for module in users:
            patch.setattr(module, name, value)


def check(seed, cache, target=None):
    computation, arguments = random_program(random.Random(seed), 3 + seed % 12)
    program = compile_program(computation, cache=cache, target=target)
    results, trips = run_in_pieces(program, arguments, threads=3, at_end=seed % 2)
    assert_close(tuple(results), tuple(flatten(evaluate(computation, arguments))))
    return trips


@pytest.mark.parametrize("first", [0, 20])
def test_random_programs_in_many_blocks_stay_right_and_in_bounds(first, monkeypatch, tmp_path):
    shrink_the_machine(monkeypatch)
    assert sum(check(seed, Cache(tmp_path)) for seed in range(first, first + 20)) > 100


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4", "aarch64"])
def test_the_vectors_and_tiles_of_other_targets_work_on_this_one(name, monkeypatch, tmp_path):
    other, sizes = target_named(name), ("vector_bytes", "tile_rows", "tile_vectors")
    target = replace(native_target(), **{size: getattr(other, size) for size in sizes})
    shrink_the_machine(monkeypatch)
    assert sum(check(seed, Cache(tmp_path), target) for seed in range(100, 112)) > 50
