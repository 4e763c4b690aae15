"""Turns a device's status into activities and errors that name the user's instructions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from compiler import errors
from compiler.hlo.shape import Shape
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from replica.protocol.messages import Activity, DeviceState, Failure, Wait
from transport.status import Code, ExecutorStatus

_WAITS = {
    Entry.INFEED: Wait.INFEED,
    Entry.OUTFEED: Wait.OUTFEED,
    Entry.COLLECTIVE: Wait.COLLECTIVE,
    Entry.START: Wait.COLLECTIVE,
    Entry.SEND: Wait.SEND,
    Entry.RECEIVE: Wait.RECEIVE,
    Entry.HOST_CALL: Wait.HOST,
}


def _site(sites: Sequence[Site], index: int | None) -> Site | None:
    return sites[index] if index is not None and index < len(sites) else None


def activity(status: ExecutorStatus, sites: Sequence[Site], stuck: bool = False) -> Activity:
    """What a device is doing, as the answer to a probe."""
    state, site = DeviceState[status.state.name], _site(sites, status.site)
    if site is None or state is DeviceState.IDLE:
        return Activity(state)
    if state is DeviceState.COMPUTING:
        return Activity(state, site.label, status.visits)
    return _waiting_activity(status, site, site.label, stuck)


def final_activity(status: ExecutorStatus, sites: Sequence[Site]) -> Activity:
    """What a device was doing when it was told to stop, or where its run had ended."""
    present, site = activity(status, sites), _site(sites, status.site)
    if site is None or present.state is not DeviceState.IDLE:
        return present
    if status.code is Code.MISMATCH:
        label = _distinct_label(sites, status.site, status.peer_site)
        return _waiting_activity(status, site, label, stuck=True)
    return replace(present, instruction=site.label, step=status.visits)


def _waiting_activity(status: ExecutorStatus, site: Site, label: str, stuck: bool) -> Activity:
    wait = Wait.HOST if site.with_host else _WAITS[site.entry]
    peer = status.peer if wait is Wait.COLLECTIVE else None
    return Activity(DeviceState.WAITING, label, status.visits, wait, peer, site.channel, stuck)


def run_error(
    status: ExecutorStatus,
    sites: Sequence[Site],
    raised: BaseException | None,
    peek: Callable[[Site], Shape | None],
    hosts: Mapping[str, str],
) -> errors.ReplicaError:
    """The error that says why a run failed.

    Args:
        raised: What a host call or the network last raised.
        peek: Gives the shape of the next value in the queue that a site reads.
        hosts: The host of each address that it may have failed to reach.
    """
    site = _site(sites, status.site)
    if site is None:
        return errors.FailedPreconditionError(f"the program could not run ({status.code.name})")
    place = f"{site.label}, step {status.visits}"
    is_feed = site.entry in (Entry.INFEED, Entry.OUTFEED)
    queue = f"the {site.entry.value} queue" if is_feed else f"channel {site.channel}"
    match status.code:
        case Code.MISMATCH:
            return errors.DeadlockError(
                "deadlock: mismatched collectives: it is in "
                f"{_distinct_label(sites, status.site, status.peer_site)}, step {status.visits}, "
                f"while replica {status.peer} is in "
                f"{_distinct_label(sites, status.peer_site, status.site)}"
            )
        case Code.HOST_CALL_FAILED if raised:
            failure = Failure.of(raised)
            return replace(failure, text=f"{place}: {failure.text}").error()
        case Code.UNREACHABLE:
            named = (hosts[word] for word in str(raised).split() if word in hosts)
            peer = "the sender" if status.peer is None else f"replica {status.peer}"
            host = next(named, "another host")
            return errors.ReplicaLostError(f"{place}: cannot reach {peer} on {host}: {raised}")
        case Code.WRONG_SHAPE:
            found = peek(site) or "a value of another shape"  # the queue may have been reset since
            return errors.InvalidArgumentError(
                f"{place}: expected {site.shape} from {queue}, got {found}. The value is still "
                "there; run a program that takes it, or call reset_device()"
            )
        case Code.CLOSED:
            return errors.FailedPreconditionError(f"{place}: {queue} is closed and empty")
        case Code.RESET:
            return errors.FailedPreconditionError(f"{place}: {queue} was reset")
    return errors.FailedPreconditionError(f"{place}: the run failed ({status.code.name})")


def _distinct_label(sites: Sequence[Site], index: int | None, other_index: int | None) -> str:
    """A collective's label, with its details if another on the same source line has that too."""
    site, other = _site(sites, index), _site(sites, other_index)
    if site is None:
        return "another"
    if other is None or other.label != site.label:
        return site.label
    number = 1 + sum(earlier.entry is Entry.COLLECTIVE for earlier in sites[:index])
    operands = ", ".join(map(str, site.operands))
    work = f"{site.reducer} of {operands}" if site.reducer else operands
    return f"{site.label} [collective {number}: {work}]"
