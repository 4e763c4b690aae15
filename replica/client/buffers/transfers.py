"""Copies values between NumPy and the workers' heaps."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue, flatten, shape_of, unflatten
from replica.client.buffers.global_data import GlobalData, Place, ValueLayout, form_of
from replica.client.buffers.host_values import exact_host_value
from replica.client.devices.logical_device import DeviceEpoch
from replica.protocol import packing

_log = logging.getLogger("replica.client")


def replica_values(values: Any, replicas: int) -> list[HostValue]:
    """What a user passed as one value per replica."""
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


def upload(
    residence: DeviceEpoch, values: Sequence[HostValue], form: ValueLayout | None = None
) -> GlobalData:
    """Puts `values[r]` on replica r, in the layout of `form` or else row-major."""
    form = form or form_of(residence, tuple(map(shape_of, values)))
    data = GlobalData(form, block := residence.device.allocate(form.nbytes))
    for replica, (value, shape, each) in enumerate(zip(values, form.shapes, form.packings)):
        _log.debug("transfer of %s to replica %d as data handle %d", shape, replica, data._number)
        with residence.access(replica).writing(block.offset, each.nbytes) as target:
            for view, leaf in zip(each.views(target), flatten(value)):
                view[...] = leaf
    return data


def download(
    data: GlobalData, replica: int | None = None, layout: Shape | Sequence[int] | None = None
) -> HostValue:
    place, replica = data._place(), data._replica(replica)
    wanted = packing.laid_out(data._form.shapes[replica], layout)
    views = _views(data, place, replica)
    if layout is None:
        return unflatten(wanted, [view.copy("K") for view in views])
    return unflatten(wanted, list(map(packing.copy_in_layout, views, wanted.leaves())))


def download_stacked(data: GlobalData) -> HostValue:
    place, shapes = data._place(), data._form.shapes
    for replica, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise InvalidArgumentError(
                f"cannot stack the replicas of data handle {data.number}: "
                f"replica 0 holds {shapes[0]}, but replica {replica} holds {shape}"
            )
    stacks = [np.empty((len(shapes), *leaf.dims), leaf.dtype) for leaf in shapes[0].leaves()]
    for replica in range(len(shapes)):
        for stack, view in zip(stacks, _views(data, place, replica)):
            stack[replica] = view
    return unflatten(shapes[0], stacks)


def _views(data: GlobalData, place: Place, replica: int) -> list[Array]:
    """They are valid while the caller holds the place."""
    form = data._form
    shape, each = form.shapes[replica], form.packings[replica]
    _log.debug("transfer of %s from replica %d of data handle %d", shape, replica, data._number)
    stored = form.residence.access(replica).read(place.offsets[replica], each.nbytes)
    if form.residence.failure:  # these may be the bytes of its worker's successor
        data._live_block()
    return each.views(stored)
