"""Who holds the two ends of each channel between devices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from compiler.errors import FailedPreconditionError
from replica.coordinator.jobs import Job, ReplicaSet
from replica.coordinator.membership import Membership
from replica.protocol.messages import Failure, Load, RouteChannel


class Channels:
    def __init__(self, members: Membership, programs: Mapping[int, Load]) -> None:
        self._members, self._programs = members, programs
        self._senders: dict[int, ReplicaSet] = {}  # by channel; values wait on their devices
        self._ends: dict[tuple[int, str], tuple[Job, ReplicaSet]] = {}  # the latest job to use each

    def take_ends(self, job: Job) -> Failure | None:
        """A second sender's values would never be read, and two receivers would race for them."""
        ends = [
            ((channel, role), team)
            for team, program in job.programs(self._programs)
            for role, channels in (("sender", program.sends), ("receiver", program.receives))
            for channel in channels
        ]
        taken: dict[tuple[int, str], tuple[Job, ReplicaSet]] = {}
        for end, team in ends:
            holder, other = taken.get(end) or self._ends.get(end) or (job, team)
            if other is not team and not holder.failure:
                return _shared_end(*end, other, team)
            taken[end] = job, team
        self._ends |= taken
        return None

    def release_ends(self, job: Job) -> None:
        self._ends = {end: held for end, held in self._ends.items() if held[0] is not job}

    def connect(self, started: Job, teams: Iterable[ReplicaSet]) -> None:
        """Introduces the two ends of each of the job's channels, whichever has started first."""
        for team, program in started.programs(self._programs):
            self._senders |= dict.fromkeys(program.sends, team)
        for team in teams:
            for receiver, program in team.job.programs(self._programs) if team.job else ():
                for channel in program.receives if receiver is team else ():
                    sender = self._senders.get(channel)
                    if sender and started in (sender.job, team.job):
                        self._introduce(channel, sender, team)

    def _introduce(self, channel: int, sender: ReplicaSet, receiver: ReplicaSet) -> None:
        for source, target in zip(sender.devices, receiver.devices):
            if worker := self._members.seats[source].worker:
                self._members.tell([target], RouteChannel(channel, worker))

    def discard_between(self, failed: Job) -> None:
        """Has the channels emptied that run from one of the job's programs to another.

        That is done at both ends, since a receiver on another host fetches values ahead.
        """
        programs = list(failed.programs(self._programs))
        between = {channel for _, program in programs for channel in program.receives}
        between &= {channel for _, program in programs for channel in program.sends}
        for team, program in programs:
            team.empty_channels |= between & {*program.sends, *program.receives}

    def lose_sender(self, team: ReplicaSet, jobs: Iterable[Job]) -> list[Job]:
        """What the team had sent is gone. These jobs receive from it, and would wait for ever."""
        sent = {channel for channel, sender in self._senders.items() if sender is team}
        self._senders = {c: sender for c, sender in self._senders.items() if c not in sent}
        return [
            job
            for job in jobs
            if any(sent.intersection(p.receives) for _, p in job.programs(self._programs))
        ]


def _shared_end(channel: int, role: str, first: ReplicaSet, second: ReplicaSet) -> Failure:
    error = FailedPreconditionError(
        f"channel {channel} can have one {role} at a time, but has one on device handle "
        f"{first.handle} and another on device handle {second.handle}; give each its own channel"
    )
    return Failure.of(error)
