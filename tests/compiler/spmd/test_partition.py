import random
import re
import subprocess
import sys

import numpy as np
import partitioned_dumps
import pytest
from evaluation import evaluate_replicas
from mutation import mutated

from compiler.errors import InvalidArgumentError, ReplicaError
from compiler.ops.communication.collectives import all_gather
from compiler.spmd.partition import partition
from compiler.text.parser import parse_hlo
from replica.cli.programs.loading import argument_shardings, result_shardings


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    pytest.importorskip("jax")
    folder = tmp_path_factory.mktemp("dumps")
    subprocess.run([sys.executable, partitioned_dumps.__file__, folder], check=True)
    return folder


def load(dumps, name, replicas=partitioned_dumps.DEVICES):
    return partition(parse_hlo((dumps / f"{name}.hlo").read_text()), replicas)


def joined_results(program, arrays):
    takes = argument_shardings(program, arrays)
    each = [[s.shards(x)[r] for s, x in zip(takes, arrays)] for r in range(program.replicas)]
    stacks = [np.stack(parts) for parts in zip(*evaluate_replicas(program.computation, each))]
    return [s.join(x) for s, x in zip(result_shardings(program, takes), stacks, strict=True)]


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
    can_split = None not in program.argument_shardings or name.startswith("pmap")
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
def test_a_damaged_sharding_raises_no_error_but_ours(dumps, name):
    lines, rng, refused = (dumps / f"{name}.hlo").read_text().split("\n"), random.Random(name), 0
    sharded = [n for n, line in enumerate(lines) if "shard" in line or "mesh" in line]
    for n in rng.choices(sharded, k=300):
        try:
            partition(parse_hlo("\n".join([*lines[:n], mutated(lines[n], rng), *lines[n + 1 :]])))
        except ReplicaError:
            refused += 1
    assert refused


@pytest.mark.parametrize("name", ["pmap", "automatic"])
def test_the_name_of_a_module_decides_no_shape(dumps, name):
    text, case = (
        (dumps / f"{name}-optimised.hlo").read_text(),
        np.load(dumps / f"{name}-optimised.npz"),
    )
    shardings = []
    for module_name in "jit__fun", "other":
        program = partition(parse_hlo(re.sub(r"HloModule \w+", f"HloModule {module_name}", text)))
        shardings.append(result_shardings(program, []))
    assert shardings[0] == shardings[1] and len(shardings[0]) == len(numbered(case, "out"))


@pytest.mark.parametrize("name", ["pmap", "automatic"])
def test_partitioning_assumes_no_result_sharding_and_the_command_says_that_it_does(
    dumps, name, capsys
):
    program = load(dumps, f"{name}-optimised")
    assert program.result_shardings == (None, None)
    assert result_shardings(program, [])[1].stacked_axis is None
    assert "out1, joined here as if no out_axes or sharding constraint" in capsys.readouterr().err
