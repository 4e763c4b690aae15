"""Converts the 2018 builder's arguments: padding, dimension numbers and mixed-width floats."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence

from compiler.errors import InvalidArgumentError
from compiler.hlo import shape as hlo
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import F32, ElementType
from compiler.ops.elementwise import converted
from replica.xla_client.xla_data_pb2 import DotDimensionNumbers, PaddingConfig

Integers = Sequence[int]


class PaddingType(enum.Enum):
    """How a window is padded: not at all (VALID), or to give ceil(size / stride) outputs (SAME)."""

    VALID = 1
    SAME = 2


def GetPaddingConfigFromTriples(triples: Iterable[Integers]) -> PaddingConfig:
    """Makes a `PaddingConfig` from a (low, high, interior) for each dimension."""
    config = PaddingConfig()
    for low, high, interior in triples:
        config.dimensions.add(
            edge_padding_low=low, edge_padding_high=high, interior_padding=interior
        )
    return config


def GetDotDimensionsFromLists(
    dimension_numbers: Sequence[Sequence[Integers]],
) -> DotDimensionNumbers:
    """Makes `DotDimensionNumbers` from ((lhs_contract, rhs_contract), (lhs_batch, rhs_batch))."""
    contracting, batch = dimension_numbers
    return DotDimensionNumbers(*map(list, (*contracting, *batch)))


def padding_name(padding: PaddingType) -> str:
    if not isinstance(padding, PaddingType):
        raise ValueError(f"expected PaddingType.VALID or PaddingType.SAME, got {padding!r}")
    return padding.name


def shape_of(operand: Instruction) -> hlo.Shape:
    if not isinstance(operand, Instruction):
        raise InvalidArgumentError(f"expected the handle of an operation, got {operand!r}")
    return operand.shape


def at_width(operand: Instruction, type: ElementType) -> Instruction:
    """Converts a float to another float type, and leaves any other operand as it is."""
    return (
        converted(operand, type) if shape_of(operand).type.is_float and type.is_float else operand
    )


def widest(*operands: Instruction) -> list[Instruction]:
    """Converts floats of different widths to the widest, as XLA's mixed precision does."""
    types = {shape_of(operand).type for operand in operands}
    if len(types) < 2 or not all(type.is_float for type in types):
        return list(operands)
    return [at_width(x, max(F32, *types, key=lambda type: type.bytes)) for x in operands]
