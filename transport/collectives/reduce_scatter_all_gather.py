"""All-reduce in which each member reduces a share for everybody.

A share crosses to a host only once. On every host, one member is the share's delegate; on its own
host that is its owner.
  1. Delegates reduce the subtrees that lie wholly on their host.
  2. The owner reduces what is left of the tree, into every result on its host.
  3. Delegates copy the share from its owner, into every result on theirs.
Rounds in which nobody has work are left out, so one host needs only the second.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence

from compiler.runtime.abi import ALIGNMENT
from compiler.runtime.program import Site
from transport.collectives.plan import (
    CollectivePlan,
    Location,
    Move,
    ReductionNode,
    Shard,
    Shares,
    Source,
    aligned_offsets,
    left_count,
    padded,
)


def share_bytes(sizes: Sequence[int], members: int) -> int:
    """Of the operands laid end to end, when they are cut equally on cache-line boundaries."""
    return padded(aligned_offsets(sizes)[-1], members * ALIGNMENT) // members


def local_subtrees(members: Sequence[int], hosts: Sequence[Hashable]) -> Iterator[Sequence[int]]:
    """The largest subtrees of the tree of addition that each lie on one host, from the left."""
    if all(hosts[member] == hosts[members[0]] for member in members):
        yield members
    else:
        half = left_count(len(members))
        yield from local_subtrees(members[:half], hosts)
        yield from local_subtrees(members[half:], hosts)


def _pieces(sizes: Sequence[int], members: int) -> Iterator[Shard]:
    share = share_bytes(sizes, members)
    for operand, (size, start) in enumerate(zip(sizes, aligned_offsets(sizes))):
        offset = 0
        while offset < size:
            position, used = divmod(start + offset, share)
            nbytes = min(share - used, size - offset)
            yield Shard(position, operand, offset, nbytes)
            offset += nbytes


class SlicedAllReduce:
    """The plan of one `replica`, when replica r lives on `hosts[r]`."""

    def __init__(
        self, site: Site, group: Sequence[int], hosts: Sequence[Hashable], replica: int
    ) -> None:
        self.group, self.hosts, self.replica = group, hosts, replica
        self.operands, self.sizes = len(site.operands), [shape.nbytes for shape in site.operands]
        self.residents: dict[Hashable, list[int]] = {}
        for member in group:
            self.residents.setdefault(hosts[member], []).append(member)
        self.pieces = list(_pieces(self.sizes, len(group)))
        # Scratch holds a row for each subtree of the host, and in it a place for every piece.
        *places, self.row_bytes = aligned_offsets(piece.nbytes for piece in self.pieces)
        self.places = dict(zip(self.pieces, places))
        self.subtrees: dict[Hashable, list[Sequence[int]]] = {host: [] for host in self.residents}
        for subtree in local_subtrees(group, hosts):
            if 1 < len(subtree) < len(group):
                self.subtrees[hosts[subtree[0]]].append(subtree)

    def plan(self) -> CollectivePlan:
        stages: list[tuple[Callable[[Shard], Iterator[Move]], bool]] = [
            (self._reduce_subtrees, any(self.subtrees.values())),
            (self._reduce_share, True),
            (self._copy_from_owner, len(self.residents) > 1),
        ]
        rounds = tuple(
            tuple(move for piece in self.pieces for move in stage(piece))
            for stage, needed in stages
            if needed
        )
        peers = tuple(member for member in self.group if member != self.replica)
        scratch_bytes = self.row_bytes * len(self.subtrees[self.hosts[self.replica]])
        return CollectivePlan(
            peers, rounds, scratch_bytes, reads_only_operands=False, shares=self._shares()
        )

    def _shares(self) -> Shares | None:
        """Two members gain nothing from standing in for each other, as both are running."""
        if len(self.residents) > 1 or len(self.group) <= 2:
            return None
        wholes = (Shard(0, operand, 0, nbytes) for operand, nbytes in enumerate(self.sizes))
        moves = [self._for_the_host(whole, self._tree(whole, self.group)) for whole in wholes]
        return Shares(self.group, self.group.index(self.replica), moves, self.pieces)

    def _delegate(self, piece: Shard, neighbour: int) -> int:
        """Who looks after a piece on the host where `neighbour` lives."""
        owner, residents = self.group[piece.position], self.residents[self.hosts[neighbour]]
        if self.hosts[owner] == self.hosts[neighbour]:
            return owner
        return residents[piece.position % len(residents)]

    def _is_foreign_delegate(self, piece: Shard) -> bool:
        return self._delegate(piece, self.replica) == self.replica != self.group[piece.position]

    def _partial(self, piece: Shard, subtree: Sequence[int]) -> Location:
        row = self.subtrees[self.hosts[subtree[0]]].index(subtree)
        offset = row * self.row_bytes + self.places[piece]
        return Location(self._delegate(piece, subtree[0]), 2 * self.operands, offset)

    def _result(self, piece: Shard, member: int) -> Location:
        return Location(member, self.operands + piece.operand, piece.offset)

    def _tree(self, piece: Shard, members: Sequence[int]) -> Source:
        """The reduction over some members, using the partial sums of other hosts."""
        host = self.hosts[members[0]]
        if len(members) == 1:
            return Location(members[0], piece.operand, piece.offset)
        if host != self.hosts[self.replica] and members in self.subtrees[host]:
            return self._partial(piece, members)
        half = left_count(len(members))
        return ReductionNode(self._tree(piece, members[:half]), self._tree(piece, members[half:]))

    def _reduce_subtrees(self, piece: Shard) -> Iterator[Move]:
        if self._is_foreign_delegate(piece):
            for subtree in self.subtrees[self.hosts[self.replica]]:
                source = self._tree(piece, subtree)
                yield Move(self._partial(piece, subtree), source, piece.nbytes, piece.operand)

    def _reduce_share(self, piece: Shard) -> Iterator[Move]:
        if self.group[piece.position] == self.replica:
            yield self._for_the_host(piece, self._tree(piece, self.group))

    def _copy_from_owner(self, piece: Shard) -> Iterator[Move]:
        if self._is_foreign_delegate(piece):
            yield self._for_the_host(piece, self._result(piece, self.group[piece.position]))

    def _for_the_host(self, piece: Shard, source: Source) -> Move:
        neighbours = self.residents[self.hosts[self.replica]]
        copies = tuple(self._result(piece, other) for other in neighbours if other != self.replica)
        return Move(self._result(piece, self.replica), source, piece.nbytes, piece.operand, copies)
