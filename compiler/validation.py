"""Checks of the integer arguments that users pass: counts and indices."""

import math
import operator
from typing import Any

from compiler.errors import InvalidArgumentError


def check_count(what: str, value: object, least: int = 1, most: float = math.inf) -> int:
    """Returns `value` as an int, or raises an error about `what` unless it is in [least, most]."""
    count = _as_integer(value)
    if count is None or not least <= count <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InvalidArgumentError(f"{what} must be an integer {span}, got {value!r}")
    return count


def check_index(what: str, value: object, count: int) -> int:
    """Returns `value` as an int, or raises an error about `what` unless it is in [0, count)."""
    index = _as_integer(value)
    if index is None or not 0 <= index < count:
        raise InvalidArgumentError(f"{what} must be an integer in [0, {count}), got {value!r}")
    return index


def _as_integer(value: Any) -> int | None:
    if isinstance(value, bool):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None
