"""`FeedCosts`: how long the client takes to give the replicas their input, and to take outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.hlo.types import Array
from replica.simulator.network.link_load import Fabric, feed_bytes
from replica.simulator.predict.measurement import NO_TIME, Timing

_MESSAGES_PER_CALL = 2  # a request and its answer, each received and sent on by the coordinator
_DIRECT_CALL_SECONDS = 50e-6  # on a queue in shared memory


@dataclass(frozen=True)
class Feeds:
    """What it takes to give the replicas one step's input, and to take its outputs.

    Attributes:
        sent: The bytes that the client gives each replica.
        received: The bytes that it takes from each.
        calls: Its calls to each. It makes them to all replicas at once, and awaits the answers.
        client_reading: Its time to read and decode the global batch.
        worker_reading: Each worker's time to read and decode its own rows.
    """

    sent: float = 0.0
    received: float = 0.0
    calls: float = 0.0
    client_reading: Timing = NO_TIME
    worker_reading: Timing = NO_TIME


class FeedCosts:
    """Times the feeds of a client on host 0, with replica r on `hosts[r]`.

    On one host it reaches the queues in shared memory. On several, all passes through the
    coordinator, which like the client has a core of its own.
    """

    def __init__(self, fabric: Fabric, hosts: Sequence[int]) -> None:
        self._fabric, self._topology, self._hosts = fabric, fabric.topology, np.array(hosts)
        self._is_local = not self._hosts.any()

    def link_seconds(self, feeds: Feeds) -> Array:
        """For how long they keep each link busy."""
        nbytes = feed_bytes(feeds.sent, feeds.received, self._hosts, self._fabric)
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
        coordinator decrypts and encrypts it, the links carry it, and the worker decrypts it.
        """
        replicas, topology = len(self._hosts), self._topology
        stage = self._stage_seconds(feeds.sent + feeds.received)
        if self._is_local:
            return replicas * (2 * stage + feeds.calls * _DIRECT_CALL_SECONDS)
        wire, near = float(self.link_seconds(feeds).max()), int((self._hosts == 0).sum())
        by_links = wire + (2 * near + 4) * stage
        by_coordinator = wire / (replicas - near) + (2 * replicas + 2) * stage
        round_trip = 2 * self._fabric.latency(0, int(self._hosts[-1]))
        calls = feeds.calls * (round_trip + replicas * _MESSAGES_PER_CALL * topology.message_time)
        return max(by_links, by_coordinator) + calls

    def client_seconds(self, feeds: Feeds, reading: float) -> float:
        """The client's time for a step that it takes so long to read.

        In shared memory, the copy that reading makes is the one into the queue.
        """
        transfer = self.transfer_seconds(feeds)
        return max(reading, transfer) if self._is_local else reading + transfer

    def _stage_seconds(self, nbytes: float) -> float:
        encrypting = 0 if self._is_local else nbytes / self._topology.encryption
        return encrypting + nbytes / self._topology.memory_bandwidth
