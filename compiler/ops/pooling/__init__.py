"""Reduce-window and its gradient, select-and-scatter: pooling and running sums."""
