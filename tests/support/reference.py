"""Writes docs/reference.md, the list of public names and signatures, from the code.

PYTHONPATH=. python tests/support/reference.py
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import itertools
import re
from pathlib import Path

import replica

PAGE = Path(__file__).parents[2] / "docs/reference.md"
MODULES = ("replica", "replica.nn", "replica.random", "replica.jax", "replica.xla_client")

# Users are given these, and never make them.
GIVEN = {
    *("Client", "SimulatedClient", "Executable", "MemoryNeeds", "GlobalData", "Device"),
    *("DeviceHandle", "DeviceStatus", "ClusterStatus", "ComputationStats", "ExecutionProfile"),
    *("StepProfile", "Snapshot", "ReplicaRecord", "Computation", "Instruction", "ProgramShape"),
    *("Forecast", "Prediction", "Stretch", "Traced", "ShardedArray"),
    *("LocalBuffer", "LocalComputation"),
}
# The product works on these classes too, and only the listed members are for users. The two kinds
# of array have the members of the arrays that they stand in for.
ONLY = {
    replica.Computation: ("name", "program_shape", "as_hlo_text"),
    replica.Instruction: ("shape", "label"),
    replica.Shape: (
        *("dims", "layout", "elements", "size", "dtype", "rank", "nbytes"),
        *("is_array", "is_tuple", "is_token", "tuple_of", "token"),
        *("leaves", "map_leaves", "with_dims", "with_type", "with_layout", "without_layout"),
    ),
    replica.Topology: (
        *inspect.signature(replica.Topology).parameters,
        "devices",
        "as_toml",
        "parse",
    ),
    replica.Traced: (),
    replica.jax.ShardedArray: (),
}
PREFACE = """# Reference

Every public name. `help()` gives more on each, and `replica COMMAND --help` describes the commands.

| Keeps working in later releases | May change in any release |
|---|---|
| The names, signatures and attributes on this page | Any other, even with no leading underscore |
| The modules on this page | Other modules, and all of `compiler`, `transport` and `placer` |
| Making errors, and classes shown with arguments | Making other classes, and deriving from any |
| The class of an error | The words of messages, logs and `repr`s |
| The commands, their options and their exit statuses | What they print, except with `--json` |
| Checkpoints, snapshots, topology and key files | The compile cache and the wire protocol |
| Results, within their [error bounds](numerics.md) | The last bits of rounded results |
"""
NOTES = {
    f"### replica.{name}": f"Only these are promised{more}. What else `dir` shows is internal.\n\n"
    for name, more in {
        "Computation": ", and `as_hlo_text` is the way to look inside one",
        "Instruction": ", with the [operators](builder.md#operands)",
        "Shape": ", with `==` and hashing",
        "Topology": "",
    }.items()
}


def entries():
    """(heading, spelling, summary) for every public name and member."""
    for module in map(importlib.import_module, MODULES):
        values = {name: getattr(module, name) for name in sorted(module.__all__)}
        classes = {name: value for name, value in values.items() if inspect.isclass(value)}
        for name, value in values.items():
            yield f"## {module.__name__}", _spelled(name, value), _summary(value)
        for name, value in classes.items():
            for spelling, summary in _members(value, set(classes.values()) - {value}):
                yield f"### {module.__name__}.{name}", spelling, summary


def _members(kind, other_classes):
    inherited = {base for other in other_classes & set(kind.__mro__) for base in other.__mro__}
    own = [
        b for b in kind.__mro__ if b not in inherited and b.__module__ not in ("builtins", "enum")
    ]
    fields = _fields(kind)
    members = {
        n: inspect.getattr_static(kind, n) for base in own for n in vars(base) if n not in fields
    }
    names = ONLY.get(kind, [*fields, *sorted(members)])
    overridden = {name for base in inherited for name in vars(base)}
    for name in (name for name in names if name[0] != "_" and name not in overridden):
        member = members.get(name)
        if isinstance(member, property | functools.cached_property):
            yield name, _summary(member)
        elif member is not None and inspect.isroutine(function := getattr(kind, name)):
            yield _spelled(name, function, ("self", "client")), _summary(function)
        else:
            yield name, fields.get(name, "")


def _fields(kind):
    """Attributes, with what the docstring says of each."""
    names = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    section = inspect.cleandoc(kind.__doc__ or "").partition("Attributes:")[2]
    described = re.findall(r"\n    (\w+): (.*(?:\n {8}.*)*)", section)
    names += getattr(kind, "_fields", ())
    return dict.fromkeys(names, "") | {name: " ".join(text.split()) for name, text in described}


def _parameters(value):
    is_plain = inspect.isclass(value) and issubclass(value, BaseException | enum.Enum)
    if is_plain or not callable(value) or value.__name__ in GIVEN:
        return {}
    return inspect.signature(value).parameters


class _Spelled(str):
    __repr__ = str.__str__


def _spelled(name, value, selves=()):
    if not (_parameters(value) or inspect.isroutine(value) or _is_made_bare(value)):
        return name
    parameters = [p for p in _parameters(value).values() if p.name not in selves]
    bare = [p.replace(annotation=p.empty, default=_default(p.default)) for p in parameters]
    return f"{name}{inspect.Signature(bare)}"


def _is_made_bare(value):
    return dataclasses.is_dataclass(value) and value.__name__ not in GIVEN


def _default(value):
    if isinstance(value, enum.Enum):
        return _Spelled(value)
    is_type = inspect.isclass(value) and value is not inspect.Parameter.empty
    return _Spelled(value.__name__) if is_type else value


def _summary(value):
    """None for what should have a docstring, and has none."""
    if isinstance(value, dict):
        return ""
    text = inspect.getdoc(value)
    is_generated = inspect.isclass(value) and (text or "").startswith(f"{value.__name__}(")
    return " ".join(text.partition("\n\n")[0].split()) if text and not is_generated else None


def page():
    text = PREFACE
    for heading, group in itertools.groupby(entries(), key=lambda entry: entry[0]):
        rows = [(f"`{spelling}`", summary) for _, spelling, summary in group]
        bare = ", ".join(name for name, summary in rows if not summary)
        rows = [(bare, "Attributes")] * bool(bare) + [row for row in rows if row[1]]
        text += f"\n{heading}\n\n{NOTES.get(heading, '')}| Name | Meaning |\n|---|---|\n"
        text += "".join(
            f"| {name} | {summary.replace('|', '&#124;')} |\n" for name, summary in rows
        )
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
