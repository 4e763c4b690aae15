"""Which worker gets which device."""

from types import SimpleNamespace

import pytest

from placer.topology import Topology
from replica.launchers.remote import admission
from replica.launchers.remote.admission import Admission
from replica.protocol.messages import Hello, WorkerInfo


def hello(name):
    return Hello(name, WorkerInfo(name[0], 1, "x86-64", 1, 1, 1, 1, ""))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(admission, "time", clock)
    return clock


def test_neighbours_share_a_host_whatever_the_order_of_arrival_and_after_a_loss():
    admitted = Admission(4, 4)
    assert [admitted.admit(hello(name)) for name in ("b1", "a1", "b1", "b2")] == [{}] * 4
    assert admitted.shortage() == "has 3 of its 4 workers"
    assert admitted.admit(hello("a2")) == {"a1": 0, "a2": 1, "b1": 2, "b2": 3}
    assert (admitted.admit(hello("c1")), admitted.shortage()) == ({}, "")
    admitted.kill(0)
    admitted.spawn(3)
    assert admitted.admit(hello("b3")) == {"b3": 3}
    assert admitted.admit(hello("c1")) == {"c1": 0}


def test_hosts_of_one_rack_get_neighbouring_devices():
    admitted = Admission(4, 4, Topology(hosts=["a", "c", "b", "x"], hosts_per_rack=2))
    *_, admitted = [admitted.admit(hello(name)) for name in "abcd"]
    assert admitted == {"a": 0, "c": 1, "b": 2, "d": 3}
    assert admitted.unlisted_hosts == ["d"]


def test_a_worker_that_has_fallen_silent_gets_no_device(clock):
    admitted = Admission(2, 2)
    for now, name, admitted in [(0, "a1", {}), (10, "a2", {}), (11, "a3", {"a2": 0, "a3": 1})]:
        clock.now = now
        assert admitted.admit(hello(name)) == admitted
