"""Which worker gets which device."""

from types import SimpleNamespace

import pytest

from placer.topology import Topology
from replica.launchers.remote import server
from replica.launchers.remote.server import Admission
from replica.protocol.messages import Hello, WorkerInfo


def hello(name):
    return Hello(name, WorkerInfo(name[0], 1, "x86-64", 1, 1, 1, 1, ""))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(server, "time", clock)
    return clock


def test_neighbours_share_a_host_whatever_the_order_of_arrival_and_after_a_loss():
    admission = Admission(4, 4)
    assert [admission.admit(hello(name)) for name in ("b1", "a1", "b1", "b2")] == [{}] * 4
    assert admission.shortage() == "has 3 of its 4 workers"
    assert admission.admit(hello("a2")) == {"a1": 0, "a2": 1, "b1": 2, "b2": 3}
    assert (admission.admit(hello("c1")), admission.shortage()) == ({}, "")
    admission.kill(0)
    admission.spawn(3)
    assert admission.admit(hello("b3")) == {"b3": 3}
    assert admission.admit(hello("c1")) == {"c1": 0}


def test_hosts_of_one_rack_get_neighbouring_devices():
    admission = Admission(4, 4, Topology(hosts=["a", "c", "b", "x"], hosts_per_rack=2))
    *_, admitted = [admission.admit(hello(name)) for name in "abcd"]
    assert admitted == {"a": 0, "c": 1, "b": 2, "d": 3}
    assert admission.unlisted_hosts == ["d"]


def test_a_worker_that_has_fallen_silent_gets_no_device(clock):
    admission = Admission(2, 2)
    for now, name, admitted in [(0, "a1", {}), (10, "a2", {}), (11, "a3", {"a2": 0, "a3": 1})]:
        clock.now = now
        assert admission.admit(hello(name)) == admitted
