"""Parses host names, alone or in Slurm's node lists such as `node[01-16,20],login`."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from compiler.errors import InvalidArgumentError, ResourceExhaustedError

MAX_NAMES = 1 << 18

_PATTERN = re.compile(r"(?:\[[^\[\]]*+\]|[^,\s])++")  # between commas or white space
_BRACKETS = re.compile(r"\[([^\[\]]*+)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")  # Slurm takes a space for a padding zero
_OTHER_NOTATION = re.compile(r"[\[\]{}*;]|\.\.")


def host_names(listed: Sequence[Any]) -> tuple[str, ...]:
    """The names in order, with every node list expanded."""
    patterns = [_PATTERN.findall(entry) if isinstance(entry, str) else [] for entry in listed]
    if not (patterns and all(patterns)):
        raise InvalidArgumentError(
            f'hosts must be a count, or names such as ["node1", "node2"]; got {listed!r:.80}'
        )
    names: list[str] = []
    for pattern in itertools.chain(*patterns):
        names += _expand(pattern, MAX_NAMES - len(names))
    [(repeated, count)] = Counter(names).most_common(1)
    if count > 1:
        raise InvalidArgumentError(
            f"hosts lists {repeated!r} {count} times; list it once, and set devices_per_host"
        )
    return tuple(names)


def _expand(pattern: str, room: int) -> list[str]:
    parts = _BRACKETS.split(pattern)
    texts, brackets = parts[::2], [_parse_ranges(part, pattern) for part in parts[1::2]]
    if _OTHER_NOTATION.search("_".join(texts)):
        raise _unreadable(pattern)
    if math.prod(sum(len(numbers) for numbers, _ in each) for each in brackets) > room:
        raise ResourceExhaustedError(f"hosts lists over {MAX_NAMES:,} names; give their count")
    choices = [[f"{n:0{width}}" for numbers, width in each for n in numbers] for each in brackets]
    # In Slurm's order the last brackets vary fastest, and then the first, the second and so on.
    template, numberings = "{}".join(texts), itertools.product(*choices[-2::-1], *choices[-1:])
    return [template.format(*numbers[-2::-1], *numbers[-1:]) for numbers in numberings]


def _parse_ranges(text: str, pattern: str) -> list[tuple[range, int]]:
    """Parses `01-16,20` into ranges, each with the digits of its first number, as Slurm pads."""
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        if not (match and (numbers := range(int(match[1]), int(match[2] or match[1]) + 1))):
            raise _unreadable(pattern)
        ranges.append((numbers, len(match[1])))
    return ranges


def _unreadable(pattern: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f'hosts: {pattern!r:.80} is neither one name nor a node list such as "node[01-16,20]"'
    )
