"""Runs a collective's real plans over the buffers of replicas that have stopped at it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from compiler.runtime.loader import LoadedProgram, aligned_bytes
from compiler.runtime.program import Site
from replica.simulator.clock import Action
from replica.simulator.fibers import Fiber
from replica.simulator.memory import BYTES, SlabAllocator
from replica.simulator.network.groups import ReplicaGroup, replica_groups
from replica.simulator.network.link_load import collective_loads
from replica.simulator.network.sharing import SimulatedNetwork
from transport.collectives.algorithms import plan_collective
from transport.collectives.plan import Move, ReductionNode
from transport.collectives.plan_tables import move_record
from transport.native.records import DeviceRecord, MoveRecord, Peer, Round, Tables

_TABLE_BYTES = 1 << 16

_Guest: TypeAlias = tuple[Fiber, Action]  # and how to release it


class _PackedTables(Tables):
    """Lays records end to end. A large party has thousands of moves, which are read in order."""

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
    """One site of one program on one device handle, whose replica r lives on `hosts[r]`.

    It looks to the transport's native code like one host on which all replicas' buffers lie.
    """

    def __init__(
        self,
        site: Site,
        loaded: LoadedProgram,
        hosts: Sequence[int],
        network: SimulatedNetwork,
        slabs: SlabAllocator,
    ) -> None:
        self.hosts, self.network, self.slabs = hosts, network, slabs
        self.combiners = [loaded.symbol(name) for name in site.combiners]
        self.tables = _PackedTables()
        self.buffers = np.zeros((len(hosts), 2 * len(site.operands) + 1), np.int64)  # addresses
        peers = self.tables.records(Peer(table=row.ctypes.data) for row in self.buffers)
        self.device = self.tables.records([DeviceRecord(peers=peers)])
        self.meetings: dict[int, Rendezvous] = {}  # by replica
        for party in replica_groups(site, len(hosts)):
            self.meetings |= dict.fromkeys(party.members, Rendezvous(self, party))


class Rendezvous:
    """A party's members wait for each other. Their bytes move at the instant when all may go."""

    def __init__(self, venue: CollectiveSite, party: ReplicaGroup) -> None:
        self._venue, self._members = venue, sorted(party.members)
        self._hosts = frozenset(venue.hosts[member] for member in party.members)
        self._present: dict[int, _Guest] = {}
        self._scratch: list[object] = []
        self._demands = collective_loads(party, venue.hosts, venue.network.fabric)
        plans = [self._plan(party.site, member) for member in self._members]
        moves = [record for round in zip(*plans) for records in round for record in records]
        self._moves = venue.tables.records([Round(len(moves), venue.tables.records(moves))])
        self._rows = {m: venue.buffers[m, :-1].data.cast("B").cast("q") for m in self._members}

    def _plan(self, site: Site, member: int) -> list[list[MoveRecord]]:
        venue = self._venue
        plan = plan_collective(site, member, venue.hosts)
        self._scratch.append(scratch := venue.slabs.take(plan.scratch_bytes))
        venue.buffers[member, -1] = scratch.ctypes.data
        return [
            [move_record(site, move, venue.combiners, venue.tables) for move in moves]
            for moves in map(_with_copies_apart, plan.rounds)
        ]

    def absentee(self) -> int | None:
        if len(self._present) == len(self._members):
            return None
        return next((member for member in self._members if member not in self._present), None)

    def arrive(self, member: int, fiber: Fiber, release: Action) -> None:
        row = self._rows[member]
        row[:] = fiber.addresses(len(row))
        self._present[member] = fiber, release
        if len(self._present) == len(self._members):
            conclude = functools.partial(self._conclude, self._present)
            self._venue.network.carry(self._demands, self._hosts, conclude)

    def leave(self, member: int) -> None:
        if len(self._present) == len(self._members):
            self._present = dict(self._present)  # so the exchange under way comes to nothing
        self._present.pop(member, None)

    def _conclude(self, present: dict[int, _Guest]) -> None:
        if present is self._present:
            self._present = {}
            fiber, _ = present[self._members[0]]
            fiber.make_moves(self._venue.device, self._moves)
            for _, release in map(present.__getitem__, self._members):
                release()


def _with_copies_apart(moves: Sequence[Move]) -> Iterator[Move]:
    """The native code makes a move's copies only as part of a reduction."""
    for move in moves:
        if isinstance(move.source, ReductionNode) or not move.copies:
            yield move
        else:
            for target in move.target, *move.copies:
                yield Move(target, move.source, move.nbytes, move.operand)
