"""A device's status, the codes that a run ends with, and the test for a device that is stuck."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from compiler.runtime import abi


class Code(enum.IntEnum):
    """How a run, or one operation in it, ended."""

    OK = abi.OK
    ABORTED = abi.ABORTED
    CLOSED = 2  # the queue is closed, and for a reader also empty
    WRONG_SHAPE = 3  # the value at the front of the queue stays there
    MISMATCH = 4  # a peer is at another collective
    HOST_CALL_FAILED = 5
    UNBOUND = 6  # the launch named no bound program
    RESET = 7  # the queue was reset during the wait
    TIMED_OUT = 8  # only the host's waits have a limit
    BUSY = 9  # the device has not finished its last run
    UNREACHABLE = 10  # a peer on another host does not respond, or messages were lost


class ExecutorState(enum.IntEnum):
    """What a device's thread is doing."""

    IDLE = 0
    COMPUTING = 1
    WAITING = 2  # asleep at a site; shorter waits count as computing


@dataclass(frozen=True)
class ExecutorStatus:
    """A snapshot of one device. After a failure, `site`, `peer` and `peer_site` say where."""

    run: int
    state: ExecutorState
    code: Code  # of the last run that ended
    site: int | None  # the last one entered, as an index into `Program.sites`
    peer: int | None  # the replica that a collective waits for
    peer_site: int | None  # where that replica is, after a mismatch
    visits: int  # to `site` in this run, this one included
    progress: int  # changes whenever a site is entered or a sleep ends well
    sleeps: int  # how often the device has checked, found nothing and gone back to sleep


def is_stuck(before: ExecutorStatus, after: ExecutorStatus) -> bool:
    """Whether a device stayed in one wait, and checked again in between without success.

    One sleep might follow a check made before the first snapshot, so it takes two. A stopped or
    starved process counts none, and so is never called stuck. A deadlock is proved when this holds
    for every unfinished device, twice in a row, between three rounds of snapshots.
    """
    return (
        before.state is after.state is ExecutorState.WAITING
        and (before.run, before.progress) == (after.run, after.progress)
        and after.sleeps >= before.sleeps + 2
    )
