"""One native call of the loop, fed and drained from the calling thread."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from compiler.errors import ReplicaError
from compiler.hlo.types import Array
from replica.executable import Executable
from replica.global_data import GlobalData
from replica.handles import DeviceHandle, ExecutionOptions
from replica.training.chunks import Chunk
from replica.training.loop import Loop

if TYPE_CHECKING:
    from replica.client import Client

# At most two chunks are under way, and a queue has room for both, or for one value of any size.
# So feeding never waits for a replica that is itself waiting for its outfeed to be drained.
_CHUNK_BYTES = 4 << 20
_OVERHEAD_BYTES = 128  # at most, that a queue adds for each array of a value
_CHUNK_SECONDS = 0.05
_POLL_SECONDS = 0.2


class Pace:
    """How many steps to put in a chunk: many, to wake Python rarely, but not so many as to lag.

    Chunks depend on timing, so nothing that is computed may depend on them.
    """

    def __init__(self, loop: Loop) -> None:
        step_bytes = max(
            shape.nbytes + _OVERHEAD_BYTES * len(shape.elements)
            for shape in (loop.infeed, loop.outfeed)
        )
        row_number_bytes = loop.width * np.dtype(int).itemsize
        self._most = max(1, _CHUNK_BYTES // max(step_bytes, row_number_bytes))
        self.steps = 1

    def observe(self, steps: int, seconds: float) -> None:
        fitting = int(steps * _CHUNK_SECONDS / max(seconds, 1e-6))
        self.steps = max(1, min(fitting, 4 * self.steps, self._most))


class Leg:
    """The steps from one state on the devices to the next.

    Attributes:
        fed: The number of the first step whose batch has not been sent.
        arrived: Outputs that nobody has taken yet: the first step's number, and each leaf
            indexed by step and replica.
    """

    def __init__(
        self,
        client: Client,
        device: DeviceHandle | None,
        loop: Loop,
        executable: Executable,
        state: Sequence[GlobalData],
        first_step: int,
    ) -> None:
        self._client, self._device = client, device
        self._width, self._outfeed = loop.width, loop.outfeed
        self.started_at = time.monotonic()
        self.fed = self._received = first_step
        self.arrived = deque[tuple[int, list[Array]]]()
        self.is_open = True
        self._failure: ReplicaError | None = None
        options = ExecutionOptions(seed=first_step)
        self._run = client.execute_async(executable, state, device=device, options=options)

    def feed(self, chunk: Chunk) -> None:
        """Sends a chunk, and waits for the outputs of the one before while the replicas work."""
        for replica in range(self._client.replicas):
            shard = chunk.shard(replica, self._width)
            self._announce(len(chunk), replica)
            self._client.transfer_many_to_infeed(shard, replica, device=self._device)
        self.fed += len(chunk)
        self._receive(self.fed - len(chunk))

    def finish(self) -> GlobalData:
        """Ends the loop after what has been fed, and gives the state at that point."""
        if self._failure:
            raise self._failure
        if self.is_open:
            self.is_open = False
            for replica in range(self._client.replicas):
                self._announce(0, replica)
            self._receive(self.fed)
        return self._run.result()

    def vacate(self) -> None:
        """Frees the device for the user's code, which is not the one to hear of a failure."""
        if self.is_open:
            try:
                self.finish()
            except ReplicaError as error:
                self._failure = error
                self._client.reset_device(self._device)

    def _announce(self, steps: int, replica: int) -> None:
        self._client.transfer_to_infeed((np.int64(steps),), replica, device=self._device)

    def _receive(self, until: int) -> None:
        if count := until - self._received:
            by_replica = [self._drained(r, count) for r in range(self._client.replicas)]
            leaves = [np.stack(leaf, axis=1) for leaf in zip(*by_replica)]
            self.arrived.append((self._received, leaves))
            self._received = until

    def _drained(self, replica: int, count: int) -> Sequence[Array]:
        parts = []
        while count:
            part = self._client.transfer_many_from_outfeed(
                self._outfeed,
                count,
                replica,
                at_least=count,
                device=self._device,
                timeout=_POLL_SECONDS,
            )
            if len(part[0]):
                parts.append(part)
                count -= len(part[0])
            elif self._run.done():
                self._run.result()  # it may have failed before this wait began
        return parts[0] if len(parts) == 1 else [np.concatenate(leaf) for leaf in zip(*parts)]
