"""The name of a channel, and which way it runs."""

import enum
from dataclasses import dataclass

from compiler.errors import InvalidArgumentError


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

    def __post_init__(self) -> None:
        if type(self.number) is not int or not 0 <= self.number < 1 << 62:
            raise InvalidArgumentError(f"a channel's number is in [0, 2**62), got {self.number!r}")

    @property
    def with_host(self) -> bool:
        """Whether one end is the client."""
        return self.kind is not ChannelKind.DEVICE_TO_DEVICE

    def __str__(self) -> str:
        return f"{self.kind.value} channel {self.number}"
