import numpy as np
import pytest

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.spmd.sharding import Sharding
from compiler.spmd.sharding_text import read_manual_shardings, read_meshes, read_sharding

X = np.arange(4 * 8 * 2).reshape(4, 8, 2)


@pytest.mark.parametrize(
    ("sharding", "shards"),
    [
        (Sharding.replicated(2), [X, X]),
        (Sharding.stacked(0, 4), list(X)),
        (Sharding.stacked(2, 2), [X[..., 0], X[..., 1]]),
        (Sharding.along(1, 2), [X[:, :4], X[:, 4:]]),
        (
            Sharding.tiled(np.array([[0, 2], [1, 3]]), 2),
            [X[:2, :4], X[2:, :4], X[:2, 4:], X[2:, 4:]],
        ),
        (Sharding.tiled(np.array([[3, 0], [1, 2]]), 1), [X[:2], X[2:], X[2:], X[:2]]),
    ],
)
def test_an_array_splits_into_its_shards_and_joins_again(sharding, shards):
    np.testing.assert_array_equal(sharding.split(X), shards, strict=True)
    np.testing.assert_array_equal(sharding.join(np.stack(shards)), X, strict=True)
    assert sharding.global_dims(shards[0].shape) == X.shape


def test_a_shard_of_rank_zero_is_an_array():
    assert type(Sharding.stacked(0, 2).shards(np.arange(2))[1]) is np.ndarray


def test_equal_placements_compare_equal():
    assert read_sharding("{devices=[2,1,1]<=[2]}", 3, 2) == Sharding.along(0, 2)
    copies = read_sharding("{devices=[1,2]1,0 last_tile_dim_replicate}", 1, 2)
    assert copies == Sharding.replicated(2) != Sharding.stacked(0, 2) != Sharding.along(0, 2)


@pytest.mark.parametrize(
    ("named", "numbered"),
    [
        ("mesh[], replicated", "replicated"),
        ("mesh['a'=2,'b'=2], [{'b', 'a'}, {}]", "devices=[4,1]<=[2,2]T(1,0)"),
        (
            "mesh['a'=2,'b'=2], [{?}, {'b'}], replicated={'a'}",
            "devices=[1,2,2]<=[2,2]T(1,0) last_tile_dim_replicate",
        ),
        ("mesh['a'=2,'b'=2], device_ids=(1,0,3,2), [{'a'}, {'b'}]", "devices=[2,2]1,0,3,2"),
        ("mesh['a'=4], device_ids=([2,2]T(1,0)), [{'a'}, {}]", "devices=[4,1]0,2,1,3"),
    ],
)
def test_a_sharding_may_name_the_axes_of_a_mesh(named, numbered):
    assert read_sharding(f"{{{named}}}", 2, 4) == read_sharding(f"{{{numbered}}}", 2, 4)


@pytest.mark.parametrize(
    "text",
    [
        "{mesh['a'=2,'b'=2], [{'a'}, {}], unreduced={'b'}}",
        "{devices=[2,1,2]<=[4] last_tile_dims={unreduced}}",
    ],
)
def test_partial_sums_are_not_taken_for_copies(text):
    with pytest.raises(UnimplementedError):
        read_sharding(text, 2, 4)


@pytest.mark.parametrize("text", ["{devices=[4]<=[4]}", "{devices=[2,1]<=[2]}", "{devices=4}"])
def test_a_sharding_of_another_rank_or_size_is_refused_with_its_text(text):
    with pytest.raises(InvalidArgumentError, match="devices="):
        read_sharding(text, 2, 4)


def test_only_manual_axes_cut_the_values_of_a_region():
    declared = '{empty = #sdy.mesh<[]>, m = #sdy.mesh<["a"=2, "b"=2], device_ids=[1,0,3,2]>}'
    meshes = read_meshes({"frontend_attributes": f"{{xla.sdy.meshes={declared}}}"})
    attributes = {
        "xla.sdy.manual_axes": '#sdy<manual_axes{"b"}>',
        "xla.sdy.in_shardings": '#sdy.sharding_per_value<[<@m, [{"a"}, {"b", ?}p0]>, '
        '<mesh<["b"=4]>, [{"b":(1)2}], replicated={"b":(2)2}>]>',
    }
    assert list(read_manual_shardings(attributes, meshes)) == [
        Sharding((1, 2), ((1, 0), (3, 2))),
        Sharding((2,), ((0, 2), (1, 3))),
    ]
