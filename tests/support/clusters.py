"""Small programs and clusters for the tests of the client."""

import time
from pathlib import Path

import numpy as np

import replica
from replica.api import Client
from replica.coordinator.core import Coordinator
from replica.coordinator.driver import CoordinatorDriver
from replica.launchers.local.cluster import LocalLauncher
from transport.messages.private_addresses import private_address
from transport.messages.sockets import Listener

SCALAR = replica.Shape(np.float32)
VECTOR = replica.Shape(np.float32, (4,))
COUNT = replica.Shape(np.int32)


def start(way, replicas, devices=None):
    """A cluster whose client reaches the workers by "shared memory" or by "messages" alone."""
    if way == "shared memory":
        return replica.local_cluster(replicas, devices=devices)
    core = Coordinator(replicas, devices or replicas, now=time.monotonic())
    listener = Listener(private_address())
    return Client(
        CoordinatorDriver(core, listener, LocalLauncher(listener.address, devices or replicas, 1))
    )


def built(body, *shapes, name="test"):
    """The computation of `body(builder, *parameters)`; its result is `()` if that is None."""
    b = replica.Builder(name)
    root = body(b, *(b.parameter(number, shape) for number, shape in enumerate(shapes)))
    return b.build(b.tuple() if root is None else root)


def repeated(effect, times=None):
    """A loop around `effect(builder, trip)`, which never ends if `times` is None."""

    def step(b, trip):
        effect(b, trip)
        return trip + 1

    def endless(b, trip):
        return b.compare(trip & 1, b.constant(np.int32(2)), "LT")

    def counted(b, trip):
        return b.compare(trip, b.constant(np.int32(times)), "LT")

    condition, body = built(endless if times is None else counted, COUNT), built(step, COUNT)
    return built(lambda b: b.while_(condition, body, b.constant(np.int32(0))))


def on_replica(number, then, otherwise):
    """Runs `then(builder, x)` on one replica and `otherwise` on the rest, for a scalar x."""

    def body(b):
        chosen = b.compare(b.replica_id(), b.constant(np.uint32(number)), "EQ")
        x = b.constant(np.float32(1))
        return b.conditional(chosen, [built(then, SCALAR), built(otherwise, SCALAR)], [x, x])

    return built(body)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return outcome


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_same(got, want):
    """The same structure, types and bits."""
    if isinstance(want, tuple):
        assert isinstance(got, tuple)
        for member, wanted in zip(got, want, strict=True):
            assert_same(member, wanted)
    else:
        want = np.asarray(want)
        assert isinstance(got, np.ndarray)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert got.tobytes() == want.tobytes(), f"{got} != {want}"
