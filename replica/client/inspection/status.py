"""What every device of a cluster is doing."""

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceStatus:
    """One device, at the moment when it was asked.

    Attributes:
        activity: "idle", "computing", "waiting", "silent" (no answer) or "vacant" (no worker).
        instruction: The feed, channel or collective that it waits in, or last reached.
        step: How often this run has reached that instruction.
        waits_for: "infeed", "outfeed", "collective", "send", "receive", "host" or None.
        peer: The replica that a collective waits for.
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
        data_bytes: For each device handle, what its `GlobalData` take on each replica.
    """

    devices: tuple[DeviceStatus, ...]
    data_bytes: tuple[int, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.devices))

    def __repr__(self) -> str:
        return f"<ClusterStatus\n{textwrap.indent(str(self), '  ')}>"
