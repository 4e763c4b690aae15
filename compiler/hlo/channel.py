"""The name of a channel, and which way it runs."""

import enum
from dataclasses import dataclass


class ChannelKind(enum.Enum):
    """Who sends and who receives."""

    DEVICE_TO_DEVICE = "device-to-device"
    HOST_TO_DEVICE = "host-to-device"
    DEVICE_TO_HOST = "device-to-host"


@dataclass(frozen=True)
class ChannelHandle:
    """A queue with one sender and one receiver. Replica r talks to replica r of the other end."""

    number: int
    kind: ChannelKind = ChannelKind.DEVICE_TO_DEVICE

    @property
    def with_host(self) -> bool:
        return self.kind is not ChannelKind.DEVICE_TO_DEVICE

    def __str__(self) -> str:
        return f"{self.kind.value} channel {self.number}"
