"""Shardings, and the per-replica form of programs over global arrays."""
