"""Prints a computation as HLO text that `parse_hlo` and XLA read back, or as a Graphviz graph."""

import re
from collections.abc import Iterator
from typing import Any

from compiler.hlo.attributes import AttrType
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.values import Literal
from compiler.ops.custom_calls.record import custom_call, declared_shape
from compiler.ops.structure import constant, parameter
from compiler.text.attributes import SPELLINGS
from compiler.text.composites import composites_to_calls
from compiler.text.literals import print_array
from compiler.text.names import Namer, sanitize
from compiler.text.scanner import quote
from compiler.text.sources import print_metadata

Layout = tuple[int, ...] | None

_NOT_WRITTEN = {AttrType.NUMBER, AttrType.LITERAL, AttrType.RESULT_SHAPE, AttrType.RESULT_TYPE}
_NOT_WRITTEN |= {AttrType.RESULT_LAYOUT, AttrType.OPERAND_LAYOUT}
# XLA insists on these even at their default.
_ALWAYS_WRITTEN = {
    *("algorithm", "dimensions", "dynamic_slice_sizes", "slice"),
    *("slice_sizes", "offset_dims", "collapsed_slice_dims", "start_index_map"),  # of gather
    *("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"),  # of scatter
}
# XLA refuses a name that spells a keyword or a type, or starts with two underscores.
_RESERVED = re.compile(
    r"HloModule|ENTRY|ROOT|true|false|inf|nan|maximal|replicated|manual|unknown|unreduced|mesh"
    r"|pred|token|opaque|opaque_type|(?:[sufc]|bf)\d\w*|shard_\w+|last_tile_dim_replicate"
)

_MAX_LINE = 60
_MAX_VALUES_SHOWN = 4


def print_module(computation: Computation) -> str:
    """Prints a computation and all that it calls, with names sanitized and made unique."""
    return _Printer(composites_to_calls(computation)).text()


def printed_names(computation: Computation) -> dict[Instruction, str]:
    """The name that `print_module` gives each instruction."""
    printer = _Printer(computation)
    printer.text()
    return printer.names


def print_attributes(instruction: Instruction, names: dict[Computation, str]) -> Iterator[str]:
    """Yields `key=value` for each attribute that the text must include."""
    for key, attribute in instruction.op.attributes.items():
        value, default = instruction[key], attribute.default
        if instruction.op.internal:
            yield f"{key}={_print_anything(value, names)}"
        elif attribute.type in _NOT_WRITTEN or value is None:
            continue
        elif value != default or key in _ALWAYS_WRITTEN:
            spelling = SPELLINGS.get(attribute.type)
            yield f"{key}={spelling.write(value) if spelling else _print_anything(value, names)}"


def _print_anything(value: Any, names: dict[Computation, str]) -> str:
    """Prints callees and shapes, and an internal op's attributes, which only people read."""
    if isinstance(value, Computation):
        return names.get(value) or sanitize(value.name)
    if isinstance(value, tuple | list):
        return f"{{{', '.join(_print_anything(item, names) for item in value)}}}"
    if isinstance(value, Shape):
        return str(_without_scalar_layouts(value))
    return str(value) if isinstance(value, int | float) else quote(str(value))


def _legal_name(name: str) -> str:
    name = sanitize(name)
    name = f"a{name[1:]}" if name.startswith("__") else name
    return f"{name}_" if _RESERVED.fullmatch(name) else name


def _attributes_of_type(instruction: Instruction, *forms: AttrType) -> list[Any]:
    return [instruction[k] for k, a in instruction.op.attributes.items() if a.type in forms]


class _Printer:
    def __init__(self, entry: Computation) -> None:
        self._entry = entry
        namer = Namer()
        self._computations = {
            c: "%" + namer.fresh(_legal_name(c.name or "f")) for c in entry.walk()
        }
        self._namer = Namer()
        self.names: dict[Instruction, str] = {}

    def text(self) -> str:
        header = [f"HloModule {_legal_name(self._entry.name or 'module')}"]
        header += [f"{key}={value}" for key, value in self._entry.header.items()]
        blocks = ["\n".join(self._lines(computation)) for computation in self._computations]
        return "\n\n".join([", ".join(header), *blocks]) + "\n"

    def _lines(self, computation: Computation) -> Iterator[str]:
        entry = "ENTRY " if computation is self._entry else ""
        yield f"{entry}{self._computations[computation]} {{"
        layouts, names = _find_layouts(computation), self.names
        for instruction in computation.instructions:
            operands = [names[operand] for operand in instruction.operands]
            for layout in _attributes_of_type(instruction, AttrType.OPERAND_LAYOUT):
                if layout != layouts[first := instruction.operands[0]]:
                    operands[0] = copy = "%" + self._namer.fresh("copy")
                    yield f"  {copy} = {first.shape.with_layout(layout)} copy({names[first]})"
            name = "%" + self._namer.fresh(_legal_name(instruction.name or instruction.op.name))
            names[instruction] = name
            shape = _declared_shape(instruction, layouts.get(instruction))
            root = "ROOT " if instruction is computation.root else ""
            yield f"  {root}{name} = {shape} {self._print_call(instruction, operands)}"
        yield "}"

    def _print_call(self, instruction: Instruction, operands: list[str]) -> str:
        for value in _attributes_of_type(instruction, AttrType.NUMBER, AttrType.LITERAL):
            operands = [print_array(value.array) if isinstance(value, Literal) else str(value)]
        parts = [f"{instruction.op.name}({', '.join(operands)})"]
        parts += print_attributes(instruction, self._computations)
        if () in _attributes_of_type(instruction, AttrType.PADDING):
            parts = [f"copy({operands[0]})"]  # XLA cannot spell a scalar's pad
        parts += [f"{key}={value}" for key, value in instruction.annotations.items()]
        if instruction.source and any(instruction.source):
            parts.append(f"metadata={print_metadata(instruction.source)}")
        return ", ".join(parts)


def _declared_shape(instruction: Instruction, layout: Layout) -> Shape:
    if instruction.op is custom_call and not layout:
        return _without_scalar_layouts(declared_shape(instruction))
    return instruction.shape.with_layout(layout) if layout else instruction.shape


def _without_scalar_layouts(shape: Shape) -> Shape:
    """Drops the empty layouts of scalars, as XLA misreads `f32[]{}`."""
    return shape.map_leaves(lambda leaf: leaf if leaf.dims else leaf.with_layout(None))


def _find_layouts(computation: Computation) -> dict[Instruction, Layout]:
    """Finds the layouts that affect results, as around a bitcast. A value keeps its first."""
    layouts: dict[Instruction, Layout] = {}
    for instruction in computation.instructions:
        for layout in _attributes_of_type(instruction, AttrType.RESULT_LAYOUT):
            layouts[instruction] = layout
        for layout in _attributes_of_type(instruction, AttrType.OPERAND_LAYOUT):
            layouts.setdefault(instruction.operands[0], layout)
    return layouts


def print_graph(computation: Computation) -> str:
    """One box per computation and one node per instruction; dashed edges lead to callers."""
    computations = computation.walk()
    pairs = [(c, instruction) for c in computations for instruction in c.instructions]
    nodes = {pair: f"n{number}" for number, pair in enumerate(pairs)}
    name = sanitize(computation.name)
    lines = [f'digraph "{name}" {{', '  node [shape=box, fontname="monospace"];']
    for number, current in enumerate(computations):
        lines += [f"  subgraph cluster_{number} {{", f"    label={_label([current.name])};"]
        lines += [f"    {nodes[current, i]} [{_style(current, i)}];" for i in current.instructions]
        lines.append("  }")
    for (current, instruction), node in nodes.items():
        for number, operand in enumerate(instruction.operands):
            label = f' [label="{number}"]' if len(instruction.operands) > 1 else ""
            lines.append(f"  {nodes[current, operand]} -> {node}{label};")
        lines += [f"  {nodes[c, c.root]} -> {node} [style=dashed];" for c in instruction.called]
    return "\n".join([*lines, "}", ""])


def _style(computation: Computation, instruction: Instruction) -> str:
    style = f"label={_label(list(_describe(instruction)))}"
    if instruction.op is parameter or instruction.has_effect:
        style += f", style=filled, fillcolor={'orange' if instruction.has_effect else 'lightblue'}"
    return style + (", peripheries=2" if instruction is computation.root else "")


def _describe(instruction: Instruction) -> Iterator[str]:
    yield instruction.name
    yield f"{instruction.shape} {instruction.op.name}"
    if instruction.op is parameter:
        yield f"number={instruction['number']}"
    if instruction.op is constant and 0 < instruction.shape.size <= _MAX_VALUES_SHOWN:
        yield print_array(instruction["literal"].array)
    yield from print_attributes(instruction, {})
    yield str(instruction.source or "")


def _label(lines: list[str]) -> str:
    """A quoted label in which no character of the lines means anything to Graphviz."""
    short = (line if len(line) <= _MAX_LINE else line[:_MAX_LINE] + "..." for line in lines if line)
    return '"' + "\\n".join("".join(map(_escape, line)) for line in short) + '"'


def _escape(character: str) -> str:
    if not character.isprintable():
        return "?"
    return {"\\": "\\\\", '"': '\\"', "&": "&amp;"}.get(character, character)
