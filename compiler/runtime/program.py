"""What the compiler hands to a runtime: object code, and all that is needed to call it."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.runtime.abi import Entry
from compiler.runtime.serialization import Payload, from_plain, to_plain

_ALL_MEMORY = ctypes.c_char * (1 << 60)  # one type for any length, as ctypes keeps each for ever


def bytes_at(address: int, nbytes: int) -> Array:
    """Returns a view of memory that something else keeps alive."""
    return np.frombuffer(memoryview(_ALL_MEMORY.from_address(address)), np.uint8, nbytes)


class Collective(enum.Enum):
    """The kinds of collective operation.

    Each acts on its operands one by one. "Block i" is the i-th of equal, contiguous parts.
    """

    ALL_REDUCE = "all-reduce"
    ALL_GATHER = "all-gather"  # block i of the result is member i's operand
    REDUCE_SCATTER = "reduce-scatter"  # member i gets block i of the reduction
    ALL_TO_ALL = "all-to-all"  # block i of member j's result is block j of member i's operand
    PERMUTE = "collective-permute"  # `groups` holds (source, target); no source gives zeros
    BROADCAST = "collective-broadcast"  # from each group's first member; outsiders get zeros


@dataclass(frozen=True)
class Site:
    """One place where a program calls an entry point. Its buffers are all row-major."""

    entry: Entry
    label: str  # the instruction and its source line, for messages
    operands: tuple[Shape, ...] = ()
    results: tuple[Shape, ...] = ()
    # Feeds and channels: the whole value, with the layout that the host should see.
    shape: Shape | None = None
    channel: int = 0
    with_host: bool = False
    # Collectives: groups are explicit and hold replica numbers.
    collective: Collective | None = None
    groups: tuple[tuple[int, ...], ...] = ()
    reducer: str = ""  # its name, such as "add", for messages
    combiners: tuple[str, ...] = ()  # the exported `abi.Combine` for each operand
    is_bucketed: bool = False  # an all-reduce whose operands are also given to `START` sites
    start: int = -1  # of a `WAIT`: the number of its `START` site
    # Host calls: the function's name. `config` is its JSON options, or a feed's config string.
    target: str = ""
    config: str = ""
    callback: int | None = None  # in place of `target`: the index of one of the user's functions

    def spans_hosts(self, replica: int, hosts: Sequence[Hashable]) -> bool:
        """Whether a replica's group has a member on another host, and so reduces in buckets."""
        group = next((group for group in self.groups if replica in group), ())
        return any(hosts[member] != hosts[replica] for member in group)

    def arrays(self, buffers: Any) -> tuple[list[Array], list[Array]]:
        """Views of the operands and of the results, from an `abi.EntryPoint`'s `buffers`."""
        arrays = [
            bytes_at(buffers[index] or 0, shape.nbytes).view(shape.dtype).reshape(shape.dims)
            for index, shape in enumerate(self.operands + self.results)
        ]
        return arrays[: len(self.operands)], arrays[len(self.operands) :]


@dataclass(frozen=True)
class ProfiledStep:
    """One row of a profile or timeline: a kernel, a group of short ones, or a site."""

    name: str
    instructions: tuple[str, ...]
    sources: tuple[str, ...]  # "train.py:12"
    site: int = -1  # its number in `Program.sites`, unless it is a kernel
    estimated_cycles: int = 0  # of one call of a kernel
    nbytes: int = 0  # of its buffers


@dataclass(frozen=True)
class Program:
    """A compiled computation. It embeds no addresses, and serves any number of threads."""

    name: str
    object_code: bytes
    constants: bytes  # the caller copies these to memory aligned to 64
    target: str  # `Target.name`
    replicas: int
    parameters: tuple[Shape, ...]  # a layout, where one is set, is that of the buffer
    result: Shape
    sites: tuple[Site, ...]
    steps: tuple[ProfiledStep, ...]  # empty unless compiled for profiling
    temporary_bytes: int
    scratch_bytes: int  # for each thread
    # Each (result leaf, argument leaf) that must be given the same memory; see `abi`.
    aliases: tuple[tuple[int, int], ...] = ()

    def arena_bytes(self, threads: int = 1) -> int:
        return self.temporary_bytes + threads * self.scratch_bytes

    def to_bytes(self) -> bytes:
        packed: bytes = msgpack.packb(to_plain(self, Program, []))
        return packed

    @staticmethod
    def from_bytes(data: Payload) -> Program:
        return from_plain(msgpack.unpackb(data), Program)
