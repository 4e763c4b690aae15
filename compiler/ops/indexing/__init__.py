"""The ops that find their elements through indices that are themselves data."""

from compiler.ops.dynamic_slice import overwriter
from compiler.ops.indexing.gathering import gather, taken_along
from compiler.ops.indexing.scattering import scatter
from compiler.ops.indexing.selection import select_and_scatter

__all__ = ["gather", "overwriter", "scatter", "select_and_scatter", "taken_along"]
