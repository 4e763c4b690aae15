"""What NumPy refuses for its values is an error when the program runs, with the user's line."""

import numpy as np
import pytest
from traced_cases import assert_same, evaluate, lines

import replica

V, M = np.arange(5.0), np.arange(6.0).reshape(2, 3)

# Each case is run for a range of integers `k`, and must give NumPy's result or NumPy's exception.
CASES = """
    v[k]
    m[1, k], m[k]
    v[k * np.array([0, 1])]
    v[k.astype(np.uint8)]
    v[k] = 9; v
    m[:, k * np.array([1])] += 1; m
    np.add.at(v, k * np.array([1, 1]), 1); v
    v.flat[k]
    np.take(m, k), np.take(m, k * np.array([1]), axis=1)
    np.take(v, k, mode="clip")
    np.put(m, k, 9); m
    np.take_along_axis(m, k * np.array([[0], [1]]), 1)
    np.put_along_axis(m, k * np.array([[0], [1]]), 9, 1); m
    np.choose(k, [v, v * 2, v * 3])
    np.unravel_index(k, (2, 3))
    np.ravel_multi_index((k, k), (3, 4))
    v[v < k].max(), v[v < k].min()
    v[v < k].max(initial=-1)
    v[v < k] = [7, 8, 9]; v
    m[:, v[:3] < k] = m[:, :2] + 10; m
"""


@pytest.mark.parametrize("case", lines(CASES))
def test_each_value_gives_numpys_result_or_numpys_exception(case):
    compiled = replica.jit(lambda arrays: evaluate(case, arrays))
    for k in [*range(-8, 9), 2**32, -(2**63)]:
        arrays = {"v": V, "m": M, "k": np.int64(k)}
        try:
            expected = evaluate(case, arrays)
        except (IndexError, ValueError) as error:
            with pytest.raises(replica.ReplicaError, match="<string>:1") as caught:
                compiled(arrays)
            assert isinstance(caught.value, type(error))
        else:
            assert_same(compiled(arrays), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
@pytest.mark.parametrize("size", [0, 1, 3, 5])
def test_a_traced_slice_is_whole_or_an_error(dtype, size):
    def window(v, start):
        return v[start : start + size]

    compiled, limits = replica.jit(window), np.iinfo(dtype)
    for start in map(dtype, [*range(max(limits.min, -8), 8), limits.max]):
        with np.errstate(over="ignore"):
            expected = window(V, start)
        if len(expected) == size:
            assert_same(compiled(V, start), expected)
        else:
            with pytest.raises(replica.OutOfRangeError, match=f"the slice {start}:"):
                compiled(V, start)


def test_a_check_holds_in_a_scan_and_under_a_gradient():
    def loss(table, labels):
        return replica.scan(lambda total, k: (total + table[k] ** 2, None), 0.0, labels)[0]

    gradient, labels = replica.jit(replica.grad(loss)), np.arange(40) % 5
    assert_same(gradient(V, labels), 16 * V)
    with pytest.raises(IndexError, match=f"test_checks.py:{loss.__code__.co_firstlineno + 1}"):
        gradient(V, labels + 1)


def test_on_a_cluster_the_error_names_the_replica_and_no_wrong_value_comes_out():
    def step(total, k, mask):
        picked = replica.asarray(V)[k].sum()
        return total + replica.psum(picked), picked

    with replica.local_cluster(2) as client:
        look_up = client.pmap(lambda k: replica.psum(replica.asarray(V)[k]))
        with pytest.raises(replica.OutOfRangeError, match=r"replica 1: .*test_checks.py.*index 5"):
            look_up(np.array([1, 5]))
        assert look_up(np.array([1, 4])).tolist() == [5, 5]
        seen, data = [], replica.Dataset(np.array([0, 1, 2, 3, 4, 7, 0, 0]), 2)
        with pytest.raises(IndexError, match="index 7"):
            client.run_steps(step, 0.0, data, callback=lambda number, _: seen.append(number))
        assert set(seen) <= {0, 1}
