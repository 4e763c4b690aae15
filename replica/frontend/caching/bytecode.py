"""Finds the names that a function's bytecode reads, and which part of each value it uses."""

from __future__ import annotations

import dis
import enum
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple, TypeAlias

_VARIABLE_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE"}
_IGNORED = {"EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP"}


class Item(NamedTuple):
    """A subscript by a constant."""

    key: Hashable


class Use(enum.Enum):
    LENGTH = enum.auto()
    CALL_WITHOUT_ARGUMENTS = enum.auto()


# What follows a name: `x.w[0].shape` has the path ("w", Item(0), "shape"). What is left at the end
# of a path may be used in any way.
Path: TypeAlias = tuple[str | Item | Use, ...]


class Kind(enum.Enum):
    VARIABLE = enum.auto()  # global, or of an enclosing function
    ATTRIBUTE = enum.auto()  # of any object
    OPTIONAL_ATTRIBUTE = enum.auto()  # named by a constant in `getattr` or `hasattr`
    ANY_ATTRIBUTE = enum.auto()  # by a computed name; the mention names the object, if a global
    MODULE = enum.auto()  # imported inside the function; a relative name keeps its dots


class Mention(NamedTuple):
    kind: Kind
    name: str
    path: Path
    line: int


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> tuple[Mention, ...]:
    """The reads in a function and in those nested in it.

    The target of an assignment is no read, even of `count += 1`: what is only ever updated cannot
    reach the function's result.
    """
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _IGNORED]
    targets = {_start(x) for x in instructions if x.opname in _STORES} - {None}
    targets -= {_start(x) for x in instructions if x.opname.startswith("CALL")}  # `f(x).y = 0`
    found = []
    for number, x in enumerate(instructions):
        if _start(x) not in targets and (read := _read_by(instructions, number)):
            line = (x.positions and x.positions.lineno) or code.co_firstlineno
            found.append(Mention(*read, line))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found += mentions(inner)
    return tuple(found)


def rebound_variables(code: CodeType) -> list[str]:
    """The `global` and `nonlocal` names that a function assigns."""
    return [
        x.argval
        for x in dis.get_instructions(code)
        if x.opname == "STORE_GLOBAL"
        or (x.opname == "STORE_DEREF" and x.argval in code.co_freevars)
    ]


def strings(code: CodeType) -> Iterator[str]:
    """The string constants, any of which `getattr` might be given."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from strings(constant)
        elif isinstance(constant, str):
            yield constant


def _read_by(instructions: Sequence[dis.Instruction], number: int) -> tuple[Kind, str, Path] | None:
    x = instructions[number]
    if x.opname == "LOAD_GLOBAL" and x.argval in ("getattr", "hasattr"):
        return *_reflected(instructions[number + 1 : number + 12]), ()
    if x.opname in _VARIABLE_LOADS:
        return Kind.VARIABLE, x.argval, _path(instructions, number)
    if x.opname in _ATTRIBUTE_LOADS:
        path = _path(instructions, number)
        if x.argval == "__dict__" and path and isinstance(path[0], Item):
            return Kind.ATTRIBUTE, str(path[0].key), path[1:]
        return Kind.ATTRIBUTE, x.argval, path
    if x.opname == "IMPORT_NAME":
        return Kind.MODULE, "." * instructions[number - 2].argval + x.argval, ()
    return (Kind.ANY_ATTRIBUTE, "", ()) if x.opname == "MATCH_CLASS" else None


def _reflected(following: Sequence[dis.Instruction]) -> tuple[Kind, str]:
    """What a `getattr` reads, from the instructions that follow its name."""
    root, *rest = following
    arguments = list(itertools.dropwhile(lambda x: x.opname == "LOAD_ATTR", rest))
    calls = (n for n, x in enumerate(arguments) if not x.opname.startswith("LOAD_"))
    count = next(calls, 0)  # of the plain arguments after the first
    if count and (arguments[count].opname, arguments[count].arg) == ("CALL", count + 1):
        name = arguments[0]
        if name.opname == "LOAD_CONST" and isinstance(name.argval, str):
            return Kind.OPTIONAL_ATTRIBUTE, name.argval
    is_global = root.opname == "LOAD_GLOBAL" and rest and rest[0].opname not in _ATTRIBUTE_LOADS
    return Kind.ANY_ATTRIBUTE, root.argval if is_global else ""


def _start(x: dis.Instruction) -> tuple[int | None, int] | None:
    """Where its expression begins in the source, if Python has kept that."""
    if x.positions is None or x.positions.col_offset is None:
        return None
    return x.positions.lineno, x.positions.col_offset


def _path(instructions: Sequence[dis.Instruction], number: int) -> Path:
    path: list[str | Item | Use] = []
    end = number + 1
    while end + 1 < len(instructions) and not instructions[end].is_jump_target:
        x, following = instructions[end : end + 2]
        if x.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(x.argval)
        elif x.opname in _CONSTANT_LOADS and _is_subscript(following):
            path.append(Item(x.argval))
            end += 1
        else:
            if x.opname == "CALL" and x.arg == 0:
                path.append(Use.CALL_WITHOUT_ARGUMENTS)
            elif x.opname == "CALL" and x.arg == 1 and _follows_len(instructions, number):
                path.append(Use.LENGTH)
            break
        end += 1
    return tuple(path)


def _is_subscript(x: dis.Instruction) -> bool:
    return not x.is_jump_target and (x.opname == "BINARY_SUBSCR" or x.argrepr == "[]")


def _follows_len(instructions: Sequence[dis.Instruction], number: int) -> bool:
    """Whether the dotted name that includes this load comes right after the name `len`."""
    while instructions[number].opname == "LOAD_ATTR":
        number -= 1
    before, root = instructions[number - 1], instructions[number]
    is_name = root.opname in _VARIABLE_LOADS or root.opname in ("LOAD_FAST", "LOAD_FAST_BORROW")
    return is_name and (before.opname, before.argval) == ("LOAD_GLOBAL", "len")
