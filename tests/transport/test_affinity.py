"""Where devices' threads run, on two cores."""

import hashlib
import os

import numpy as np
import pytest
from scripted_devices import Rig, collective_site

from compiler.hlo.shape import Shape
from compiler.runtime.program import Collective


@pytest.fixture
def cores():
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two cores")
    os.sched_setaffinity(0, two := sorted(allowed)[:2])
    yield two
    os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("replicas", "threads", "is_pinned"), [(2, 1, True), (4, 1, True), (3, 1, False), (2, 2, False)]
)
def test_single_threaded_replicas_that_divide_evenly_are_pinned(
    cores, replicas, threads, is_pinned
):
    with Rig(replicas, threads=threads) as rig:
        seen = rig.run([], lambda run: sorted(os.sched_getaffinity(0)))
    assert seen == [[cores[r % 2]] if is_pinned else cores for r in range(replicas)]


def test_a_replica_leaves_a_shared_core_that_something_keeps_busy(cores):
    work = bytes(2 << 20)

    def until_one_roams(run):
        for _ in range(5000):
            if run.replica == 2:
                hashlib.sha256(work)  # without the interpreter lock
            if run.call(0, len(os.sched_getaffinity(0)) - 1)[0]:
                return True

    site = collective_site(Collective.ALL_REDUCE, [range(4)], Shape(np.float32, (1,)))
    with Rig(4) as rig:
        assert all(rig.run([site], until_one_roams))
