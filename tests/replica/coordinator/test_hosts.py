"""Which host gets which device, as the real core decides it on a fake clock."""

import random
import sys
from collections import Counter

import pytest

from placer.topology import Topology
from replica.coordinator import events
from replica.coordinator.core import Coordinator
from replica.protocol import messages
from replica.protocol.messages import Offer, WorkerInfo
from replica.protocol.roster import Roster, decode_neighbours


class Hosts:
    """Workers that join and answer at once. An offer's host is the first letter of its name."""

    def __init__(self, replicas, devices=None, **options):
        self.core, self.now = Coordinator(replicas, devices or replicas, **options), 0.0
        self.homes = ["."] * (devices or replicas)
        self.logs, self.prepared = [], {}

    def handle(self, event):
        pending = [event]
        for event in pending:
            for action in self.core.handle(event, self.now):
                pending += self.perform(action)
        return self

    def perform(self, action):
        match action:
            case events.Spawn(device, offer) if offer:
                assert self.homes[device] == "."
                self.homes[device] = offer
                yield events.Joined(device, WorkerInfo(offer[0], 1, "", 1, 1, 1, 1, "", offer))
            case events.Kill(device):
                self.homes[device] = "."
            case events.ToWorker(device, message) if hasattr(message, "request"):
                if isinstance(message, messages.Prepare):
                    self.prepared[device] = message
                yield events.FromWorker(device, messages.Succeeded(message.request))
            case events.Log(_, text):
                self.logs.append(text)

    def agents(self, *names, devices=2, memory=100, target="x86-64-v3"):
        for name in names:
            self.handle(events.OfferMade(Offer(name, name[0], devices, target, memory, 1)))
        return self

    def workers(self, *names):
        for name in names:
            self.handle(events.OfferMade(Offer(name, name[0], 1, "", 100, is_agent=False)))
        return self

    def lose(self, name):
        return self.handle(events.OfferEnded(name, "went"))

    def crash(self, device):
        self.homes[device] = "."
        return self.handle(events.Exited(device, "crashed"))

    def ask(self, kind, *fields, **named):
        return self.handle(events.FromClient(kind(1, *fields, **named)))

    def wait(self, seconds):
        end = self.now + seconds
        while (deadline := self.core.next_deadline) <= end:
            self.now = max(self.now, deadline)
            self.handle(events.Tick())
        self.now = end
        return self

    @property
    def hosts(self):
        return "".join(home[0] for home in self.homes)


def test_neighbours_share_a_host_whatever_the_order_of_arrival_and_after_a_loss():
    hosts = Hosts(4).workers("b1", "a1", "b2").wait(100)
    assert (hosts.hosts, hosts.core.shortage()) == ("....", "has 3 of its 4 workers")
    assert hosts.workers("a2").homes == ["a1", "a2", "b1", "b2"]
    assert hosts.crash(0).crash(3).wait(100).workers("b3", "c1").homes == ["c1", "a2", "b1", "b3"]
    assert (hosts.workers("d1").hosts, hosts.core.shortage()) == ("cabb", "")
    assert hosts.crash(1).hosts == "cdbb"


def test_hosts_of_one_rack_get_neighbouring_devices():
    topology = Topology(hosts=["a", "c", "b", "x"], hosts_per_rack=2)
    assert Hosts(4, locate=topology.locate).workers(*"abcd").hosts == "acbd"


def test_a_worker_that_has_fallen_silent_gets_no_device():
    assert Hosts(2).workers("a1").lose("a1").workers("a2", "a3").homes == ["a2", "a3"]


def test_an_agent_starts_a_dead_worker_again_and_a_spare_takes_a_lost_hosts_at_once():
    hosts = Hosts(4).agents(*"abc")
    assert hosts.hosts == hosts.crash(1).hosts == "aabb"
    assert hosts.lose("a").hosts == "ccbb"


def test_too_few_devices_are_used_once_no_more_come_and_an_idle_cluster_spreads_out():
    hosts = Hosts(6).agents("a").wait(9).agents("b").wait(9)
    assert hosts.core.shortage() == "has 4 of its 6 workers"
    assert hosts.wait(1.1).hosts == "aaabbb"
    assert Counter(hosts.agents("c").wait(1).hosts) == Counter("aabbcc")


def test_survivors_take_a_lost_hosts_replicas_by_their_size_and_within_their_memory():
    hosts = Hosts(8).agents("a", devices=4).agents("b", "c", devices=1).agents("d", devices=2)
    assert hosts.hosts == "aaaaddbc"
    assert hosts.lose("d").wait(9.9).hosts == "aaaa..bc"
    assert hosts.wait(0.2).hosts == "aaaaaabc"
    hosts.ask(messages.Load, 0, b"", memory_bytes=32).lose("a").wait(30)
    assert hosts.hosts == "......bc"
    assert sum("room for 6 of its 8 workers, which need 33 bytes" in x for x in hosts.logs) == 1
    assert Counter(hosts.agents("e", devices=1).wait(1).hosts).keys() == {"b", "c", "e"}


def test_the_agents_of_one_host_count_together_and_single_workers_take_no_more():
    hosts = Hosts(7).agents("a1", "a2", "b1", "b2", "c1", "c2", devices=1).workers("d1")
    assert hosts.lose("c1").lose("c2").wait(11).hosts == "aabbabd"


def test_only_the_device_handle_that_asks_is_spread():
    hosts = Hosts(2, 6).agents(*"abc").ask(messages.AwaitWorkers, 0).lose("b").lose("c").wait(11)
    assert hosts.agents(*"bc").wait(100).hosts == "aaaaaa"
    assert hosts.ask(messages.Spread, 2).hosts == "aaaacc"
    assert hosts.handle(events.ClientLeft()).wait(1).hosts == "aabbcc"


def test_a_host_too_old_for_the_clients_code_stands_by():
    hosts = Hosts(4).agents(*"ab").ask(messages.Load, 0, b"", target="x86-64-v3")
    assert hosts.agents("c", target="x86-64").lose("b").wait(11).hosts == "aaaa"
    assert hosts.ask(messages.Spread, 0).hosts == "aaaa"
    assert hosts.handle(events.ClientLeft()).wait(1).hosts == "aacc"


@pytest.mark.parametrize("seed", range(20))
def test_whatever_comes_and_goes_the_replicas_end_evenly_spread(seed):
    choose, hosts, present = random.Random(seed), Hosts(9), set()
    for _ in range(60):
        name = choose.choice("abcde")
        hosts.lose(name) if name in present else hosts.agents(name)
        present ^= {name}
        if choose.random() < 0.3:
            hosts.ask(messages.Spread, 0)
        assert set(hosts.wait(choose.choice([0, 1, 12])).hosts) <= {".", *present}
    loads = Counter(hosts.agents("z").wait(12).ask(messages.Spread, 0).hosts)
    assert "." not in loads and max(loads.values()) == -(-9 // (len(present) + 1))


def test_a_worker_is_sent_its_neighbours_and_only_the_addresses_of_the_rest():
    prepared = Hosts(2, 4).agents("a", devices=3).agents("b", devices=1).prepared
    assert (
        prepared[2].roster is prepared[3].roster
        and prepared[0].neighbours is prepared[2].neighbours
    )
    assert Roster.from_bytes(prepared[3].roster) == (["a", "b"], ["a", "b"])
    assert list(decode_neighbours(prepared[2].neighbours)) == [0, 1, 2]


def calls_to_start_and_recover(devices, replicas):
    """The Python calls, of generators too, that the core makes as half of its hosts go and come."""
    names, calls = [chr(0x4E00 + number) for number in range(devices // 8)], Counter()
    hosts = Hosts(replicas, devices)
    sys.setprofile(lambda frame, event, _: calls.update([event]))
    try:
        hosts.agents(*names, devices=8).ask(messages.Load, 0, b"")
        for handle in range(devices // replicas):
            hosts.ask(messages.AwaitWorkers, handle)
        for name in names[::2]:
            hosts.lose(name)
        hosts.wait(11).agents(*names[::2], devices=8).handle(events.ClientLeft()).wait(1)
    finally:
        sys.setprofile(None)
    assert set(Counter(hosts.hosts).values()) == {8}
    return calls["call"]


@pytest.mark.parametrize("handles", ["one", "one for each device"])
def test_the_work_for_each_worker_does_not_grow_with_the_cluster(handles):
    small, large = (calls_to_start_and_recover(n, n if handles == "one" else 1) for n in (32, 256))
    assert large / 256 < 1.03 * small / 32
