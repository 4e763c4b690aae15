"""Every way of naming a group ends as explicit groups of our replicas."""

import re

import pytest
from evaluation import evaluate_replicas

from compiler.errors import InvalidArgumentError
from compiler.ops.communication.collectives import CollectiveOp
from compiler.passes.collectives import bind_replicas
from compiler.text.parser import parse_hlo

GRID = ", replica_count=2, num_partitions=2"
SUM = "f32[4] all-reduce(x), to_apply=sum"
SWAP = "f32[4] all-to-all(x), dimensions={0}"
SHIFT = "f32[4] collective-permute(x), source_target_pairs={{0,1}}"
GLOBAL = "channel_id=1, use_global_device_ids=true"


def module(header, *lines):
    body = "\n".join(lines[:-1]) + f"\nROOT r = {lines[-1]}"
    return parse_hlo(f"""HloModule m{header}
        sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
        ENTRY main {{ x = f32[4] constant({{1, 2, 3, 4}})
        {body} }}""")


def groups_of(computation):
    [found] = (i for i in computation.instructions if isinstance(i.op, CollectiveOp))
    return [list(group) for group in found[found.op.groups_attribute]]


@pytest.mark.parametrize(
    ("header", "line", "expected"),
    [
        ("", SUM, [[0, 1, 2, 3]]),
        ("", f"{SUM}, replica_groups={{{{3,0}},{{1,2}}}}", [[3, 0], [1, 2]]),
        ("", f"{SUM}, {GLOBAL}, replica_groups=[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("", f"{SUM}, channel_id=1, replica_groups={{{{0}}}}", [[0, 1, 2, 3]]),
        ("", f"{SWAP}, channel_id=1", [[0, 1, 2, 3]]),
        ("", f"{SHIFT}, channel_id=1", [[0, 1]]),
        (", num_partitions=4", SUM, [[0], [1], [2], [3]]),
        (GRID, SUM, [[0, 2], [1, 3]]),
        (GRID, f"{SUM}, channel_id=1", [[0, 1, 2, 3]]),
        (GRID, f"{SUM}, channel_id=1, replica_groups={{{{1}},{{0}}}}", [[2, 3], [0, 1]]),
        (GRID, f"{SUM}, {GLOBAL}, replica_groups={{{{3,0}},{{1,2}}}}", [[3, 0], [1, 2]]),
        (GRID, f"{SWAP}, channel_id=1", [[0, 1], [2, 3]]),
        (GRID, SHIFT, [[0, 2], [1, 3]]),
        (GRID, f"{SHIFT}, channel_id=1", [[0, 1], [2, 3]]),
    ],
)
def test_groups(header, line, expected):
    bound = bind_replicas(module(header, line), 4)
    assert groups_of(bound) == expected
    assert groups_of(bind_replicas(bound, 4)) == expected


@pytest.mark.parametrize(
    ("header", "expected"),
    [(GRID, [(0, 0), (0, 1), (1, 0), (1, 1)]), ("", [(0, 0), (1, 0), (2, 0), (3, 0)])],
)
def test_both_ids(header, expected):
    lines = "i = u32[] replica-id()", "p = u32[] partition-id()", "(u32[], u32[]) tuple(i, p)"
    assert evaluate_replicas(module(header, *lines), [()] * 4) == expected


def test_jaxs_partitions_are_our_replicas():
    assert evaluate_replicas(module("", "u32[] partition-id()"), [()] * 3) == [0, 1, 2]


@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        (
            "",
            f"{SUM}, replica_groups={{{{0,1,2,3}}}}",
            "replica 3 in {{0,1,2,3}} is outside [0, 3)",
        ),
        ("", f"{SUM}, replica_groups={{{{0,2}}}}", "leave out replica 1; they must cover [0, 3)"),
        ("", SWAP, "r, on 3 replica(s): all-to-all: dimension 0 of f32[4] does not split in 3"),
        ("", "f32[8] all-gather(x), dimensions={0}", "f32[8] is not 3 block(s) of f32[4]"),
        (", replica_count=1, num_partitions=3", SHIFT, "replica 1 in {{0,1}} is outside [0, 1)"),
        (", num_partitions=2", SUM, "made for num_partitions=2, which does not fit 3 replica(s)"),
        (", num_partitions=0", SUM, "made for num_partitions=0"),
    ],
)
def test_groups_that_do_not_fit_the_count(header, line, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        bind_replicas(module(header, line), 3)
