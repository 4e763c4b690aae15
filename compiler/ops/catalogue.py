"""The table of all op records, by opcode."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from types import MappingProxyType

import compiler.ops
from compiler.hlo.instruction import Op


def _records() -> Iterator[Op]:
    for family in pkgutil.walk_packages(compiler.ops.__path__, "compiler.ops."):
        if family.name != __name__:
            members = vars(importlib.import_module(family.name)).values()
            yield from (member for member in members if isinstance(member, Op))


OPS: Mapping[str, Op] = MappingProxyType({op.name: op for op in _records()})
