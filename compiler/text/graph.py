"""Draws a computation in Graphviz's DOT language."""

from collections.abc import Iterator

from compiler.hlo.instruction import Computation, Instruction
from compiler.ops.structure import constant, parameter
from compiler.text.literals import print_array
from compiler.text.names import sanitize
from compiler.text.printer import print_attributes

_MAX_LINE = 60
_MAX_VALUES_SHOWN = 4


def print_graph(computation: Computation) -> str:
    """One box per computation and one node per instruction; dashed edges lead to callers."""
    computations = computation.walk()
    pairs = [(c, instruction) for c in computations for instruction in c.instructions]
    nodes = {pair: f"n{number}" for number, pair in enumerate(pairs)}
    lines = [
        f'digraph "{sanitize(computation.name)}" {{',
        '  node [shape=box, fontname="monospace"];',
    ]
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
