"""Reads tilings from the two notations for shardings: XLA's own, and Shardy's."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.hlo.types import Array
from compiler.spmd.sharding import Sharding
from compiler.text.groups import arrange, axis_stride_and_size, device_count, read_device_order
from compiler.text.scanner import (
    excerpt,
    inside,
    read_integer,
    read_integers,
    split_commas,
    unquote,
)

_DEVICES = re.compile(r"devices=\[([^\]]*+)\](?:<=)?(\[[^\]]*+\](?:T\([^)]*+\))?|[0-9,]++)")
_NAMED_MESH = r"mesh\[([^\]]*+)\](?:,\s*+device_ids=\(([^{}]*)\))?,\s*+"
_UNTILED = re.compile(rf"\{{\s*(?:{_NAMED_MESH})?(replicated|manual|maximal|unknown)\b")
_NAMED = re.compile(rf"\{{\s*{_NAMED_MESH}\[([^\]]*+)\](?:,\s*+replicated=\{{[^{{}}]*+\}})?\}}")
_MESH = re.compile(r"#sdy\.mesh<\[([^\]]*+)\](?:,\s*device_ids=\[([^\]]*+)\])?>")
_SHARDING = re.compile(r"<(?:@([\w.$\-]++)|mesh(<[^>]*+>)),\s*+\[([^\]]*+)\]")
_AXIS_NAME = re.compile(r'"[^"]*+"')
_DIMENSION = re.compile(r"\{([^{}]*+)\}")


def sharded_devices(sharding: str) -> int | None:
    """How many devices one of XLA's shardings is for, if it says."""
    match = _DEVICES.search(sharding)
    return device_count(read_integers(match[1])) if match else None


def read_sharding(sharding: str, rank: int, replicas: int) -> Sharding:
    """`{replicated}`, `{devices=[2,1]<=[2]}`, `{mesh['a'=2], [{'a'}, {}]}` and the like."""
    if _UNTILED.match(sharding):
        return Sharding.whole(rank, replicas)
    if match := _NAMED.fullmatch(sharding):
        dimensions = map(split_commas, _DIMENSION.findall(match[3]))
        axes = [[axis for axis in listed if axis != "?"] for listed in dimensions]
        tiling = _mesh_tiling(_mesh_of(match[1], match[2]), axes)
        if (len(tiling.counts), tiling.replicas) == (rank, replicas):
            return tiling
    elif match := _DEVICES.search(sharding):
        devices = arrange(read_device_order(match[2]), read_integers(match[1]))
        if devices.ndim >= rank and devices.size == replicas:
            return Sharding.of(devices, rank)
    else:
        raise UnimplementedError(f"the sharding {excerpt(sharding)} is not supported")
    raise InvalidArgumentError(
        f"the sharding {excerpt(sharding)} does not fit rank {rank} and {replicas} devices"
    )


def read_dictionary(text: str) -> dict[str, str]:
    """The entries of `frontend_attributes` and the like, with quotes removed."""
    entries = (entry.partition("=") for entry in split_commas(inside(text or "{}")))
    return {key.strip(): unquote(value.strip()) for key, _, value in entries}


class Mesh(NamedTuple):
    axes: dict[str, int]  # the names keep their quotes
    devices: Array


def read_meshes(header: Mapping[str, str]) -> dict[str, Mesh]:
    listed = read_dictionary(header.get("frontend_attributes", "")).get("xla.sdy.meshes", "")
    # A mesh's angle brackets may hold a comma, so the entries are found by their starts.
    parts = re.split(r"([\w.$\-]++)\s*+=\s*+(?=#sdy\.mesh)", listed)
    return {name: _read_mesh(text) for name, text in zip(parts[1::2], parts[2::2])}


def _read_mesh(text: str) -> Mesh:
    match = _MESH.match(text)
    if match is None:
        raise InvalidArgumentError(f'expected a mesh such as <["i"=2]>, got {excerpt(text)}')
    return _mesh_of(match[1], match[2])


def _mesh_of(sizes: str, device_order: str | None) -> Mesh:
    entries = (entry.rpartition("=") for entry in split_commas(sizes))
    axes = {name.strip(): read_integer(size) for name, _, size in entries}
    count = device_count(tuple(axes.values()))
    return Mesh(axes, arrange(read_device_order(device_order or f"[{count}]"), (count,)))


def read_shardy_tilings(text: str, manual_axes: str, meshes: Mapping[str, Mesh]) -> list[Sharding]:
    """One tiling for each value in `#sdy.sharding_per_value<[<@mesh, [{"i"}, {}]>, ...]>`.

    Only manual axes change the shapes that a program sees. Along the others every replica
    computes the same.
    """
    manual, tilings = set(_AXIS_NAME.findall(manual_axes)), []
    for name, inline, dimensions in _SHARDING.findall(text):
        if name and name not in meshes:
            raise InvalidArgumentError(f"the HloModule line declares no mesh named {name}")
        mesh = meshes[name] if name else _read_mesh(f"#sdy.mesh{inline}")
        axes = [
            [axis for axis in split_commas(listed) if manual & set(_AXIS_NAME.findall(axis))]
            for listed in _DIMENSION.findall(dimensions)
        ]
        tilings.append(_mesh_tiling(mesh, axes))
    return tilings


def _mesh_tiling(mesh: Mesh, axes_of_dimensions: list[list[str]]) -> Sharding:
    position = np.arange(mesh.devices.size)
    copy, block, counts = position.copy(), np.zeros_like(position), []
    for axes in axes_of_dimensions:
        counts.append(1)
        for axis in axes:
            stride, size = axis_stride_and_size(mesh.axes, axis)
            coordinate = position // stride % size
            copy -= coordinate * stride
            block = block * size + coordinate
            counts[-1] *= size
    ordered = mesh.devices[np.lexsort((copy, block))]
    return Sharding.of(arrange(ordered, (*counts, np.unique(copy).size)), len(counts))
