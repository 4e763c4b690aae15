"""The parser's fast path, for a line that differs from an earlier one only in names and metadata.

Most lines of a dump do. They need no second parse and no second verification.
"""

import re
from collections.abc import Hashable
from typing import NamedTuple

from compiler.hlo.instruction import Instruction
from compiler.text.scanner import NAME, OR_STOP, SHALLOW_GROUP, Scanner
from compiler.text.sources import SourceReader
from compiler.text.syntax import ARRAY_SHAPE, DeclaredShape

SymbolTable = dict[str, tuple[Instruction, DeclaredShape]]

# Bounded, so that a whole module on one line is not searched to its end for each instruction.
_ATTRIBUTES = rf"(?:,(?! metadata=)[^,\n]{{0,100}}+{OR_STOP}){{0,40}}+"
_LINE = re.compile(
    rf"\s*+(ROOT )?%?({NAME}) = ((?:{ARRAY_SHAPE}|\([^()]*+\)) ({NAME}))\(([^()]*+)\)"
    rf"({_ATTRIBUTES})(?:, metadata=({SHALLOW_GROUP}))?(?=\n\s*+[^,\s])"
)
_WITHOUT_OPERANDS = "parameter", "constant"


class Line(NamedTuple):
    """An instruction in XLA's printed format. `key` holds everything that decides its meaning."""

    match: re.Match[str]
    key: Hashable
    operands: tuple[Instruction, ...]

    @property
    def is_root(self) -> bool:
        return self.match[1] is not None


class LineCache:
    """The instructions parsed so far, by `Line.key`."""

    def __init__(self, scanner: Scanner, sources: SourceReader) -> None:
        self._scanner = scanner
        self._sources = sources
        self._parsed: dict[Hashable, tuple[Instruction, DeclaredShape]] = {}

    def look_ahead(self, scope: SymbolTable) -> Line | None:
        match = _LINE.match(self._scanner.text, self._scanner.position)
        if match is None or match[2] in scope:
            return None
        head, opcode, arguments, attributes = match.group(3, 4, 5, 6)
        if opcode in _WITHOUT_OPERANDS:
            return Line(match, (head, attributes, arguments), ())
        try:
            operands, shapes = zip(
                *[scope[name.removeprefix("%")] for name in arguments.split(", ")]
            )
        except KeyError:
            return None
        # Each spelling of a shape is read once, so its identity stands for it.
        return Line(match, (head, attributes, *map(id, shapes)), operands)

    def accept(self, line: Line, scope: SymbolTable) -> Instruction | None:
        """Defines the line's instruction and moves past it, if an equivalent line is cached."""
        if (known := self._parsed.get(line.key)) is None:
            return None
        (earlier, declared), (name, metadata) = known, line.match.group(2, 7)
        source = self._sources.read(metadata) if metadata else None
        instruction = Instruction(
            earlier.op,
            line.operands,
            earlier.attributes,
            earlier.shape,
            name,
            source,
            earlier.annotations,
        )
        scope[name] = instruction, declared
        self._scanner.position, self._scanner.subject = line.match.end(), name
        return instruction

    def remember(self, line: Line, scope: SymbolTable) -> None:
        """Caches a line that the full parser has read, if that agreed with the pattern."""
        instruction, _ = defined = scope[line.match[2]]
        hides_metadata = instruction.source is not None and not line.match[7]
        is_whole = self._scanner.position == line.match.end() and not hides_metadata
        if is_whole and (instruction.op.name, instruction.operands) == (
            line.match[4],
            line.operands,
        ):
            self._parsed[line.key] = defined
