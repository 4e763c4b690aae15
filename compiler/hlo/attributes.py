"""The types of attribute that an op can declare, and the structured values of some of them."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple


class AttrType(enum.Enum):
    """The type of an attribute, which decides its syntax in HLO text. All values are hashable."""

    INT = enum.auto()
    INTS = enum.auto()  # {1,2}: a tuple of int
    FLOAT = enum.auto()
    BOOL = enum.auto()
    WORD = enum.auto()  # LT: a str
    STRING = enum.auto()  # "quoted": a str
    RAW = enum.auto()  # any balanced text, kept as a str
    COMPUTATION = enum.auto()
    COMPUTATIONS = enum.auto()  # {a, b}: a tuple of Computation
    GROUPS = enum.auto()  # {{0,1},{2,3}} in any spelling: a tuple of tuples of int
    WINDOW = enum.auto()  # a tuple of WindowDimension
    PADDING = enum.auto()  # a tuple of Padding
    RANGES = enum.auto()  # {[a:b:c]}: a tuple of Range
    DIM_LABELS = enum.auto()  # ConvolutionDimensions
    SHAPE = enum.auto()  # a Shape, layout included
    # These stand between the parentheses, in place of operands.
    NUMBER = enum.auto()  # parameter(0): an int
    LITERAL = enum.auto()  # constant({1, 2}): a Literal
    # These are not written as attributes: the text's declared shapes supply them.
    RESULT_SHAPE = enum.auto()  # a Shape without layout
    RESULT_TYPE = enum.auto()  # an ElementType
    RESULT_LAYOUT = enum.auto()  # minor to major: a tuple of int, or None
    OPERAND_LAYOUT = enum.auto()  # the same, of operand 0


REQUIRED: Any = object()


@dataclass(frozen=True)
class Attribute:
    """The declaration of one attribute. Its key in `Op.attributes` is its name in HLO text."""

    type: AttrType
    default: Any = REQUIRED


# The declarations that many ops share.
SHAPE = {"shape": Attribute(AttrType.RESULT_SHAPE)}
TO_APPLY = {"to_apply": Attribute(AttrType.COMPUTATION)}


class Range(NamedTuple):
    """The bounds of a slice along one dimension."""

    start: int
    limit: int
    stride: int = 1


class Padding(NamedTuple):
    """The elements that a pad adds before, after and between those of one dimension."""

    low: int
    high: int
    interior: int = 0


class WindowDimension(NamedTuple):
    """One dimension of a sliding window. `low` and `high` pad the operand."""

    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1  # lhs_dilate
    window_dilation: int = 1  # rhs_dilate
    reversed: bool = False  # rhs_reversal


class ConvolutionDimensions(NamedTuple):
    """XLA's ConvolutionDimensionNumbers: the role of each dimension of each array."""

    input_batch: int
    input_feature: int
    input_spatial: tuple[int, ...]
    kernel_input_feature: int
    kernel_output_feature: int
    kernel_spatial: tuple[int, ...]
    output_batch: int
    output_feature: int
    output_spatial: tuple[int, ...]
