"""The events that go into the coordinator's core, and the actions that come out."""

from dataclasses import dataclass
from typing import TypeAlias

from replica.protocol.messages import Message, WorkerInfo


@dataclass(frozen=True)
class FromClient:
    message: Message


@dataclass(frozen=True)
class ClientLeft:
    """The client has gone. Its runs and programs go too, so that the next finds a clean cluster."""


@dataclass(frozen=True)
class Joined:
    """A worker has taken a vacant device."""

    device: int
    worker: WorkerInfo


@dataclass(frozen=True)
class FromWorker:
    """A message from the device's current worker. The driver drops those of earlier ones."""

    device: int
    message: Message


@dataclass(frozen=True)
class Exited:
    """The device's worker is gone, whether or not it had joined."""

    device: int
    reason: str  # completes a sentence about the worker: "was killed by SIGKILL"


@dataclass(frozen=True)
class Busy:
    """The worker uses the CPU or waits for it, so its silence is not held against it."""

    device: int
    cpu_seconds: float = 0.0  # that it has had in all


@dataclass(frozen=True)
class Tick:
    """Nothing happened, but `Coordinator.next_deadline` has come."""


Event: TypeAlias = FromClient | ClientLeft | Joined | FromWorker | Exited | Busy | Tick


@dataclass(frozen=True)
class ToClient:
    message: Message


@dataclass(frozen=True)
class ToWorker:
    device: int
    message: Message


@dataclass(frozen=True)
class Kill:
    """End the worker, joined or not, before any later action, which assumes that it is gone."""

    device: int


@dataclass(frozen=True)
class Spawn:
    """Start a worker for a vacant device."""

    device: int


@dataclass(frozen=True)
class Log:
    level: int
    text: str
    logger: str = "replica.coordinator"


Action: TypeAlias = ToClient | ToWorker | Kill | Spawn | Log
