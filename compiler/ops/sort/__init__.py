"""Sorting and top-k."""

from compiler.ops.sort.records import argsorted, sort, sorted_by, topk

__all__ = ["argsorted", "sort", "sorted_by", "topk"]
