"""Gather and scatter: the ops whose indices are computed at run time."""

from compiler.ops.indexing.gathering import gather, gather_along
from compiler.ops.indexing.scattering import scatter

__all__ = ["gather", "gather_along", "scatter"]
