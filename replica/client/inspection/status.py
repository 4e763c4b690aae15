"""What every device of a cluster is doing."""

import textwrap
from dataclasses import dataclass

from replica.client.devices.cluster import Cluster
from replica.coordinator.diagnosis import describe
from replica.protocol.messages import Activity, GetStatus


@dataclass(frozen=True)
class DeviceStatus:
    """What one device was doing when it was asked.

    Attributes:
        ordinal: The number of the physical device.
        activity: "idle", "computing", "waiting", "silent" (no answer) or "vacant" (no worker).
        instruction: The feed, channel or collective that it waits in, or last reached.
        step: How often this run has reached that instruction.
        waits_for: "infeed", "outfeed", "collective", "send", "receive", "host" or None.
        peer: The replica that a collective waits for.
        description: All of that in one line, which is also how it prints.
    """

    ordinal: int
    activity: str
    instruction: str
    step: int
    waits_for: str | None
    peer: int | None
    description: str

    def __str__(self) -> str:
        return self.description

    def __repr__(self) -> str:
        return f"<DeviceStatus: {self}>"


@dataclass(frozen=True)
class ClusterStatus:
    """What every device is doing. It prints as one line for each.

    Attributes:
        devices: The status of each physical device, by ordinal.
        data_bytes: For each device handle, the bytes that its `GlobalData` take on each replica.
    """

    devices: tuple[DeviceStatus, ...]
    data_bytes: tuple[int, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.devices))

    def __repr__(self) -> str:
        return f"<ClusterStatus\n{textwrap.indent(str(self), '  ')}>"


def query_status(cluster: Cluster) -> ClusterStatus:
    activities = cluster.session.call(GetStatus)
    devices = tuple(_device_status(cluster, *numbered) for numbered in enumerate(activities))
    return ClusterStatus(devices, tuple(device.allocator.used_bytes for device in cluster.logical))


def _device_status(cluster: Cluster, ordinal: int, activity: Activity) -> DeviceStatus:
    is_spare = ordinal >= len(cluster.logical) * cluster.replicas
    name = f"spare device {ordinal}" if is_spare else cluster.assignment.describe(ordinal)
    return DeviceStatus(
        ordinal,
        activity.state.value,
        activity.instruction,
        activity.step,
        activity.wait.name.lower() if activity.wait else None,
        activity.peer,
        f"{name} {describe(activity)}",
    )
