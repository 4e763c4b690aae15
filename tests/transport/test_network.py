"""Collectives and channels between hosts, over CURVE on the loopback interface."""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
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
from transport.collectives import algorithms, cross_host
from transport.messages.keys import Keys
from transport.messages.wire import Packet
from transport.net import dispatcher, network
from transport.net.backend import TcpBackend
from transport.net.flow_control import CHUNK_BYTES, WINDOW_BYTES
from transport.net.network import PeerNetwork
from transport.status import Code, ExecutorState, is_stuck

KEYS = Keys.generate()


class FaultyBackend(TcpBackend):
    """Counts what it sends, and loses the messages that `loses` picks."""

    def __init__(self):
        super().__init__("tcp://127.0.0.1:*", KEYS)
        self.loses, self.sent_bytes = lambda header: False, 0

    def send(self, address, message):
        self.sent_bytes += sum(memoryview(frame).nbytes for frame in message.frames)
        if not self.loses(message.header):
            super().send(address, message)


def across(hosts, silence_seconds=20):
    backends = [FaultyBackend() for _ in hosts]
    rig = Rig(len(hosts), hosts, [PeerNetwork(backend, silence_seconds) for backend in backends])
    rig.backends = backends
    return rig


def all_reduce(count, replicas=2):
    return collective_site(Collective.ALL_REDUCE, [range(replicas)], Shape(np.float32, (count,)))


def until_stuck(memory):
    while (before := memory.status()).state is not ExecutorState.WAITING or not before.sleeps:
        time.sleep(0.01)
    while not is_stuck(before, after := memory.status()):
        before = before if before.progress == after.progress else after
        time.sleep(0.01)
    return after


@pytest.mark.parametrize("hosts", ["ab", "aabb", "abaac"])
def test_hosts_give_the_same_bits_as_one(hosts):
    sizes = [0, 36, 40_000, CHUNK_BYTES, CHUNK_BYTES + 4]
    with across(hosts) as rig:
        rig.run(every_collective(len(hosts), sizes), check_every_collective)


@pytest.mark.parametrize("hosts", ["ab", "aab", "abc"])
def test_moves_made_while_later_bytes_travel_give_the_same_bits(hosts, monkeypatch):
    monkeypatch.setattr(cross_host, "STAGE_BYTES", CHUNK_BYTES // 4)
    with across(hosts) as rig:
        rig.run(every_collective(len(hosts), [3 * CHUNK_BYTES + 4]), check_every_collective)


@pytest.mark.parametrize("hosts", ["abcde", "aabbccd", "aaaabbc", "aaabbbc", "aaaaaaaabbc"])
def test_a_butterfly_gives_the_same_bits(hosts, monkeypatch):
    monkeypatch.setattr(algorithms, "MAX_HOSTS_ALL_TO_ALL", 2)
    with across(hosts) as rig:
        rig.run([all_reduce(n, len(hosts)) for n in (0, 9, 70_001)], check_every_collective)


def test_crowded_hosts_share_out_even_a_scalar():
    with across("aaaaabbb") as rig:
        rig.run([all_reduce(1, 8), all_reduce(37, 8)], check_every_collective)


def test_bound_programs_follow_replicas_to_other_hosts():
    with across("aab") as rig:
        rig.run([all_reduce(40_000, 3)], check_every_collective)
        for hosts in ("abb", "aaa"):
            rig.place(hosts)
            rig.launcher.start(next(rig.runs), 0, 0, 0, b"")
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
        rig.backends[1].loses = lambda header: header.get("n") == lost
        rig.start([all_reduce(3 * CHUNK_BYTES // 4)], check_every_collective)
        assert rig.finish()[0] is Code.UNREACHABLE
        assert f"link to {rig.networks[1].address} broke" in str(rig.devices[0].failure)


def test_a_cut_link_is_no_deadlock_but_an_error_and_can_heal():
    with across("ab", silence_seconds=1) as rig:
        for backend in rig.backends:
            backend.loses = lambda header: True
        rig.start([all_reduce(4)], check_every_collective)
        assert rig.finish() == [Code.UNREACHABLE] * 2
        assert f"{rig.networks[1].address} has not answered" in str(rig.devices[0].failure)
        assert (rig.memories[0].status().peer, rig.memories[0].status().sleeps) == (1, 0)
        for backend in rig.backends:
            backend.loses = lambda header: False
        rig.run([all_reduce(4)], check_every_collective)


def test_time_for_which_a_device_was_suspended_is_not_its_peers_silence(monkeypatch):
    suspended = SimpleNamespace(seconds=0)
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + suspended.seconds)
    for module in (network, dispatcher):
        monkeypatch.setattr(module, "time", clock)

    def body(run):
        if run.replica == 1:
            sleeps = until_stuck(rig.memories[0]).sleeps
            suspended.seconds = 3600
            while (status := rig.memories[0].status()).sleeps < sleeps + 2 and not status.code:
                time.sleep(0.01)
        check_collective(run, 0, 0)

    with across("ab") as rig:
        rig.run([all_reduce(4)], body)


def test_nonsense_from_a_member_is_dropped():
    junk = [None, -1, "x", [], {}, 2**64 - 1, 0.5, b""]
    names = ["run", "n", "site", "used", "sent", "probe", "channel", "resets", "shapes", "broken"]
    names += ["replies", "senders_resets", "life"]
    kinds = ["chunk", "credit", "probe", "answer", "request", "withdraw", "values", "other"]
    random, member = np.random.default_rng(0), TcpBackend("tcp://127.0.0.1:*", KEYS)
    with across("ab") as rig:
        for number in range(400):
            header = {name: junk[random.integers(len(junk))] for name in names}
            header |= {"kind": kinds[number % len(kinds)], "from": member.address}
            member.send(rig.networks[0].address, Packet(header, [b"x"] * (number % 3)))
        last = {"kind": "probe", "from": member.address, "run": 0, "sent": 0, "probe": "last"}
        member.send(rig.networks[0].address, Packet(last | {"life": 0}))
        while member.receive(10).header.get("probe") != "last":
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


@pytest.mark.parametrize(
    ("reset", "was_served"),
    [([0], True), ([1], True), ([0, 1], True), ([0], False), ([0, 1], False)],
)
def test_a_late_request_takes_no_value_that_is_sent_after_a_reset(reset, was_served):
    number, requests = Shape(np.int64), []
    with across("ab") as rig:
        (sender, receiver), address = rig.memories, rig.networks[0].address
        rig.backends[1].loses = lambda header: requests.append(header)
        rig.devices[1].route(9, address)
        sender.channel(9).put(number, [1])
        rig.run(channel_sites(number), lambda run: run.replica and run.call(1))
        if not was_served:
            rig.start(channel_sites(number), lambda run: run.replica and run.call(1))
            until_stuck(receiver)
            rig.abort()
        late = [header for header in requests if header["kind"] == "request"][-1]
        for end in reset:
            rig.memories[end].reset()
        sender.channel(9).put(number, [2])
        with rig.networks[1]._board.lock:
            rig.backends[1].send(address, Packet(late))
        rig.start(channel_sites(number), lambda run: run.replica and run.call(1))
        assert rig.launcher.join(5)
        assert rig.scripts[1].result == [2]


def test_a_receiver_that_starts_anew_at_the_same_address_has_missed_no_replies():
    number = Shape(np.int64)
    with across("ab") as rig:
        rig.devices[1].route(9, rig.networks[0].address)
        for value in range(2):
            rig.start(channel_sites(number), lambda run: run.replica and run.call(1))
            time.sleep(0.2)  # so that it probes
            rig.memories[0].channel(9).put(number, [value])
            assert (rig.finish()[1], rig.scripts[1].result) == (Code.OK, [value])
            rig.networks[1].serve(rig.memories[1])


def test_a_lost_channel_value_is_an_error_and_a_lost_request_is_repeated():
    with across("ab") as rig:
        rig.backends[0].loses = lambda header: header["kind"] == "values"
        rig.devices[1].route(9, rig.networks[0].address)
        sites = channel_sites(Shape(np.int8))
        rig.start(sites, lambda run: run.call(1) if run.replica else run.call(0, 5))
        assert rig.finish() == [Code.OK, Code.UNREACHABLE]
        rig.backends[0].loses, requests = lambda header: False, itertools.count()
        rig.backends[1].loses = lambda header: header["kind"] == "request" and not next(requests)
        assert rig.run(sites, lambda run: run.call(1) if run.replica else run.call(0, 6))[1] == [6]
