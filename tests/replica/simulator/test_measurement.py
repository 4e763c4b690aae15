"""The statistics of measured compute, on made-up runs, and what the model makes of them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import replica
from compiler.runtime.abi import Entry
from replica.frontend.tracer.tracing import trace
from replica.simulator.predict import measurement
from replica.simulator.predict.cost_model import CostModel
from replica.simulator.predict.feed_costs import Feeds
from replica.simulator.predict.measurement import Timing, measure, time_until_steady
from replica.simulator.predict.single_replica import SingleReplica, compile_to_measure


@pytest.fixture
def timed(monkeypatch):
    """Times runs of the given lengths, on a clock that only they move."""

    def time(lengths):
        made = []
        monkeypatch.setattr(measurement, "monotonic", lambda: sum(made))
        return time_until_steady(lambda: made.append(next(lengths)) or made[-1])

    return time


def measured(function, x, replicas):
    program = compile_to_measure(trace(function, x, replicas=replicas).computation, replicas)
    return measure(SingleReplica(program, [x], 0))


def test_a_slow_start_is_waited_out(timed):
    timing = timed(0.001 * (1 + 3 * 0.97**n) for n in itertools.count())
    assert timing.is_steady and timing.seconds == pytest.approx(0.001, rel=0.05)


def test_a_time_that_keeps_drifting_is_not_called_steady(timed):
    timing = timed(0.001 * 1.01**n for n in itertools.count())
    assert not timing.is_steady and timing.high > 2 * timing.low


def test_a_long_run_is_made_once(timed):
    assert timed(iter([30.0])).seconds == 30


def test_a_step_waits_for_its_slowest_replica():
    draws = np.random.default_rng(0).normal(10, 1, (400, 64))
    real = measured(replica.psum, np.ones(4, np.float32), 64)
    model = CostModel(replica.Topology(hosts=64), replace(real, timing=Timing.of(draws.ravel())))
    assert model.predict(Feeds()).compute_seconds == pytest.approx(draws.max(1).mean(), rel=0.01)


def test_compute_is_not_the_bound_while_slower_input_hides_it():
    real = replace(measured(np.negative, np.ones(4, np.float32), 2), timing=Timing(9, 9, 9))
    model = CostModel(replica.Topology(hosts=2), real)
    starved, fed = (model.predict(Feeds(client_reading=Timing(s, s, s))) for s in (10, 8))
    assert (starved.bound, starved.input_wait_seconds) == ("input", pytest.approx(1))
    assert (fed.bound, fed.input_wait_seconds) == ("compute", 0)


def test_buckets_hide_behind_the_compute_that_follows_them():
    def layers(x):
        gradients = [x := np.tanh(x @ x) for _ in range(8)]
        return replica.psum(gradients)

    real = measured(layers, np.ones((500, 500), np.float32), 2)
    starts = np.array([real.program.sites[n].entry is Entry.START for n in real.sites] + [False])
    assert starts.sum() == 8
    even = replace(real, timing=Timing(8, 8, 8), bursts=starts / 8)
    link = replica.Topology(hosts=2, bandwidth="10MB/s", encryption="none", message_time=0)

    def exposed(**changes):
        return CostModel(replace(link, **changes), even).predict(Feeds()).communication_seconds

    bucket = 0.1 * 1.07 / 0.94
    assert exposed() == pytest.approx(bucket, rel=0.05)  # only the last shows
    assert exposed(bandwidth="100kB/s") == pytest.approx(800 * bucket - 7, rel=0.02)
    assert exposed(encryption="5MB/s") == pytest.approx(8 * 0.4, rel=0.05)  # as it needs the core
    assert exposed(latency=100) == pytest.approx(100 + 8 * bucket - 7, rel=0.01)  # and not 800
    assert exposed(hosts=1, devices_per_host=2) < 0.01


def test_threads_share_a_product_but_not_a_recurrence():
    def recurrence(x):
        return replica.fori_loop(0, 100_000, lambda _, y: np.sin(y), x)

    shared = measured(lambda x: x @ x, np.ones((768, 768), np.float32), 1)
    serial = measured(recurrence, np.ones((), np.float32), 1)
    assert 0.25 <= shared.on_threads(4).seconds / shared.timing.seconds < 0.5
    assert serial.on_threads(4).seconds >= serial.timing.seconds
