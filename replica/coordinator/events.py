"""The events that go into the coordinator's core, and the actions that come out."""

from replica.protocol.messages import Message, Offer, WorkerInfo
from transport.messages.wire import TypedMessage


class Event(TypedMessage):
    """Something that the driver tells the core. Each subclass is a frozen dataclass."""


class FromClient(Event):
    message: Message


class ClientLeft(Event):
    """The client has gone. Its runs and programs go too, so that the next finds a clean cluster."""


class Joined(Event):
    """A worker has taken a vacant device."""

    device: int
    worker: WorkerInfo


class FromWorker(Event):
    """A message from the device's current worker. The driver drops those of earlier ones."""

    device: int
    message: Message


class Exited(Event):
    """The device's worker is gone, whether or not it had joined."""

    device: int
    reason: str  # completes a sentence about the worker: "was killed by SIGKILL"


class Busy(Event):
    """The worker uses the CPU or waits for it, so its silence is not held against it."""

    device: int
    cpu_seconds: float = 0.0  # that it has had in all


class OfferMade(Event):
    offer: Offer


class OfferEnded(Event):
    """An agent is gone, and its workers with it, or a worker that stood by has fallen silent."""

    name: str
    reason: str  # completes a sentence about each worker


class Tick(Event):
    """Nothing happened, but `Coordinator.next_deadline` has come."""


class Action(TypedMessage):
    """Something that the core tells the driver to do."""


class ToClient(Action):
    message: Message


class ToWorker(Action):
    device: int
    message: Message


class Kill(Action):
    """End the worker, joined or not, before any later action, which assumes that it is gone."""

    device: int


class Spawn(Action):
    """Start a worker for a vacant device."""

    device: int
    offer: str = ""  # the name of the one to use; none if the device has no home, or needs none


class Log(Action):
    level: int
    text: str
    logger: str = "replica.coordinator"
