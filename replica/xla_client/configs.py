"""How the 2018 builder is told of padding, and of a product's dimensions."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence

from replica.xla_client.xla_data_pb2 import DotDimensionNumbers, PaddingConfig

Integers = Sequence[int]


class PaddingType(enum.Enum):
    """VALID adds no padding. SAME adds what gives ceil(size / stride) outputs."""

    VALID = 1
    SAME = 2


def GetPaddingConfigFromTriples(triples: Iterable[Integers]) -> PaddingConfig:
    """The message for a (low, high, interior) in each dimension."""
    config = PaddingConfig()
    for low, high, interior in triples:
        config.dimensions.add(
            edge_padding_low=low, edge_padding_high=high, interior_padding=interior
        )
    return config


def GetDotDimensionsFromLists(
    dimension_numbers: Sequence[Sequence[Integers]],
) -> DotDimensionNumbers:
    """The message for ((lhs_contract, rhs_contract), (lhs_batch, rhs_batch))."""
    contracting, batch = dimension_numbers
    return DotDimensionNumbers(*map(list, (*contracting, *batch)))


def padding_name(padding: PaddingType) -> str:
    if not isinstance(padding, PaddingType):
        raise ValueError(f"expected PaddingType.VALID or PaddingType.SAME, got {padding!r}")
    return padding.name
