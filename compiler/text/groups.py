"""Reads lists of devices: replica groups in their three spellings, device orders and meshes."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compiler.errors import InvalidArgumentError, ResourceExhaustedError
from compiler.hlo.groups import Groups
from compiler.hlo.shape import MAX_RANK
from compiler.hlo.types import Array
from compiler.text.scanner import excerpt, inside, read_integer, read_integers, split_commas

MAX_DEVICES = 1 << 16

_IOTA = re.compile(r"\[([^\]]*+)\]\s*+(?:T\(([^)]*+)\))?")
_IOTA_GROUPS = re.compile(r"\[([^\]]*+)\]\s*+<=\s*+(.*)")
_MESH_GROUPS = re.compile(r"mesh\[([^\]]*+)\](?:,\s*+device_ids=\(([^{]*)\))?\s*+\{(.*)\}")
_AXIS = re.compile(r"""('[^']*+'|"[^"]*+"|\w++)(?:\s*+:\s*+\((\d++)\)(\d++))?""")


def read_groups(text: str) -> Groups:
    """Reads `{{0,1},{2,3}}`, `[2,2]<=[4]` or `mesh['a'=2,'b'=2] {'b'}`."""
    if match := _IOTA_GROUPS.fullmatch(text):
        table = arrange(read_device_order(match[2]), read_integers(match[1]))
        if table.ndim != 2:
            raise InvalidArgumentError(f"expected [groups,size]<=[...], got {excerpt(text)}")
    elif match := _MESH_GROUPS.fullmatch(text):
        table = Mesh.read(match[1], match[2]).tile([split_commas(match[3])]).T
    else:
        return tuple(read_integers(inside(group)) for group in split_commas(inside(text)))
    return tuple(map(tuple, table.tolist()))


def read_device_order(text: str) -> Array:
    """Reads `0,2,1,3`, or the same order written as `[2,2]T(1,0)`."""
    match = _IOTA.fullmatch(text)
    if match is None:
        return np.array(read_integers(text), np.int64)
    dims = read_integers(match[1])
    order = read_integers(match[2]) if match[2] else range(len(dims))
    if sorted(order) != list(range(len(dims))):
        raise InvalidArgumentError(f"{excerpt(text)} must transpose each dimension once")
    return np.arange(device_count(dims)).reshape(dims).transpose(order).ravel()


def device_count(dims: tuple[int, ...]) -> int:
    if len(dims) > MAX_RANK or min(dims, default=1) < 1:
        raise InvalidArgumentError(
            f"devices need at most {MAX_RANK} dimensions, all positive, got {excerpt(str(dims))}"
        )
    if math.prod(dims) > MAX_DEVICES:
        raise ResourceExhaustedError(f"{list(dims)} passes the limit of {MAX_DEVICES:,} devices")
    return math.prod(dims)


def arrange(devices: Array, dims: tuple[int, ...]) -> Array:
    if device_count(dims) != devices.size:
        raise InvalidArgumentError(f"{devices.size} devices do not fill {list(dims)}")
    return devices.reshape(dims)


class Mesh(NamedTuple):
    """Devices in row-major order over named axes."""

    axes: dict[str, int]  # the names keep their quotes
    devices: Array

    @staticmethod
    def read(sizes: str, device_order: str | None) -> "Mesh":
        """Reads `'a'=2,'b'=2`, and an order of the devices if one is given."""
        entries = (entry.rpartition("=") for entry in split_commas(sizes))
        axes = {name.strip(): read_integer(size) for name, _, size in entries}
        count = device_count(tuple(axes.values()))
        return Mesh(axes, arrange(read_device_order(device_order or f"[{count}]"), (count,)))

    def tile(self, dimensions: Sequence[Sequence[str]]) -> Array:
        """The devices as a table, with a dimension for each list of axes and one for the rest."""
        position = np.arange(self.devices.size)
        rest, index, sizes = position.copy(), np.zeros_like(position), [1] * len(dimensions)
        for dimension, axes in enumerate(dimensions):
            for axis in axes:
                stride, size = _axis_stride_and_size(self.axes, axis)
                coordinate = position // stride % size
                rest -= coordinate * stride
                index = index * size + coordinate
                sizes[dimension] *= size
                if math.prod(sizes) * np.unique(rest).size != position.size:
                    raise InvalidArgumentError(f"the mesh axes {excerpt(','.join(axes))} overlap")
        table = self.devices[np.lexsort((rest, index))]
        return arrange(table, (*sizes, position.size // math.prod(sizes)))


def _axis_stride_and_size(mesh: dict[str, int], axis: str) -> tuple[int, int]:
    """Locates a mesh axis `'a'`, or a sub-axis `'a':(before)size`, in the row-major mesh."""
    match = _AXIS.fullmatch(axis)
    if match is None or match[1] not in mesh:
        raise InvalidArgumentError(f"expected one of the mesh axes {[*mesh]}, got {excerpt(axis)}")
    whole = mesh[match[1]]
    before, size = (read_integer(match[2]), read_integer(match[3])) if match[2] else (1, whole)
    if before * size == 0 or whole % (before * size):
        raise InvalidArgumentError(f"{excerpt(axis)} does not divide an axis of size {whole}")
    later = list(mesh.values())[list(mesh).index(match[1]) + 1 :]
    return math.prod(later) * whole // (before * size), size
