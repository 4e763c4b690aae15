"""Heat spreads over a plate. Each replica has a band of rows, and trades edges with its neighbours.

python examples/heat_stencil.py
"""

import numpy as np

import replica

ROWS, COLUMNS, MOST_STEPS, TOLERANCE = 96, 128, 100_000, 1e-4


def initial_plate():
    plate = np.zeros((ROWS, COLUMNS), np.float32)
    plate[20:60, 30:50] = 1
    return plate


def step(band, batch, mask):
    downwards = [(r, r + 1) for r in range(replica.replica_count() - 1)]
    # A replica that nobody sends to gets zeros, which is the cold rim of the plate.
    above = replica.ppermute(band[-1:], downwards)
    below = replica.ppermute(band[:1], [(target, source) for source, target in downwards])
    u = np.pad(np.concatenate([above, band, below]), ((0, 0), (1, 1)))
    change = 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * band)
    return band + change, replica.pmax(np.max(np.abs(change)))


def settle(client):
    """The plate once no point changes by more than the tolerance, and the steps that took."""
    bands = replica.PerReplica(initial_plate().reshape(client.replicas, -1, COLUMNS))
    bands, changes = client.run_steps(
        step,
        bands,
        MOST_STEPS,
        callback=lambda number, change: change[0] < TOLERANCE,
        keep_outputs=True,
    )
    return bands.reshape(ROWS, COLUMNS), len(changes)


if __name__ == "__main__":
    with replica.local_cluster(2) as client:
        plate, steps = settle(client)
    print(f"after {steps:,} steps the hottest point is at {plate.max():.4f}")
