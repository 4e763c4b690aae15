"""Checks what a user passes to the client, and puts a run's arguments on its device."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any, TypeGuard, TypeVar

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue, shape_of
from replica.client.buffers.global_data import (
    GlobalData,
    check_live,
    download,
    fits,
    layout_of,
    upload,
)
from replica.client.buffers.host_values import exact_host_value
from replica.client.running.executable import Executable, LaunchSignature
from replica.client.session import Session

T = TypeVar("T")


def expect(kind: type[T], what: str, value: object) -> T:
    """Returns `value`, or raises an error about `what` unless it is a `kind`."""
    if not isinstance(value, kind):
        raise InvalidArgumentError(
            f"expected {what} to be of type {kind.__name__}, got {reprlib.repr(value)}"
        )
    return value


def checked_timeout(timeout: float | None) -> float | None:
    """Returns seconds, or None for no limit."""
    if timeout is None or timeout == math.inf:
        return None
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise InvalidArgumentError(f"timeout must be None or seconds, at least 0; got {timeout!r}")
    return float(timeout)


def computation_of(program: object) -> Computation:
    if isinstance(program, Executable):
        return program.computation
    if not isinstance(program, Computation):
        raise InvalidArgumentError(
            "expected an Executable, or a Computation from Builder.build or parse_hlo, "
            f"got {reprlib.repr(program)}"
        )
    return program


def own_data(session: Session, data: object) -> GlobalData:
    """Returns `data`, or raises unless it is a handle of this open client."""
    session.check_open()
    if not isinstance(data, GlobalData):
        raise InvalidArgumentError(f"expected a GlobalData, got {reprlib.repr(data)}")
    if layout_of(data).epoch.device.session is not session:
        raise InvalidArgumentError(f"data handle {data.number} belongs to another client")
    return data


def check_arguments(
    session: Session, computation: Computation, arguments: Sequence[Any]
) -> list[GlobalData | HostValue]:
    """Returns live handles and host values that fit the parameters in all but layout."""
    if not isinstance(arguments, list | tuple):
        raise InvalidArgumentError(
            f"arguments must be a list or tuple with one entry per parameter, "
            f"got {reprlib.repr(arguments)}"
        )
    if len(arguments) != len(computation.parameters):
        raise InvalidArgumentError(
            f"Invalid number of arguments for {computation.name}, "
            f"expected {len(computation.parameters)}, got {len(arguments)}"
        )
    pairs = enumerate(zip(computation.parameters, arguments))
    return [_check_argument(session, number, *pair) for number, pair in pairs]


def _check_argument(
    session: Session, number: int, parameter: Instruction, argument: object
) -> GlobalData | HostValue:
    expected = parameter.shape
    if isinstance(argument, GlobalData):
        check_live(own_data(session, argument))
        shapes = layout_of(argument).shapes
    elif _is_array_of(argument, expected):
        return argument
    else:
        try:
            argument = _host_value(argument, expected)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{_name(number, parameter)}: {error}") from None
        shapes = (shape_of(argument),)
    for replica, shape in enumerate(shapes):
        if shape != expected and shape.without_layout() != expected:
            where = f" on replica {replica}" if len(set(shapes)) > 1 else ""
            raise InvalidArgumentError(
                f"Invalid argument shape for {_name(number, parameter)}, "
                f"expected {expected}, got {shape.without_layout()}{where}"
            )
    return argument


def _host_value(value: object, shape: Shape, path: tuple[int, ...] = ()) -> HostValue:
    """As `exact_host_value`, but None may stand for a token, as it does in results."""
    if isinstance(value, tuple) and shape.is_tuple and len(value) == len(shape.elements):
        members = enumerate(zip(value, shape.elements))
        return tuple(_host_value(member, part, (*path, n)) for n, (member, part) in members)
    return None if value is None and shape.is_token else exact_host_value(value, path)


def _is_array_of(value: object, shape: Shape) -> TypeGuard[Array]:
    return (
        type(value) is np.ndarray
        and shape.is_array
        and (value.dtype, value.shape) == (shape.dtype, shape.dims)
    )


def _name(number: int, parameter: Instruction) -> str:
    source = str(parameter.source or "")
    return f"argument {number} ({source})" if source else f"argument {number}"


def argument_shape(argument: GlobalData | HostValue) -> Shape:
    return argument.shape if isinstance(argument, GlobalData) else shape_of(argument)


def place_arguments(
    signature: LaunchSignature, arguments: Sequence[GlobalData | HostValue]
) -> list[GlobalData]:
    """Returns handles that a launch can take as they are, given checked arguments."""
    placed, epoch = [], signature.epoch
    for number, (argument, layout) in enumerate(zip(arguments, signature.parameters)):
        if not isinstance(argument, GlobalData):
            argument = upload(epoch, [argument for _ in epoch.replicas], layout)
        elif (home := layout_of(argument).epoch.device) is not epoch.device:
            raise InvalidArgumentError(
                f"argument {number} is on device handle {home.handle}, but the run is on device "
                f"handle {epoch.device.handle}; transfer it there first"
            )
        elif not fits(argument, layout):
            argument = upload(epoch, [download(argument, r) for r in epoch.replicas], layout)
        placed.append(argument)
    return placed
