"""Sorting and top-k."""

from compiler.ops.sort.records import sort, topk

__all__ = ["sort", "topk"]
