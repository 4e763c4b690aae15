"""Collectives and channels between hosts, over CURVE on the loopback interface."""

import contextlib
import dataclasses
import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
from clusters import eventually
from scripted_devices import (
    Rig,
    check_collective,
    check_every_collective,
    collective_site,
    every_collective,
    queue_site,
)

from compiler.hlo.shape import Shape
from compiler.runtime.abi import Entry
from compiler.runtime.program import Collective
from transport.collectives import algorithms, barriers, schedule
from transport.messages import wire
from transport.messages.keys import Keys
from transport.messages.wire import Packet
from transport.net import network
from transport.net.backend import TcpBackend
from transport.net.flow_control import CHUNK_BYTES, WINDOW_BYTES
from transport.net.network import PeerNetwork
from transport.net.peer_messages import DataChunk, FetchReply, FetchRequest, PeerMessage, Ping
from transport.status import Code, is_stuck

KEYS = Keys.generate()


class FaultyBackend(TcpBackend):
    """Counts what it sends, and loses the messages that `loses` picks."""

    def __init__(self):
        super().__init__("tcp://127.0.0.1:*", KEYS)
        self.loses, self.sent_bytes = lambda sent: False, 0

    def send(self, address, packet):
        self.sent_bytes += sum(memoryview(frame).nbytes for frame in packet.frames)
        if not self.loses(wire.from_packet(packet, PeerMessage)):
            super().send(address, packet)


def across(hosts, silence_seconds=20):
    backends = [FaultyBackend() for _ in hosts]
    rig = Rig(len(hosts), hosts, [PeerNetwork(backend, silence_seconds) for backend in backends])
    rig.backends = backends
    return rig


def all_reduce(count, replicas=2):
    return collective_site(Collective.ALL_REDUCE, [range(replicas)], Shape(np.float32, (count,)))


def until_stuck(memory):
    snapshots = [memory.status()]

    def is_stuck_now():
        before, after = snapshots[-1], memory.status()
        if (before.state, before.progress) != (after.state, after.progress):
            snapshots.append(after)
        return is_stuck(before, after)

    eventually(is_stuck_now)
    return memory.status()


@pytest.mark.parametrize("hosts", ["ab", "aabb", "abaac", "aaabcc"])
def test_hosts_give_the_same_bits_as_one(hosts):
    sizes = [0, 36, 40_000, CHUNK_BYTES, CHUNK_BYTES + 4]
    with across(hosts) as rig:
        rig.run(every_collective(len(hosts), sizes), check_every_collective)


@pytest.mark.parametrize("hosts", ["ab", "aab", "abc"])
def test_moves_made_while_later_bytes_travel_give_the_same_bits(hosts, monkeypatch):
    monkeypatch.setattr(schedule, "STAGE_BYTES", CHUNK_BYTES // 4)
    monkeypatch.setattr(schedule, "MAX_STAGES", 12)  # so the widest sites take longer stages
    with across(hosts) as rig:
        rig.run(every_collective(len(hosts), [3 * CHUNK_BYTES + 4]), check_every_collective)


@pytest.mark.parametrize("hosts", ["abcde", "aabbccd", "aaaabbc", "aaabbbc", "aaaaaaaabbc"])
def test_halving_and_doubling_gives_the_same_bits(hosts, monkeypatch):
    monkeypatch.setattr(algorithms, "MAX_HOSTS_ALL_TO_ALL", 2)
    with across(hosts) as rig:
        rig.run([all_reduce(n, len(hosts)) for n in (0, 9, 70_001)], check_every_collective)


def test_uneven_hosts_dial_only_the_leaders_of_their_lane():
    sites = [s for s in every_collective(8, [4, 70_000])[::2] if len(s.groups) == 1]
    in_order = [dataclasses.replace(site, groups=(tuple(range(8)),)) for site in sites]
    with across("aaaaabbb") as rig:
        rig.run(in_order, check_every_collective)
        assert [len(backend._dialers) for backend in rig.backends] == [1, 0, 1, 0, 1, 1, 1, 1]


def test_barriers_of_two_levels_serve_the_rounds_between_hosts(monkeypatch):
    monkeypatch.setattr(barriers, "MAX_FLAT_MEMBERS", 2)
    with across(hosts := "aaaaabbb") as rig:
        rig.pretend_each_has_a_core(hosts)
        rig.run(every_collective(8, [70_000]), check_every_collective)


def test_bound_programs_follow_replicas_to_other_hosts():
    with across("aab") as rig:
        rig.run([all_reduce(40_000, 3)], check_every_collective)
        for hosts in ("abb", "aaa"):
            rig.place(hosts)
            rig.launches.start(next(rig.runs), 0, 0, b"", b"")
            assert rig.finish() == [Code.OK] * 3


@pytest.mark.parametrize(
    ("kind", "most"),
    [(Collective.BROADCAST, WINDOW_BYTES), (Collective.ALL_REDUCE, WINDOW_BYTES // 2)],
)
def test_a_stalled_peer_is_sent_a_window_or_half_of_one_if_it_has_to_answer(kind, most):
    def body(run):
        if run.replica == 1:
            assert until_stuck(rig.memories[0]).peer == 1
            assert most // 2 < rig.backends[0].sent_bytes <= most
        check_collective(run, 0, 0)

    with across("ab") as rig:
        rig.run(
            [collective_site(kind, [range(2)], Shape(np.float32, (3 * WINDOW_BYTES // 4,)))], body
        )


def test_a_mismatch_is_found_and_the_next_run_is_clean():
    with across("ab") as rig:
        rig.start([all_reduce(4)] * 2, lambda run: run.call(run.replica, 1.0))
        assert rig.finish() == [Code.MISMATCH] * 2
        assert (rig.memories[0].status().peer, rig.memories[0].status().peer_site) == (1, 1)
        rig.start([all_reduce(4)], lambda run: run.replica or run.call(0, 1.0))
        until_stuck(rig.memories[0])
        assert rig.abort() == [Code.ABORTED, Code.OK]
        rig.run([all_reduce(4)], check_every_collective)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_lost_chunk_is_an_error_that_names_the_peer(lost):
    with across("ab") as rig:
        rig.backends[1].loses = lambda sent: isinstance(sent, DataChunk) and sent.sequence == lost
        rig.start([all_reduce(3 * CHUNK_BYTES // 4)], check_every_collective)
        assert rig.finish()[0] is Code.UNREACHABLE
        assert f"link to {rig.networks[1].address} broke" in str(rig.devices[0].failure)


def test_a_cut_link_is_no_deadlock_but_an_error_and_can_heal():
    with across("ab", silence_seconds=1) as rig:
        for backend in rig.backends:
            backend.loses = lambda sent: True
        rig.start([all_reduce(4)], check_every_collective)
        assert rig.finish() == [Code.UNREACHABLE] * 2
        assert f"{rig.networks[1].address} has not answered" in str(rig.devices[0].failure)
        assert (rig.memories[0].status().peer, rig.memories[0].status().sleeps) == (1, 0)
        for backend in rig.backends:
            backend.loses = lambda sent: False
        rig.run([all_reduce(4)], check_every_collective)


def test_time_for_which_a_device_was_suspended_is_not_its_peers_silence(monkeypatch):
    suspended = SimpleNamespace(seconds=0)
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + suspended.seconds)
    monkeypatch.setattr(network, "time", clock)

    def body(run):
        if run.replica == 1:
            sleeps = until_stuck(rig.memories[0]).sleeps
            suspended.seconds = 3600
            eventually(lambda: (s := rig.memories[0].status()).sleeps >= sleeps + 2 or s.code)
        check_collective(run, 0, 0)

    with across("ab") as rig:
        rig.run([all_reduce(4)], body)


def test_nonsense_from_a_member_is_dropped():
    junk = [None, -1, "x", [], {}, 2**64 - 1, 0.5, b"", 0, 1, True, [["s8", [4], None]], [0]]
    random, member = np.random.default_rng(0), TcpBackend("tcp://127.0.0.1:*", KEYS)
    with across("ab") as rig:
        for number, kind in enumerate(PeerMessage.__subclasses__() * 60):
            parts = [member.address, *[1] * (len(dataclasses.fields(kind)) - 1)]
            for at in random.integers(1, len(parts), number % 4):
                parts[at] = junk[random.integers(len(junk))]
            packet = Packet({kind.__name__: parts}, [b"x"] * (number % 3))
            member.send(rig.networks[0].address, packet)
        member.send(rig.networks[0].address, Packet({"kind": "other"}))
        member.send(rig.networks[0].address, wire.to_packet(Ping(member.address, 0, 77, 0)))
        while getattr(wire.from_packet(member.receive(10), PeerMessage), "number", 0) != 77:
            pass
        rig.run([all_reduce(4)], check_every_collective)
    member.close()


def channel_sites(*shapes):
    return [queue_site(e, s, channel=9) for s in shapes for e in (Entry.SEND, Entry.RECEIVE)]


def test_a_channel_carries_values_of_any_size_in_order():
    pair = Shape.tuple_of(Shape(np.int32), Shape(np.int8, (0,)))
    sites = channel_sites(pair, Shape(np.int32, (100_000,)))

    def body(run):
        for step in range(300):
            send = 2 * (step % 30 == 7)
            if run.replica == 0:
                run.call(send, *[step, 0][: len(sites[send].operands)])
            else:
                assert (run.call(send + 1)[0] == step).all()

    with across("ab") as rig:
        rig.devices[1].route(9, rig.networks[0].address)
        rig.run(sites, body)


def test_a_channel_loses_nothing_to_an_abort_or_a_wrong_shape_until_it_is_reset():
    number, real = Shape(np.int64), Shape(np.float64)

    def receive(shape):
        rig.start(channel_sites(shape), lambda run: run.replica and run.call(1))

    with across("ab") as rig:
        sender, receiver = rig.memories
        rig.devices[1].route(9, rig.networks[0].address)
        receive(number)
        until_stuck(receiver)
        assert rig.abort()[1] is Code.ABORTED
        sender.channel(9).put_many(number, [np.arange(1, 4)])
        receive(real)
        assert rig.finish()[1] is Code.WRONG_SHAPE
        receive(number)
        assert (rig.finish()[1], rig.scripts[1].result) == (Code.OK, [1])
        sender.reset(), receiver.reset()
        sender.channel(9).put(number, [9])
        receive(number)
        assert (rig.finish()[1], rig.scripts[1].result) == (Code.OK, [9])


def test_a_reset_just_after_a_fetch_ends_the_receive():
    number = Shape(np.int64)
    with across("ab") as rig:
        (sender, receiver), run_operation = rig.memories, rig.networks[1].run

        def fetch_and_reset(*operation):
            code = run_operation(*operation)
            receiver.reset()
            return code

        rig.networks[1].run = fetch_and_reset
        rig.devices[1].route(9, rig.networks[0].address)
        sender.channel(9).put(number, [1])
        rig.start(channel_sites(number), lambda run: run.replica and run.call(1))
        assert rig.finish()[1] is Code.RESET


@pytest.mark.parametrize("reset", [[0], [1], [0, 1]])
@pytest.mark.parametrize("was_served", [True, False])
def test_a_late_request_loses_no_value_that_is_sent_after_a_reset(reset, was_served):
    number, requests = Shape(np.int64), []
    with across("ab") as rig:
        (sender, receiver), address = rig.memories, rig.networks[0].address
        rig.backends[1].loses = requests.append
        rig.devices[1].route(9, address)
        sender.channel(9).put(number, [1])
        rig.run(channel_sites(number), lambda run: run.replica and run.call(1))
        if not was_served:
            rig.start(channel_sites(number), lambda run: run.replica and run.call(1))
            until_stuck(receiver)
            rig.abort()
        late = [sent for sent in requests if isinstance(sent, FetchRequest)][-1]
        for end in reset:
            rig.memories[end].reset()
        sender.channel(9).put(number, [2])
        with contextlib.closing(FaultyBackend()) as old_connection:
            old_connection.send(address, wire.to_packet(late))
            old_connection.send(address, wire.to_packet(Ping(old_connection.address, 0, 1, 0)))
            assert old_connection.receive(60), "the request has been handled"
        rig.start(channel_sites(number), lambda run: run.replica and run.call(1))
        assert (rig.finish()[1], rig.scripts[1].result) == (Code.OK, [2])


def test_a_receiver_that_starts_anew_at_the_same_address_has_missed_no_replies():
    number = Shape(np.int64)
    with across("ab") as rig:
        rig.devices[1].route(9, rig.networks[0].address)
        for value in range(2):
            rig.start(channel_sites(number), lambda run: run.replica and run.call(1))
            until_stuck(rig.memories[1])
            rig.memories[0].channel(9).put(number, [value])
            assert (rig.finish()[1], rig.scripts[1].result) == (Code.OK, [value])
            rig.networks[1].attach(rig.memories[1])


def test_a_lost_channel_value_is_an_error_and_a_lost_request_is_repeated():
    with across("ab") as rig:
        rig.backends[0].loses = lambda sent: isinstance(sent, FetchReply) and sent.leaves
        rig.devices[1].route(9, rig.networks[0].address)
        sites = channel_sites(Shape(np.int8))
        rig.start(sites, lambda run: run.call(1) if run.replica else run.call(0, 5))
        assert rig.finish() == [Code.OK, Code.UNREACHABLE]
        rig.backends[0].loses, requests = lambda sent: False, itertools.count()
        rig.backends[1].loses = lambda sent: isinstance(sent, FetchRequest) and not next(requests)
        assert rig.run(sites, lambda run: run.call(1) if run.replica else run.call(0, 6))[1] == [6]
