"""Everything that the client, the coordinator and the workers say to each other.

A message with a `request` number is answered by exactly one `Succeeded` or `Failed` with that
number. The coordinator passes some of the client's messages on, under numbers of its own.

A value has the same heap offset on every replica of its device handle, so one `Launch` serves all.
"""

from __future__ import annotations

import enum
from typing import Any, TypeAlias

from compiler import errors
from compiler.hlo.shape import Shape
from compiler.numpy_errors import error_named
from compiler.runtime.serialization import Payload as Payload
from transport.messages.wire import TypedMessage

QueueName: TypeAlias = str | int  # "infeed", "outfeed" or a channel's number
HeapRange: TypeAlias = tuple[int, int]  # an offset and a size, in bytes


class Message(TypedMessage):
    """The base of the messages below, each of which is a frozen dataclass."""


class Failure(Message):
    """A `ReplicaError` in a message: the name of its class, and its text."""

    kind: str
    text: str

    @staticmethod
    def of(error: BaseException) -> Failure:
        if isinstance(error, errors.ReplicaError):
            return Failure(type(error).__name__, str(error))
        kind = errors.ResourceExhaustedError if isinstance(error, MemoryError) else None
        return Failure((kind or errors.ReplicaError).__name__, f"{type(error).__name__}: {error}")

    def error(self) -> errors.ReplicaError:
        return error_named(self.kind)(self.text)


class WorkerInfo(Message):
    """A worker's process, its machine, and how to reach it."""

    host: str
    pid: int
    target: str  # the newest CPU target that it runs
    threads: int
    cores: int  # usable on its host
    memory_bytes: int  # usable on its host
    heap_bytes: int
    locator: str  # of its shared memory, for processes on its host
    address: str = ""  # for workers on other hosts
    cpus: bytes = b""  # a little-endian mask of those that it may run on


class DeviceState(enum.Enum):
    IDLE = "idle"
    COMPUTING = "computing"
    WAITING = "waiting"
    SILENT = "silent"  # its worker does not answer
    VACANT = "vacant"  # it has no worker


class Wait(enum.Enum):
    """What a program can wait for."""

    INFEED = "its infeed queue"
    OUTFEED = "room in its outfeed queue"
    COLLECTIVE = "a collective"
    SEND = "room in a channel"
    RECEIVE = "a value from a channel"
    HOST = "the client"


class Activity(Message):
    """What a device is doing. `instruction` is the feed, channel or collective last reached."""

    state: DeviceState
    instruction: str = ""
    step: int = 0  # how often this run has reached it
    wait: Wait | None = None
    peer: int | None = None  # the replica waited for
    channel: int = 0
    stuck: bool = False  # in this one wait since the previous probe, and still unable to go on
    host: str = ""  # of its worker; the coordinator adds it


class RunTiming(Message):
    """What a run took on one device."""

    nanoseconds: int
    cycles: int
    consumed: tuple[Consumed, ...] = ()


class Consumed(Message):
    """A value that a recorded run took in, from a queue or a callback."""

    site: int
    leaves: tuple[Payload, ...]


class FileColumn(Message):
    """One array of a `.npy` or `.npz` file, with a checksum to show that a host has that file."""

    path: str
    number: int
    version: str  # the inode, size and change time of the client's file
    checksum: int  # of the whole file's shapes and a sample of its rows
    min_copy_age_seconds: float  # an age, not a time, as hosts' clocks need not agree


class Values(Message):
    """`count` values of one shape. Each leaf holds them all, row-major, one after another."""

    shape: Shape
    count: int
    leaves: tuple[Any, ...]  # arrays or `GatheredRows` in their own process, else payloads


# Answers.


class Succeeded(Message):
    request: int
    results: tuple[Message, ...] = ()


class Failed(Message):
    request: int
    failure: Failure


# From the client to the coordinator.


class Connect(Message):
    """A client in another process asks for the cluster, and says `Shutdown` when it leaves."""


class AwaitWorkers(Message):
    """Asks for a `MembershipUpdate`, once the device handle has all its workers."""

    request: int
    handle: int
    lists_all: bool = False  # the workers of every device, and not only this handle's


class Spread(Message):
    """Lets a device handle's replicas leave crowded hosts. If any do, `WorkerLost` comes first."""

    request: int
    handle: int
    hindrance: str = ""  # why they must not, for the log


class Load(Message):
    """Gives a program to every worker that can run it, now and in future."""

    request: int
    slot: int
    program: Payload
    sends: tuple[int, ...] = ()  # its device-to-device channels
    receives: tuple[int, ...] = ()
    recorded: bool = False  # for snapshots
    members: tuple[int, ...] = ()  # the replica that runs each of the program's; empty for all
    target: str = ""  # of its code
    memory_bytes: int = 0  # that a run takes on each member

    def runs_on(self, replica: int) -> bool:
        return not self.members or replica in self.members

    def replica_id(self, replica: int) -> int:
        """The number by which the program knows a member."""
        return self.members.index(replica) if self.members else replica


class Unload(Message):
    slot: int


class Launch(Message):
    """One program on its members among the replicas of one device handle."""

    handle: int
    epoch: int  # of the device handle, when the arguments were put there
    number: int  # above that of every earlier run
    slot: int
    seed: int
    results: bytes  # the heap offset of each leaf, as a u64
    arguments: bytes  # likewise
    counters: int | None = None  # a heap offset, as is the next
    events: int = -1  # a traced program's event ring
    already_started: bool = False  # by the client, through shared memory


class SubmitRun(Message):
    """Queues launches to start together. Answered with a `RunTiming` per launch and member."""

    request: int
    launches: tuple[Launch, ...]
    timeout: float | None = None
    elapsed: float = 0.0  # of the timeout
    uses_queues: bool = False  # if so, and it fails after starting, `Paused` precedes the answer


class Cancel(Message):
    """Stops a run, or takes it out of the queue."""

    run: int  # its request
    failure: Failure | None = None  # to answer it with


class Resume(Message):
    """Lets the device handles of a failed run start others again, after `Paused`."""

    run: int


class Reset(Message):
    """Ends the device handle's runs and empties its queues."""

    request: int
    handle: int
    kept: tuple[QueueName, ...] = ()  # queues that hold another handle's values


class GetStatus(Message):
    """Asks for the `Activity` of each device."""

    request: int


class DeviceRequest(Message):
    """Has a worker do one of the operations below, for a client that cannot reach its memory."""

    request: int
    device: int
    operation: Message


class Write(Message):
    """Fills ranges of the heap, whose bytes follow each other in `data`."""

    ranges: tuple[HeapRange, ...]
    data: Payload


class Read(Message):
    """Reads ranges of the heap. Answered with a `Write` that holds their bytes."""

    ranges: tuple[HeapRange, ...]


class Hash(Message):
    """Hashes ranges of the heap, one after another. Answered with a `Digest`."""

    ranges: bytes  # the offset and size of each, as u64s


class Digest(Message):
    digest: bytes


class Release(Message):
    """Gives free pages of the heap back to the system."""

    offset: int
    size: int


class Enqueue(Message):
    """Puts values in a queue. Answered with `Values`, without leaves, that count those put."""

    token: int  # names it in an `Interrupt`
    queue: QueueName
    values: Values
    timeout: float | None


class Dequeue(Message):
    """Takes values from a queue. Answered with `Values`, or nothing if the timeout ran out."""

    token: int
    queue: QueueName
    shape: Shape | None
    at_least: int
    limit: int
    timeout: float | None


class OpenSource(Message):
    """Tells a worker of data that it is to read for itself: shards, or else columns of files."""

    key: int
    replica: int
    replicas: int
    shards: Payload  # their description, which may hold credentials
    files: tuple[FileColumn, ...] = ()


class CloseSource(Message):
    key: int


class Feed(Message):
    """Puts a header and then any batches in the infeed. Answered once all are in."""

    token: int
    header: Values
    batches: Values | None
    source: int | None  # if given, the one leaf of `batches` has their positions in it


class Interrupt(Message):
    """Ends the wait of an `Enqueue`, a `Feed` or a `Dequeue`."""

    token: int


class CloseInfeed(Message):
    pass


class CountQueues(Message):
    """Asks for a `QueueCount` of each queue."""

    queues: tuple[QueueName, ...]


class QueueCount(Message):
    held: int
    taken: int  # since the last reset
    front: Shape | None = None  # without layouts


class EmptyQueues(Message):
    queues: tuple[QueueName, ...]


class DeferTermination(Message):
    """Has a worker outlive SIGTERM until `AllowTermination`. Answered when either comes."""

    token: int


class AllowTermination(Message):
    token: int


class SetLogLevel(Message):
    level: int


class SetTiming(Message):
    """A client's own settings, which last until it leaves. Workers are told the heartbeat."""

    heartbeat_seconds: float | None = None
    stall_seconds: float | None = None
    join_seconds: float | None = None
    spare_seconds: float | None = None


# From the coordinator to the client.


class Welcome(Message):
    """Answers a `Connect`."""

    refusal: str  # why to try again later, such as "has 1 of its 2 workers"; empty if accepted
    shares_memory: bool = False  # the client is to map the memory of the workers


class MembershipUpdate(Message):
    """The workers of a device handle by replica, or those of all devices by ordinal."""

    replicas: int
    workers: tuple[WorkerInfo | None, ...]
    epoch: int = 0  # of the device handle asked about
    last_run: int = 0  # a new client numbers its launches from here


class WorkerLost(Message):
    """A worker is gone, and with it all data on its device handle. Sent before anything is stopped.

    Once the client has handled this, it launches nothing more on the old workers.
    """

    handle: int
    epoch: int  # the new one
    failure: Failure


class Paused(Message):
    """A failed run's device handles start nothing more until the client says `Resume`."""

    run: int


class Heartbeat(Message):
    """Tells the client every few seconds that the coordinator lives, and to release idle memory.

    Workers and remote clients send it too. One that has been given up gets a bare `Failure` back.
    """


# From the coordinator to a worker.


class Prepare(Message):
    """Readies an idle worker for runs: at first, and after anything went wrong."""

    request: int
    device: int
    roster: bytes  # of its device handle; see `replica.protocol.roster`
    neighbours: bytes  # the workers on its host, itself included
    empty_channels: tuple[int, ...] = ()
    empty_queues: bool = False
    forget_client: bool = False  # drop its programs and data too
    kept: tuple[QueueName, ...] = ()  # even if `empty_queues`


class StartRun(Message):
    """Starts a launch, or watches one already started. Answered with a `RunTiming` if it ends."""

    request: int
    launch: Launch


class RouteChannel(Message):
    """Tells the receiver of a channel where its sender is."""

    channel: int
    sender: WorkerInfo


class StopRun(Message):
    """Stops any run. Answered, once nothing runs, with the `Activity` that it interrupted."""

    request: int


class ProbeWorker(Message):
    """The heartbeat. Answered with an `Activity`."""

    request: int


class Shutdown(Message):
    pass


# Between the coordinator and a host's agent, which starts and ends the workers there.


class Offer(Message):
    """Devices on one host. An agent repeats it as its heartbeat."""

    name: str  # unlike any other offer's
    host: str
    devices: int
    target: str  # the newest CPU target that the host runs
    memory_bytes: int  # usable on the host
    worker_bytes: int = 0  # that a worker takes before it does anything
    is_agent: bool = True  # or else it stands for one worker that was started by itself


class StartWorker(Message):
    name: str  # for its `Hello`


class KillWorkers(Message):
    """Ends an agent's worker, or all of them if no name is given. No exit is reported."""

    name: str = ""


class WorkerExited(Message):
    name: str
    reason: str  # completes a sentence about the worker


class WorkersBusy(Message):
    """These of an agent's workers have used the CPU in the last second, or wait for it."""

    names: tuple[str, ...]


# From a worker.


class Fragment(Message):
    """One wire part of a large message. The coordinator sends its client these too."""

    part: Payload
    is_last: bool


class Hello(Message):
    """A worker asks for a device."""

    name: str  # unlike any other worker's; a launcher knows its workers by it
    worker: WorkerInfo


class LogMessage(Message):
    level: int
    logger: str
    text: str


class Callback(Message):
    """A running program calls a function of the client, which answers with `CallbackResult`."""

    device: int
    number: int
    slot: int
    site: int
    operands: tuple[Payload, ...]


class CallbackResult(Message):
    """The client's answer to a `Callback`."""

    device: int
    number: int
    results: tuple[Payload, ...] = ()
    failure: Failure | None = None
