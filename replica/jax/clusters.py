"""The local clusters that serve calls made without a client, one for each replica count."""

import threading

from replica.api import Client
from replica.launchers.local.cluster import local_cluster

# One import is all that a JAX user changes, so there is no other owner to hand these to.
_CLIENTS: dict[int, Client] = {}
_STARTING = threading.Lock()


def default_client(replicas: int) -> Client:
    """The client of a local cluster of that size, which starts on first use and stays up."""
    with _STARTING:
        if replicas not in _CLIENTS or _CLIENTS[replicas].closed:
            _CLIENTS[replicas] = local_cluster(replicas)
        return _CLIENTS[replicas]
