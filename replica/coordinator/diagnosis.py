"""Puts what each replica is doing into words, for errors, warnings and `Client.status`."""

from collections.abc import Mapping

from placer.assignment import DeviceAssignment
from replica.protocol.messages import Activity, DeviceState, Wait


def describe(activity: Activity, *, idle: str = "is idle") -> str:
    """The rest of a sentence that begins with a replica's name."""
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
