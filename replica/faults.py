"""What can go wrong, and when. A choice left open is drawn from the seed."""

from __future__ import annotations

import abc
import math
import numbers
import random
import reprlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from compiler.errors import InvalidArgumentError
from compiler.validation import check_index
from placer import units

if TYPE_CHECKING:
    from replica.simulator.clock import Action
    from replica.simulator.cluster.simulation import Simulation

Time: TypeAlias = float | str | tuple[float | str, float | str]


@dataclass(frozen=True)
class Fault(abc.ABC):
    """It begins `at` a time, and lasts `seconds`. Each is seconds, text or a range to draw from."""

    _: KW_ONLY
    at: Time = 0.0
    seconds: Time = math.inf

    @property
    def _span(self) -> tuple[float, float]:
        """When it begins and ends, once it is drawn."""
        assert isinstance(self.at, float) and isinstance(self.seconds, float)
        return self.at, self.at + self.seconds

    def _draw(self, chance: random.Random, replicas: int, hosts: Sequence[int]) -> Self:
        """The same fault, checked and with nothing left open. Device d is on `hosts[d]`."""
        at, seconds = (self._time(name, chance) for name in ("at", "seconds"))
        return replace(self, at=at, seconds=seconds, **self._victim(chance, replicas, hosts))

    def _schedule(self, world: Simulation) -> None:
        def begin() -> None:
            if (undo := self._strike(world)) and end < math.inf:
                world.clock.after(end - start, undo)

        start, end = self._span
        world.clock.after(start, begin, is_work=False)

    @abc.abstractmethod
    def _victim(self, chance: random.Random, replicas: int, hosts: Sequence[int]) -> dict[str, Any]:
        """Its own fields, checked."""

    @abc.abstractmethod
    def _strike(self, world: Simulation) -> Action | None:
        """Gives the way to undo it, if there is one."""

    def _time(self, name: str, chance: random.Random) -> float:
        label, value = f"{type(self).__name__}.{name}", getattr(self, name)
        if isinstance(value, tuple | list) and len(value) == 2:
            low, high = (_seconds(label, bound) for bound in value)
            if low <= high < math.inf:
                return chance.uniform(low, high)
            raise InvalidArgumentError(f"{label} must be a finite range (low, high), got {value}")
        return _seconds(label, value)

    def _factor(self, factor: object) -> float:
        if not (isinstance(factor, numbers.Real) and 1 <= float(factor) < math.inf):
            raise InvalidArgumentError(
                f"{type(self).__name__}.factor says how many times slower, so it must be a number "
                f"of at least 1; got {factor!r}"
            )
        return float(factor)


@dataclass(frozen=True)
class ProcessFault(Fault):
    """`replica` is a device ordinal, and so a replica of the first device handle, or None."""

    replica: int | None = None

    def _victim(self, chance: random.Random, replicas: int, hosts: Sequence[int]) -> dict[str, Any]:
        replica = chance.randrange(replicas) if self.replica is None else self.replica
        return {"replica": check_index(f"{type(self).__name__}.replica", replica, len(hosts))}

    @property
    def _device(self) -> int:
        assert self.replica is not None
        return self.replica


@dataclass(frozen=True)
class Crash(ProcessFault):
    """The worker dies, and is replaced."""

    def __post_init__(self) -> None:
        if self.seconds != math.inf:
            raise InvalidArgumentError(
                "a Crash takes no time, so it has no `seconds`; for a worker that is away for a "
                "while, use Pause or Partition"
            )

    def _strike(self, world: Simulation) -> None:
        world.crash(self._device)


@dataclass(frozen=True)
class Pause(ProcessFault):
    """The worker stops, as under SIGSTOP. If it misses too many heartbeats, it is replaced."""

    def _strike(self, world: Simulation) -> Action:
        return world.workers[self._device].processor.slow(math.inf)


@dataclass(frozen=True)
class SlowReplica(ProcessFault):
    """The worker computes `factor` times more slowly."""

    factor: float = 2.0

    def _victim(self, chance: random.Random, replicas: int, hosts: Sequence[int]) -> dict[str, Any]:
        return super()._victim(chance, replicas, hosts) | {"factor": self._factor(self.factor)}

    def _strike(self, world: Simulation) -> Action:
        return world.workers[self._device].processor.slow(self.factor)


@dataclass(frozen=True)
class SlowLink(Fault):
    """A host's link has its bandwidth divided by `factor`."""

    host: int | None = None
    factor: float = 10.0

    def _victim(self, chance: random.Random, replicas: int, hosts: Sequence[int]) -> dict[str, Any]:
        host = chance.choice(hosts[:replicas]) if self.host is None else self.host
        checked = check_index("SlowLink.host", host, max(hosts) + 1)
        return {"host": checked, "factor": self._factor(self.factor)}

    def _strike(self, world: Simulation) -> Action:
        assert self.host is not None
        return world.network.slow(self.host, self.factor)


@dataclass(frozen=True)
class Partition(Fault):
    """Nothing passes between these hosts and the others. The client is on host 0."""

    hosts: Collection[int] | None = None

    def _victim(self, chance: random.Random, replicas: int, hosts: Sequence[int]) -> dict[str, Any]:
        chosen = [chance.choice(hosts[:replicas])] if self.hosts is None else self.hosts
        if not isinstance(chosen, Collection):
            raise InvalidArgumentError(f"Partition.hosts must be a list, got {chosen!r}")
        count = max(hosts) + 1
        return {"hosts": tuple(check_index("each of Partition.hosts", h, count) for h in chosen)}

    def _strike(self, world: Simulation) -> Action:
        return world.network.cut(frozenset(self.hosts or ()))


def drawn(faults: Iterable[Fault], seed: int, replicas: int, hosts: Sequence[int]) -> list[Fault]:
    listed = list(faults) if isinstance(faults, Iterable) else [faults]
    for fault in listed:
        if not isinstance(fault, Fault):
            raise InvalidArgumentError(
                "faults must be a list of Crash, Pause, SlowReplica, SlowLink and Partition, "
                f"got {reprlib.repr(fault)}"
            )
    chance = random.Random(f"faults {seed}")
    return [fault._draw(chance, replicas, hosts) for fault in listed]


def checked_seed(seed: object) -> int:
    if not isinstance(seed, numbers.Integral):
        raise InvalidArgumentError(f"seed must be an integer, got {seed!r}")
    return int(seed)


def _seconds(label: str, value: object) -> float:
    if isinstance(value, str):
        return units.seconds(label, value)
    if not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise InvalidArgumentError(
            f'{label} must be seconds, at least 0, text such as "5ms", or a range; got {value!r}'
        )
    return float(value)
