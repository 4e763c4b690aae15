"""Rows that all replicas share go up once, are compared by hash, and come down once."""

import clusters
import ml_dtypes
import numpy as np
import pytest
from clusters import assert_same

import replica
from replica.api import core_of
from replica.client.buffers import digests
from replica.client.session import Session
from replica.dispatch import replicated
from replica.dispatch.replicated import put_rows
from replica.protocol.messages import Read, Write
from replica.training.state import TrainingState

RANDOM = np.random.default_rng(0)
BYTES = RANDOM.integers(0, 256, 600_000, np.uint8)  # as floats, with NaNs of many kinds
SHARED = [
    BYTES.view(np.float32).reshape(300, 500).T,
    BYTES[:66].view(ml_dtypes.bfloat16),
    np.zeros((0, 3)),
    np.array(True),
]
OWN = np.arange(21).reshape(3, 7)


@pytest.fixture(scope="module")
def client():
    with clusters.start("messages", 3) as client:
        yield client


@pytest.fixture
def moved(monkeypatch):
    """The bytes that the client has stored and read."""
    moved, ask = {"up": 0, "down": 0}, Session.ask

    def counted(session, kind, *fields):
        match fields:
            case _, Write(ranges) | Read(ranges) as operation:
                way = "up" if isinstance(operation, Write) else "down"
                moved[way] += sum(size for _, size in ranges)
        return ask(session, kind, *fields)

    monkeypatch.setattr(Session, "ask", counted)
    return moved


def test_shared_state_travels_once_each_way_and_keeps_its_bits(client, moved):
    state = TrainingState.of((*SHARED, replica.PerReplica(OWN)), 3)
    arrays = put_rows(core_of(client), state.stacks)
    assert_same(state.fetch(arrays, exact=True).as_tree(3), (*SHARED, OWN))
    assert moved == dict.fromkeys(moved, sum(x.nbytes for x in (*SHARED, OWN)))
    for array, given in zip(arrays, SHARED):
        assert_same(array.fetch(), np.stack([given] * 3))


def test_an_array_that_was_put_on_the_workers_is_a_copy(client):
    [array] = put_rows(core_of(client), [given := OWN[:1].copy()])
    given[...] = 0
    assert_same(array.fetch(), OWN[[0, 0, 0]])


@pytest.mark.parametrize("place", [0, 24, 25, 98])
@pytest.mark.parametrize("odd_ones", [[0], [2], [1, 2]])
def test_rows_that_differ_in_the_sign_of_one_zero_are_kept(
    client, moved, monkeypatch, place, odd_ones
):
    monkeypatch.setattr(digests, "_PIECE_BYTES", 100)
    same, rows = np.ones(5, np.uint8), np.zeros((3, 99), np.float32)
    rows[odd_ones, place] = -0.0
    arrays = put_rows(core_of(client), [same[np.newaxis], rows])
    fetched = TrainingState.of((same, rows[0]), 3).fetch(arrays, exact=True)
    assert_same(tuple(fetched.stacks), (same[np.newaxis], rows))
    assert moved["down"] == same.nbytes + 2 * rows[0].nbytes


def test_a_large_state_is_broadcast_through_shared_memory_too(monkeypatch):
    monkeypatch.setattr(replicated, "_MAX_COPIED_BYTES", 0)
    with replica.local_cluster(2) as client:
        for count in 1, len(SHARED):
            arrays = put_rows(core_of(client), [x[np.newaxis] for x in SHARED[:count]])
            for array, given in zip(arrays, SHARED):
                assert_same(array.fetch(), np.stack([given] * 2))
