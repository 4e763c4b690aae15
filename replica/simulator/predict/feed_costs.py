"""`FeedCosts`: how long the client takes to give the replicas their input, and to take outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from compiler.hlo.types import Array
from replica.simulator.network.link_load import Fabric, feed_bytes
from replica.simulator.predict.measurement import NO_TIME, Timing

# A round trip has two requests and two answers for each replica, which the coordinator passes on.
# One replica's are also sent and received by the client and the worker, with nothing to overlap.
_MESSAGES_PER_REPLICA, _MESSAGES_ON_THE_WAY = 4, 8
_CONTROL_BYTES = 600  # of those each way, with their packets' headers and acknowledgements
_DIRECT_SECONDS = 100e-6  # in their place, for each replica's queues in shared memory


@dataclass(frozen=True)
class Feeds:
    """What it takes to give the replicas one step's input, and to take its outputs.

    Attributes:
        sent: The bytes that the client gives each replica.
        received: The bytes that it takes from each.
        round_trips: Its turns of asking all replicas at once, and awaiting their answers.
        client_reading: Its time to read and decode the global batch.
        worker_reading: Each worker's time to read and decode its own rows.
    """

    sent: float = 0.0
    received: float = 0.0
    round_trips: float = 0.0
    client_reading: Timing = NO_TIME
    worker_reading: Timing = NO_TIME


class FeedCosts:
    """Times the feeds of a client on host 0, with replica r on `hosts[r]`.

    On one host it reaches the queues in shared memory. On several, all passes through the
    coordinator, which like the client has a core of its own.
    """

    def __init__(self, fabric: Fabric, hosts: Sequence[int], shares_links: bool) -> None:
        self._fabric, self._topology, self._hosts = fabric, fabric.topology, np.array(hosts)
        self._is_local, self._shares_links = not self._hosts.any(), shares_links

    def link_seconds(self, feeds: Feeds) -> Array:
        """For how long they keep each link busy."""
        control = feeds.round_trips * _CONTROL_BYTES
        nbytes = feed_bytes(
            feeds.sent + control,
            feeds.received + control,
            self._hosts,
            self._fabric,
            self._shares_links,
        )
        return np.asarray(nbytes / self._fabric.bandwidths)

    def worker_seconds(self, feeds: Feeds) -> float:
        """For how long decrypting and encrypting them keeps each worker's core."""
        return 0 if self._is_local else (feeds.sent + feeds.received) / self._topology.encryption

    def relay_seconds(self, nbytes: float) -> float:
        """The time that so many bytes take between the client and a worker on its own host."""
        return self._stage_seconds(nbytes) * (2 if self._is_local else 4)

    def transfer_seconds(self, feeds: Feeds) -> float:
        """The time that they take when nothing else goes on.

        A replica's part is one message, which each stage takes whole: the client encrypts it, the
        coordinator decrypts and encrypts it, the links carry it, and the worker decrypts it. The
        request for its outputs follows it, and so do they.
        """
        replicas, topology = len(self._hosts), self._topology
        stage = self._stage_seconds(feeds.sent + feeds.received)
        if self._is_local:
            return replicas * (2 * stage + feeds.round_trips * _DIRECT_SECONDS)
        ways = replace(feeds, received=0), Feeds(received=feeds.received)
        wire, near = (
            sum(float(self.link_seconds(x).max()) for x in ways),
            int((self._hosts == 0).sum()),
        )
        by_links = wire + (2 * near + 4) * stage
        by_coordinator = wire / (replicas - near) + (2 * replicas + 2) * stage
        messages = _MESSAGES_ON_THE_WAY + replicas * _MESSAGES_PER_REPLICA
        latency = 2 * self._fabric.latency(0, int(self._hosts[-1]))
        return max(by_links, by_coordinator) + feeds.round_trips * (
            latency + messages * topology.message_time
        )

    def client_seconds(self, feeds: Feeds, reading: float) -> float:
        """The client's time for a step that it takes so long to read.

        In shared memory, the copy that reading makes is the one into the queue.
        """
        transfer = self.transfer_seconds(feeds)
        return max(reading, transfer) if self._is_local else reading + transfer

    def _stage_seconds(self, nbytes: float) -> float:
        encrypting = 0 if self._is_local else nbytes / self._topology.encryption
        return encrypting + nbytes / self._topology.memory_bandwidth
