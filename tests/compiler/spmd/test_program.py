import random
import re
import subprocess
import sys

import numpy as np
import partitioned_dumps
import pytest
from evaluation import evaluate_replicas
from mutation import mutated

from compiler.errors import InvalidArgumentError, ReplicaError, UnimplementedError
from compiler.ops.communication.collectives import all_gather
from compiler.spmd.partition import partition
from compiler.spmd.sharding_text import read_sharding
from compiler.text.parser import parse_hlo
from replica.dispatch.partitioned import join_results, split_arguments


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    pytest.importorskip("jax")
    folder = tmp_path_factory.mktemp("dumps")
    subprocess.run([sys.executable, partitioned_dumps.__file__, folder], check=True)
    return folder


def load(dumps, name, replicas=partitioned_dumps.DEVICES):
    return partition(parse_hlo((dumps / f"{name}.hlo").read_text()), replicas)


def joined_results(program, arrays):
    arguments = split_arguments(program, arrays)
    each = [[blocks[r] for blocks in arguments.blocks] for r in range(program.replicas)]
    stacks = [np.stack(parts) for parts in zip(*evaluate_replicas(program.computation, each))]
    return join_results(program, arguments, stacks)


def numbered(case, prefix):
    return [case[key] for key in case if re.fullmatch(rf"{prefix}\d+", key)]


@pytest.mark.parametrize("name", partitioned_dumps.UNOPTIMISED_CASES)
def test_split_run_and_joined_gives_what_xla_gives(dumps, name):
    program, case = load(dumps, name), np.load(dumps / f"{name}.npz")
    arguments = numbered(case, "arg")
    assert [shape.dims for shape in program.argument_shapes] == [a.shape for a in arguments]
    for got, want in zip(joined_results(program, arguments), numbered(case, "out"), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("pmap", [True, True]),
        ("pmap_axes", [False, True]),
        ("collectives", [False] * 5),
        ("two_axes", [False]),
        ("two_regions", [False]),
        ("automatic", [False, True]),
        ("equal_blocks", [False, False, True]),
        ("sum_in_blocks", [False]),
    ],
)
def test_an_optimised_dump_gives_xlas_results_or_else_its_blocks(dumps, name, known):
    program, case = load(dumps, f"{name}-optimised"), np.load(dumps / f"{name}-optimised.npz")
    assert [tiling is not None for tiling in program.results] == known
    can_split = None not in program.parameters or name.startswith("pmap")
    results = joined_results(program, numbered(case, "arg" if can_split else "arg_blocks"))
    expected = zip(numbered(case, "out"), numbered(case, "out_blocks"), strict=True)
    for got, (whole, blocks), is_known in zip(results, expected, known, strict=True):
        want = whole if is_known and can_split else blocks
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("name", ["pmap-shardy", "two_regions-shardy", "two_regions-gspmd"])
def test_values_that_only_cross_into_regions_stay_in_blocks(dumps, name):
    program = load(dumps, name)
    assert program.computation.parameters[0].shape.dims == (1, 8)
    assert all(i.op is not all_gather for c in program.computation.walk() for i in c.instructions)


@pytest.mark.parametrize("name", ["two_axes-shardy", "two_axes-gspmd", "two_axes-optimised"])
def test_the_dump_decides_the_replica_count(dumps, name):
    assert load(dumps, name, None).replicas == 4
    with pytest.raises(InvalidArgumentError, match="made for 4 devices, so it cannot run on 2"):
        load(dumps, name, 2)


@pytest.mark.parametrize("name", ["surrounded-shardy", "surrounded-gspmd", "two_axes-optimised"])
def test_damaged_shardings_are_refused_with_our_error(dumps, name):
    lines, rng, refused = (dumps / f"{name}.hlo").read_text().split("\n"), random.Random(name), 0
    sharded = [n for n, line in enumerate(lines) if "shard" in line or "mesh" in line]
    for n in rng.choices(sharded, k=300):
        try:
            partition(parse_hlo("\n".join([*lines[:n], mutated(lines[n], rng), *lines[n + 1 :]])))
        except ReplicaError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("named", "numbered"),
    [
        ("mesh[], replicated", "replicated"),
        ("mesh['a'=2,'b'=2], [{'b', 'a'}, {}]", "devices=[4,1]<=[2,2]T(1,0)"),
        ("mesh['a'=2,'b'=2], [{?}, {'b'}], replicated={'a'}", "devices=[1,2,2]<=[2,2]T(1,0)"),
        ("mesh['a'=2,'b'=2], device_ids=(1,0,3,2), [{'a'}, {'b'}]", "devices=[2,2]1,0,3,2"),
        ("mesh['a'=4], device_ids=([2,2]T(1,0)), [{'a'}, {}]", "devices=[4,1]0,2,1,3"),
    ],
)
def test_a_sharding_may_name_the_axes_of_a_mesh(named, numbered):
    assert read_sharding(f"{{{named}}}", 2, 4) == read_sharding(f"{{{numbered}}}", 2, 4)


def test_partial_sums_are_not_taken_for_copies():
    with pytest.raises(UnimplementedError):
        read_sharding("{mesh['a'=2,'b'=2], [{'a'}, {}], unreduced={'b'}}", 2, 4)
