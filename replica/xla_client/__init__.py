"""XLA's Python client of TensorFlow 1.8, as a thin layer over `replica.Client`."""

from replica.xla_client import xla_data_pb2
from replica.xla_client.builder import (
    ComputationBuilder,
    GetDotDimensionsFromLists,
    GetPaddingConfigFromTriples,
    PaddingType,
)
from replica.xla_client.builder_base import CurrentSourceInfoMetadata, OpMetadata, OpMetadataToProto
from replica.xla_client.computation import (
    CompileOptions,
    LocalBuffer,
    LocalComputation,
    get_replica_count,
    initialize_replica_count,
    transfer_from_outfeed,
    transfer_to_infeed,
)
from replica.xla_client.shapes import (
    DTYPE_TO_XLA_ELEMENT_TYPE,
    XLA_ELEMENT_TYPE_TO_DTYPE,
    Shape,
    dtype_to_etype,
    require_numpy_array_layout,
)

__all__ = [
    "DTYPE_TO_XLA_ELEMENT_TYPE",
    "XLA_ELEMENT_TYPE_TO_DTYPE",
    "CompileOptions",
    "ComputationBuilder",
    "CurrentSourceInfoMetadata",
    "GetDotDimensionsFromLists",
    "GetPaddingConfigFromTriples",
    "LocalBuffer",
    "LocalComputation",
    "OpMetadata",
    "OpMetadataToProto",
    "PaddingType",
    "Shape",
    "dtype_to_etype",
    "get_replica_count",
    "initialize_replica_count",
    "require_numpy_array_layout",
    "transfer_from_outfeed",
    "transfer_to_infeed",
    "xla_data_pb2",
]


def __dir__() -> list[str]:
    return __all__
