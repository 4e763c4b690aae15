"""Stand-ins for the type numbers and the messages of XLA's `xla_data.proto`."""

from dataclasses import dataclass, field

PRED, S8, S16, S32, S64, U8, U16, U32, U64, F16, F32, F64 = range(1, 13)
TUPLE, OPAQUE, C64, BF16, TOKEN, C128 = range(13, 19)


@dataclass
class OpMetadata:
    """The type, name and source line of an operation."""

    op_type: str = ""
    op_name: str = ""
    source_file: str = ""
    source_line: int = 0


@dataclass
class DotDimensionNumbers:
    """The contracting and batch dimensions of a `DotGeneral`'s operands."""

    lhs_contracting_dimensions: list[int] = field(default_factory=list)
    rhs_contracting_dimensions: list[int] = field(default_factory=list)
    lhs_batch_dimensions: list[int] = field(default_factory=list)
    rhs_batch_dimensions: list[int] = field(default_factory=list)


@dataclass
class PaddingConfigDimension:
    """The padding of one dimension."""

    edge_padding_low: int = 0
    edge_padding_high: int = 0
    interior_padding: int = 0


class _PaddingDimensions(list[PaddingConfigDimension]):
    def add(self, **amounts: int) -> PaddingConfigDimension:
        self.append(PaddingConfigDimension(**amounts))
        return self[-1]


@dataclass
class PaddingConfig:
    """The padding of every dimension; `dimensions.add()` appends an entry and returns it."""

    dimensions: _PaddingDimensions = field(default_factory=_PaddingDimensions)
