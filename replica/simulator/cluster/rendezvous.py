"""Runs a collective's real plans over the buffers of replicas that are suspended at it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.loader import LoadedProgram, aligned_bytes
from compiler.runtime.program import Collective, Site
from replica.simulator.fibers import BYTES, Fiber, SlabAllocator
from replica.simulator.network.link_load import ReplicaGroup, collective_loads, replica_groups
from replica.simulator.network.sharing import SimulatedNetwork
from transport.collectives.algorithms import plan_collective
from transport.collectives.plans import Location, Move, aligned_offsets
from transport.collectives.schedule import move_record
from transport.native.records import DeviceRecord, MoveRecord, Peer, Round, Tables

_TABLE_BYTES = 1 << 16


class Participant(Protocol):
    """A replica's run that is in a collective, or has started a bucket of one."""

    fiber: Fiber

    def end_collective(self) -> None: ...

    def fail_on_mismatch(self, peer: int, peer_site: int) -> None: ...


class _PackedTables(Tables):
    """Lays records end to end. A large group has thousands of moves, which are read in order."""

    def __init__(self) -> None:
        super().__init__()
        self._next = self._room = 0

    def records(self, values: Iterable[ctypes.Structure]) -> int:
        packed = b"".join(values)
        if len(packed) > self._room:
            self._arrays.append(block := aligned_bytes(max(len(packed), _TABLE_BYTES)))
            self._next, self._room = block.ctypes.data, len(block)
        address, self._next = self._next, self._next + len(packed)
        self._room -= len(packed)
        BYTES[address : self._next] = packed
        return address


class CollectiveSite:
    """One collective of one program on one device handle, whose replica r lives on `hosts[r]`.

    To the transport's native code it looks like one host on which all replicas' buffers lie.

    Args:
        members: The replicas that run the program.
        waiting: How many replicas are at each collective of that program and handle, if any are.
    """

    def __init__(
        self,
        number: int,
        loaded: LoadedProgram,
        hosts: Sequence[int],
        members: Collection[int],
        network: SimulatedNetwork,
        slabs: SlabAllocator,
        waiting: dict[CollectiveSite, int],
    ) -> None:
        site = loaded.program.sites[number]
        self.number, self.hosts, self.network, self.slabs = number, hosts, network, slabs
        self.waiting = waiting
        self.combiners = [loaded.symbol(name) for name in site.combiners]
        self.tables = _PackedTables()
        # The addresses of a plan's operands, results and scratch, and then of the given operands.
        self.buffers = np.zeros((len(hosts), 3 * len(site.operands) + 1), np.int64)
        peers = self.tables.records(Peer(table=row.ctypes.data) for row in self.buffers)
        self.device = self.tables.records([DeviceRecord(peers=peers)])
        self.rendezvous: dict[int, Rendezvous] = {}  # by replica
        for group in replica_groups(site, len(hosts)):
            if group.members[0] in members:
                self.rendezvous |= dict.fromkeys(group.members, Rendezvous(self, group))

    def count_waiting(self, change: int) -> None:
        if count := self.waiting.pop(self, 0) + change:
            self.waiting[self] = count


class Rendezvous:
    """Where one group's members wait for each other. Their bytes move at the instant all may go."""

    def __init__(self, site: CollectiveSite, group: ReplicaGroup) -> None:
        self._site, self._members = site, sorted(group.members)
        self._hosts = frozenset(site.hosts[member] for member in group.members)
        self._present: dict[int, Participant] = {}
        self._scratch: list[Array] = []
        self._loads = collective_loads(group, site.hosts, site.network.fabric)
        self._stages_operands = False
        plans = [self._plan(group.site, member) for member in self._members]
        moves = [record for round in zip(*plans) for records in round for record in records]
        self._moves = site.tables.records([Round(len(moves), site.tables.records(moves))])
        self._rows = {m: site.buffers[m].data.cast("B").cast("q") for m in self._members}

    def _plan(self, site: Site, member: int) -> list[list[MoveRecord]]:
        shared = self._site
        plan = plan_collective(site, member, shared.hosts)
        count, sizes, rounds = len(site.operands), [plan.scratch_bytes], [*plan.rounds]
        if site.collective is Collective.ALL_REDUCE and not plan.works_in_place:
            self._stages_operands = True  # since they may be its results
            sizes += [shape.nbytes for shape in site.operands]
            given = (Location(member, 2 * count + 1 + n) for n in range(count))
            staging = (Move(Location(member, n), x, sizes[1 + n], n) for n, x in enumerate(given))
            rounds.insert(0, tuple(staging))
        *starts, nbytes = aligned_offsets(sizes)
        self._scratch.append(scratch := shared.slabs.allocate(nbytes))
        places = [scratch.ctypes.data + start for start in starts]
        shared.buffers[member, 2 * count], *staged = places
        shared.buffers[member, : len(staged)] = staged
        return [
            [move_record(site, move, shared.combiners, shared.tables) for move in moves]
            for moves in rounds
        ]

    def first_absent(self) -> int | None:
        if len(self._present) == len(self._members):
            return None
        return next(member for member in self._members if member not in self._present)

    def arrive(self, member: int, participant: Participant, given: memoryview) -> None:
        """`given` has the addresses of the member's operands and results."""
        row = self._rows[member]
        count = len(row) // 3
        first = count * self._stages_operands
        row[first : 2 * count], row[2 * count + 1 :] = given[first:], given[:count]
        self._present[member] = participant
        self._site.count_waiting(1)
        if len(self._present) == len(self._members):
            finish = functools.partial(self._finish, self._present)
            self._site.network.carry(self._loads, self._hosts, finish)
        elif len(self._site.waiting) > 1:
            self._fail_mismatches(member, participant)

    def leave(self, member: int) -> None:
        if len(self._present) == len(self._members):
            self._present = dict(self._present)  # so the exchange under way comes to nothing
        del self._present[member]
        self._site.count_waiting(-1)

    def _fail_mismatches(self, member: int, participant: Participant) -> None:
        """Fails a member and each peer that it waits for, but that waits for it at another site."""
        peers: dict[int, tuple[int, Participant]] = {}
        for site in self._site.waiting.keys() - {self._site}:
            others = site.rendezvous[member]._present
            peers |= {p: (site.number, others[p]) for p in others.keys() & self._rows.keys()}
        for peer, (number, other) in sorted(peers.items()):
            participant.fail_on_mismatch(peer, number)
            other.fail_on_mismatch(member, self._site.number)

    def _finish(self, present: dict[int, Participant]) -> None:
        if present is self._present:
            self._present = {}
            self._site.count_waiting(-len(present))
            present[self._members[0]].fiber.run_collective(self._site.device, self._moves)
            for member in self._members:
                present[member].end_collective()
