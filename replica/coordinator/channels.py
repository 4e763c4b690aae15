"""`ChannelRouter`: which device handles hold the two ends of each channel between devices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from compiler.errors import FailedPreconditionError
from replica.coordinator.jobs import Job, ReplicaSet
from replica.coordinator.membership import Membership
from replica.protocol.messages import Failure, Load, RouteChannel


class ChannelRouter:
    """Keeps each channel to one sender and one receiver, and tells receivers where senders are."""

    def __init__(self, members: Membership, programs: Mapping[int, Load]) -> None:
        self._members, self._programs = members, programs
        self._senders: dict[int, ReplicaSet] = {}  # by channel; values wait on their devices
        self._ends: dict[tuple[int, str], tuple[Job, ReplicaSet]] = {}  # the latest job to use each

    def take_ends(self, job: Job) -> Failure | None:
        """Reserves a job's channel ends, or returns why it cannot have them.

        A second sender's values would never be read, and two receivers would race for them.
        """
        ends = [
            ((channel, role), replica_set)
            for replica_set, program in job.programs(self._programs)
            for role, channels in (("sender", program.sends), ("receiver", program.receives))
            for channel in channels
        ]
        taken: dict[tuple[int, str], tuple[Job, ReplicaSet]] = {}
        for end, replica_set in ends:
            holder, other = taken.get(end) or self._ends.get(end) or (job, replica_set)
            if other is not replica_set and not holder.failure:
                return _shared_end(*end, other, replica_set)
            taken[end] = job, replica_set
        self._ends |= taken
        return None

    def release_ends(self, job: Job) -> None:
        self._ends = {end: held for end, held in self._ends.items() if held[0] is not job}

    def connect(self, started: Job, replica_sets: Iterable[ReplicaSet]) -> None:
        """Routes each of the job's channels, whichever of its two ends has started first."""
        for replica_set, program in started.programs(self._programs):
            self._senders |= dict.fromkeys(program.sends, replica_set)
        for replica_set in replica_sets:
            for receiver, program in (
                replica_set.job.programs(self._programs) if replica_set.job else ()
            ):
                for channel in program.receives if receiver is replica_set else ():
                    sender = self._senders.get(channel)
                    if sender and started in (sender.job, replica_set.job):
                        self._route(channel, sender, replica_set)

    def _route(self, channel: int, sender: ReplicaSet, receiver: ReplicaSet) -> None:
        for source, target in zip(sender.devices, receiver.devices):
            if worker := self._members.records[source].worker:
                self._members.send_to_workers([target], RouteChannel(channel, worker))

    def discard_between(self, failed: Job) -> None:
        """Schedules the emptying of the channels between the programs of a failed job.

        That is done at both ends, since a receiver on another host fetches values ahead.
        """
        programs = list(failed.programs(self._programs))
        between = {channel for _, program in programs for channel in program.receives}
        between &= {channel for _, program in programs for channel in program.sends}
        for replica_set, program in programs:
            replica_set.empty_channels |= between & {*program.sends, *program.receives}

    def lose_sender(self, replica_set: ReplicaSet, jobs: Iterable[Job]) -> list[Job]:
        """Forgets a set whose queues were lost, and returns the jobs that would wait for them."""
        sent = {channel for channel, sender in self._senders.items() if sender is replica_set}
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
