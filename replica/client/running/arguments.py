"""Checks what a user passes to a run, and puts it on the device in the layout that is wanted."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.values import HostValue, shape_of
from replica.client.buffers.global_data import GlobalData
from replica.client.buffers.host_values import exact_host_value
from replica.client.buffers.transfers import download, upload
from replica.client.devices.logical_device import DeviceEpoch
from replica.client.running.executable import Executable
from replica.client.session import Session

T = TypeVar("T")


def expect(kind: type[T], what: str, value: object) -> T:
    if not isinstance(value, kind):
        raise InvalidArgumentError(
            f"expected {what} to be of type {kind.__name__}, got {reprlib.repr(value)}"
        )
    return value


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
    session.check_open()
    if not isinstance(data, GlobalData):
        raise InvalidArgumentError(f"expected a GlobalData, got {reprlib.repr(data)}")
    if data._form.residence.device.session is not session:
        raise InvalidArgumentError(f"data handle {data.number} belongs to another client")
    return data


def checked_arguments(
    session: Session, computation: Computation, arguments: Sequence[Any]
) -> list[GlobalData | HostValue]:
    """Live handles and host values, which fit the parameters in all but layout."""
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
    return [_checked(session, number, *pair) for number, pair in pairs]


def _checked(session: Session, number: int, parameter: Instruction, argument: Any) -> Any:
    expected = parameter.shape
    if isinstance(argument, GlobalData):
        own_data(session, argument)._live_block()
        shapes = argument._form.shapes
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


def _is_array_of(value: object, shape: Shape) -> bool:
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


def placed_arguments(
    residence: DeviceEpoch, executable: Executable, arguments: Sequence[GlobalData | HostValue]
) -> list[GlobalData]:
    """Handles that the executable can take as they are, given checked arguments."""
    placed, replicas = [], range(len(residence.workers))
    forms = executable._signature(residence).parameters
    for number, (argument, form) in enumerate(zip(arguments, forms)):
        if not isinstance(argument, GlobalData):
            argument = upload(residence, [argument for _ in replicas], form)
        elif (home := argument._form.residence.device) is not residence.device:
            raise InvalidArgumentError(
                f"argument {number} is on device handle {home.handle}, but the run is on device "
                f"handle {residence.device.handle}; transfer it there first"
            )
        elif argument._key != form.key:  # it has another layout
            argument = upload(residence, [download(argument, r) for r in replicas], form)
        placed.append(argument)
    return placed
