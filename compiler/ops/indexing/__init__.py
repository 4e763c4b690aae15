"""The ops that find their elements through indices that are themselves data."""

from compiler.ops.indexing.gathering import gather, gather_along
from compiler.ops.indexing.scattering import scatter

__all__ = ["gather", "gather_along", "scatter"]
