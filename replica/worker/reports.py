"""Puts a device's status record into the words of the user's program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from compiler.errors import (
    DeadlockError,
    FailedPreconditionError,
    InvalidArgumentError,
    ReplicaError,
    ReplicaLostError,
)
from compiler.hlo.shape import Shape
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from replica.protocol.messages import Activity, DeviceState, Failure, Wait
from transport.status import Code, DeviceStatus

_WAITS = {
    Entry.INFEED: Wait.INFEED,
    Entry.OUTFEED: Wait.OUTFEED,
    Entry.COLLECTIVE: Wait.COLLECTIVE,
    Entry.SEND: Wait.SEND,
    Entry.RECEIVE: Wait.RECEIVE,
    Entry.HOST_CALL: Wait.HOST,
}


class _Peekable(Protocol):
    def peek(self) -> Shape | None: ...


class Inspectable(Protocol):
    """A worker, real or simulated."""

    def source(self, site: Site) -> _Peekable:
        """The queue that an infeed or a receive reads."""

    def status(self) -> DeviceStatus: ...


def _site(sites: Sequence[Site], index: int | None) -> Site | None:
    return sites[index] if index is not None and index < len(sites) else None


def activity(status: DeviceStatus, sites: Sequence[Site], stuck: bool = False) -> Activity:
    state, site = DeviceState[status.state.name], _site(sites, status.site)
    if site is None or state is DeviceState.IDLE:
        return Activity(state)
    if state is DeviceState.COMPUTING:
        return Activity(state, site.label, status.visits)
    return _waiting(status, site, stuck)


def interrupted(status: DeviceStatus, sites: Sequence[Site]) -> Activity:
    """Like `activity`, but it also says where a run that has ended got to."""
    present, site = activity(status, sites), _site(sites, status.site)
    if site is None or present.state is not DeviceState.IDLE:
        return present
    if status.code is Code.MISMATCH:
        return _waiting(status, site, stuck=True)
    return replace(present, instruction=site.label, step=status.visits)


def _waiting(status: DeviceStatus, site: Site, stuck: bool) -> Activity:
    wait = Wait.HOST if site.with_host else _WAITS[site.entry]
    peer = status.peer if wait is Wait.COLLECTIVE else None
    return Activity(DeviceState.WAITING, site.label, status.visits, wait, peer, site.channel, stuck)


def explain(
    worker: Inspectable,
    sites: Sequence[Site],
    raised: BaseException | None,
    hosts: Mapping[str, str],
) -> ReplicaError:
    """Why the last run failed. `raised` is what a host call last raised; `hosts` is by address."""
    status = worker.status()
    site = _site(sites, status.site)
    if site is None:
        return FailedPreconditionError(f"the program could not run ({status.code.name})")
    place = f"{site.label}, step {status.visits}"
    if status.code is Code.MISMATCH:
        other = _site(sites, status.peer_site)
        return DeadlockError(
            f"deadlock: mismatched collectives: it is in {place}, while replica {status.peer} is "
            f"in {other.label if other else 'another'}"
        )
    if status.code is Code.HOST_CALL_FAILED and raised:
        failure = Failure.of(raised)
        return replace(failure, text=f"{place}: {failure.text}").error()
    if status.code is Code.UNREACHABLE:
        [host] = {hosts[word] for word in str(raised).split() if word in hosts} or ["another host"]
        peer = "the sender" if status.peer is None else f"replica {status.peer}"
        return ReplicaLostError(f"{place}: cannot reach {peer} on {host}: {raised}")
    if status.code is Code.WRONG_SHAPE:
        return InvalidArgumentError(f"{place}: {_wrong_shape(worker, site)}")
    events = {Code.CLOSED: "is closed and empty", Code.RESET: "was reset"}
    if status.code in events:
        return FailedPreconditionError(f"{place}: {_queue_name(site)} {events[status.code]}")
    return FailedPreconditionError(f"{place}: the run failed ({status.code.name})")


def _queue_name(site: Site) -> str:
    is_feed = site.entry in (Entry.INFEED, Entry.OUTFEED)
    return f"the {site.entry.value} queue" if is_feed else f"channel {site.channel}"


def _wrong_shape(worker: Inspectable, site: Site) -> str:
    found = worker.source(site).peek() or "a value of another shape"  # it may have been reset since
    return (
        f"expected {site.shape} from {_queue_name(site)}, got {found}. The value is still there; "
        "run a program that takes it, or call reset_device()"
    )
