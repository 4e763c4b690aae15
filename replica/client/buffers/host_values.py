"""Converts a user's values to arrays, and refuses any that NumPy's conversion would change."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.values import HostValue, as_host_value

_EXACT_INTEGERS = 2**53  # NumPy promotes integers exactly, but for 64-bit ones to float64


def exact_host_value(value: object, path: tuple[int, ...] = ()) -> HostValue:
    """As `as_host_value`, but it refuses to drop a mask or round an integer."""
    converted = as_host_value(value, path)
    if converted is not value:
        _check_conversion(value, converted)
    return converted


def replica_values(values: Any, replicas: int) -> list[HostValue]:
    """Converts a list, or an array, with one value for each replica."""
    is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    if not is_sequence or len(values) != replicas:
        got = len(values) if is_sequence else reprlib.repr(values)
        raise InvalidArgumentError(
            f"expected a list of {replicas} values, one per replica, got {got}"
        )
    if not isinstance(values, list | tuple):  # iterating might give labels, or Python's floats
        values = exact_host_value(values)
    checked = []
    for replica, value in enumerate(values):
        try:
            checked.append(exact_host_value(value))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"the value for replica {replica}: {error}") from None
    return checked


def _check_conversion(value: Any, converted: Any) -> None:
    if isinstance(value, tuple):
        for member, array in zip(value, converted):
            if member is not array:
                _check_conversion(member, array)
    elif isinstance(value, np.ndarray):
        _refuse_masked(value)
    elif isinstance(value, list) or hasattr(type(value), "columns"):
        for row in value if isinstance(value, list) and converted.ndim > 1 else ():
            _refuse_masked(row)
        if converted.dtype in (float, complex) and (abs(converted) >= _EXACT_INTEGERS).any():
            _refuse_rounding(value, converted.dtype)


def _refuse_masked(value: object) -> None:
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise InvalidArgumentError(
            "a masked array would lose its mask; pass its .filled(0) and its .mask"
        )


def _refuse_rounding(value: Any, dtype: np.dtype[Any]) -> None:
    for part in map(np.asarray, _parts(value)):
        if part.dtype.kind in "iu":
            for integer in part[abs(part.astype(float)) >= _EXACT_INTEGERS].tolist():
                if float(integer) != integer:
                    raise InvalidArgumentError(
                        f"{integer} would be rounded, as the values beside it make one array of "
                        f"{dtype}; pass an array for each type, or convert them yourself"
                    )


def _parts(value: Any) -> Iterator[object]:
    """The pieces of a nested list or a table, each of which has a type of its own."""
    from replica.data.columns import frame_columns, is_frame  # on first use, to keep start-up short

    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
    else:
        yield from frame_columns(value).values() if is_frame(value) else [value]
