"""Replica groups: what their ids refer to, and the order in which a group is reduced."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

Groups: TypeAlias = tuple[tuple[int, ...], ...]

T = TypeVar("T")


class GroupMode(enum.Enum):
    """What the ids in a collective's groups refer to. XLA calls this CollectiveOpGroupMode."""

    REPLICAS = "replica"  # each partition has groups of its own
    PARTITIONS = "partition"  # each replica has groups of its own
    REPLICAS_WITH_PARTITIONS = "replica (with all its partitions)"
    DEVICES = "device"  # replica * partitions + partition


@dataclass(frozen=True)
class Grid:
    """XLA's counts of replicas and partitions. Each pair runs as one of our replicas."""

    replicas: int
    partitions: int

    def id_count(self, mode: GroupMode) -> int:
        if mode is GroupMode.DEVICES:
            return self.replicas * self.partitions
        return self.partitions if mode is GroupMode.PARTITIONS else self.replicas

    def resolve(self, groups: Groups, mode: GroupMode) -> Groups:
        """Translates groups of XLA's ids into groups of our replica numbers."""
        replicas, partitions, stride = range(self.replicas), range(self.partitions), self.partitions
        if mode is GroupMode.REPLICAS:
            return tuple(tuple(r * stride + p for r in g) for g in groups for p in partitions)
        if mode is GroupMode.PARTITIONS:
            return tuple(tuple(r * stride + p for p in g) for g in groups for r in replicas)
        if mode is GroupMode.REPLICAS_WITH_PARTITIONS:
            return tuple(tuple(r * stride + p for r in g for p in partitions) for g in groups)
        return groups


def format_groups(groups: Groups) -> str:
    return "{" + ",".join("{" + ",".join(map(str, group)) + "}" for group in groups) + "}"


def tree_reduce(combine: Callable[[T, T], T], values: Sequence[T]) -> T:
    """Reduces in every all-reduce's order: split at the largest power of two below the count."""
    if len(values) == 1:
        return values[0]
    split = 1 << (len(values) - 1).bit_length() - 1
    return combine(tree_reduce(combine, values[:split]), tree_reduce(combine, values[split:]))
