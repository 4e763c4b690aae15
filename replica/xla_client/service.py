"""The process-wide local cluster behind the 2018 client, and its infeed and outfeed calls."""

from __future__ import annotations

import atexit
import operator
import threading
from typing import Any

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from replica.api import Client
from replica.launchers.local.cluster import local_cluster
from replica.xla_client.shapes import Shape, to_hlo


class LocalService:
    """A local cluster that starts on first use. Its replica count is fixed by `create`."""

    def __init__(self) -> None:
        self.replicas = 1
        self._exists = False
        self._client: Client | None = None
        self._lock = threading.Lock()

    def set_replicas(self, count: int) -> None:
        with self._lock:
            if count < 1:
                raise InvalidArgumentError(f"Replica count must be >= 1; got {count}.")
            if self._exists:
                raise FailedPreconditionError(
                    f"Attempted to set the replica count to {count}, but a local XLA service was "
                    f"previously created with a replica count of {self.replicas}."
                )
            self.replicas = count

    def create(self) -> None:
        self._exists = True

    def client(self) -> Client:
        with self._lock:
            self.create()
            if self._client is None:
                self._client = local_cluster(self.replicas)
                atexit.register(self.close)
            return self._client

    def close(self) -> None:
        """Stops the workers, and leaves the service as it was before its first use."""
        with self._lock:
            client, self._client, self._exists, self.replicas = self._client, None, False, 1
        if client is not None:
            atexit.unregister(self.close)
            client.close()


# The interface has no client object, so it leaves no other place for this state.
SERVICE = LocalService()


def initialize_replica_count(replica_count: int) -> None:
    """Sets the process's replica count. It must come before any builder, buffer or transfer."""
    SERVICE.set_replicas(operator.index(replica_count))


def get_replica_count() -> int:
    """The process's replica count."""
    return SERVICE.replicas


def transfer_to_infeed(value: Any, replica_number: int | None = None) -> None:
    """Appends an array or a tuple to one replica's infeed queue; by default replica 0's."""
    SERVICE.client().transfer_to_infeed(value, replica=replica_number or 0)


def transfer_from_outfeed(shape: Shape, replica_number: int | None = None) -> Any:
    """Waits for the next value in one replica's outfeed queue; by default replica 0's."""
    return SERVICE.client().transfer_from_outfeed(to_hlo(shape), replica=replica_number or 0)
