"""Reads topology files. The placer, which parses them, does no I/O."""

from __future__ import annotations

import os
import reprlib
from pathlib import Path
from typing import TypeAlias

from compiler.errors import InvalidArgumentError, NotFoundError, ReplicaError
from placer.topology import MAX_TEXT_BYTES, Topology

TopologySource: TypeAlias = Topology | str | os.PathLike[str]


def load_topology(source: TopologySource) -> Topology:
    if isinstance(source, Topology):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgumentError(
            f"the topology must be a file's path or a Topology, got {reprlib.repr(source)}"
        )
    try:
        with Path(source).open("rb") as file:
            return Topology.parse(file.read(MAX_TEXT_BYTES + 1))
    except OSError as error:
        raise NotFoundError(f"cannot read the topology {source}: {error.strerror}") from None
    except ReplicaError as error:
        raise type(error)(f"{source}: {error}") from None
