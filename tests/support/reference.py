"""Writes docs/reference.md, the public names with their signatures and docstrings, from the code.

PYTHONPATH=. python tests/support/reference.py
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import itertools
import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import replica

PAGE = Path(__file__).parents[2] / "docs/reference.md"
PACKAGES = ("compiler", "placer", "replica")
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
    replica.ShardedArray: (),
    replica.jax.ShardedArray: (),
}
PREFACE = """# Reference

Every public name, generated from the code. [Types](#types) defines the aliases in the signatures,
and `replica COMMAND --help` describes the commands.

| Keeps working in later releases | May change in any release |
|---|---|
| The names, signatures and attributes on this page | Any other, even with no leading underscore |
| Calls that are valid today | Annotations, and the aliases in them |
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


class Entry(NamedTuple):
    heading: str
    spelling: str  # the name, with its signature or type
    text: str | None  # None for what should have a docstring, and has none
    module: str  # where the names in its annotations are defined


def entries():
    for module in map(importlib.import_module, MODULES):
        values = {name: getattr(module, name) for name in sorted(module.__all__)}
        classes = {name: value for name, value in values.items() if inspect.isclass(value)}
        for name, value in values.items():
            yield _entry(f"## {module.__name__}", name, value)
        for name, value in classes.items():
            heading = f"### {module.__name__}.{name}"
            yield from _members(heading, value, set(classes.values()) - {value})


def _entry(heading, name, value):
    module = getattr(value, "__module__", "")
    return Entry(heading, name + _signature(value), _documentation(value), module)


def _members(heading, kind, other_classes):
    inherited = {base for other in other_classes & set(kind.__mro__) for base in other.__mro__}
    own = [
        b for b in kind.__mro__ if b not in inherited and b.__module__ not in ("builtins", "enum")
    ]
    fields = _fields(kind)
    members = {
        n: inspect.getattr_static(kind, n) for base in own for n in vars(base) if n not in fields
    }
    types = {n: t for base in kind.__mro__ for n, t in inspect.get_annotations(base).items()}
    names = ONLY.get(kind, [*fields, *sorted(members)])
    overridden = {name for base in inherited for name in vars(base)}
    for name in (name for name in names if name[0] != "_" and name not in overridden):
        member = members.get(name)
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            spelling = _typed(name, inspect.get_annotations(getter).get("return"))
            yield Entry(heading, spelling, _documentation(member), getter.__module__)
        elif member is not None and inspect.isroutine(function := getattr(kind, name)):
            yield _entry(heading, name, function)
        else:
            spelling = _typed(name, types.get(name))
            yield Entry(heading, spelling, fields.get(name, ""), kind.__module__)


def _fields(kind):
    """Attributes, with what the docstring says of each."""
    names = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    names += getattr(kind, "_fields", ())
    section = inspect.cleandoc(kind.__doc__ or "").partition("Attributes:")[2]
    return dict.fromkeys(names, "") | _described(section)


def _described(section):
    items = re.findall(r"\n    (\S[^:\n]*): (.*(?:\n {8}.*)*)", section)
    return {name: " ".join(text.split()) for name, text in items}


class _Source(str):
    __repr__ = str.__str__


def _signature(value):
    is_plain = inspect.isclass(value) and issubclass(value, BaseException | enum.Enum)
    if is_plain or not callable(value) or value.__name__ in GIVEN:
        return ""
    signature = inspect.signature(value)
    parameters = [
        p.replace(annotation=_annotation(p.annotation), default=_default(p.default))
        for p in signature.parameters.values()
        if p.name != "self"
    ]
    result = signature.empty if inspect.isclass(value) else signature.return_annotation
    return str(inspect.Signature(parameters, return_annotation=_annotation(result)))


def _annotation(annotation):
    if annotation is inspect.Parameter.empty:
        return annotation
    text = getattr(annotation, "__forward_arg__", annotation)
    text = text if isinstance(text, str) else inspect.formatannotation(text)
    return _Source(re.sub(r"\b(?:compiler|placer|replica|collections)\.(?:[a-z_]+\.)*|~", "", text))


def _typed(name, annotation):
    return name if annotation is None else f"{name}: {_annotation(annotation)}"


def _default(value):
    if isinstance(value, enum.Enum):
        return _Source(value)
    if repr(value) == "<factory>":  # a dataclass's
        return _Source("...")
    is_type = inspect.isclass(value) and value is not inspect.Parameter.empty
    return _Source(value.__name__) if is_type else value


def _documentation(value):
    """A docstring as Markdown, with a list item for each argument. Attributes are listed apart."""
    if isinstance(value, dict):
        return ""
    text = inspect.getdoc(value)
    if not text or (inspect.isclass(value) and text.startswith(f"{value.__name__}(")):
        return None
    blocks = []
    for paragraph in text.split("\n\n")[: 1 if inspect.ismodule(value) else None]:
        if paragraph.startswith(("Args:", "Raises:")):
            verb = "Raises " * paragraph.startswith("Raises:")
            items = _described(paragraph).items()
            blocks.append("\n".join(f"- {verb}`{name}`: {meaning}" for name, meaning in items))
        elif paragraph.startswith("    "):
            blocks.append(f"```\n{textwrap.dedent(paragraph)}\n```")
        elif not paragraph.startswith("Attributes:"):
            blocks.append(" ".join(paragraph.split()))
    return "\n\n".join(blocks)


@functools.cache
def _definitions(module):
    """The source of each name that a module assigns, or imports from the product."""
    definitions = {}
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[module]))):
        match node:
            case ast.ImportFrom(module=origin) if origin.startswith(PACKAGES):
                definitions |= {alias.name: origin for alias in node.names}
            case (
                ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name))
            ) if not node.col_offset:
                definitions[name] = node.value
    return definitions


def _aliases(spelling, module, found):
    """Adds the type aliases that a spelling names, and those that they name, to `found`."""
    for name in re.findall(r"(?<![\w.])_?[A-Z]\w*", spelling):
        origin = module
        while isinstance(node := _definitions(origin).get(name), str):
            origin = importlib.import_module(node).__name__
        if node is not None and name not in found:
            found[name] = node.value if isinstance(node, ast.Constant) else ast.unparse(node)
            _aliases(found[name], origin, found)


def page():
    text, aliases = PREFACE, {}
    for heading, group in itertools.groupby(entries(), key=lambda entry: entry.heading):
        text += f"\n{heading}\n\n{NOTES.get(heading, '')}"
        for entry in group:
            text += f"- **`{entry.spelling}`**" + "<br>" * bool(entry.text) + "\n"
            text += textwrap.indent(f"{entry.text}\n" if entry.text else "", "  ")
            if entry.module.startswith(PACKAGES):
                _aliases(entry.spelling, entry.module, aliases)
    rows = (f"| `{name}` | `{aliases[name]}` |".replace(" | ", " \\| ") for name in sorted(aliases))
    table = "\n".join(row.replace(" \\| ", " | ", 1) for row in rows)
    return f"{text}\n## Types\n\n| Alias | Stands for |\n|---|---|\n{table}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
