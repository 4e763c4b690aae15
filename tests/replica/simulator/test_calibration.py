"""Calibration finds the figures of a cluster whose figures are known."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import replica
from replica import Topology
from replica.simulator.predict import calibration


def test_it_finds_the_links_of_a_larger_topology_and_saves_them():
    guess = Topology(hosts=64, devices_per_host=2, hosts_per_rack=8)
    actual = Topology(hosts=3, latency="2ms", bandwidth="40Mbit/s")
    with replica.simulated_cluster(actual) as client:
        found = replica.calibrate(client, guess)
    assert (found.latency, found.bandwidth) == pytest.approx((2e-3, 5e6), rel=0.02)
    assert replace(found, latency=guess.latency, bandwidth=guess.bandwidth) == guess
    saved = Topology.parse(found.as_toml())
    assert (saved.latency, saved.bandwidth) == pytest.approx((found.latency, found.bandwidth), 1e-5)
    assert Topology.parse(guess.as_toml()) == guess


def test_devices_that_are_quicker_than_stated_leave_no_latency_and_the_right_bandwidth():
    actual = Topology(hosts=4, latency=0, bandwidth="50Mbit/s", message_time="50us")
    with replica.simulated_cluster(actual) as client:
        found = replica.calibrate(client, replace(actual, message_time="200us", bandwidth="1Gbps"))
    assert found.latency < 1e-6
    assert found.bandwidth == pytest.approx(actual.bandwidth, rel=0.05)


def test_it_finds_the_devices_unless_the_links_cannot_be_right():
    guess = Topology(hosts=2, latency=0, bandwidth="100Gbit/s")
    with replica.simulated_cluster(
        replace(guess, message_time="2ms", encryption="9MB/s")
    ) as client:
        found = replica.calibrate(client, guess, "device")
        assert (found.message_time, found.encryption) == pytest.approx((2e-3, 9e6), rel=0.02)
        with pytest.raises(replica.FailedPreconditionError, match="latency and bandwidth allow"):
            replica.calibrate(client, replace(guess, bandwidth="1MB/s"), "device")


def test_speed_is_this_machines_time_over_the_clusters(monkeypatch):
    here = SimpleNamespace(on_threads=lambda threads: SimpleNamespace(seconds=1.0))
    monkeypatch.setattr(calibration, "measure", lambda _: here)
    monkeypatch.setattr(calibration, "_LAYERS", 2)

    def speed(actual):
        with replica.simulated_cluster(Topology(hosts=1, speed=actual)) as client:
            return replica.calibrate(client, Topology(hosts=8), "speed").speed

    assert speed(1) / speed(0.25) == pytest.approx(4, rel=0.01)


def test_one_host_has_no_links_to_time():
    with (
        replica.simulated_cluster(Topology(hosts=1, devices_per_host=2)) as client,
        pytest.raises(replica.FailedPreconditionError, match="two or more hosts"),
    ):
        replica.calibrate(client, Topology(hosts=2))
