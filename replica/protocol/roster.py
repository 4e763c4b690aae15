"""What a worker is told of the others. Each part is encoded once, for all who are sent it."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgpack

from replica.protocol.messages import WorkerInfo


class Roster(NamedTuple):
    """The host and the address of each replica of one device handle."""

    hosts: Sequence[str] = ()
    addresses: Sequence[str] = ()

    @staticmethod
    def of(workers: Sequence[WorkerInfo]) -> Roster:
        return Roster([worker.host for worker in workers], [worker.address for worker in workers])

    def to_bytes(self) -> bytes:
        """A few bytes for each replica, since neighbours differ only in their ports."""
        return zlib.compress(msgpack.packb(tuple(self)))

    @staticmethod
    def from_bytes(encoded: bytes) -> Roster:
        return Roster(*msgpack.unpackb(zlib.decompress(encoded)))


def encode_neighbours(workers: Mapping[int, WorkerInfo]) -> bytes:
    """Encodes the workers of one host, by device."""
    rows = [(device, *vars(worker).values()) for device, worker in sorted(workers.items())]
    encoded: bytes = msgpack.packb(rows)
    return encoded


def decode_neighbours(encoded: bytes) -> dict[int, WorkerInfo]:
    rows = msgpack.unpackb(encoded, use_list=False)
    return {device: WorkerInfo(*fields) for device, *fields in rows}
