"""Channel handles, which name the queues that send and recv use."""

import enum
from dataclasses import dataclass

from compiler.errors import InvalidArgumentError


class ChannelKind(enum.Enum):
    """The direction of a channel: between two computations, or to or from the client."""

    DEVICE_TO_DEVICE = "device-to-device"
    HOST_TO_DEVICE = "host-to-device"
    DEVICE_TO_HOST = "device-to-host"


@dataclass(frozen=True)
class ChannelHandle:
    """The name of a channel: a queue with one sender and one receiver.

    Between two computations, replica r sends to replica r of the other.
    """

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
