"""Buckets between hosts, which a progress thread reduces while a scripted program goes on."""

import ctypes
import threading
from dataclasses import replace

import numpy as np
import pytest
from clusters import eventually
from scripted_devices import Ended, Rig, collective_site, expected_results, operands_of

from compiler.hlo.shape import Shape
from compiler.runtime import abi
from compiler.runtime.abi import Entry
from compiler.runtime.program import Collective, Site
from transport.messages import wire
from transport.messages.keys import Keys
from transport.net.backend import TcpBackend
from transport.net.network import PeerNetwork
from transport.net.peer_messages import PeerMessage
from transport.status import Code, ExecutorState, is_stuck

KEYS = Keys.generate()
SHAPES = [Shape(np.float32, (count,)) for count in (70_001, 700_001, 0, 9)]
STARTS, WHOLE, WAITS = range(4), 4, range(5, 9)


def across(hosts, silence_seconds=20):
    backends = (TcpBackend("tcp://127.0.0.1:*", KEYS) for _ in hosts)
    return Rig(len(hosts), hosts, [PeerNetwork(each, silence_seconds) for each in backends])


def bucketed(*groups):
    buckets = [collective_site(Collective.ALL_REDUCE, groups, shape) for shape in SHAPES]
    return [
        *(replace(site, entry=Entry.START) for site in buckets),
        replace(collective_site(Collective.ALL_REDUCE, groups, *SHAPES), is_bucketed=True),
        *(Site(Entry.WAIT, "wait", start=number) for number in STARTS),
    ]


class Sums:
    """One visit to the all-reduce, in place, whose calls a test makes one by one."""

    def __init__(self, run, step=0):
        self._run, offsets = run, np.cumsum([0, *(abi.align_up(x.nbytes) for x in SHAPES)])
        self._arrays = [
            np.ndarray(x.dims, x.dtype, run.arena, at) for x, at in zip(SHAPES, offsets)
        ]
        self._expected = expected_results(run.sites[WHOLE], run.replica, step)
        for array, operand in zip(self._arrays, operands_of(run.sites[WHOLE], run.replica, step)):
            array[...] = operand

    def call(self, *numbers):
        for number in numbers:
            arrays = self._arrays if number == WHOLE else self._arrays[number : number + 1]
            pointers = (ctypes.c_void_p * 8)(*(x.ctypes.data for x in arrays * 2))
            entry = abi.EntryPoint(getattr(self._run.runtime, self._run.sites[number].entry.value))
            if code := entry(self._run.runtime.context, number, pointers):
                raise Ended(code)

    def are_right(self):
        return all(x.tobytes() == y.tobytes() for x, y in zip(self._arrays, self._expected))


def check_sums(run):
    for step in range(3):
        (sums := Sums(run, step)).call(*STARTS, WHOLE, *WAITS)
        assert sums.are_right()


def until_stuck(memory):
    eventually(lambda: memory.status().state is ExecutorState.WAITING)
    before = [memory.status()]

    def is_stuck_now():
        if (after := memory.status()).progress != before[0].progress:
            before[0] = after
        return is_stuck(before[0], after) and after

    return eventually(is_stuck_now)


def test_a_bound_program_gives_the_same_bits_wherever_its_replicas_move():
    with across("aaaa") as rig:
        rig.run(bucketed([3, 0, 1, 2]), check_sums)
        assert "replica-buckets" not in [thread.name for thread in threading.enumerate()]
        for hosts in "aabb", "abcd", "abaa", "aaaa":
            rig.place(hosts)
            rig.launches.start(next(rig.runs), 0, 0, b"", b"")
            assert rig.finish() == [Code.OK] * 4


def test_the_next_bucket_is_sent_while_one_still_waits_for_its_peer():
    sites = set()

    def body(run):
        if run.replica:
            eventually(lambda: 1 in sites)
        check_sums(run)

    with across("ab") as rig:
        backend = rig.networks[0]._backend
        send = backend.send

        def noting_sites(address, packet):
            sites.add(getattr(wire.from_packet(packet, PeerMessage), "site", None))
            send(address, packet)

        backend.send = noting_sites
        rig.run(bucketed(range(2)), body)


def test_a_group_on_one_host_and_a_group_on_two_share_a_program():
    with across("aaab") as rig:
        rig.run(bucketed([0, 1], [2, 3]), check_sums)


def test_buckets_are_reduced_while_the_program_makes_no_call():
    def body(run):
        (sums := Sums(run)).call(*STARTS)
        eventually(sums.are_right)
        sums.call(WHOLE, *WAITS)

    with across("aab") as rig:
        rig.run(bucketed(range(3)), body)


def test_another_collective_first_waits_for_the_buckets():
    def body(run):
        (sums := Sums(run)).call(*STARTS)
        assert run.call(9, 1.0, private=True) == [3]
        assert sums.are_right()
        sums.call(WHOLE, *WAITS)

    other = collective_site(Collective.ALL_REDUCE, [range(3)], Shape(np.float32, (1,)))
    with across("aab") as rig:
        rig.run([*bucketed(range(3)), other], body)


@pytest.mark.parametrize("waits", [WAITS, ()])
def test_a_bucket_that_a_peer_never_starts_is_stuck_and_an_abort_leaves_nothing_behind(waits):
    def body(run):
        Sums(run).call(*[0] if run.replica else [*STARTS, WHOLE, *waits])

    with across("ab") as rig:
        rig.start(bucketed(range(2)), body)
        eventually(lambda: rig.memories[0].status().site == 1)
        assert until_stuck(rig.memories[0]).peer == 1
        assert rig.abort()[0] is (Code.ABORTED if waits else Code.OK)
        rig.run(bucketed(range(2)), check_sums)


def test_mismatched_buckets_fail_the_run_at_their_sites():
    with across("ab") as rig:
        rig.start(bucketed(range(2)), lambda run: Sums(run).call(3 * run.replica, 1, WAITS[1]))
        assert rig.finish() == [Code.MISMATCH] * 2
        status = rig.memories[0].status()
        assert (status.site, status.peer, status.peer_site) == (0, 1, 3)
        rig.run(bucketed(range(2)), check_sums)


def test_a_silent_peer_fails_the_wait_and_is_named():
    with across("ab", silence_seconds=0.3) as rig:
        rig.networks[1].close()
        rig.start(bucketed(range(2)), lambda run: run.replica or check_sums(run))
        assert rig.finish()[0] is Code.UNREACHABLE
        assert f"{rig.networks[1].address} has not answered" in str(rig.devices[0].failure)
