"""Plans the barrier of a host with many members, in two levels.

Members report to the first of their *team*, those exchange what they have heard, and each then
tells its team. So a member signals a number of peers that grows only as the square root of all.
Each member has an *entry*, and every step passes on a range of the entries.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

MAX_FLAT_MEMBERS = 16  # for so few, signalling each is quicker than three hops


class Signal(NamedTuple):
    """Sends some entries to a peer, or waits for them."""

    peer: int
    sends: bool
    entries: range


def two_level_barrier(members: Sequence[int], replica: int) -> list[Signal]:
    """One member's steps. It sends to each of its peers once, and waits for each once."""
    everyone, width = range(len(members)), 1 << len(members).bit_length() // 2
    teams = [everyone[first : first + width] for first in everyone[::width]]
    position = members.index(replica)
    team = teams.pop(position // width)
    if position != team.start:
        first = members[team.start]
        return [Signal(first, True, range(position, position + 1)), Signal(first, False, everyone)]
    return [
        *(Signal(members[other], False, range(other, other + 1)) for other in team[1:]),
        *(Signal(members[other.start], True, team) for other in teams),
        *(Signal(members[other.start], False, other) for other in teams),
        *(Signal(members[other], True, everyone) for other in team[1:]),
    ]
