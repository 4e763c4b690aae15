"""Reads shardings in their two notations: XLA's `sharding={...}`, and Shardy's attributes."""

import re
from collections.abc import Collection, Iterator, Mapping

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.hlo.types import Array
from compiler.spmd.sharding import Sharding
from compiler.text.groups import Mesh, arrange, read_device_order
from compiler.text.scanner import Scanner, excerpt, inside, read_integers, split_commas, unquote

_WORD = re.compile(r"[\w.$\-]*+")
_UNTILED = "replicated", "manual", "maximal", "unknown"


class _Tokens(Scanner):
    """The text of one attribute, read as words, punctuation and bracketed lists."""

    def word(self) -> str:
        """The name or number that comes next, or "" if none does."""
        self.peek()
        return self.expect(_WORD, "a name")[0]

    def skip(self, *tokens: str) -> bool:
        """Moves past the tokens if they all come next, and says whether they did."""
        start = self.position
        for token in tokens:
            if not (self.peek() and self.text.startswith(token, self.position)):
                self.position = start
                return False
            self.position += len(token)
        return True

    def require(self, *tokens: str) -> None:
        if not self.skip(*tokens):
            raise self.expected(repr("".join(tokens)))

    def enclosed(self, brackets: str) -> str:
        """What stands between the brackets that come next."""
        if self.peek() != brackets[0]:
            raise self.expected(repr(brackets[0]))
        return inside(self.group(), brackets)

    def place(self, position: int, subject: str) -> str:
        return f"in {excerpt(self.text)}"


def _read_dimensions(tokens: _Tokens) -> list[list[str]]:
    """Reads `[{'a', 'b'}, {?}]`: for each dimension, the mesh axes that cut it."""
    dimensions = (_Tokens(each).enclosed("{}") for each in split_commas(tokens.enclosed("[]")))
    return [[axis for axis in split_commas(axes) if axis != "?"] for axes in dimensions]


# XLA's notation.


def read_sharding(text: str, rank: int, replicas: int) -> Sharding:
    """Reads `{replicated}`, `{devices=[2,1]<=[2]}`, `{mesh['a'=2], [{'a'}, {}]}` and the like."""
    if (assignment := _read_tile_assignment(text)) is None:
        return Sharding.replicated(replicas)
    devices, tiled_rank = assignment
    if devices.size != replicas or tiled_rank != rank:
        raise InvalidArgumentError(
            f"the sharding {excerpt(text)} does not fit rank {rank} and {replicas} devices"
        )
    return Sharding.tiled(devices, rank)


def sharding_devices(text: str) -> int:
    """The number of devices that one of XLA's shardings names; 1 if it names none."""
    assignment = _read_tile_assignment(text)
    return assignment[0].size if assignment else 1


def _read_tile_assignment(text: str) -> tuple[Array, int] | None:
    """A table of devices, and how many of its dimensions cut the array. None if nothing is cut."""
    tokens = _Tokens(inside(text))
    if tokens.skip("devices", "="):
        devices = _read_device_table(tokens)
        copies = ["replicated"] if tokens.skip("last_tile_dim_replicate") else []
        if tokens.skip("last_tile_dims", "="):
            copies = split_commas(tokens.enclosed("{}"))
        if set(copies) <= set(_UNTILED):
            return devices, devices.ndim - len(copies)
    elif tokens.skip("mesh"):
        sizes = tokens.enclosed("[]")
        order = tokens.enclosed("()") if tokens.skip(",", "device_ids", "=") else None
        tokens.require(",")
        if tokens.word() in _UNTILED:
            return None
        dimensions = _read_dimensions(tokens)
        if tokens.skip(",", "replicated", "="):
            tokens.enclosed("{}")
        if not tokens.peek():
            return Mesh.read(sizes, order).tile(dimensions), len(dimensions)
    elif tokens.word() in _UNTILED:
        return None
    raise UnimplementedError(f"the sharding {excerpt(text)} is not supported")


def _read_device_table(tokens: _Tokens) -> Array:
    """Reads `[2,2]<=[2,2]T(1,0)` or `[2,2]0,2,1,3`."""
    dims = read_integers(tokens.enclosed("[]"))
    if tokens.skip("<="):
        order = f"[{tokens.enclosed('[]')}]"
        order += f"T({tokens.enclosed('()')})" if tokens.skip("T") else ""
    else:
        listed = [tokens.word()]
        while tokens.skip(","):
            listed.append(tokens.word())
        order = ",".join(listed)
    return arrange(read_device_order(order), dims)


# Shardy's notation.


def read_frontend_attributes(annotations: Mapping[str, str]) -> dict[str, str]:
    """The `frontend_attributes` of an instruction or a module, with quotes removed."""
    listed = split_commas(inside(annotations.get("frontend_attributes") or "{}"))
    entries = (entry.partition("=") for entry in listed)
    return {key.strip(): unquote(value.strip()) for key, _, value in entries}


def read_meshes(header: Mapping[str, str]) -> dict[str, Mesh]:
    """The meshes that a module declares, as in `{mesh = #sdy.mesh<["i"=2]>}`."""
    tokens = _Tokens(inside(read_frontend_attributes(header).get("xla.sdy.meshes") or "{}"))
    meshes = {}
    while tokens.peek():
        name = tokens.word()
        tokens.require("=", "#sdy.mesh")
        meshes[name] = _read_shardy_mesh(tokens)
        tokens.skip(",")
    return meshes


def read_manual_shardings(
    attributes: Mapping[str, str], meshes: Mapping[str, Mesh]
) -> Iterator[Sharding]:
    """The sharding of each value that enters or leaves a manual region, over its manual axes.

    Only those axes change the shapes that a program sees. Along the others every replica computes
    the same.
    """
    tokens = _Tokens(attributes.get("xla.sdy.manual_axes", ""))
    has_axes = tokens.skip("#sdy", "<", "manual_axes")
    manual_axes = split_commas(tokens.enclosed("{}")) if has_axes else []
    text = attributes.get("xla.sdy.in_shardings") or attributes.get("xla.sdy.out_shardings", "")
    tokens = _Tokens(text)
    tokens.require("#sdy.sharding_per_value", "<", "[")
    while not tokens.skip("]"):
        yield _read_shardy_sharding(tokens, meshes, manual_axes)
        tokens.skip(",")


def _read_shardy_sharding(
    tokens: _Tokens, meshes: Mapping[str, Mesh], manual_axes: Collection[str]
) -> Sharding:
    """Reads `<@mesh, [{"i"}, {}]>`, which may spell out its mesh and end with lists of axes."""
    tokens.require("<")
    if tokens.skip("mesh"):
        mesh = _read_shardy_mesh(tokens)
    else:
        tokens.require("@")
        if (name := tokens.word()) not in meshes:
            raise InvalidArgumentError(f"the HloModule line declares no mesh named {name}")
        mesh = meshes[name]
    tokens.require(",")
    dimensions = [
        [axis for axis in axes if axis in manual_axes or axis.rpartition(":")[0] in manual_axes]
        for axes in _read_dimensions(tokens)
    ]
    while tokens.skip(",") and tokens.word() and tokens.skip("="):
        tokens.word()  # the kind of reduction, after `unreduced`
        tokens.enclosed("{}")
    tokens.require(">")
    return Sharding.tiled(mesh.tile(dimensions), len(dimensions))


def _read_shardy_mesh(tokens: _Tokens) -> Mesh:
    tokens.require("<")
    sizes = tokens.enclosed("[]")
    order = tokens.enclosed("[]") if tokens.skip(",", "device_ids", "=") else None
    tokens.require(">")
    return Mesh.read(sizes, order)
