"""Compiled functions and sharded arrays on real workers."""

import contextlib
import os
import signal
from dataclasses import replace

import numpy as np
import pytest

import replica
from compiler.runtime.abi import align_up
from compiler.spmd.sharding import Sharding
from replica.api import core_of
from replica.device_access import SharedAccess
from replica.dispatch.compiled_function import Lowered
from replica.dispatch.in_process import InProcessFunction
from replica.dispatch.on_cluster import ClusterFunction

ROWS, COLUMNS, COPIES = Sharding.along(0, 2), Sharding.along(1, 2), Sharding.replicated(2)
X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield core_of(client)


@pytest.fixture
def uploads(monkeypatch):
    """The sizes in each transfer to replica 0 or 1."""
    sent, store = [], SharedAccess.store

    def record(access, arrays):
        sent.extend([[align_up(array.nbytes) for _, array in arrays]] if arrays else [])
        return store(access, arrays)

    monkeypatch.setattr(SharedAccess, "store", record)
    return sent


def addition(sharding, constants=()):
    """`(a + b,)` for arrays like X. A constant takes the place of `b`."""
    shard = "f32[{},{}]".format(*sharding.shards(X)[0].shape)
    computation = replica.parse_hlo(
        f"""e {{ a = {shard} parameter(0)  b = {shard} parameter(1)
        c = {shard} add(a, b)  ROOT t = ({shard}) tuple(c) }}"""
    )
    return Lowered(computation, sharding.replicas, [sharding] * 2, [sharding], None, constants)


@pytest.mark.parametrize("sharding", [ROWS, COLUMNS, COPIES, Sharding.replicated(1)])
def test_a_call_takes_and_gives_global_arrays(client, sharding):
    lowered = addition(sharding, [X * 10])
    function = (
        ClusterFunction(lowered, client) if lowered.replicas > 1 else InProcessFunction(lowered)
    )
    np.testing.assert_array_equal(function.call([X]), [X * 11], strict=True)
    other = function.reuse_for(replace(function.lowered, constants=[-X]))
    np.testing.assert_array_equal([other.call([X]), function.call([X])], [[X * 0], [X * 11]])


def test_arguments_go_in_one_transfer_and_results_come_back_in_none(client, uploads):
    function = ClusterFunction(addition(ROWS), client)
    [y] = function.run([X, X])
    [z] = function.run([y, y])
    assert len(uploads) == 2 and (z.dtype, z.shape) == (np.float32, X.shape)
    np.testing.assert_array_equal(z, X * 4, strict=True)
    np.testing.assert_array_equal(client.transfer(z.data, 1), X[1:] * 4, strict=True)


def test_an_array_with_another_sharding_is_resharded(client):
    [y] = ClusterFunction(addition(ROWS), client).run([X, X])
    for sharding in COLUMNS, COPIES:
        np.testing.assert_array_equal(
            ClusterFunction(addition(sharding), client).run([y, X])[0], X * 3
        )


def test_constants_are_sent_once(client, uploads):
    function = ClusterFunction(addition(COLUMNS, [X]), client)
    [y] = function.run([X])
    for _ in range(3):
        [y] = function.run([y])
    assert len(uploads) == 2 * 2
    np.testing.assert_array_equal(y, X * 5)


def test_a_donated_array_is_deleted_even_if_it_is_passed_twice(client):
    function = ClusterFunction(addition(ROWS), client)
    [x] = function.run([X, X])
    [y] = function.run([x, x], donate=[0])
    [z] = function.run([y, X], donate=[0, 1])
    np.testing.assert_array_equal(z, X * 5)
    for donated in x, y:
        with pytest.raises(replica.FailedPreconditionError, match="donated"):
            donated.fetch()


def test_constants_are_sent_again_after_a_worker_is_lost():
    with replica.local_cluster(2) as client:
        function = ClusterFunction(addition(ROWS, [X]), core_of(client))
        [y] = function.run([X])
        os.kill(client.devices[1].pid, signal.SIGKILL)
        with contextlib.suppress(replica.ReplicaLostError):  # another call meets the dying worker
            ClusterFunction(addition(ROWS), core_of(client)).call([X, X])
        np.testing.assert_array_equal(function.call([X]), [X * 2])
        with pytest.raises(replica.ReplicaLostError):
            y.fetch()
