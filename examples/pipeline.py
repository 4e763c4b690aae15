"""A two-stage pipeline: each layer of a network has its own devices, joined by a channel.

    host --infeed--> stage 1 --channel--> stage 2 --outfeed--> host

Both stages loop in compiled code, so stage 1 works on a batch while stage 2 has the one before.
"""

from collections.abc import Callable

import numpy as np

import replica

REPLICAS, BATCHES_EACH = 2, 8
ROWS, FEATURES, HIDDEN, CLASSES = 32, 64, 128, 10


def stage(name: str, weights: np.ndarray, step: Callable[..., None]) -> replica.Computation:
    """Does `step(builder, weights)` once for each batch."""
    counter = replica.Shape(np.int32)
    more = replica.Builder("more")
    more.compare(more.parameter(0, counter), BATCHES_EACH, "LT")

    body = replica.Builder("body")
    step(body, body.constant(weights))
    body.add(body.parameter(0, counter), 1)

    b = replica.Builder(name)
    return b.build(b.while_(more.build(), body.build(), b.constant(np.int32(0))))


random = np.random.default_rng(0)
w1 = random.normal(0, 0.1, (FEATURES, HIDDEN)).astype(np.float32)
w2 = random.normal(0, 0.1, (HIDDEN, CLASSES)).astype(np.float32)
batches = random.normal(size=(REPLICAS, BATCHES_EACH, ROWS, FEATURES)).astype(np.float32)

with replica.local_cluster(REPLICAS, devices=2 * REPLICAS) as client:
    first, second = client.get_device_handles(2)
    hidden = client.create_channel_handle()

    def encode(b, w):
        b.send(b.tanh(b.dot(b.infeed(replica.Shape(np.float32, (ROWS, FEATURES))), w)), hidden)

    def classify(b, w):
        b.outfeed(b.dot(b.recv(replica.Shape(np.float32, (ROWS, HIDDEN)), hidden), w))

    runs = [
        client.execute_async(stage("encode", w1, encode), device=first),
        client.execute_async(stage("classify", w2, classify), device=second),
    ]
    for r in range(REPLICAS):
        client.transfer_many_to_infeed(batches[r], replica=r, device=first)
    for r in range(REPLICAS):
        for batch in batches[r]:
            scores = client.transfer_from_outfeed(replica=r, device=second)
            np.testing.assert_allclose(scores, np.tanh(batch @ w1) @ w2, atol=1e-4)
    for run in runs:
        run.result()

print(f"{REPLICAS * BATCHES_EACH} batches match NumPy")
