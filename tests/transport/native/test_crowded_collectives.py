"""Collectives back to back in compiled loops, on more replicas than cores, each result checked."""

import numpy as np

import replica

SIZES = (3, 700, 9001)  # eager, sharded, and too large to be eager


def wrong_elements(client, trips):
    """By replica. Every operand changes with the trip, so a stale or torn read shows."""
    count = client.replicas
    groups = [list(range(count % 2, count, 2)), list(range(1 - count % 2, count, 2))]

    def errors(trip, size):
        ramp, own = np.arange(size, dtype=np.int32) + trip, replica.replica_id().astype(np.int32)
        mates = replica.asarray(
            np.array([sum(groups[(r + count) % 2]) for r in range(count)], np.int32)
        )[own]
        operand = ramp * own
        everybody = replica.psum(operand) != ramp * sum(range(count))
        half = replica.psum(operand, groups=groups) != ramp * mates
        ring = [(r, (r + 1) % count) for r in range(count)]
        neighbour = replica.ppermute(operand, ring) != ramp * ((own + count - 1) % count)
        return np.sum(everybody | half | neighbour, dtype=np.int32)

    @client.pmap
    def run(trips):
        def once(carry):
            trip, wrong = carry
            for size in SIZES:
                wrong = wrong + errors(trip + wrong, size)  # which keeps the sizes apart
            return trip + 1, wrong

        return replica.while_loop(lambda c: c[0] < trips, once, (np.int32(0), np.int32(0)))

    done, wrong = run(np.full(count, trips, np.int32))
    assert done.tolist() == [trips] * count
    return wrong.tolist()


def test_no_result_is_stale_or_torn():
    with replica.local_cluster(6) as client:
        assert wrong_elements(client, 300) == [0] * 6
