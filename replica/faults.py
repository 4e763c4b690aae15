"""The faults that can be injected into a cluster. A choice left open is drawn from a seed."""

from __future__ import annotations

import abc
import math
import numbers
import random
import reprlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeAlias

from compiler.errors import InvalidArgumentError
from compiler.validation import check_index
from placer import units

Time: TypeAlias = float | str | tuple[float | str, float | str]


@dataclass(frozen=True)
class Fault(abc.ABC):
    """The base class of the faults that `simulated_cluster` and `inject_faults` take.

    Each time is a number of seconds, text such as "5ms", or a range `(low, high)` from which the
    seed picks one.

    Attributes:
        at: When the fault begins.
        seconds: How long it lasts; by default, for ever.
    """

    _: KW_ONLY
    at: Time = 0.0
    seconds: Time = math.inf

    @abc.abstractmethod
    def _targets(self, rng: random.Random, replicas: int, hosts: Sequence[int]) -> list[int]:
        """The devices or hosts that it affects, checked. Device d is on `hosts[d]`."""


@dataclass(frozen=True)
class ProcessFault(Fault):
    """A fault of one worker process."""

    replica: int | None = None

    def _targets(self, rng: random.Random, replicas: int, hosts: Sequence[int]) -> list[int]:
        replica = rng.randrange(replicas) if self.replica is None else self.replica
        return [check_index(f"{type(self).__name__}.replica", replica, len(hosts))]


@dataclass(frozen=True)
class Crash(ProcessFault):
    """A fault in which a worker dies, and is replaced.

    Attributes:
        replica: Its device ordinal, which on the first device handle is its replica number. By
            default the seed picks a replica.
    """

    def __post_init__(self) -> None:
        if self.seconds != math.inf:
            raise InvalidArgumentError(
                "a Crash takes no time, so it has no `seconds`; for a worker that is away for a "
                "while, use Pause or Partition"
            )


@dataclass(frozen=True)
class Pause(ProcessFault):
    """A fault in which a worker stops, as under SIGSTOP, and is replaced if it stays silent.

    Attributes:
        replica: Its device ordinal. By default the seed picks a replica.
    """


@dataclass(frozen=True)
class SlowReplica(ProcessFault):
    """A fault in which a worker computes more slowly: a straggler.

    Attributes:
        replica: Its device ordinal. By default the seed picks a replica.
        factor: How many times slower it is; at least 1.
    """

    factor: float = 2.0


@dataclass(frozen=True)
class SlowLink(Fault):
    """A fault in which one host's network link loses bandwidth. It can only be simulated.

    Attributes:
        host: The host's number. By default the seed picks one that has a replica.
        factor: What the bandwidth is divided by; at least 1.
    """

    host: int | None = None
    factor: float = 10.0

    def _targets(self, rng: random.Random, replicas: int, hosts: Sequence[int]) -> list[int]:
        host = rng.choice(hosts[:replicas]) if self.host is None else self.host
        return [check_index("SlowLink.host", host, max(hosts) + 1)]


@dataclass(frozen=True)
class Partition(Fault):
    """A fault in which nothing passes between some hosts and the rest. It can only be simulated.

    If it lasts, those hosts are lost, and their replicas move to the others until it heals.

    Attributes:
        hosts: The numbers of the hosts that are cut off; the client is on host 0. By default the
            seed picks one that has a replica.
    """

    hosts: Collection[int] | None = None

    def _targets(self, rng: random.Random, replicas: int, hosts: Sequence[int]) -> list[int]:
        chosen = [rng.choice(hosts[:replicas])] if self.hosts is None else self.hosts
        if not isinstance(chosen, Collection):
            raise InvalidArgumentError(f"Partition.hosts must be a list, got {chosen!r}")
        return [check_index("each of Partition.hosts", host, max(hosts) + 1) for host in chosen]


class ScheduledFault(NamedTuple):
    """A fault that has been checked, with nothing left open."""

    kind: type[Fault]
    start: float
    end: float
    targets: list[int]  # device ordinals for a `ProcessFault`, and else hosts
    factor: float  # of the slowdown; infinite if its targets stop altogether


def schedule_faults(
    faults: Iterable[Fault], seed: int, replicas: int, hosts: Sequence[int]
) -> list[ScheduledFault]:
    """Checks the faults, and draws what they leave open. Device d is on `hosts[d]`."""
    rng, scheduled = random.Random(f"faults {seed}"), []
    for fault in faults if isinstance(faults, Iterable) else [faults]:
        if not isinstance(fault, Fault):
            raise InvalidArgumentError(
                "faults must be a list of Crash, Pause, SlowReplica, SlowLink and Partition, "
                f"got {reprlib.repr(fault)}"
            )
        kind = type(fault)
        start = _draw_time(f"{kind.__name__}.at", fault.at, rng)
        end = start + _draw_time(f"{kind.__name__}.seconds", fault.seconds, rng)
        targets = fault._targets(rng, replicas, hosts)
        scheduled.append(ScheduledFault(kind, start, end, targets, _check_factor(fault)))
    return scheduled


def check_seed(seed: object) -> int:
    if not isinstance(seed, numbers.Integral):
        raise InvalidArgumentError(f"seed must be an integer, got {seed!r}")
    return int(seed)


def _check_factor(fault: Fault) -> float:
    if not isinstance(fault, SlowReplica | SlowLink):
        return math.inf
    if not (isinstance(fault.factor, numbers.Real) and 1 <= fault.factor < math.inf):
        raise InvalidArgumentError(
            f"{type(fault).__name__}.factor says how many times slower, so it must be a number "
            f"of at least 1; got {fault.factor!r}"
        )
    return float(fault.factor)


def _draw_time(label: str, time: Time, rng: random.Random) -> float:
    if isinstance(time, tuple | list) and len(time) == 2:
        low, high = (_parse_seconds(label, bound) for bound in time)
        if low <= high < math.inf:
            return rng.uniform(low, high)
        raise InvalidArgumentError(f"{label} must be a finite range (low, high), got {time}")
    return _parse_seconds(label, time)


def _parse_seconds(label: str, value: object) -> float:
    if isinstance(value, str):
        return units.seconds(label, value)
    if not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise InvalidArgumentError(
            f'{label} must be seconds, at least 0, text such as "5ms", or a range; got {value!r}'
        )
    return float(value)
