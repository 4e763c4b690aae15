"""Runs a program while playing the host's end of its infeed and outfeed."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from compiler.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
)
from compiler.hlo.instruction import Computation, Instruction, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue, flatten, shape_of
from compiler.ops.communication.feeds import infeed
from compiler.ops.control import Call
from replica.api import Client, core_of
from replica.client.buffers.global_data import GlobalData
from replica.client.devices.queues import QueueId, WorkerQueues

_POLL_SECONDS = 0.005
_FEEDER_SECONDS = 0.5  # a feeder that outlasts the run by this much has data left

Batch = list[HostValue]  # by replica
Start = Callable[[], Future[GlobalData]]


def instructions_of(op: Op, module: Computation) -> list[Instruction]:
    return [i for each in module.walk() for i in each.instructions if i.op is op]


def infeeds_per_run(module: Computation) -> int | None:
    """None if a loop or a branch decides."""
    counts: dict[Computation, int | None] = {}
    for each in module.walk():
        parts = [
            counts[callee] if isinstance(i.op, Call) or counts[callee] == 0 else None
            for i in each.instructions
            for callee in i.called
        ]
        own = sum(i.op is infeed for i in each.instructions)
        counts[each] = None if None in parts else own + sum(filter(None, parts))
    return counts[module]


class Host:
    """Feeds batches to runs, and keeps all that they send to the outfeed."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._has_leftovers = False
        self._received: dict[Shape, list[list[HostValue]]] = defaultdict(
            lambda: [[] for _ in range(client.replicas)]
        )

    def run(self, start: Start, batches: Iterable[Batch] = (), *, last: bool = True) -> GlobalData:
        """One run. It fails if it reads past the `last` batches."""
        with ThreadPoolExecutor(1) as feeder:
            feeding = feeder.submit(self._feed, batches, last)
            try:
                result = self._drain_during(start())
                wait([feeding], _FEEDER_SECONDS)
            except BaseException:
                wait([feeding], _FEEDER_SECONDS)
                if feeding.done():
                    feeding.result()  # bad data, of which the run's failure is only the effect
                raise
            finally:
                if is_stuck := not feeding.done():
                    self._client.reset_device()
        if is_stuck:
            self._has_leftovers = True
        else:
            feeding.result()
        return result

    def run_repeatedly(self, start: Start, batches: Iterator[Batch], each: int) -> list[GlobalData]:
        """As many runs as the data allows, for a program that reads `each` batches."""
        results = []
        while chunk := list(itertools.islice(batches, each)):
            if len(chunk) < each:
                raise InvalidArgumentError(
                    f"a run reads {each} batches, but only {len(chunk)} are left for the last"
                )
            results.append(self.run(start, chunk, last=False))
        return results

    def _feed(self, batches: Iterable[Batch], last: bool) -> None:
        try:
            for batch in batches:
                for replica, value in enumerate(batch):
                    self._client.transfer_to_infeed(value, replica)
        finally:
            if last:
                self._client.close_infeed()

    def _drain_during(self, run: Future[GlobalData]) -> GlobalData:
        while not run.done():
            if not self._drain():
                wait([run], _POLL_SECONDS)
        result = run.result()
        self._drain()
        return result

    def _drain(self) -> bool:
        found = False
        for replica in range(self._client.replicas):
            with contextlib.suppress(DeadlineExceededError):
                while True:
                    value = self._client.transfer_from_outfeed(replica=replica, timeout=0)
                    self._received[shape_of(value)][replica].append(value)
                    found = True
        return found

    def has_leftovers(self) -> bool:
        """Whether any replica has left batches unread, after the last run."""
        queue = QueueId(0, "infeed")
        counts = WorkerQueues(core_of(self._client).session, self._client.replicas).count({queue})
        return self._has_leftovers or any(count.held for count in counts[queue])

    def outfeed_arrays(self) -> dict[str, Array]:
        """Each array of each shape sent, as `[step, replica, ...]` if all replicas sent as many."""
        arrays, numbers = {}, itertools.count()
        for shape, by_replica in self._received.items():
            sent = [[list(flatten(value)) for value in values] for values in by_replica]
            for index, leaf in enumerate(shape.leaves()):
                name = f"outfeed{next(numbers)}"
                stacks = [np.array([v[index] for v in values], leaf.dtype) for values in sent]
                if len(set(map(len, stacks))) == 1:
                    arrays[name] = np.stack(stacks, axis=1)
                else:
                    arrays |= {f"{name}_replica{r}": stack for r, stack in enumerate(stacks)}
        return arrays
