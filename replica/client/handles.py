"""The public records that name devices, and the options of a run."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape


@dataclass(frozen=True)
class Device:
    """A physical device: one worker process.

    Attributes:
        ordinal: Its number in the cluster.
        host: The name of its machine.
        pid: Its worker's process id, which changes when the worker is replaced.
    """

    ordinal: int
    host: str
    pid: int


@dataclass(frozen=True)
class DeviceHandle:
    """A logical device: the physical devices on which the replicas of one computation run.

    Attributes:
        number: Its index in what `Client.get_device_handles` returns.
        ordinals: The physical device of each replica.
    """

    number: int
    ordinals: tuple[int, ...]
    _owner: int = field(repr=False)  # tells one client's handles from another's


def is_same_client(first: DeviceHandle, second: DeviceHandle) -> bool:
    return first._owner == second._owner


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """Options of `Client.execute`.

    Attributes:
        seed: 64 bits for the program's `rng` instructions; fresh for each run by default.
        result_layout: The result's shape, with the layouts that its arrays should have.
        donate: The numbers of the arguments whose handles are used up by the run.
        keep: The replicas that keep the result, by default all. The others hold `()`.
    """

    seed: int | None = None
    result_layout: Shape | None = None
    donate: Collection[int] = ()
    keep: Collection[int] | None = None

    def __post_init__(self) -> None:
        if self.seed is not None and not hasattr(self.seed, "__index__"):
            raise InvalidArgumentError(f"seed must be an integer, got {self.seed!r}")
        if self.seed is not None and not -(2**63) <= operator.index(self.seed) < 2**64:
            raise InvalidArgumentError(f"seed must fit in 64 bits; pass {self.seed} % 2**64")
        if not isinstance(self.result_layout, Shape | None):
            raise InvalidArgumentError(f"result_layout must be a Shape, got {self.result_layout!r}")
        for name in ("donate", "keep") if self.keep is not None else ("donate",):
            try:
                object.__setattr__(self, name, tuple(map(_as_index, getattr(self, name))))
            except TypeError:
                raise InvalidArgumentError(
                    f"{name} must be a collection of integers, got {getattr(self, name)!r}"
                ) from None


def _as_index(value: Any) -> int:
    if isinstance(value, bool):  # a list of flags would name numbers 0 and 1
        raise TypeError
    return operator.index(value)
