"""Says what each replica is doing, and proves when some can never go on."""

from collections.abc import Collection, Mapping

from placer.assignment import DeviceAssignment
from replica.protocol.messages import Activity, DeviceState, Wait


def describe(activity: Activity, *, idle: str = "is idle") -> str:
    """Completes a sentence about a replica."""
    place = f"{activity.instruction}, step {activity.step}"
    if activity.state is DeviceState.WAITING and activity.wait:
        return f"waits for {_awaited(activity, activity.wait)} in {place}"
    doing = {
        DeviceState.IDLE: idle,
        DeviceState.SILENT: "does not answer",
        DeviceState.VACANT: "has no worker",
    }.get(activity.state, "is computing")
    return f"{doing}; it last reached {place}" if activity.instruction else doing


def _awaited(activity: Activity, wait: Wait) -> str:
    if wait is Wait.COLLECTIVE:
        return "its peers" if activity.peer is None else f"replica {activity.peer}"
    if wait is Wait.HOST and activity.channel:
        return f"the client on channel {activity.channel}"
    return str(wait.value).replace("a channel", f"channel {activity.channel}")


def tabulate(assignment: DeviceAssignment, activities: Mapping[int, Activity]) -> str:
    """A line for each device of a run, to follow a headline."""
    return "".join(
        f"\n  {assignment.describe(device)} {describe(activity, idle='has finished')}"
        for device, activity in sorted(activities.items())
    )


def deadlocked(waits_for: Mapping[int, Collection[int]]) -> set[int]:
    """The largest set of waiters in which all who could release any member are members too.

    `waits_for` maps each device that is certainly blocked to those that might yet release it.
    """
    waited_for_by: dict[int, list[int]] = {}
    for device, others in waits_for.items():
        for other in others:
            waited_for_by.setdefault(other, []).append(device)
    members = set(waits_for)
    moving = [device for device in waited_for_by if device not in members]
    while moving:
        released = members.intersection(waited_for_by.get(moving.pop(), ()))
        members -= released
        moving += released
    return members
