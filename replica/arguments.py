"""Checks what a user passes to a run, and puts it on the device in the layout that is wanted."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.values import HostValue, as_host_value, shape_of
from replica.executable import Executable
from replica.global_data import GlobalData, download, upload
from replica.link import Session
from replica.logical_device import Residence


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
    return [_checked(session, computation, *numbered) for numbered in enumerate(arguments)]


def _checked(
    session: Session, computation: Computation, number: int, argument: Any
) -> GlobalData | HostValue:
    parameter = computation.parameters[number]
    name = f"argument {number}" + (f" ({parameter.source})" if str(parameter.source or "") else "")
    if isinstance(argument, GlobalData):
        own_data(session, argument)._live_block()
        shapes = argument._form.shapes
    else:
        try:
            if argument is not None or not parameter.shape.is_token:
                argument = as_host_value(argument)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name}: {error}") from None
        shapes = (shape_of(argument),)
    for replica, shape in enumerate(shapes):
        if shape != parameter.shape and shape.without_layout() != parameter.shape:
            where = f" on replica {replica}" if len(set(shapes)) > 1 else ""
            raise InvalidArgumentError(
                f"Invalid argument shape for {name}, "
                f"expected {parameter.shape}, got {shape.without_layout()}{where}"
            )
    return argument


def argument_shape(argument: GlobalData | HostValue) -> Shape:
    return argument.shape if isinstance(argument, GlobalData) else shape_of(argument)


def placed_arguments(
    residence: Residence, executable: Executable, arguments: Sequence[GlobalData | HostValue]
) -> list[GlobalData]:
    """Handles that the executable can take as they are, given checked arguments."""
    placed, replicas = [], range(len(residence.workers))
    wanted = zip(executable._signature(residence).keys, executable.program.parameters)
    for number, (argument, (key, shape)) in enumerate(zip(arguments, wanted)):
        if not isinstance(argument, GlobalData):
            argument = upload(residence, [argument for _ in replicas], shape)
        elif (home := argument._form.residence.device) is not residence.device:
            raise InvalidArgumentError(
                f"argument {number} is on device handle {home.handle}, but the run is on device "
                f"handle {residence.device.handle}; transfer it there first"
            )
        elif argument._key != key:  # it has another layout
            argument = upload(residence, [download(argument, r) for r in replicas], shape)
        placed.append(argument)
    return placed
