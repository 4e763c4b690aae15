"""Prints `docs/operations.md` from the op records: `python -m compiler.manual`."""

from __future__ import annotations

import importlib
import inspect
import itertools
import sys
from collections.abc import Iterator

from compiler.hlo.attributes import AttrType
from compiler.hlo.instruction import Op
from compiler.hlo.types import Kind
from compiler.ops.catalogue import OPS
from compiler.ops.elementwise import Elementwise

_INTRODUCTION = """\
# Operations

Every opcode that `parse_hlo` reads and the compiler runs, with the attributes that carry meaning.
All shapes are static. The [builder](builder.md) has methods of the same names, and
[numerics](numerics.md) gives the results of elementwise operations in corner cases.

This page is generated from the op records: `python -m compiler.manual > docs/operations.md`.
"""
_UNWRITTEN = (
    AttrType.RESULT_SHAPE,
    AttrType.RESULT_TYPE,
    AttrType.RESULT_LAYOUT,
    AttrType.OPERAND_LAYOUT,
)
_KINDS = (Kind.PRED, Kind.SIGNED, Kind.UNSIGNED, Kind.FLOAT, Kind.COMPLEX)


def operations_page() -> str:
    public = sorted(
        (op for op in OPS.values() if not op.internal), key=lambda o: (_family(o), o.name)
    )
    sections = (_section(family, list(ops)) for family, ops in itertools.groupby(public, _family))
    return "\n".join([_INTRODUCTION, *itertools.chain.from_iterable(sections)])


def _family(op: Op) -> str:
    return type(op).__module__.split(".")[2]


def _section(family: str, ops: list[Op]) -> Iterator[str]:
    yield f"## {family.replace('_', ' ').capitalize()}\n"
    module = importlib.import_module(f"compiler.ops.{family}")
    yield _docstring_on_one_line(module).partition("  ")[0] + "\n"
    yield "| Opcode | Operands | Attributes | Meaning |\n|---|--:|---|---|"
    for op in ops:
        written = (f"`{key}`" for key, a in op.attributes.items() if a.type not in _UNWRITTEN)
        operands = "any" if op.arity is None else op.arity
        yield f"| `{op.name}` | {operands} | {', '.join(written)} | {_describe(op)} |"
    yield ""


def _describe(op: Op) -> str:
    if not isinstance(op, Elementwise):
        return _docstring_on_one_line(type(op)).replace("  ", " ").replace("|", r"\|")
    kinds = (str(k.name).lower() for k in _KINDS if any(k in accepted for accepted in op.lowerings))
    return f"For {', '.join(kinds)}."


def _docstring_on_one_line(documented: object) -> str:
    """A docstring on one line, with two spaces between its paragraphs."""
    return (inspect.getdoc(documented) or "").replace("\n", " ")


if __name__ == "__main__":
    sys.stdout.write(operations_page())
